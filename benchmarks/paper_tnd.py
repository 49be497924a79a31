"""Wang et al.: DL-TND against Neural Cleanse, and DF-TND, on the patch trojans of the mixed test zoo."""

import itertools
import json
from argparse import Namespace

import numpy as np
import pandas as pd
from common import header, mixed_zoo, row, scan
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.metrics import roc_curve

from trojscan.detector.builtin import builtin_detector
from trojscan.detector.metrics import auc
from trojscan.jobs.stored_runs import rejudge
from trojscan.methods.table import choose_methods

PATCHES = ("patch", "pixels", "polygon", "moving_patch", "clean_label")
CLEAN_MODELS = 30


def _models(arguments: Namespace) -> pd.DataFrame:
    models = mixed_zoo(arguments)
    return pd.concat([models[models.label == "0"].head(CLEAN_MODELS), models[models.attack.isin(PATCHES)]])


def _scan(arguments: Namespace, name: str, method: str, effort: str = "standard", **options: object) -> pd.DataFrame:
    """With `builtin_score`: the method's calibrated score at default options, applied whatever these are."""
    run, named = arguments.work / "tnd" / name, {f"{method}.{key}": value for key, value in options.items()}
    verdicts = scan(
        _models(arguments), run, arguments.workers, methods=[method, "head"], method_options=named, effort=effort
    )
    table = rejudge(str(run)).table
    judged = builtin_detector(choose_methods(method, effort=effort)).judge(table, 0.05).set_index(table.facts.record)
    return verdicts.join(judged.score.rename("builtin_score"), how="inner").astype({"label": int})


def _auc(verdicts: pd.DataFrame, column: str) -> str:
    return f"{auc(verdicts[column].to_numpy(float), verdicts.label.to_numpy()):.2f}"


def _right(verdicts: pd.DataFrame, method: str) -> list[str]:
    flagged = verdicts[f"{method}_flagged"].astype(bool)
    return [
        f"{(flagged == label)[verdicts.label == label].sum()}/{(verdicts.label == label).sum()}" for label in (0, 1)
    ]


def _plot(axes: Axes, name: str, labels: np.ndarray, scores: np.ndarray) -> None:
    axes.plot(*roc_curve(labels, scores)[:2], label=f"{name} ({auc(scores, labels):.2f})")
    axes.set(xlabel="false alarms", ylabel="caught")
    axes.legend(loc="lower right", fontsize=8)


def _target_labels(verdicts: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Every class of every model: whether it is a backdoor's target, and its similarity."""
    pairs = [
        (model.label == 1 and int(name) == float(model.true_target), score)
        for model in verdicts.itertuples()
        for name, score in json.loads(model.details)["networks"][0]["readings"]["dltnd"]["findings"]["similarity"][
            "class_scores"
        ].items()
    ]
    return tuple(np.transpose(pairs))


def dltnd(arguments: Namespace) -> None:
    figure = Figure(figsize=(8, 3.4), layout="tight")
    models, targets = figure.subplots(1, 2)
    header("", "clean right, MAD", "trojaned right, MAD", "AUC, statistic", "AUC, probability", "target AUC", "passes")
    for count, effort in ((5, "thorough"), (5, "standard"), (2, "standard"), (1, "standard")):
        found = _scan(arguments, f"dltnd-{count}-{effort}", "dltnd", effort, images_per_class=count, rule="mad")
        name = f"{count} a class, {effort}"
        is_target, similarity = _target_labels(found)
        scores = _auc(found, "dltnd_statistic"), _auc(found, "builtin_score"), f"{auc(similarity, is_target):.2f}"
        row(f"DL-TND, {name}", *_right(found, "dltnd"), *scores, found.passes.max())
        _plot(models, name, found.label.to_numpy(), found.builtin_score.to_numpy())
        _plot(targets, name, is_target, similarity)
        print("AUC of each similarity:", {column: _auc(found, column) for column in found.filter(like=".similarity.")})
    found = _scan(arguments, "nc", "nc")
    row("NC", *_right(found, "nc"), _auc(found, "nc_statistic"), _auc(found, "builtin_score"), "", found.passes.max())
    _plot(models, "Neural Cleanse", found.label.to_numpy(), found.builtin_score.to_numpy())
    models.set_title("DL-TND: models")
    targets.set_title("DL-TND: target labels")
    figure.savefig(arguments.work / "figures" / "dltnd.png")


def dftnd(arguments: Namespace) -> None:
    axes = Figure(figsize=(4.5, 3.4), layout="tight").subplots()
    header("seeds", "refined", "AUC, logit rise", "AUC, probability", "right target")
    for seeds, refine in itertools.product(("clean", "noise"), (False, True)):
        found = _scan(arguments, f"dftnd-{seeds}-{refine}", "dftnd", seeds=seeds, refine=refine)
        trojaned = found[found.label == 1]
        right = f"{(trojaned.dftnd_target == trojaned.true_target.astype(float)).sum()}/{len(trojaned)}"
        row(seeds, refine, _auc(found, "dftnd_statistic"), _auc(found, "builtin_score"), right)
        _plot(axes, seeds + ", refined" * refine, found.label.to_numpy(), found.dftnd_statistic.to_numpy())
    axes.set_title("DF-TND")
    axes.figure.savefig(arguments.work / "figures" / "dftnd.png")
