"""What `trojscan confirm` found. The run folder keeps it by the model's hash, so it outlasts a rescan."""

import json
import logging
from dataclasses import asdict, dataclass
from typing import Any

import pandas as pd

from trojscan.base import storage
from trojscan.base.errors import TrojscanError
from trojscan.base.secrets import redact
from trojscan.base.settings import FORMAT_VERSION, check_format_version
from trojscan.report.redacting import without_secrets

log = logging.getLogger(__name__)
CONFIRMED, DISMISSED = OUTCOMES = ("confirmed", "dismissed")
COLUMNS = {"confirmation": "string", "confirmation_probability": "float", "confirmation_reason": "string"}
_FOLDER = "confirmations"


@dataclass(frozen=True)
class Confirmation:
    model_id: str
    sha256: str
    flagged: bool  # this and the target are the scan's, when the look was taken
    target_class: int | None
    time: str
    outcome: str
    probability: float  # of a trojan, at even prior odds
    reason: str

    def __post_init__(self) -> None:
        if self.outcome not in OUTCOMES or not 0 <= self.probability <= 1:
            raise ValueError("it has no outcome or no probability")

    def describe(self) -> str:
        day = self.time[:10]
        return f"{self.outcome.capitalize()} on {day}, with probability {self.probability:.2f}. {self.reason}"


def store(run: str, found: Confirmation) -> None:
    content = json.dumps({"format_version": FORMAT_VERSION} | without_secrets(asdict(found)), indent=1)
    storage.write_bytes(storage.join(run, _FOLDER, f"{found.sha256}.json"), content.encode())


def stored_in(run: str) -> dict[str, Confirmation]:
    """By hash. A damaged one says nothing."""
    found = {}
    for name in storage.find(storage.join(run, _FOLDER)):
        content = storage.read_bytes(location := storage.join(run, _FOLDER, name))
        try:
            data = json.loads(content)
            check_format_version(data.pop("format_version"), redact(location))
            (one := Confirmation(**data)).describe()
            found[one.sha256] = one
        except (TrojscanError, ValueError, KeyError, TypeError, AttributeError):
            log.warning("%s is damaged, so it is left out; run `trojscan confirm` again", redact(location))
    return found


def _cells(row: dict[Any, Any], found: Confirmation | None) -> tuple[str | None, float | None, str | None]:
    if not found:
        return None, None, None
    target = None if pd.isna(row["target_class"]) else row["target_class"]
    is_other = row["verdict"] == "flagged" and (found.flagged, found.target_class) != (True, target)
    if found.outcome == DISMISSED and is_other:
        return None, None, f"Lapsed, since this is another finding. {found.describe()}"
    return found.outcome, found.probability, found.describe()


def with_confirmations(verdicts: pd.DataFrame, stored: dict[str, Confirmation]) -> pd.DataFrame:
    rows = verdicts[["sha256", "verdict", "target_class"]].to_dict("records")
    cells = pd.DataFrame([_cells(row, stored.get(row["sha256"])) for row in rows], verdicts.index, list(COLUMNS))
    place = list(verdicts).index("label")
    return pd.concat([verdicts.iloc[:, :place], cells.astype(COLUMNS), verdicts.iloc[:, place:]], axis=1)
