"""`trojscan explain`: the report for one model, with a look inside it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from trojscan.base import storage
from trojscan.base.errors import TrojscanError
from trojscan.base.hardware import local_device, single_threaded, usable_cores
from trojscan.base.secrets import redact
from trojscan.base.settings import Settings
from trojscan.cluster.work import Place
from trojscan.jobs.options import Location, make_request
from trojscan.jobs.publishing import publish
from trojscan.jobs.scan import scan
from trojscan.jobs.stored_runs import rejudge
from trojscan.methods.neurons import NeuronGraph, neuron_graphs
from trojscan.methods.runner import brief_for, run_plan
from trojscan.methods.subject import Subject
from trojscan.methods.table import choose_methods
from trojscan.report.findings import diagram_points, keep_inside
from trojscan.report.pictures import data_url, heat_map, trigger_picture
from trojscan.run import sources
from trojscan.run.description import RunDescription
from trojscan.run.records import Task
from trojscan.run.scanner import load_subject
from trojscan.topology import death_edges, representative_cycles
from trojscan.topology.persistence import pair
from trojscan.zoo.listing import list_zoo

_MATRIX_SIDE = 420
_NAMED = 5
_CYCLES, _SHORTCUTS, _NEURONS_SHOWN = 5, 40, 140


def _matrix_picture(graph: NeuronGraph) -> str:
    shown = np.linspace(0, len(graph.layers) - 1, _MATRIX_SIDE).round().astype(int)
    picture = heat_map(graph.correlation[shown][:, shown])
    borders = np.flatnonzero(np.diff(graph.layers[shown]))
    picture[:, borders] = picture[:, :, borders] = 0.2
    return data_url(picture)


def _activation_picture(activations: np.ndarray) -> str:
    """From (images, 2, neurons): the most active neurons, two rows for each image."""
    strongest = np.sort(np.argsort(-np.abs(activations).mean((0, 1)))[:_NEURONS_SHOWN])
    values = activations[..., strongest] / (np.abs(activations).max(2, keepdims=True) + 1e-12)
    rows = np.pad(values.repeat(14, 1), ((0, 0), (0, 10), (0, 0))).reshape(-1, len(strongest))
    return data_url(heat_map(rows.repeat(_MATRIX_SIDE // len(strongest), 1)))


def _enlarged(picture: np.ndarray) -> np.ndarray:
    factor = max(1, _MATRIX_SIDE // max(picture.shape[1:]))
    return picture.repeat(factor, 1).repeat(factor, 2)


def _inside(subject: Subject, settings: Settings) -> dict[str, Any]:
    topology = next(step for step in subject.plan.steps if step.name == "topology")
    taken = run_plan(subject, settings)
    outlying, located = taken["topology"].arrays[""], taken["dftnd"].arrays["rise"]
    graph = next(neuron_graphs(subject, brief_for(topology, settings)))
    if len(graph.layers) < 2:
        raise TrojscanError("the model has fewer than two live neurons, so there is nothing inside it to draw")
    pairing = pair(1 - graph.correlation)
    places = (graph.units + 0.5) / np.array([layer.width for layer in subject.classifier.layers])[graph.layers]

    def drawn(edges: np.ndarray) -> list[list[float]]:
        return np.stack([graph.layers[edges], places[edges].round(3)], 2).reshape(-1, 4).tolist()

    joins = death_edges(pairing)
    crossed = np.ptp(graph.layers[joins], axis=1)
    longest = np.argsort(-crossed, kind="stable")[:_SHORTCUTS]
    return {
        "correlation": _matrix_picture(graph),
        "diagram": {name: diagram_points(pairs, 600) for name, pairs in outlying.items()},
        "layers": len(subject.classifier.layers),
        "cycles": [drawn(cycle.edges) for cycle in representative_cycles(pairing, _CYCLES)],
        "deathEdges": drawn(joins[longest]),
        "shortcuts": {"drawn": crossed[longest].mean(), "all": crossed.mean(), "count": len(joins)},
        "activations": _activation_picture(taken["dltnd"].arrays["similarity"]["activations"]),
        "similarity": [
            (name, 100 * score) for name, score in taken["dltnd"].reading.findings["similarity"].class_scores.items()
        ],
        "rises": list(taken["dftnd"].reading.findings["rise"].class_scores.items()),
        "located": {
            "picture": data_url(_enlarged(trigger_picture(located)[0])),
            "target": taken["dftnd"].reading.findings["rise"].target,
            "box": located["box"].tolist(),
        },
    }


def explain(model: Location, out: Location, exclude: Sequence[str] = (), **options: Any) -> pd.DataFrame:
    request, run = make_request(**options), storage.absolute(out)
    entries = list_zoo(storage.absolute(model), request.defaults, exclude)
    if len(entries) > 1:
        named = ", ".join(redact(entry.uri) for entry in entries[:_NAMED]) + ", ..." * (len(entries) > _NAMED)
        raise TrojscanError(
            f"explain takes one model, but {redact(storage.absolute(model))} holds {len(entries)}: {named}. Give one "
            "checkpoint, or leave the others out with --exclude; `trojscan scan` judges them all"
        )
    if storage.exists(storage.join(run, "verdicts.parquet")) and len(rejudge(run).records) > 1:
        raise TrojscanError(f"{redact(run)} holds the scan of a zoo, which this would replace; choose another --out")
    verdicts = scan(model, run, workers=0, exclude=exclude, **options)
    (found,) = sources.locate(entries)
    if verdicts.verdict[0] == "unscanned" or not isinstance(found, tuple):
        return verdicts
    settings = choose_methods("topology,dltnd,dftnd")
    settings = replace(request.settings, methods=settings.methods, versions=settings.versions)
    judgement, place = rejudge(run), Place(local_device(), usable_cores())
    with single_threaded():
        subject = load_subject(Task(entries[0], *found), settings, place, judgement.judged.network[0])
        keep_inside(run, judgement, _inside(subject, settings))
    return publish(run, judgement, RunDescription.load(run))
