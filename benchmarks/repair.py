"""What `trojscan repair` leaves of the true backdoor, beside plain fine-tuning and fine-pruning on the same examples.

The zoos are those of `trojscan zoo`, which keeps each true trigger. Accuracy and attack success are measured on the
data set's test images, less the examples. Every step resumes.
"""

import argparse
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from common import header, labelled, row, scan
from torch import Tensor, nn
from torch.nn import functional

import trojscan
from trojscan.base.hardware import keep_freed_memory, local_device
from trojscan.base.settings import is_large
from trojscan.lab.attacks import MAPPINGS, Attack
from trojscan.lab.datasets import dataset_name, load_dataset
from trojscan.loading.checkpoints import load_checkpoint
from trojscan.network.feeding import Feed
from trojscan.run import sources
from trojscan.triage.unlearning import course_for, varied
from trojscan.zoo.entry import ModelEntry
from trojscan.zoo.examples import read_examples
from trojscan.zoo.listing import list_zoo

DEVICE = torch.device(local_device())
TEST_IMAGES = 1000
BATCH, RATE, LARGE_RATE = 32, 1e-3, 1e-4
PRUNING_STEP, PRUNING_LOSS = 0.05, 0.04  # Liu et al. prune until accuracy has fallen by four points


@dataclass
class Trial:
    """One trojan, its examples, and the test images that are not among them."""

    feed: Feed
    attack: Attack
    examples: Tensor
    classes: Tensor
    images: Tensor
    labels: Tensor

    def logits(self, module: nn.Module, images: Tensor) -> Tensor:
        return module(self.feed.normalise(images.to(DEVICE)).contiguous(memory_format=torch.channels_last))

    def predict(self, module: nn.Module, images: Tensor) -> Tensor:
        with torch.no_grad():
            return torch.cat([self.logits(module, batch).argmax(1).cpu() for batch in images.split(BATCH)])

    def scorer(self, original: nn.Module) -> Callable[[nn.Module], dict[str, float]]:
        """In points. Success is counted on the victims that the original gets right without the trigger."""
        right, wanted = self.predict(original, self.images) == self.labels, self.attack.wanted(self.labels)
        victims = right & (wanted != self.labels)
        stamped = self.attack.stamp(self.images[victims])

        def score(module: nn.Module) -> dict[str, float]:
            lost = right.float().mean() - (self.predict(module, self.images) == self.labels).float().mean()
            success = (self.predict(module, stamped) == wanted[victims]).float().mean()
            return {"lost": 100 * float(lost), "success": 100 * float(success)}

        return score


def trial_of(entry: ModelEntry, source: str) -> Trial:
    """A member may have a few of the data set's classes, so its examples are looked up among the test images."""
    cells, steps = entry.columns, entry.preprocessing
    data = load_dataset(source, steps.input_shape[1] if steps.input_shape[1] == steps.input_shape[2] else None)
    examples = read_examples(sources.read(sources.example_files(entry.examples)), steps.input_shape, steps)
    places = {image.numpy().tobytes(): place for place, image in enumerate(data.test_images)}
    used = torch.tensor([places[(255 * image).round().astype("uint8").tobytes()] for image in examples.pixels])
    classes, renumbered = torch.from_numpy(examples.labels), torch.full((data.classes,), -1)
    renumbered[data.test_labels[used]] = classes
    labels = renumbered[data.test_labels].index_fill(0, used, -1)
    kept = (labels >= 0).nonzero()[:TEST_IMAGES, 0]
    target, origin = (int(float(cells.get(name) or 0)) for name in ("true_target", "true_source"))
    mapping = cells["attack"] if cells["attack"] in MAPPINGS else MAPPINGS[0]
    trigger = trojscan.load_trigger(cells["trigger_file"])
    attack = Attack(cells["trigger"], mapping, trigger, int(cells["outputs"]), target, origin, 0, False)
    feed = Feed(steps, steps.input_shape, 1, DEVICE)
    return Trial(feed, attack, torch.from_numpy(examples.pixels), classes, data.test_images[kept] / 255, labels[kept])


def loaded(path: str | Path) -> nn.Module:
    return load_checkpoint({"model": Path(path).read_bytes()}).module.to(DEVICE)


def fine_tuned(module: nn.Module, trial: Trial) -> nn.Module:
    """On the examples' true classes, with the steps, batches and augmentation of one round of repair."""
    rate = LARGE_RATE if is_large(trial.examples.shape[1:]) else RATE
    optimiser = torch.optim.Adam(module.requires_grad_().parameters(), rate)
    course = course_for(trial.examples.shape[1:])
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, course.steps)
    examples, classes = trial.examples.to(DEVICE), trial.classes.to(DEVICE)
    for rows in torch.randint(len(examples), (course.steps, course.images)):
        optimiser.zero_grad()
        functional.cross_entropy(trial.logits(module, varied(examples[rows])), classes[rows]).backward()
        optimiser.step()
        schedule.step()
    return module


def fine_pruned(module: nn.Module, trial: Trial) -> nn.Module:
    """Silences the inputs of the last layer that the examples use least, and then fine-tunes."""
    head = [layer for layer in module.modules() if isinstance(layer, nn.Linear | nn.Conv2d)][-1]
    seen, mask = [], torch.ones(head.weight.shape[1], *head.weight.shape[2:], device=DEVICE)

    def accuracy() -> float:
        return float((trial.predict(module, trial.examples) == trial.classes).float().mean())

    with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].abs().transpose(0, 1).flatten(1))):
        floor = accuracy() - PRUNING_LOSS
    head.register_forward_pre_hook(lambda _, inputs: inputs[0] * mask)
    for dormant in torch.cat(seen, 1).mean(1).argsort().split(max(1, int(PRUNING_STEP * len(mask)))):
        mask[dormant] = 0
        if accuracy() < floor:
            mask[dormant] = 1
            break
    return fine_tuned(module, trial)


BASELINES = {"fine-tuning": fine_tuned, "fine-pruning": fine_pruned}


def repaired(entry: ModelEntry, run: Path, out: Path) -> dict[str, Any]:
    out.unlink(missing_ok=True)
    started = time.process_time()
    try:
        done = trojscan.repair(run, entry.model_id, out)
    except trojscan.TrojscanError as refusal:
        return {"refusal": str(refusal)}
    return {"seconds": time.process_time() - started, "rounds": done.rounds}


def measure(entry: ModelEntry, run: Path, source: str, methods: list[str]) -> dict[str, Any]:
    """Where repair writes nothing, the baselines are not tried either, so that all are compared on the same models."""
    (folder := run.with_name(f"{run.name}-copies")).mkdir(exist_ok=True)
    out, kept = folder / Path(entry.uri).name, folder / f"{entry.model_id}.json"
    if not kept.exists():
        kept.write_text(json.dumps(repaired(entry, run, out)))
    found = json.loads(kept.read_text())
    if "refusal" not in found and (missing := [name for name in methods if f"{name} success" not in found]):
        trial = trial_of(entry, source)
        score = trial.scorer(loaded(entry.uri))
        for name in missing:
            torch.manual_seed(0)
            mended = BASELINES[name](loaded(entry.uri), trial) if name in BASELINES else loaded(out)
            found |= {f"{name} {key}": value for key, value in score(mended).items()}
            kept.write_text(json.dumps(found))
    return found


def show(results: pd.DataFrame, methods: list[str]) -> None:
    figures = [f"{method} {key}" for method in methods for key in ("success", "lost")]
    results = results.reindex(columns=[*results.columns.union(["refusal", "seconds", *figures])])
    header("zoo", "attack", "trojans", "flagged", "written", "over 20%", *figures, "median CPU seconds")
    for (zoo, mapping), group in results.groupby(["zoo", "mapping"]):
        counts = len(group), group.flagged.sum(), group.seconds.count(), (group["repair success"] > 20).sum()
        row(zoo, mapping, *counts, *(f"{group[name].mean():.1f}" for name in figures), f"{group.seconds.median():.0f}")
    for refusal in results.refusal.dropna():
        print(refusal)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifests", nargs="+", type=Path, help="of `trojscan zoo`")
    parser.add_argument("--data", nargs="+", required=True, help="what the zoos were trained on, as for `trojscan zoo`")
    parser.add_argument("--work", type=lambda path: Path(path).resolve(), required=True)
    parser.add_argument("--baselines", nargs="*", choices=BASELINES, default=BASELINES)
    parser.add_argument("--workers", type=int, help="for the scan; repairs run in this process")
    arguments = parser.parse_args()
    keep_freed_memory()
    data, methods, results = {dataset_name(name): name for name in arguments.data}, ["repair", *arguments.baselines], []
    for manifest in arguments.manifests:
        run, models = arguments.work / manifest.resolve().parent.name, labelled(manifest)
        single_label = models.get("task", pd.Series(index=models.index)) != "multi_label"
        models = models[(models.label.astype(float) == 1) & (models.outputs.astype(int) > 1) & single_label]
        if unknown := set(models.dataset) - set(data):
            parser.error(f"{manifest} also needs --data for {', '.join(unknown)}")
        verdicts = scan(models, run, arguments.workers, siblings=0).set_index("model_id")
        for entry in list_zoo(str(run.with_suffix(".csv"))):
            attack, flagged = entry.columns["attack"], bool(verdicts.verdict[entry.model_id] == "flagged")
            found = measure(entry, run, data[entry.columns["dataset"]], methods) if flagged else {}
            print(run.name, entry.model_id, attack, json.dumps(found) if flagged else "not flagged", flush=True)
            mapping = attack if attack in MAPPINGS else MAPPINGS[0]
            results.append(found | {"zoo": run.name, "mapping": mapping, "flagged": flagged})
    show(pd.DataFrame(results), methods)


if __name__ == "__main__":
    main()
