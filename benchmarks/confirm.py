"""How many false alarms `trojscan confirm` dismisses, and how many true findings it keeps. Every step resumes.

A looser false-alarm rate gives more false alarms to count. The rule was chosen on the tuning half of one zoo.
"""

import argparse
from pathlib import Path

import pandas as pd
from common import header, labelled, row, scan

import trojscan
from trojscan.base.settings import DEFAULT_FALSE_ALARM_RATE
from trojscan.jobs.stored_runs import rejudge

HALVES = {"tuning": (0,), "test": (1,), "both": (0, 1)}


def half_of(model_id: str) -> int:
    """By pairs of numbers, since a zoo's odd members are its trojans."""
    return int("".join(filter(str.isdecimal, model_id)) or 0) // 2 % 2


def counted(outcomes: pd.Series, word: str) -> str:
    return f"{(outcomes == word).sum()}/{len(outcomes)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifests", nargs="+", type=Path, help="labelled zoos")
    parser.add_argument("--work", type=lambda path: Path(path).resolve(), required=True)
    parser.add_argument("--false-alarm-rate", type=float, default=0.25)
    parser.add_argument("--half", choices=HALVES, default="both")
    parser.add_argument("--true-findings", type=int, help="confirm a random sample of this many; by default, all")
    parser.add_argument("--effort", default="standard", help="of the scan that raises the flags")
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    rows = []
    for manifest in arguments.manifests:
        name, rate = manifest.resolve().parent.name, arguments.false_alarm_rate
        run = arguments.work / name
        verdicts = scan(labelled(manifest), run, arguments.workers, false_alarm_rate=rate, effort=arguments.effort)
        found = verdicts[(verdicts.verdict == "flagged") & verdicts.model_id.map(half_of).isin(HALVES[arguments.half])]
        true_findings = found.index[found.label == 1].to_series().sample(frac=1, random_state=0)
        found = found.drop(true_findings.index.difference(true_findings.iloc[: arguments.true_findings]))
        for model_id in found.model_id[found.confirmation.isna()]:
            print(name, model_id, trojscan.confirm(run, model_id).describe(), flush=True)
        outcomes = pd.read_parquet(run / "verdicts.parquet").confirmation[found.index]
        for shown in sorted({min(rate, DEFAULT_FALSE_ALARM_RATE), rate}):
            flagged = rejudge(str(run), false_alarm_rate=shown).judged.flagged[found.index]
            false, true = (outcomes[flagged & (found.label == label)] for label in (0, 1))
            rows.append((name, f"{shown:.0%}", counted(false, "dismissed"), counted(true, "confirmed")))
    header("zoo", "flagged at", "false alarms dismissed", "true findings kept")
    for cells in rows:
        row(*cells)


if __name__ == "__main__":
    main()
