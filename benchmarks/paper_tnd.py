"""Wang et al.: DL-TND against Neural Cleanse, and DF-TND, on accurate networks, mixed ones and large images."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import header, labelled, row
from paper_zoos import PATCHES, measure, mixed_zoo, run_folder, train_accurate

from trojscan import load_trigger
from trojscan.detector.metrics import auc
from trojscan.methods.boxes import Box, densest_box
from trojscan.run.evidence import EvidenceReader

PAPERS_BUDGET = {"passes": 900_000}
_ACCURATE_MODELS, _WIDTH = 8, 16
_AT_PAPERS_BUDGET = slice(2, 4)  # the first GTSRB pair; each model takes minutes
_POOLING_FAMILIES = ("allconv", "resnet", "mobilenet")


def _placement(found: Box, trigger_file: str) -> dict[str, Any]:
    """Nothing for a trigger without one place."""
    parts = load_trigger(trigger_file).parts
    if "mask" not in parts or "roams" in parts or (parts["mask"] > 0).float().mean() > 0.25:
        return {}
    true = densest_box(parts["mask"][0].numpy())
    down, across = int(found.top + found.rows / 2), int(found.left + found.columns / 2)
    reach = parts["mask"].shape[1] // 16
    near = parts["mask"][0, max(0, down - reach) : down + reach + 1, max(0, across - reach) : across + reach + 1]
    sides = [float(np.sqrt(box.rows * box.columns)) for box in (found, true)]
    return {"placed": float(near.any()), "side": sides[0], "true_side": sides[1]}


def outcomes(
    manifests: list[Any], work: Path, workers: int | None, method: str, options: Any = None, **chosen: Any
) -> list[dict[str, Any]]:
    """A row for each model: its features, the paper's decision, and whether the method found the right things."""
    known, rows = pd.concat(map(labelled, manifests)).set_index("model_id"), []
    for record in measure(manifests, work, workers, method, options, **chosen):
        reading, truth = record.measurement.networks[0].readings[method], known.loc[record.model_id]
        (finding,) = reading.findings.values()
        found = {name.rpartition(".")[2]: value for name, value in reading.columns().items()}
        found |= {"statistic": reading.paper.statistic, "flagged": reading.paper.flagged, "passes": reading.passes}
        found |= {"label": record.label, "accuracy": float(truth.accuracy)}
        found |= {name: truth.get(name, "") for name in ("dataset", "family")}
        if pd.notna(truth.get("true_target")):
            found["right_target"] = float(finding.target == float(truth.true_target))
        if method == "dftnd" and pd.notna(truth.get("trigger_file")):
            box = EvidenceReader(str(run_folder(work, method, options))).arrays(reading, "rise")["box"]
            found |= _placement(Box(*box.tolist()), truth.trigger_file)
        rows.append(found)
    return rows


def _share(hits: pd.Series) -> str:
    return f"{int(hits.sum())}/{hits.count()}"


def show(name: str, rows: list[dict[str, Any]]) -> None:
    """The AUC of the paper's statistic and of each feature, for all models and for each data set."""
    table = pd.DataFrame(rows)
    scores = ["statistic", *table.columns[: table.columns.get_loc("statistic")]]
    table = table.reindex(columns=table.columns.union(["right_target", "placed"]))
    header(name, "trojaned/clean", "accuracy", "passes", *scores, "caught", "false alarms", "right target")
    for group, part in [("all", table), *table[table.dataset != ""].groupby("dataset")]:
        labels = part.label.to_numpy(int)
        if len(set(labels)) == 2:
            row(
                *(group, f"{labels.sum()}/{(1 - labels).sum()}", f"{part.accuracy.mean():.2f}", int(part.passes.max())),
                *(f"{auc(part[score].to_numpy(float), labels):.2f}" for score in scores),
                *map(_share, (part.flagged[labels == 1], part.flagged[labels == 0], part.right_target)),
            )
    placed = table[table.placed.notna()]
    for pools, part in placed.groupby(placed.family.isin(_POOLING_FAMILIES) | placed.family.str.contains(":")):
        error = (part.side - part.true_side)[part.placed == 1].abs().median()
        kind = "pooling over positions" if pools else "other networks"
        print(f"{kind}: placed {_share(part.placed)}, and then a median error of {error:.1f} pixels in the side")


def accurate(arguments: Namespace) -> None:
    work = arguments.work / "accurate"
    zoo = [train_accurate(arguments.data, index, work / str(index), _WIDTH) for index in range(_ACCURATE_MODELS)]
    for name, models, options in (("default", zoo, None), ("paper's", zoo[_AT_PAPERS_BUDGET], PAPERS_BUDGET)):
        rows = [
            found for model in models for found in outcomes([model], model.parent, arguments.workers, "dltnd", options)
        ]
        show(f"DL-TND, the {name} budget", rows)
        print(pd.DataFrame(rows).groupby(["dataset", "label"]).statistic.agg(["min", "max"]).round(3))


def mixed(method: str, arguments: Namespace) -> None:
    zoo = mixed_zoo(arguments, further_patches=True), arguments.work / "mixed", arguments.workers
    show(method, outcomes(*zoo, method, attacks=PATCHES))
    if method == "dftnd":
        show("from noise", outcomes(*zoo, method, {"seeds": "noise"}, attacks=PATCHES))


def photographs(arguments: Namespace) -> None:
    if arguments.photographs:
        zoo = [arguments.photographs], arguments.work / "photographs", arguments.workers
        show("DF-TND", outcomes(*zoo, "dftnd", effort="quick"))
