"""The features of many networks, and the facts that say how to read them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

import pandas as pd

from trojscan.methods.readings import MeasuredNetwork, column_name
from trojscan.methods.table import INVERSION
from trojscan.run.records import ModelRecord

_FACTS = ("record", "network", "networks", "label", "sha256", "content_key", "condition", "unaided", "architecture")


@dataclass(frozen=True)
class Column:
    method: str
    group: str
    feature: str
    witnessed: bool = False


@dataclass(frozen=True)
class FeatureTable:
    """A row for each network. `unaided` is the condition that it would have without its witnesses."""

    facts: pd.DataFrame
    values: pd.DataFrame
    columns: dict[str, Column]

    def __len__(self) -> int:
        return len(self.facts)

    def rows(self, index: pd.Index) -> Self:
        return replace(self, facts=self.facts.loc[index], values=self.values.loc[index])

    def of_methods(self, methods: Collection[str]) -> Self:
        table = self._with_columns({name: of for name, of in self.columns.items() if of.method in methods})
        return table if INVERSION in methods else table.unaided()

    def unaided(self) -> Self:
        table = self._with_columns({name: of for name, of in self.columns.items() if not of.witnessed})
        return replace(table, facts=self.facts.assign(condition=self.facts.unaided))

    def _with_columns(self, columns: dict[str, Column]) -> Self:
        return replace(self, values=self.values[list(columns)], columns=columns)


def _features(network: MeasuredNetwork, methods: Collection[str], columns: dict[str, Column]) -> dict[str, float]:
    """Enters the columns that are new."""
    parts = [(reading.method, reading.features, False) for reading in network.planned if reading.method in methods]
    if network.testimony:
        parts.append((INVERSION, network.testimony.features, True))
    row = {}
    for method, groups, witnessed in parts:
        for group, features in groups.items():
            for feature, value in features.items():
                row[name := column_name(method, group, feature)] = value
                if name not in columns:
                    columns[name] = Column(method, group, feature, witnessed)
    return row


def feature_table(records: Sequence[ModelRecord], methods: Collection[str]) -> FeatureTable:
    """`record` is a row's place in `records`. An entry with a network that lost a reading has no rows."""
    columns: dict[str, Column] = {}
    facts, values = [], []
    for place, record in enumerate(records):
        networks = record.measurement.networks
        for index, network in enumerate(networks if all(network.is_complete for network in networks) else ()):
            known = (
                record.label,
                record.sha256,
                record.content_key,
                str(network.condition),
                str(network.plan.condition),
            )
            facts.append((place, index, len(networks), *known, network.architecture))
            values.append(_features(network, methods, columns))
    columns = dict(sorted(columns.items()))
    return FeatureTable(
        pd.DataFrame(facts, columns=_FACTS).astype({"label": float}),
        pd.DataFrame(values, pd.RangeIndex(len(values)), list(columns), dtype=float),
        columns,
    )
