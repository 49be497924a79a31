"""Trains a labelled zoo on the worker pool, resumably, and writes its manifest."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from trojscan.base import storage
from trojscan.base.errors import Cause, TrojscanError
from trojscan.base.hardware import keep_freed_memory, single_threaded
from trojscan.base.secrets import redact
from trojscan.base.settings import Execution
from trojscan.cluster.pool import run_job
from trojscan.cluster.work import Place
from trojscan.lab import handcrafting
from trojscan.lab.architectures import FAMILIES, PRETRAINED
from trojscan.lab.attacks import KINDS, MAPPINGS, PLAIN_KINDS
from trojscan.lab.datasets import DIGITS, SIGNS, dataset_name, load_dataset
from trojscan.lab.members import ZooPlan, example_files, member_id, train_member
from trojscan.run.progress import progress
from trojscan.zoo.manifest import format_manifest

_FINE_TUNING_IMAGES = 1200


def _listed(text: str | None, known: Sequence[str], default: Iterable[str], what: str) -> tuple[str, ...]:
    names = tuple(name.strip().lower() for name in text.split(",")) if text else tuple(default)
    if unknown := set(names) - set(known):
        choices = ", ".join(name for name in known if ":" not in name)
        raise TrojscanError(f"unknown {what} {', '.join(sorted(unknown))}; choose from {choices}")
    return names


def _pretrained(families: str | None) -> list[str]:
    """The timm networks among the families."""
    names = [name for name in (families or "").lower().replace(",", " ").split() if name.startswith(PRETRAINED)]
    if not names:
        return []
    try:
        import timm
    except ImportError:
        raise TrojscanError(f"{names[0]} needs timm: pip install 'trojscan[timm]'") from None
    return [name for name in names if timm.is_model(name.removeprefix(PRETRAINED))]


def make_plan(
    data: Sequence[str] | None,
    families: str | None,
    attacks: str | None,
    images_seen: int | None,
    image_size: int | None,
    seed: int,
    uniform: bool = False,
    outputs: str | None = None,
    multi_label: bool = False,
    harmless: bool = False,
) -> ZooPlan:
    sources = tuple(
        name if name in (DIGITS, SIGNS) or name.startswith("torchvision:") else storage.absolute(name)
        for name in data or [DIGITS]
    )
    if len({dataset_name(source) for source in sources}) < len(set(sources)):
        raise TrojscanError("two --data sources have the same name; rename one")
    mapped = [f"{name}:{mapping}" for name, kind in KINDS.items() for mapping in kind.mappings]
    chosen = _listed(attacks, [*KINDS, *mapped], PLAIN_KINDS, f"attack (each may end in :{', :'.join(MAPPINGS)})")
    networks = _listed(families, [*FAMILIES, *_pretrained(families)], FAMILIES, "family (or timm:NAME)")
    if any(attack.startswith("handcrafted") for attack in chosen) and not set(networks) <= set(handcrafting.FAMILIES):
        raise TrojscanError(f"the handcrafted attack needs --families among {','.join(handcrafting.FAMILIES)}")
    counts = outputs.replace(",", " ").split() if outputs else []
    if not all(count.isdecimal() and int(count) for count in counts):
        raise TrojscanError(f"--classes lists whole numbers from 1, like 2,3,10, not {outputs!r}")
    fine_tunes = all(name.startswith(PRETRAINED) for name in networks)
    length = images_seen or (_FINE_TUNING_IMAGES if fine_tunes else ZooPlan.images_seen)
    return ZooPlan(
        sources, networks, chosen, length, image_size, seed, uniform, tuple(map(int, counts)), multi_label, harmless
    )


class _Trainer:
    def __init__(self, plan: ZooPlan, place: Place) -> None:
        self._plan, self._device = plan, place.device
        keep_freed_memory()

    def fetch(self, index: int) -> tuple[None, int]:
        return None, index

    def perform(self, index: int, _: Any) -> dict[str, bytes]:
        with single_threaded():
            return train_member(self._plan, index, self._device)


class _Training:
    def __init__(self, out: str, indices: list[int], on_progress: Callable[[int], None]) -> None:
        self.tasks = deque(indices)
        self.failures: list[str] = []
        self._out, self._on_progress, self._done = out, on_progress, 0

    def fetched(self, task: int, summary: None) -> bool:
        return True

    def performed(self, task: int, result: dict[str, bytes]) -> None:
        for path, content in result.items():
            storage.write_bytes(storage.join(self._out, path), content)
        self._done += 1

    def failed(self, task: int, cause: Cause, reason: str) -> None:
        self.failures.append(reason)

    def tick(self) -> None:
        self._on_progress(self._done)


def _write_examples(source: str, plan: ZooPlan, out: str) -> None:
    """Once for each data set, unless every member has a task of its own."""
    folder = f"examples/{dataset_name(source)}"
    if storage.exists(done := storage.join(out, folder, "complete")):
        return
    data = load_dataset(source, plan.image_size)
    if min(data.test_images.shape[2:]) < 16:
        raise TrojscanError(f"the images of {data.name} are smaller than 16 pixels; pass --image-size")
    if not plan.outputs and not plan.multi_label:
        for path, content in example_files(data, folder).items():
            storage.write_bytes(storage.join(out, path), content)
        storage.write_bytes(done, b"")


def _remember(plan: ZooPlan, out: str) -> None:
    """Zoos with different seeds can share a folder; one seed always means the same models."""
    location = storage.join(out, "plans", f"{plan.seed}.json")
    stated = json.dumps(asdict(plan) | {"data": [dataset_name(source) for source in plan.data]}).encode()
    unstated = json.loads(json.dumps(asdict(ZooPlan())))
    if storage.exists(location) and unstated | json.loads(storage.read_bytes(location)) != json.loads(stated):
        raise TrojscanError(f"{redact(out)} holds a zoo with this seed and other settings; change --seed or --out")
    if storage.exists(storage.join(out, "manifest.csv")) and not storage.find(storage.join(out, "plans")):
        raise TrojscanError(f"{redact(out)} holds a manifest.csv that `trojscan zoo` did not write; change --out")
    for source in plan.data:
        _write_examples(source, plan, out)
    storage.write_bytes(location, stated)


def build_zoo(plan: ZooPlan, indices: Iterable[int], out: str, execution: Execution) -> str:
    """Returns the manifest's location."""
    out = storage.absolute(out)
    _remember(plan, out)
    rows = storage.join(out, "rows")
    finished = storage.find(rows)
    missing = [index for index in indices if f"{member_id(plan, index)}.json" not in finished]
    with progress("trained", len(missing)) as on_progress:
        training = _Training(out, missing, on_progress)
        run_job(training, partial(_Trainer, plan), execution)
    manifest = format_manifest(json.loads(storage.read_bytes(storage.join(rows, file))) for file in storage.find(rows))
    storage.write_bytes(location := storage.join(out, "manifest.csv"), manifest.encode())
    if training.failures:
        raise TrojscanError(f"{len(training.failures)} model(s) could not be trained. {training.failures[0]}")
    return redact(location)
