"""Zheng et al.: the comparison of detectors, the shortcut t-tests and the convergence of diagrams."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import header, labelled, row
from paper_zoos import measure, mixed_zoo, settings_for, uniform_zoo
from scipy.stats import ttest_ind
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from trojscan import load_trigger, topology
from trojscan.base.hardware import single_threaded
from trojscan.detector import fitting
from trojscan.detector.builtin import builtin_detector
from trojscan.detector.metrics import auc
from trojscan.detector.table import FeatureTable, feature_table
from trojscan.lab.datasets import Dataset, load_dataset
from trojscan.loading.checkpoints import load_checkpoint
from trojscan.methods.neurons import choose_neurons, correlate
from trojscan.methods.table import DEFAULT_METHODS, choose_methods
from trojscan.network.classifier import Classifier
from trojscan.run.records import ModelRecord
from trojscan.topology.persistence import pair
from trojscan.zoo.entry import Preprocessing

_BOTH = {"correlation": "distance", "responses": True}
FITTED: dict[str, tuple[str, dict[str, Any]]] = {
    "patches": ("topology", {"sampling": "patches", **_BOTH}),
    "the authors' grid": ("topology", {"sampling": "grid", **_BOTH}),
    "Algorithm 1": ("topology", {"sampling": "pixels"}),
    "Corr": ("corr", {}),
}
_PARTS = {"diagrams": r"\.h[01]_", "responses": r"\.(rise|confidence)_", "both": "."}
_BASELINES = {"Neural Cleanse": "nc", "DF-TND": "dftnd", "ULP": "ulp"}


def classifier_of(uri: str, data: Dataset) -> Classifier:
    module = load_checkpoint({uri: Path(uri).read_bytes()}).module
    return Classifier(module, tuple(data.test_images.shape[1:]), Preprocessing(mean=data.mean, std=data.std))


def _show(name: str, scores: np.ndarray, decisions: np.ndarray, labels: np.ndarray) -> None:
    counts = f"{labels.sum()}/{(1 - labels).sum()}"
    row(name, counts, f"{(decisions == labels).mean():.2f}", f"{auc(scores, labels):.2f}")


def _only(table: FeatureTable, pattern: str) -> FeatureTable:
    values = table.values.filter(regex=pattern)
    return replace(table, values=values, columns={name: table.columns[name] for name in values})


def show_fitted(name: str, records: list[ModelRecord]) -> None:
    """Each model is judged by the detector that the other four fifths of the zoo fit."""
    method, options = FITTED[name]
    settings, table = settings_for(method, options), feature_table(records, [method])
    for part, pattern in (_PARTS if options.get("responses") else {"diagrams": "."}).items():
        scores = fitting.judge_out_of_fold(_only(table, pattern), settings, 0.05).sort_index().score.to_numpy()
        _show(f"{name}, {part}" if method == "topology" else name, scores, scores > 0, table.facts.label.to_numpy(int))


def show_baseline(name: str, records: list[ModelRecord]) -> None:
    """By its own rule. DF-TND's threshold is fitted, as Zheng et al. do."""
    method, labels = _BASELINES[name], np.array([record.label for record in records])
    papers = [record.measurement.networks[0].readings[method].paper for record in records]
    statistics, decisions = np.array([of.statistic for of in papers]), np.array([of.flagged for of in papers])
    if method == "dftnd":
        decisions = cross_val_predict(
            make_pipeline(StandardScaler(), LogisticRegression()), statistics[:, None], labels
        )
    _show(name, statistics, decisions, labels)


def show_unlabelled(records: list[ModelRecord]) -> None:
    """The default sampling, which learns nothing from the zoo that it judges."""
    table = feature_table(records, ["topology"])
    labels = table.facts.label.to_numpy(int)
    scores = table.values.assign(detector=builtin_detector(choose_methods("topology")).judge(table, 0.05).score)
    scores = scores.dropna(axis=1)
    attacks = np.array([record.columns.get("attack", "") for record in records])
    header("AUC without labels", "trojaned/clean", *scores)
    for attack in ["all", *np.unique(attacks[labels == 1])]:
        chosen = (labels == 0) | (attacks == attack) | (attack == "all")
        found = (f"{auc(values.to_numpy()[chosen], labels[chosen]):.2f}" for _, values in scores.items())
        row(attack, f"{labels[chosen].sum()}/{(1 - labels).sum()}", *found)


@single_threaded()
def shortcuts(arguments: Namespace) -> None:
    """Clean and trojaned LeNets see the same images, all with the zoo's one trigger."""
    models, data = labelled(uniform_zoo("lenet", arguments)), load_dataset(arguments.data["mnist"], None)
    images = load_trigger(models.trigger_file.dropna().iloc[0])(data.test_images[:300] / 255)
    lengths = []
    for uri in models.uri:
        classifier = classifier_of(uri, data)
        graph = correlate(classifier, images, choose_neurons(classifier, 1500, torch.Generator().manual_seed(0)))
        lengths.append(topology.shortcut_lengths(pair(1 - graph.correlation), graph.layers))
    header("layers crossed by", "clean", "trojaned", "t", "p")
    for name, values in zip(("death edges", "longest edges of cycles"), np.transpose(lengths), strict=True):
        clean, trojaned = values[models.label == "0"], values[models.label == "1"]
        test = ttest_ind(trojaned, clean)
        row(name, f"{clean.mean():.3f}", f"{trojaned.mean():.3f}", f"{test.statistic:.2f}", f"{test.pvalue:.2g}")


def fitted(zoo: str, arguments: Namespace) -> None:
    manifest = uniform_zoo(zoo, arguments)
    print(f"mean accuracy of the models: {labelled(manifest).accuracy.astype(float).mean():.2f}")
    header("", "trojaned/clean", "accuracy", "AUC")
    for name, (method, options) in FITTED.items():
        show_fitted(name, measure([manifest], arguments.work / zoo, arguments.workers, method, options))


def baselines(arguments: Namespace) -> None:
    manifest = uniform_zoo("lenet", arguments)
    header("", "trojaned/clean", "accuracy", "AUC")
    for name, method in _BASELINES.items():
        show_baseline(name, measure([manifest], arguments.work / "lenet", arguments.workers, method))


def unlabelled(arguments: Namespace) -> None:
    show_unlabelled(measure(mixed_zoo(arguments), arguments.work / "mixed", arguments.workers, "topology"))


def beside_the_default(arguments: Namespace) -> None:
    """Whether the collapse adds to the built-in score, by a cross-validated regression, and what it costs."""
    records = measure(mixed_zoo(arguments), arguments.work / "mixed", arguments.workers, ",".join(DEFAULT_METHODS))
    table = feature_table(records, DEFAULT_METHODS)
    labels, score = table.facts.label.to_numpy(int), builtin_detector(choose_methods()).judge(table, 0.05).score
    regression = make_pipeline(StandardScaler(), LogisticRegression())
    header("", "trojaned/clean", "accuracy", "AUC")
    for name, columns in {"built-in": [score], "with topology": [score, table.values["topology.collapse"]]}.items():
        odds = cross_val_predict(regression, np.transpose(columns), labels, method="decision_function")
        _show(name, odds, odds > 0, labels)
    readings = [reading for record in records for reading in record.measurement.networks[0].planned]
    seconds = sum(reading.seconds for reading in readings if reading.method == "topology")
    print(f"topology took {seconds / sum(reading.seconds for reading in readings):.1%} of the methods' time")


def convergence(arguments: Namespace) -> None:
    """Cosine diagrams from n images, against those from all training images."""
    models, data = labelled(uniform_zoo("lenet", arguments)), load_dataset(arguments.data["mnist"], None)
    classifier, rng = classifier_of(models.uri[0], data), np.random.default_rng(0)
    neurons = choose_neurons(classifier, 1500, torch.Generator().manual_seed(0))
    activations = classifier.activations(data.train_images / 255, neurons).numpy()
    activations = activations[:, (activations > 0).mean(0) > 0.25]  # the theorem bounds second moments from below

    def diagrams(rows: np.ndarray) -> list[np.ndarray]:
        return topology.diagrams(1 - topology.correlation_matrix(rows, "cosine")[0])

    limit, sizes = diagrams(activations), 50 * 2 ** np.arange(8)
    errors = np.array(
        [
            [list(map(topology.bottleneck_distance, diagrams(rng.choice(activations, size)), limit)) for _ in range(8)]
            for size in sizes
        ]
    ).mean(1)
    header("images", *map(str, sizes), "slope")
    from matplotlib.figure import Figure

    axes = Figure(figsize=(4.5, 3), layout="tight").subplots()
    for dimension, values in enumerate(errors.T):
        slope = np.polyfit(np.log(sizes), np.log(values), 1)[0]
        row(f"dimension {dimension}", *(f"{value:.4f}" for value in values), f"{slope:.2f}")
        axes.loglog(sizes, values, "o-", label=f"dimension {dimension}")
    axes.loglog(sizes, errors[0].mean() * (sizes / sizes[0]) ** -0.5, "k:", label="Theorem 1's rate")
    axes.set(xlabel="images", ylabel="bottleneck distance")
    axes.legend()
    axes.figure.savefig(arguments.work / "figures" / "convergence.png")
    moments = (activations**2).mean(0)
    bound = topology.sample_size(errors[-1].max(), 0.05, len(moments), 1, activations.max() ** 2, moments.min())
    print(f"{len(moments)} neurons; for the last error, Theorem 1 asks for {float(bound):.0e} images")
