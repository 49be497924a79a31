"""The shipped features of the calibration models, with their provenance."""

import json
from dataclasses import asdict, dataclass
from importlib import resources
from pathlib import Path
from typing import Any, Self

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from trojscan.detector.table import Column

FILE = Path(str(resources.files(__package__))) / "calibration_features.parquet"
_METADATA_KEY = b"trojscan_calibration"


def mistaken_column(group: str) -> str:
    """1 where a trojan's finding is not its backdoor, and so must not teach that finding's expert."""
    return f"mistaken {group}"


@dataclass(frozen=True)
class CalibrationTable:
    """`rows` has one for each population and model: its label, how far it was searched, and its features."""

    rows: pd.DataFrame
    columns: dict[str, Column]
    provenance: dict[str, Any]  # the methods' versions, the zoos' plans, the libraries and the reference features

    def save(self, file: Path = FILE) -> None:
        table = pa.Table.from_pandas(self.rows.astype(dict.fromkeys(self.columns, "float32")), preserve_index=False)
        described = {"columns": {name: asdict(of) for name, of in self.columns.items()}, "provenance": self.provenance}
        table = table.replace_schema_metadata({_METADATA_KEY: json.dumps(described)})
        pq.write_table(
            table, file, compression="zstd", compression_level=19, use_dictionary=False, write_statistics=False
        )

    @classmethod
    def load(cls, file: Path = FILE) -> Self:
        table = pq.read_table(file)
        described = json.loads(table.schema.metadata[_METADATA_KEY])
        columns = {name: Column(**of) for name, of in described["columns"].items()}
        return cls(table.to_pandas().astype(dict.fromkeys(columns, float)), columns, described["provenance"])
