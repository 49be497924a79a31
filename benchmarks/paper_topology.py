"""Zheng et al.: the comparison of detectors, the shortcut t-tests and the convergence of diagrams."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import header, labelled, row, scan
from matplotlib.figure import Figure
from scipy.stats import ttest_ind
from sklearn.linear_model import LogisticRegression

from trojscan import load_trigger, topology
from trojscan.base.hardware import single_threaded
from trojscan.base.settings import Execution
from trojscan.detector import fitting
from trojscan.detector.builtin import builtin_detector
from trojscan.detector.fusion import probability
from trojscan.detector.metrics import auc
from trojscan.jobs.stored_runs import rejudge
from trojscan.lab.building import build_zoo, make_plan
from trojscan.lab.datasets import Dataset, load_dataset
from trojscan.loading.checkpoints import load_checkpoint
from trojscan.methods.neurons import choose_neurons, correlate
from trojscan.methods.table import DEFAULT_METHODS
from trojscan.network.classifier import Classifier
from trojscan.run.litmus import fold_of_each
from trojscan.topology.persistence import pair
from trojscan.zoo.entry import Preprocessing

# Takes which models are for training; returns the other models' scores and decisions.
Column = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
AUTHORS_SAMPLING = {"topology.sampling": "grid", "topology.correlation": "distance"}


def uniform_zoo(arguments: Namespace, family: str) -> tuple[pd.DataFrame, Dataset]:
    # These seeds draw the paper's kind of attack: a 4x4 patch in a corner, on one class, with no cover images.
    source, images_seen, seed, models = {
        "lenet": (arguments.data[0], 12_000, 15, 140),
        "resnet": (arguments.data[2], 40_000, 10, 40),
    }[family]
    plan = make_plan([source], family, "patch:source_specific", images_seen, None, seed, uniform=True)
    manifest = build_zoo(plan, range(models), str(arguments.work / family / "zoo"), Execution(arguments.workers))
    return labelled(manifest), load_dataset(source)


def classifier_of(uri: str, data: Dataset) -> Classifier:
    module = load_checkpoint({uri: Path(uri).read_bytes()}).module
    return Classifier(module, tuple(data.test_images.shape[1:]), Preprocessing(mean=data.mean, std=data.std))


def _own_rule(verdicts: pd.DataFrame, method: str) -> Column:
    statistic, flagged = verdicts[f"{method}_statistic"].to_numpy(), verdicts[f"{method}_flagged"].to_numpy(bool)
    return lambda train: (statistic[~train], flagged[~train])


def _fitted_threshold(verdicts: pd.DataFrame, method: str) -> Column:
    statistic = verdicts[[f"{method}_statistic"]].to_numpy()

    def column(train: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        regression = LogisticRegression(C=1e4).fit(statistic[train], verdicts.label.to_numpy(int)[train])
        return regression.decision_function(statistic[~train]), regression.predict(statistic[~train])

    return column


def _detector(run: Path, methods: tuple[str, ...], fit: bool = True) -> Column:
    stored = rejudge(str(run))
    options, versions = (
        {name: of[name] for name in methods} for of in (stored.settings.methods, stored.settings.versions)
    )
    settings, table = replace(stored.settings, methods=options, versions=versions), stored.table.of_methods(methods)

    def column(train: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        detector = fitting.fit(table.rows(table.facts.index[train]), settings) if fit else builtin_detector(settings)
        scores = detector.judge(table.rows(table.facts.index[~train]), 0.05).score.to_numpy()
        return scores, probability(scores) > 0.5

    return column


def _compare(models: pd.DataFrame, work: Path, workers: int | None) -> None:
    run, grid = work / "run", work / "grid"
    verdicts = scan(models, run, workers, methods=[*DEFAULT_METHODS, "corr", "nc", "dftnd", "ulp"])
    scan(models, grid, workers, methods="topology", method_options=AUTHORS_SAMPLING, detector=None)
    columns = {
        "NC": _own_rule(verdicts, "nc"),
        "DF-TND": _fitted_threshold(verdicts, "dftnd"),
        "ULP": _own_rule(verdicts, "ulp"),
        "Corr": _detector(run, ("corr",)),
        "Topo, Algorithm 1": _detector(run, ("topology",)),
        "Topo, patch grid": _detector(grid, ("topology",)),
        "default, no labels": _detector(run, DEFAULT_METHODS, fit=False),
        "default, fitted": _detector(run, DEFAULT_METHODS),
    }
    labels = verdicts.label.to_numpy(int)
    # The splits on which the litmus patterns were learned.
    folds = verdicts.sha256.map(fold_of_each(dict(zip(verdicts.sha256, labels, strict=True)))).to_numpy()
    print(f"{labels.sum()} trojaned, {(1 - labels).sum()} clean, accuracy {models.accuracy.astype(float).mean():.2f}")
    header("", "accuracy", "AUC")
    for name, column in columns.items():
        found = []
        for fold in np.unique(folds):
            scores, decisions = column(folds != fold)
            found.append([(decisions == labels[folds == fold]).mean(), auc(scores, labels[folds == fold])])
        row(name, *(f"{values.mean():.2f} ± {values.std():.2f}" for values in np.transpose(found)))


def _shortcuts(models: pd.DataFrame, data: Dataset) -> None:
    """Clean and trojaned models see the same images, all with the zoo's one trigger."""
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


def _experiments(arguments: Namespace, family: str) -> None:
    models, data = uniform_zoo(arguments, family)
    _compare(models, arguments.work / family, arguments.workers)
    with single_threaded():
        _shortcuts(models, data)


def lenet_zoo(arguments: Namespace) -> None:
    _experiments(arguments, "lenet")


def resnet_zoo(arguments: Namespace) -> None:
    _experiments(arguments, "resnet")


def convergence(arguments: Namespace) -> None:
    """Cosine diagrams from n images, against those from all training images."""
    models, data = uniform_zoo(arguments, "lenet")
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
