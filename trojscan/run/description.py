"""`run.json`: the settings behind a run folder's features and verdicts."""

import json
from dataclasses import asdict, dataclass
from typing import Self

from trojscan.base import storage
from trojscan.base.errors import TrojscanError
from trojscan.base.settings import FORMAT_VERSION, Settings, check_format_version


@dataclass(frozen=True)
class RunDescription:
    settings: Settings
    versions: dict[str, int]
    detector: str | None  # `builtin`, a file in the run folder, or None to fit one where labels allow
    false_alarm_rate: float
    audit: str
    measured: bool = False  # whether every model has its row

    def save(self, run: str) -> None:
        storage.write_bytes(
            storage.join(run, "run.json"),
            json.dumps({"format_version": FORMAT_VERSION} | asdict(self), indent=1).encode(),
        )

    @classmethod
    def load(cls, run: str) -> Self:
        name = storage.redact(run)
        try:
            data = json.loads(storage.read_bytes(storage.join(run, "run.json")))
            check_format_version(data.pop("format_version"), name)
            settings = Settings(**data["settings"] | {"trusted_modules": tuple(data["settings"]["trusted_modules"])})
            description = cls(**data | {"settings": settings})
        except (FileNotFoundError, NotADirectoryError):
            raise TrojscanError(f"{name} is not a run folder: it has no run.json") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise TrojscanError(f"run.json in {name} is damaged; scan again to rewrite it") from None
        if not description.measured:
            raise TrojscanError(f"the scan into {name} has not finished; run it again to resume")
        return description
