"""`summary.json` and its short forms for Markdown and the terminal."""

from typing import Any

import pandas as pd
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trojscan.base.settings import FORMAT_VERSION
from trojscan.base.text import markdown_code, printable
from trojscan.detector.evaluation import evaluation
from trojscan.detector.judging import Judgement
from trojscan.report.confirmations import CONFIRMED, DISMISSED, OUTCOMES
from trojscan.report.gate import exit_status
from trojscan.report.history import worded_changes
from trojscan.run.description import RunDescription

VERDICTS = ("flagged", "clear", "unscanned")
_SHOWN = 10
_LEAST_FOR_INTERVAL = 5  # models of each kind
_ORIGINS = {
    "builtin": "the built-in detector",
    "given": "a detector that was supplied",
    "fitted": "a detector fitted on this zoo's labels, which judged each labelled model without having seen it",
}


def summarise(
    judgement: Judgement, verdicts: pd.DataFrame, description: RunDescription, changes: dict[str, Any] | None
) -> dict[str, Any]:
    counts = {verdict: int((verdicts.verdict == verdict).sum()) for verdict in VERDICTS}
    accepted, is_open = verdicts.verdict[verdicts.acknowledged], (verdicts.verdict != "clear") & ~verdicts.acknowledged
    possibly_clean = int(((verdicts.verdict != "unscanned") & (verdicts.label.fillna(0) == 0)).sum())
    return {
        "format_version": FORMAT_VERSION,
        "audit": description.audit,
        "exit_status": exit_status(verdicts),
        "models": len(verdicts),
        "counts": counts | {"acknowledged": int(verdicts.acknowledged.sum())},
        "gate": {
            "fail_on": list(description.fail_on),
            "failing": int(verdicts.fails.sum()),
            "tolerated": int((is_open & ~verdicts.fails).sum()),
            "acknowledged": {verdict: int((accepted == verdict).sum()) for verdict in ("flagged", "unscanned")},
            "lapsed": int((is_open & verdicts.acknowledgement.notna()).sum()),
        },
        "confirmations": {word: verdicts.model_id[verdicts.confirmation.isin([word])].tolist() for word in OUTCOMES},
        "mitigated": verdicts.model_id[verdicts.repaired_from.notna()].tolist(),
        "excluded": description.excluded,
        "other_files": description.other_files,
        "unscanned_by_cause": {str(cause): int(count) for cause, count in verdicts.cause.value_counts().items()},
        "detector": {
            "origin": judgement.origin,
            "description": _ORIGINS[judgement.origin],
            "false_alarm_rate": judgement.false_alarm_rate,
            "expected_false_alarms": round(judgement.false_alarm_rate * possibly_clean, 2),
        },
        "methods": list(judgement.settings.methods),
        "effort": judgement.settings.effort,
        "seconds": round(float(verdicts.seconds.sum()), 2),
        "changes": changes,
        "evaluation": evaluation(judgement),
    }


def headline(summary: dict[str, Any]) -> list[str]:
    """Sentences without any stranger's text."""
    counts, detector, gate = summary["counts"], summary["detector"], summary["gate"]
    expected = detector["expected_false_alarms"]
    reviewed = {verdict: f" ({count} acknowledged)" for verdict, count in gate["acknowledged"].items() if count}
    lines = [
        ", ".join(f"{counts[verdict]} {verdict}{reviewed.get(verdict, '')}" for verdict in VERDICTS) + ".",
        f"Judged by {detector['description']}. At its false-alarm rate of {100 * detector['false_alarm_rate']:g}%, "
        f"expect about {round(expected, None if expected >= 3 else 2):g} false alarms in this zoo.",
    ]
    if gate["tolerated"]:
        lines.append(f"{gate['tolerated']} model(s) pass only because of --fail-on {','.join(gate['fail_on'])}.")
    if gate["lapsed"]:
        lines.append(f"{gate['lapsed']} acknowledgement(s) no longer hold.")
    if any((looks := summary["confirmations"]).values()):
        lines.append(f"A longer look confirmed {len(looks[CONFIRMED])} and dismissed {len(looks[DISMISSED])}.")
    if summary["mitigated"]:
        lines.append(f"{len(summary['mitigated'])} model(s) are mitigated copies, which `trojscan repair` wrote.")
    if summary["excluded"]:
        lines.append(f"{summary['excluded']} file(s) were left out by --exclude.")
    if changes := summary["changes"]:
        listed = [f"{len(names)} {words}" for words, names in worded_changes(changes).items()]
        lines.append(f"Since the audit of {changes['since'][:10]}: {', '.join(listed) or 'no change'}.")
    return lines


def _attention(verdicts: pd.DataFrame) -> pd.DataFrame:
    """Unsafe files, then open findings, then the other unscanned models; and those that fail the job first."""
    rows = verdicts[((verdicts.verdict != "clear") | verdicts.confirmation.isin([CONFIRMED])) & ~verdicts.acknowledged]
    likelihood = rows.confirmation_probability.fillna(rows.probability).fillna(-1)
    urgency = likelihood.mask((rows.cause == "unsafe").fillna(False), 2) + 10 * rows.fails
    return rows.loc[urgency.sort_values(ascending=False, kind="stable").index]


def _standing(row: dict[Any, Any]) -> str:
    return row["verdict"] if pd.isna(row["confirmation"]) else f"{row['verdict']}, {row['confirmation']}"


def _probability(value: float) -> str:
    return "" if pd.isna(value) else f"{value:.2f}"


def markdown(summary: dict[str, Any], verdicts: pd.DataFrame) -> str:
    first, *others = headline(summary)
    lines = [f"**trojscan: {first}**", "", " ".join(others)]
    for words, names in worded_changes(summary["changes"]).items():
        listed = ", ".join(markdown_code(name[:100]) for name in names[:_SHOWN])
        lines += ["", f"{words.capitalize()}: {listed}" + f" and {len(names) - _SHOWN} more" * (len(names) > _SHOWN)]
    if len(rows := _attention(verdicts)):
        lines += ["", "| model | verdict | probability | reason |", "|---|---|---|---|"]
        for row in rows.head(_SHOWN).to_dict("records"):
            cells = (
                markdown_code(row["model_id"][:100]),
                _standing(row),
                _probability(row["probability"]),
                markdown_code(row["reason"][:300]),
            )
            lines.append(f"| {' | '.join(cells)} |")
    if len(rows) > _SHOWN:
        lines += ["", f"{len(rows) - _SHOWN} more are in the report."]
    return "\n".join(lines) + "\n"


def print_summary(summary: dict[str, Any], verdicts: pd.DataFrame, report: str) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    if len(rows := _attention(verdicts)):
        more = f"and {len(rows) - _SHOWN} more" if len(rows) > _SHOWN else None
        table = Table(box=None, caption=more, caption_justify="left", pad_edge=False)
        for heading in ("model", "verdict", "probability", "reason"):
            table.add_column(heading, overflow="fold", max_width=None if heading == "reason" else 28)
        for row in rows.head(_SHOWN).to_dict("records"):
            verdict = Text(_standing(row), "red" if row["verdict"] == "flagged" else "yellow")
            table.add_row(
                Text(printable(row["model_id"])),
                verdict,
                _probability(row["probability"]),
                Text(printable(row["reason"])),
            )
        console.print(table, "")
    console.print(*headline(summary), f"Report: {printable(report)}", sep="\n", soft_wrap=True)


def auc_text(figures: dict[str, Any]) -> str:
    """Resampling a few models, or ones that are all in order, gives an interval that claims too much."""
    if figures["auc"] is None:
        return "-"
    low, high = figures["auc_interval"]
    telling = low < high and min(figures["clean"], figures["trojaned"]) >= _LEAST_FOR_INTERVAL
    return f"{figures['auc']:.3f}" + f" ({low:.2f}-{high:.2f})" * telling


def print_evaluation(found: dict[str, Any]) -> None:
    def shown(figures: dict[str, Any]) -> list[str]:
        shares = [figures[name] for name in ("caught", "false_alarms", "caught_at_1_percent", "caught_at_5_percent")]
        return [
            f"{figures['trojaned']}/{figures['clean']}",
            f"{figures['accuracy']:.2f} ±{figures['accuracy_margin']:.2f}",
            auc_text(figures),
            f"{figures['cross_entropy']:.3f} ±{figures['cross_entropy_margin']:.3f}",
            f"{figures['brier']:.3f}",
            *("-" if share is None else f"{share:.0%}" for share in shares),
        ]

    console = Console(highlight=False, markup=False, emoji=False)
    console.width = max(console.width, 140)
    headings = ("trojaned/clean", "ACC", "AUC", "cross-entropy", "Brier", "caught", "false alarms", "at 1%", "at 5%")
    for title, groups in [("method", {"fused": found["fused"]} | found["methods"]), *found["by"].items()]:
        table = Table(box=None, pad_edge=False)
        for heading in (title, *headings):
            table.add_column(Text(printable(heading)))
        for name, figures in groups.items():
            table.add_row(Text(printable(name)), *shown(figures))
        console.print(table, "")
    console.print(
        "Intervals are 95% ones. 'at 1%' and 'at 5%' are the trojans caught at that share of false alarms here."
    )
    if found["left_out_as_fitted_on"]:
        console.print(
            f"{found['left_out_as_fitted_on']} model(s) are left out, because the detector was fitted on them."
        )
