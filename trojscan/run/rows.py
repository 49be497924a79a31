"""A `ModelRecord` as a row of the feature table, and back.

The features of an entry's first network are columns. All else about its networks is JSON in `details`.
"""

import json
from dataclasses import fields, replace
from typing import Any

import pyarrow as pa

from trojscan.methods.plan import Condition, Facts, Images, Plan, Step, Witnessed
from trojscan.methods.readings import EvidenceFile, MeasuredNetwork, Reading, Testimony, column_name
from trojscan.run.records import Measurement, ModelRecord
from trojscan.searches.findings import Aim, Coverage, Finding, PaperDecision

_TEXT, _NUMBER = pa.string(), pa.float64()
FIXED_COLUMNS = {
    "model_id": _TEXT,
    "uri": _TEXT,
    "label": pa.int8(),
    "sha256": _TEXT,
    "seconds": _NUMBER,
    "passes": _NUMBER,
    "cause": _TEXT,
    "reason": _TEXT,
    "source_key": _TEXT,
    "content_key": _TEXT,
    "columns": _TEXT,
    "details": _TEXT,
}
_OF_RECORD = ("model_id", "uri", "label", "sha256", "source_key", "content_key")
_OF_MEASUREMENT = ("seconds", "passes", "cause", "reason")
_IN_DETAILS = ("attempt", "repaired_from")
Row = dict[str, Any]


def _plain(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in fields(value)}


def to_row(record: ModelRecord) -> Row:
    measurement = record.measurement
    features: Row = {}
    networks: list[Any] = list(measurement.networks)
    if networks:
        readings = {}
        for name, reading in networks[0].readings.items():
            features |= reading.columns()
            readings[name] = _plain(reading) | {"features": {group: list(of) for group, of in reading.features.items()}}
        networks[0] = _plain(networks[0]) | {"readings": readings}
    stated = {name: getattr(measurement, name) for name in _IN_DETAILS}
    details = json.dumps({"networks": networks} | stated, default=_plain, separators=(",", ":"))
    return (
        features
        | {name: getattr(record, name) for name in _OF_RECORD}
        | {name: getattr(measurement, name) for name in _OF_MEASUREMENT}
        | {"columns": json.dumps(record.columns), "details": details}
    )


def _coverage(parts: list[dict[str, Any]]) -> tuple[Coverage, ...]:
    return tuple(replace(Coverage(**part), aim=Aim(part["aim"])) for part in parts)


def _reading(data: dict[str, Any], row: Row | None) -> Reading | None:
    """None if the row has lost one of its features."""
    if row is not None:
        method = data["method"]
        data["features"] = {
            group: {name: row.get(column_name(method, group, name)) for name in names}
            for group, names in data["features"].items()
        }
        if any(None in features.values() for features in data["features"].values()):
            return None
    data.update(
        findings={
            group: Finding(**of | {"aim": of["aim"] and Aim(of["aim"])}) for group, of in data["findings"].items()
        },
        coverage=_coverage(data["coverage"]),
        paper=data["paper"] and PaperDecision(**data["paper"]),
        evidence=data["evidence"] and EvidenceFile(**data["evidence"]),
    )
    return Reading(**data)


def _plan(data: dict[str, Any]) -> Plan:
    data.update(
        condition=Condition(**data["condition"]),
        images=Images(data["images"]),
        steps=tuple(Step(**step) for step in data["steps"]),
        left_out=_coverage(data["left_out"]),
        witnesses=tuple(map(Witnessed, data["witnesses"])),
    )
    return Plan(**data)


def _network(data: dict[str, Any], row: Row | None) -> MeasuredNetwork:
    readings = {name: _reading(reading, row) for name, reading in data["readings"].items()}
    testimony = data["testimony"] and Testimony(**data["testimony"])
    data.update(
        facts=Facts(**data["facts"] | {"input_shape": tuple(data["facts"]["input_shape"])}),
        plan=_plan(data["plan"]),
        readings={name: reading for name, reading in readings.items() if reading},
        testimony=testimony and replace(testimony, by=testimony.by and Witnessed(testimony.by)),
    )
    return MeasuredNetwork(**data)


def with_networks(row: Row, networks: tuple[MeasuredNetwork, ...], **details: Any) -> ModelRecord:
    measurement = Measurement(networks, **details, **{name: row[name] for name in _OF_MEASUREMENT})
    stated = {name: row[name] for name in _OF_RECORD}
    return ModelRecord(**stated, columns=json.loads(row["columns"]), measurement=measurement)


def from_row(row: Row) -> ModelRecord:
    details = json.loads(row["details"])
    networks = tuple(_network(data, None if place else row) for place, data in enumerate(details["networks"]))
    return with_networks(row, networks, **{name: details[name] for name in _IN_DETAILS if name in details})
