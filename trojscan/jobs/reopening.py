"""Takes up one model of a finished run again."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from trojscan.base import storage
from trojscan.base.errors import TrojscanError
from trojscan.base.hardware import keep_freed_memory, local_device, usable_cores
from trojscan.cluster.work import Place
from trojscan.jobs.options import Location, make_request
from trojscan.jobs.stored_runs import place_of, rejudge
from trojscan.run.description import RunDescription
from trojscan.run.progress import progress
from trojscan.run.scanner import failures_of_one_model
from trojscan.triage.case import Case
from trojscan.zoo.listing import checked_defaults, list_zoo


def reopen(
    run: Location,
    model_id: str,
    trust_code: bool,
    examples: Location | None = None,
    witness: Location | Sequence[Location] | None = None,
) -> Case:
    """`examples` replace the model's own, and `witness` adds to its own.

    The run folder's own word is not enough to run a model's code: that needs `trust_code` again.
    """
    given = checked_defaults(make_request(examples=examples, witness=witness).defaults)
    run = storage.absolute(run)
    description, judgement = RunDescription.load(run), rejudge(run)
    place = place_of([record.model_id for record in judgement.records], model_id)
    if place not in judgement.judged.index or not (network := judgement.network(place)):
        raise TrojscanError(f"{model_id!r} is unscanned; mend the cause that its row gives, and scan again")
    if not description.zoo:
        raise TrojscanError("this run does not name its zoo; scan again")
    zoo = {entry.model_id: entry for entry in list_zoo(description.zoo, description.defaults, description.exclude)}
    if not (entry := zoo.get(judgement.records[place].model_id)):
        raise TrojscanError(f"{model_id!r} is no longer in {description.zoo}")
    witnesses = dict.fromkeys([*entry.witnesses, *given.get("witness", "").splitlines()])
    entry = replace(entry, examples=given.get("examples") or entry.examples, witnesses=tuple(witnesses))
    modules = description.settings.trusted_modules if trust_code else ()
    settings = replace(description.settings, trust_code=trust_code, trusted_modules=modules)
    return Case(run, judgement, place, network, entry, zoo, settings)


@contextmanager
def working_here(verb: str) -> Iterator[Place]:
    """For work on one model in this process, on a GPU if there is one. The caller's random state is left as it was."""
    place = Place(local_device(), usable_cores())
    keep_freed_memory()
    with failures_of_one_model(place.device), torch.inference_mode(False), torch.random.fork_rng([]), progress(verb, 1):
        yield place
