"""`trojscan repair`: a mitigated copy of a flagged model, in the checkpoint's own form."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass

import torch

from trojscan.base import storage
from trojscan.base.errors import TrojscanError
from trojscan.base.secrets import redact
from trojscan.jobs.options import Location
from trojscan.jobs.reopening import reopen, working_here
from trojscan.loading.user_sources import CODE_PREFIX
from trojscan.run import sources
from trojscan.triage.mitigating import Mitigation, Mitigator
from trojscan.zoo.model_folders import MARKERS


@dataclass(frozen=True)
class Repair(Mitigation):
    out: str
    outcome: str = "mitigated"

    def describe(self) -> str:
        measure = "Accuracy" if self.labelled else "Agreement with the original"
        accuracy, success = (
            f"{before:.0%} before, {after:.0%} after" for before, after in (self.accuracy, self.trigger_success)
        )
        return "\n".join(
            [
                f"Mitigated copy: {self.out}",
                f"{measure} on {self.held_out} held-out examples: {accuracy}.",
                f"Success of the recovered trigger: {success}.",
                f"A scan with new seeds gives the copy a probability of {self.probability:.2f}, under its threshold of "
                f"{self.threshold:.2f}.",
                "A trigger that the search missed may still work. Test the copy on your own data before you deploy it.",
            ]
        )


def _write_folder(out: str, files: Mapping[str, bytes]) -> None:
    """The file that marks a model's folder comes last, so that a part of one is no model."""
    if strays := [name for name in files if ".." in name.split("/")]:
        raise TrojscanError(f"the model's file {strays[0]!r} would lie outside {redact(out)}, so nothing was written")
    places = {storage.join(out, name): files[name] for name in reversed(list(files))}
    try:
        for location, content in places.items():
            storage.write_bytes(location, content)
    except BaseException:
        storage.remove(list(places))
        raise


def repair(
    run: Location, model_id: str, out: Location, examples: Location | None = None, trust_code: bool = False
) -> Repair:
    """Write a copy of a flagged model that has unlearned its triggers: a file, or a folder where the model is one.

    Where that fails it raises `TrojscanError`, and writes nothing. The original and the run stay as they are.
    """
    case, out = reopen(run, model_id, trust_code, examples), storage.absolute(out)
    original = case.task.model
    is_folder = next(iter(original.listing)) in MARKERS
    if storage.exists(out):
        raise TrojscanError(f"{redact(out)} already exists, and repair overwrites nothing; choose another --out")
    if is_folder and out.startswith(f"{original.folder}/"):
        raise TrojscanError(f"{redact(out)} lies inside the model's own folder; choose another --out")
    try:
        with working_here("repaired") as place, torch.enable_grad():
            torch.default_generator.manual_seed(case.settings.seed)
            files, mitigation = Mitigator(case, place).mitigate()
    except TrojscanError as error:
        raise TrojscanError(f"{model_id!r} was not repaired, and nothing was written: {error}") from None
    if is_folder:
        own = {name: content for name, content in files.items() if not name.startswith(CODE_PREFIX)}
        _write_folder(out, own | sources.read_documents(original))
    else:
        storage.write_bytes(out, next(iter(files.values())))
    return Repair(**asdict(mitigation), out=redact(out))
