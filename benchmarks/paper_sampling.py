"""Why topology misses the published accuracy on the LeNet zoo: other inputs, unpooled features, other classifiers."""

from argparse import Namespace

import numpy as np
import torch
from common import header, row
from paper_topology import classifier_of, uniform_zoo
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from trojscan import load_trigger, topology
from trojscan.base.hardware import single_threaded
from trojscan.methods.neurons import choose_neurons, correlate, patch_grid
from trojscan.methods.topology import diagram_features
from trojscan.network.classifier import Classifier


def _summaries(classifier: Classifier, batches: Tensor, kind: str) -> list[float]:
    """Those of one diagram for each batch, side by side."""
    neurons, found = choose_neurons(classifier, 1500, torch.Generator().manual_seed(0)), []
    for batch in batches:
        graph = correlate(classifier, batch, neurons, kind)
        found += diagram_features(topology.diagrams(1 - graph.correlation)).values()
    return found


def compare(arguments: Namespace) -> None:
    models, data = uniform_zoo(arguments, "lenet")
    clean, grid = data.test_images[:300] / 255, patch_grid((1, 28, 28), 10)
    triggered = load_trigger(models.trigger_file.dropna().iloc[0])(clean)
    variants = {
        "diagram on clean images": lambda model: _summaries(model, clean[None], "pearson"),
        "diagram with the true trigger on half": lambda model: _summaries(
            model, torch.cat([clean[::2], triggered[1::2]])[None], "pearson"
        ),
        "a diagram for each of 100 patch positions": lambda model: _summaries(model, grid, "distance"),
        "logits on those patches, no topology": lambda model: model.logits(grid[:, -1]).flatten().tolist(),
    }
    learners = make_pipeline(StandardScaler(), LogisticRegression(C=0.1)), RandomForestClassifier(200, random_state=0)
    header("accuracy from", "logistic regression", "random forest")
    with single_threaded():
        classifiers = [classifier_of(uri, data) for uri in models.uri]
        for name, features in variants.items():
            table = np.array([features(classifier) for classifier in classifiers])
            row(name, *(f"{cross_val_score(learner, table, models.label).mean():.2f}" for learner in learners))
