"""Measures the calibration zoos. Each scan has a run folder, so a changed search measures only itself again."""

import itertools
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from trojscan.base.settings import Execution
from trojscan.detector.quoting import findings_of
from trojscan.detector.table import Column, FeatureTable, feature_table
from trojscan.lab.architectures import PRETRAINED
from trojscan.lab.calibration_table import mistaken_column
from trojscan.lab.calibration_zoos import UNSEEN_FAMILY
from trojscan.lab.datasets import SIGNS
from trojscan.methods.table import INVERSION, METHODS, choose_methods
from trojscan.run.audit import measure_zoo
from trojscan.run.records import ModelRecord
from trojscan.run.status import RunClaim
from trojscan.searches.findings import Aim, Finding
from trojscan.zoo.entry import ModelEntry

KEY = ["population", "model"]
_EXAMPLES_PER_CLASS = (10, 5, 40, 10, 5, 10, 40, 2)  # by turns, as users differ; 40 only where there are that many
_THOROUGH_MEMBERS = 76


@dataclass(frozen=True)
class Scan:
    zoo: str
    methods: str
    chosen: Callable[[ModelEntry], bool] = lambda entry: True
    effort: str = "standard"
    examples: bool = True


def seed_and_index(model_id: str) -> tuple[int, int]:
    seed, index = map(int, re.findall(r"\d+", model_id))
    return seed, index


def _member(entry: ModelEntry) -> tuple[int, int]:
    return seed_and_index(entry.model_id)


def _is_thorough(entry: ModelEntry) -> bool:
    seed, index = _member(entry)
    return seed in (1, 3) and index < _THOROUGH_MEMBERS


def _is_seen_family(entry: ModelEntry) -> bool:
    return entry.columns["family"] != UNSEEN_FAMILY


def _for_baselines(entry: ModelEntry) -> bool:
    """One pair in four is enough."""
    return _is_seen_family(entry) and _member(entry)[1] // 2 % 4 == 0


def _large_without_examples(entry: ModelEntry) -> bool:
    """No source-specific trigger is searched for, and those are all that the signs have."""
    return entry.columns.get("attack") != "source_specific" and entry.columns["dataset"] != SIGNS


SCANS = {
    "large": Scan("large", "inversion,head"),
    "large-pictures": Scan("large", "inversion,head", _large_without_examples, examples=False),
    "thorough": Scan("small", INVERSION, _is_thorough, "thorough"),
    "standard": Scan("small", "topology_shift", lambda entry: not _is_thorough(entry)),
    "others": Scan("small", "head,margin,weights,corr"),
    "few": Scan("few", INVERSION),
    "few-synthetic": Scan("few", "inversion,margin,head", examples=False),
    "few-others": Scan("few", "head,margin,weights,corr"),
    "baselines": Scan("baselines", "head,margin,topology,nc,dltnd,dftnd"),
    "synthetic": Scan("stand-ins", "inversion,margin,head", _is_seen_family, examples=False),
    "baselines-synthetic": Scan("stand-ins", "topology,dftnd", _for_baselines, examples=False),
}


def _with_some_examples(entry: ModelEntry) -> ModelEntry:
    """Each class's first few. A flat folder counts as ten classes."""
    whole = Path(entry.examples or "")
    classes = sum(path.is_dir() for path in whole.iterdir())
    each = _EXAMPLES_PER_CLASS[_member(entry)[1] // 2 % len(_EXAMPLES_PER_CLASS)]
    each = max(each, -(-10 // classes)) if classes else 10 * each
    if not (fewer := whole.with_name(f"{whole.name}-{each}")).exists():
        left_out = [f"{number}.png" for number in range(each, 100)]
        shutil.copytree(whole, fewer, ignore=shutil.ignore_patterns(*left_out))
    return replace(entry, examples=str(fewer))


def _task(entry: ModelEntry) -> tuple[str, bool]:
    return entry.columns["dataset"], entry.columns.get("outputs") == "100"


def _with_witnesses(entries: list[ModelEntry]) -> Iterator[ModelEntry]:
    """A fine-tune's published base, or else one clean model of the same data, each in turn."""
    for place, entry in enumerate(entries):
        if (family := entry.columns["family"]).startswith(PRETRAINED):
            yield replace(entry, witnesses=(f"hf://timm/{family.removeprefix(PRETRAINED)}",))
            continue
        others = entries[place + 1 :] + entries[:place]
        kin = (other.uri for other in others if other.label == 0 and _task(other) == _task(entry))
        yield replace(entry, witnesses=tuple(itertools.islice(kin, 1)))


def _is_backdoor(finding: Finding, record: ModelRecord, classes: int) -> bool:
    attack, target, source = (record.columns.get(name) for name in ("attack", "true_target", "true_source"))
    if attack == "all_to_all":
        return finding.aim is Aim.ALL_TO_ALL or (
            finding.source is not None and finding.target == (finding.source + 1) % classes
        )
    if finding.aim is Aim.ONE_TO_ONE:
        return (str(finding.source), str(finding.target)) == (source, target)
    return finding.aim is Aim.ALL_TO_ONE and target in ("", str(finding.target))


def _rows(records: list[ModelRecord], table: FeatureTable) -> pd.DataFrame:
    described = []
    for place, condition in zip(table.facts.record, table.facts.condition, strict=True):
        record = records[place]
        (network,) = record.measurement.networks
        population = (network.condition if condition == str(network.condition) else network.plan.condition).population
        row: dict[str, object] = {"population": population, "unaided": network.plan.condition.population}
        row |= {
            "band": network.condition.band,
            "model": record.model_id,
            "label": record.label,
            "classes": network.facts.classes,
        }
        row |= {name: record.columns.get(name, "") for name in ("attack", "family", "dataset")}
        if any(step.method == INVERSION for step in network.plan.steps):
            row["level"] = network.plan.condition.level
        for (method, group), finding in findings_of(network).items():
            if method == INVERSION:
                mistaken = record.label and not _is_backdoor(finding, record, network.facts.classes)
                row[mistaken_column(group)] = float(bool(mistaken))
        described.append(row)
    return pd.DataFrame(described, table.facts.index).join(table.values.round(3))


def measure(
    name: str, entries: list[ModelEntry], work: Path, execution: Execution
) -> tuple[pd.DataFrame, dict[str, Column]]:
    """A row for each model and population, and what its feature columns are."""
    scan = SCANS[name]
    settings = choose_methods(scan.methods, effort=scan.effort)
    entries = [entry for entry in entries if entry.label is not None and scan.chosen(entry)]
    entries = [_with_some_examples(entry) if scan.examples else replace(entry, examples=None) for entry in entries]

    def scanned(chosen: list[ModelEntry], run: Path) -> tuple[list[ModelRecord], FeatureTable]:
        with RunClaim(str(run)) as claim:
            records = measure_zoo(chosen, str(run), settings, execution, claim)
        return records, feature_table(records, settings.methods)

    records, table = scanned(entries, work / name)
    parts, columns = [_rows(records, table.unaided()), _rows(records, table)], table.columns
    if any(network.plan.witnesses for record in records for network in record.measurement.networks):
        # A run keeps one testimony for each model, so the user's kind of witness is heard in a copy.
        copy = work / f"{name}-witness-{METHODS[INVERSION].version}-{len(entries)}"
        if not copy.exists():
            shutil.copytree(work / name, copy)
        records, table = scanned(list(_with_witnesses(entries)), copy)
        parts, columns = [*parts, _rows(records, table)], columns | table.columns
    return pd.concat(parts).drop_duplicates(KEY).set_index(KEY), columns
