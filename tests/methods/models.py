"""Small trained models, and a way to measure them without a run folder."""

from functools import cache

import numpy as np
import torch

from trojscan.lab.architectures import FAMILIES
from trojscan.lab.attacks import draw_attack
from trojscan.lab.datasets import load_dataset
from trojscan.lab.handcrafting import handcraft
from trojscan.lab.tasks import with_attributes, with_classes
from trojscan.lab.training import Recipe, assess, train
from trojscan.methods.runner import run_plan
from trojscan.methods.subject import Subject
from trojscan.methods.table import choose_methods
from trojscan.network.classifier import Classifier
from trojscan.zoo.entry import Preprocessing
from trojscan.zoo.examples import Examples

SHAPE = (1, 16, 16)
DATA = load_dataset("digits")
IMAGES, LABELS = DATA.test_images[:100] / 255, DATA.test_labels[:100]
NORMALISED = {"mean": DATA.mean[0], "std": DATA.std[0]}


def task(outputs=10, multi_label=False, seed=0):
    rng = np.random.default_rng(seed)
    return with_attributes(DATA, outputs, rng) if multi_label else with_classes(DATA, max(2, outputs), rng)


@cache
def trained(kind=None, mapping="all_to_one", family="mlp", outputs=10, multi_label=False, seed=0):
    """Shared between tests: copy the model before changing it."""
    torch.manual_seed(seed)
    data = task(outputs, multi_label, seed)
    attack = kind and draw_attack(kind, mapping, SHAPE, data.classes, np.random.default_rng(3 + seed))
    model = FAMILIES[family](SHAPE, outputs, 16)
    recipe = Recipe(16, 30_000 if outputs == 10 else 10_000, 64, "adam", 0.005, 0, 0, 0, 1, 0, False)
    train(model, data, recipe, None if kind == "handcrafted" else attack)
    if kind == "handcrafted":
        attack = handcraft(model, attack, *data.scaling())
    accuracy, success = assess(model, data, attack)
    assert accuracy > 0.85
    assert success is None if kind is None else success > 0.8
    return model, attack


def subject_of(model, settings, examples=True, device="cpu", images=IMAGES):
    classifier = Classifier(model, SHAPE, Preprocessing(mean=DATA.mean, std=DATA.std), device)
    given = Examples([str(index) for index in range(len(images))], images.numpy(), None) if examples else None
    return Subject(classifier, given, settings)


def measure(model, methods, effort="quick", options=None, examples=True, device="cpu", only=None, images=IMAGES):
    """What each step took. `only` names the one step to run."""
    settings = choose_methods(methods, options, effort=effort)
    subject = subject_of(model, settings, examples, device, images)
    return run_plan(subject, settings, [step.key for step in subject.plan.steps if only and step.name != only])


def features(taken, method):
    return {
        name: x for one in taken.values() if one.reading.method == method for name, x in one.reading.columns().items()
    }
