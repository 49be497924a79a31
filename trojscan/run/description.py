"""`run.json`: the settings behind a run folder's features and verdicts."""

import json
from dataclasses import asdict, dataclass, field
from typing import Self

from trojscan.base import storage
from trojscan.base.errors import TrojscanError
from trojscan.base.secrets import redact
from trojscan.base.settings import FORMAT_VERSION, Settings, check_format_version
from trojscan.run.status import read_status

DEFAULT_FAIL_ON = "flagged,unsafe,unscanned"
_FILE = "run.json"
_WRITTEN_BY_A_SCAN = frozenset(
    "run.json report.html summary.md summary.json verdicts.csv verdicts.parquet verdicts.sarif detector.json "
    "given_detector.json given_acknowledgements.yaml features evidence audits".split()
)


@dataclass(frozen=True)
class RunDescription:
    settings: Settings
    detector: str | None  # `builtin`, a file in the run folder, or None to fit one where labels allow
    false_alarm_rate: float
    audit: str
    measured: bool = False  # whether every model has its row
    models: int | None = None
    excluded: int = 0  # files that `--exclude` left out
    other_files: int = 0  # files of a scanned folder that are not models
    fail_on: list[str] = field(default_factory=lambda: DEFAULT_FAIL_ON.split(","))
    # What lists the zoo again, less any secrets.
    zoo: str | None = None
    defaults: dict[str, str] = field(default_factory=dict)
    exclude: list[str] = field(default_factory=list)

    def save(self, run: str) -> None:
        content = json.dumps({"format_version": FORMAT_VERSION} | asdict(self), indent=1)
        storage.write_bytes(storage.join(run, _FILE), content.encode())

    @classmethod
    def load(cls, run: str) -> Self:
        name = redact(run)
        try:
            data = json.loads(storage.read_bytes(storage.join(run, _FILE)))
            if check_format_version(data.pop("format_version"), name) == 1:
                data["settings"] |= {"versions": data.pop("versions"), "siblings": 0}
            settings = Settings(**data["settings"] | {"trusted_modules": tuple(data["settings"]["trusted_modules"])})
            description = cls(**data | {"settings": settings})
        except FileNotFoundError:
            raise TrojscanError(f"{name} is not a run folder: it has no run.json") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise TrojscanError(f"run.json in {name} is damaged; scan again to rewrite it") from None
        if not description.measured:
            raise TrojscanError(f"the scan into {name} has not finished; run it again to resume")
        return description


def _is_a_run(run: str) -> bool:
    try:
        described = json.loads(storage.read_bytes(storage.join(run, _FILE)))
    except (FileNotFoundError, ValueError):
        described = None
    if isinstance(described, dict) and described.keys() >= {"format_version", "settings", "audit"}:
        check_format_version(described["format_version"], redact(run))
        return True
    return "owner" in (read_status(run) or {})


def refuse_foreign_folder(run: str) -> None:
    """A scan must not overwrite files that no scan wrote."""
    if not _is_a_run(run):
        held = {path.partition("/")[0] for path in storage.find(run, depth=2)}
        if taken := sorted(held & _WRITTEN_BY_A_SCAN):
            raise TrojscanError(
                f"{redact(run)} is not a run folder, and a scan would overwrite its {', '.join(taken)}; "
                "choose another --out"
            )
