"""One fixed model whose features are shipped with the calibration. When they move, the calibration is stale."""

import torch
from torch import nn

from trojscan.base.hardware import single_threaded
from trojscan.base.settings import Settings
from trojscan.lab.datasets import DIGITS, load_dataset
from trojscan.methods.runner import run_plan
from trojscan.methods.subject import Subject
from trojscan.methods.table import INVERSION, METHODS, choose_methods
from trojscan.network.classifier import Classifier
from trojscan.searches.catalogue import FEW_CLASSES
from trojscan.zoo.examples import Examples

_HIDDEN, _RIDGE = 96, 1.0
_ENLARGEMENT = 6


def _subject(settings: Settings, enlargement: int = 1, classes: int = 10, examples: bool = True) -> Subject:
    """Random features and a head solved in double precision, so that no training can differ between processors."""
    data = load_dataset(DIGITS)
    pixels = data.train_images.flatten(1).double() / 255
    first = torch.rand(_HIDDEN, pixels.shape[1], generator=torch.Generator().manual_seed(0)).double() - 0.5
    hidden = (pixels @ first.T).tanh()
    wanted = 10 * nn.functional.one_hot(data.train_labels).double()
    head = torch.linalg.solve(hidden.T @ hidden + _RIDGE * torch.eye(_HIDDEN), hidden.T @ wanted).T[:classes]
    layers = [nn.Linear(weight.shape[1], len(weight), bias=False) for weight in (first, head)]
    layers[0].weight.data, layers[1].weight.data = first.float(), head.float()
    images = (data.test_images[:100] / 255).numpy().repeat(enlargement, 2).repeat(enlargement, 3)
    module = nn.Sequential(nn.AvgPool2d(enlargement), nn.Flatten(), layers[0], nn.Tanh(), layers[1])
    classifier = Classifier(module.eval(), (1, 16 * enlargement, 16 * enlargement))
    return Subject(
        classifier, Examples(list(map(str, range(len(images)))), images, None) if examples else None, settings
    )


def _stand_ins(settings: Settings) -> dict[str, float]:
    """Their margins nearly tie, so rounding decides which are held out, and a search on them would not repeat."""
    blind = _subject(settings, examples=False)
    levels = 100 * blind.sample.images
    return {"brightness": float(levels.mean()), "contrast": float(levels.std()), "margin": blind.material.scale}


def reference_features() -> dict[str, dict[str, float]]:
    """By step, for every search and every method that the built-in detector can use."""
    settings = choose_methods([name for name in METHODS if name != "ulp"], effort="quick")
    searches = choose_methods(INVERSION, effort="thorough")
    with single_threaded():
        taken = run_plan(_subject(settings), settings) | run_plan(_subject(searches), searches)
        taken |= {f"{step}, large": one for step, one in run_plan(_subject(searches, _ENLARGEMENT), searches).items()}
        few = run_plan(_subject(searches, classes=FEW_CLASSES), searches)
        taken |= {f"{step}, few classes": one for step, one in few.items()}
        found = {step: one.reading.columns() for step, one in taken.items()} | {"stand-ins": _stand_ins(settings)}
    return {step: {name: round(value, 4) for name, value in columns.items()} for step, columns in found.items()}
