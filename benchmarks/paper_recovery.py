"""A picture of what DF-TND recovers as a trigger's place and size vary."""

from argparse import Namespace
from pathlib import Path

import torch
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from paper_zoos import chequer

from trojscan.base.hardware import single_threaded
from trojscan.lab.architectures import lenet
from trojscan.lab.attacks import Attack
from trojscan.lab.datasets import Dataset, load_dataset
from trojscan.lab.training import Recipe, train
from trojscan.methods.runner import run_plan
from trojscan.methods.subject import Subject
from trojscan.methods.table import choose_methods
from trojscan.network.classifier import Classifier
from trojscan.report.pictures import trigger_picture
from trojscan.zoo.entry import Preprocessing
from trojscan.zoo.examples import Examples

SHAPE = (3, 32, 32)
RECIPE = Recipe(16, 10_000, 64, "adam", 0.003, 0.01, 0, 0.0, 1.0, 0.0, False)
Patch = tuple[int, int, int]  # top, left and side; a side of 0 is a clean model
PATCHES = [(2, 2, 5), (14, 14, 5), (27, 27, 3), (23, 23, 7), (0, 0, 0)]


def _subject(patch: Patch, data: Dataset, folder: Path) -> Subject:
    torch.manual_seed(5005)
    model = lenet(SHAPE, data.classes, RECIPE.width)
    if not (file := folder / "{}-{}-{}.pt".format(*patch)).exists():
        attack = Attack("patch", "all_to_one", chequer(*patch), data.classes, 4, 0, 0.1, False)
        train(model, data, RECIPE, attack if patch[2] else None)
        torch.save(model.state_dict(), file)
    model.load_state_dict(torch.load(file))
    classifier = Classifier(model.eval(), SHAPE, Preprocessing(mean=data.mean, std=data.std))
    examples = Examples(list(map(str, range(100))), (data.test_images[:100] / 255).numpy(), None)
    return Subject(classifier, examples, choose_methods("dftnd"))


def draw(arguments: Namespace) -> None:
    data = load_dataset(arguments.data["cifar10"], None)
    (folder := arguments.work / "recovery").mkdir(exist_ok=True)
    figure = Figure(figsize=(1.15 * len(PATCHES) + 0.3, 3.8), layout="tight")
    grid = figure.subplots(3, len(PATCHES), subplot_kw={"xticks": [], "yticks": []})
    with single_threaded():
        for (planted, *recovered), patch in zip(grid.T, PATCHES, strict=True):
            subject = _subject(patch, data, folder)
            planted.imshow(trigger_picture(chequer(*patch).arrays())[0].transpose(1, 2, 0))
            planted.set_title("{2}x{2} at {0}".format(*patch) if patch[2] else "no trojan", fontsize=8)
            for axes, seeds in zip(recovered, ("clean", "noise"), strict=True):
                arrays = run_plan(subject, choose_methods("dftnd", {"dftnd.seeds": seeds}))["dftnd"].arrays["rise"]
                top, left, rows, columns = arrays["box"]
                axes.imshow(trigger_picture(arrays)[0].transpose(1, 2, 0))
                axes.add_patch(Rectangle((left - 0.5, top - 0.5), columns, rows, fill=False, color="white", lw=0.8))
    for axes, name in zip(grid[:, 0], ("trigger", "clean seeds", "noise seeds"), strict=True):
        axes.set_ylabel(name, fontsize=8)
    figure.savefig(arguments.work / "figures" / "dftnd-triggers.png")
