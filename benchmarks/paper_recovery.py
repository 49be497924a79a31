"""Pictures of what DF-TND recovers as a trigger's place and size, and the sparsity penalty, vary."""

import itertools
from argparse import Namespace
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from trojscan.base.hardware import single_threaded
from trojscan.lab.architectures import resnet
from trojscan.lab.attacks import Attack
from trojscan.lab.datasets import Dataset, load_dataset
from trojscan.lab.training import Recipe, train
from trojscan.methods.runner import run_plan
from trojscan.methods.subject import Subject
from trojscan.methods.table import choose_methods
from trojscan.network.classifier import Classifier
from trojscan.triggers.trigger import Trigger
from trojscan.zoo.entry import Preprocessing
from trojscan.zoo.examples import Examples

SHAPE = (3, 32, 32)
RECIPE = Recipe(16, 25_000, 64, "adam", 0.005, 0.01, 0, 0.0, 1.0, 0.0, True)
Patch = tuple[int, int, int]  # top, left and side; a side of 0 is a clean model
CORNER, CLEAN = (25, 25, 5), (0, 0, 0)
PATCHES = [(2, 2, 5), (14, 14, 5), CORNER, (27, 27, 3), (23, 23, 7), (21, 21, 9)]
SPARSITIES = (0.0001, 0.001, 0.01, 0.1)


def _trigger(top: int, left: int, side: int) -> dict[str, np.ndarray]:
    mask, board = np.zeros((1, *SHAPE[1:])), np.indices(SHAPE[1:]).sum(0) % 2.0
    mask[:, top : top + side, left : left + side] = 1
    return {"mask": mask, "pattern": np.stack([board, 1 - board, board])}


def _subject(patch: Patch, data: Dataset, folder: Path) -> Subject:
    torch.manual_seed(0)
    model = resnet(SHAPE, data.classes, RECIPE.width)
    if not (file := folder / "{}-{}-{}.pt".format(*patch)).exists():
        attack = Attack("patch", "all_to_one", Trigger.from_arrays(_trigger(*patch)), data.classes, 4, 0, 0.1, False)
        train(model, data, RECIPE, None if patch == CLEAN else attack)
        torch.save(model.state_dict(), file)
    model.load_state_dict(torch.load(file))
    classifier = Classifier(model.eval(), SHAPE, Preprocessing(mean=data.mean, std=data.std))
    examples = Examples(list(map(str, range(100))), (data.test_images[:100] / 255).numpy(), None)
    return Subject(classifier, examples, choose_methods("dftnd"))


def _recovered(subject: Subject, **options: object) -> dict[str, np.ndarray]:
    settings = choose_methods("dftnd", {f"dftnd.{name}": value for name, value in options.items()})
    return run_plan(subject, settings)["dftnd"].arrays["rise"]


def _save(rows: dict[str, list[dict[str, np.ndarray]]], titles: list[str], file: Path) -> None:
    figure = Figure(figsize=(1.15 * len(titles) + 0.3, 1.15 * len(rows) + 0.3), layout="tight")
    grid = figure.subplots(len(rows), len(titles), subplot_kw={"xticks": [], "yticks": []})
    for line, (name, triggers) in zip(grid, rows.items(), strict=True):
        line[0].set_ylabel(name, fontsize=8)
        for axes, trigger in zip(line, triggers, strict=True):
            axes.imshow((trigger["mask"] * (trigger["pattern"] - 0.5) + 0.5).transpose(1, 2, 0))
    for axes, title in zip(grid[0], titles, strict=True):
        axes.set_title(title, fontsize=8)
    figure.savefig(file)


def draw(arguments: Namespace) -> None:
    data, figures = load_dataset(arguments.data[2]), arguments.work / "figures"
    (folder := arguments.work / "recovery").mkdir(exist_ok=True)
    with single_threaded():
        subjects = {patch: _subject(patch, data, folder) for patch in [*PATCHES, CLEAN]}
        rows = {"trigger": [_trigger(*patch) for patch in subjects]}
        for value, seeds in itertools.product((0.001, 0.04), ("clean", "noise")):
            rows[f"{seeds}, λ {value}"] = [_recovered(each, seeds=seeds, sparsity=value) for each in subjects.values()]
        titles = [f"{side}x{side} at {top}" if side else "no trojan" for top, _, side in subjects]
        _save(rows, titles, figures / "dftnd-triggers.png")
        rows = {
            f"{name}, {seeds}": [_recovered(subjects[patch], seeds=seeds, sparsity=value) for value in SPARSITIES]
            for seeds in ("clean", "noise")
            for name, patch in (("trojan", CORNER), ("no trojan", CLEAN))
        }
        _save(rows, [f"λ = {value}" for value in SPARSITIES], figures / "dftnd-sparsity.png")
