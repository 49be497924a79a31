"""Reviews that accept a finding or an unscanned model. They live in the run folder, or in a file of the user's."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from datetime import UTC, date, datetime
from typing import Any, Self

import yaml

from trojscan.base import storage
from trojscan.base.errors import Cause, TrojscanError, describe
from trojscan.base.secrets import redact
from trojscan.base.settings import FORMAT_VERSION, check_format_version, digest
from trojscan.zoo.documents import parse_yaml

log = logging.getLogger(__name__)
GIVEN = "given_acknowledgements.yaml"  # a run folder's copy of the user's file
MAX_FILE_BYTES = 16 << 20
_FOLDER = "acknowledged"
_COVERABLE = ("flagged", *(cause.value for cause in Cause))
_NOTHING = ("", "~", "null", "Null", "NULL")
_HEADING = "# Accepted findings. `trojscan acknowledge` rewrites this file without comments, so use `note`.\n"


def today() -> date:
    return datetime.now(UTC).date()


def parse_day(text: str, place: str) -> date:
    try:
        return datetime.fromisoformat(text).date()
    except ValueError:
        raise TrojscanError(f"{place} must be a date such as {today()}, not {text[:40]!r}") from None


@dataclass(frozen=True)
class Acknowledgement:
    """It follows the bytes. Only for a model whose bytes were never read does it follow the name."""

    model_id: str = ""
    sha256: str = ""
    covers: str = "flagged"  # or the cause of an unscanned model
    by: str = ""
    time: str = ""
    until: str = ""  # the last day on which it holds, in UTC
    note: str = ""

    @classmethod
    def from_data(cls, data: Any, place: str) -> Self:
        names = [field.name for field in fields(cls)]
        if not isinstance(data, dict) or not all(isinstance(value, str) for value in data.values()):
            raise TrojscanError(f"{place}: expected plain values named {', '.join(names)}")
        if unknown := data.keys() - set(names):
            raise TrojscanError(f"{place}: unknown field {min(unknown)[:40]!r}; the fields are {', '.join(names)}")
        stated = {name: value for name, value in data.items() if value.strip() not in _NOTHING or name == "model_id"}
        stated |= {name: stated[name].strip().lower() for name in ("sha256", "covers") if name in stated}
        if "until" in stated:
            stated["until"] = parse_day(stated["until"].strip(), f"{place}: until").isoformat()
        found = cls(**stated)
        if found.covers not in _COVERABLE:
            raise TrojscanError(f"{place}: covers must be one of {', '.join(_COVERABLE)}, not {found.covers[:40]!r}")
        named = found.model_id and not found.sha256 and found.covers != "flagged"
        if not named and not re.fullmatch("[0-9a-f]{64}", found.sha256):
            raise TrojscanError(f"{place}: sha256 must be the 64 digits of that column in verdicts.csv")
        return found

    @property
    def subject(self) -> tuple[str, str]:
        return self.sha256 or digest(self.model_id), self.covers

    @property
    def has_expired(self) -> bool:
        return bool(self.until) and self.until < today().isoformat()

    def stated(self) -> dict[str, str]:
        return {name: value for name, value in asdict(self).items() if value}

    def describe(self) -> str:
        parts = {"by": self.by, "on": self.time[:10], "until": self.until}
        text = " ".join(["Acknowledged", *(f"{word} {value}" for word, value in parts.items() if value)])
        return f"{text}: {self.note}" if self.note else text


def read_file(location: str) -> list[Acknowledgement]:
    name = redact(location)
    try:
        if len(content := storage.read_bytes(location, MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES >> 20} MB")
        document = parse_yaml(content.decode("utf-8-sig")) or {}
    except FileNotFoundError:
        raise TrojscanError(f"there is no file of acknowledgements at {name}; an empty one will do") from None
    except UnicodeError:
        raise TrojscanError(f"{name} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, yaml.YAMLError) as error:
        raise TrojscanError(f"{name} cannot be read ({describe(error)})") from None
    known = isinstance(document, dict) and document.keys() <= {"format_version", "acknowledged"}
    if not known or not isinstance(listed := document.get("acknowledged") or [], list):
        raise TrojscanError(f"{name} must hold a list named `acknowledged`, and nothing else but `format_version`")
    check_format_version(document.get("format_version", FORMAT_VERSION), name)
    return [Acknowledgement.from_data(data, f"{name}, entry {number}") for number, data in enumerate(listed, 1)]


def write_file(location: str, kept: Iterable[Acknowledgement]) -> None:
    document = {"format_version": FORMAT_VERSION, "acknowledged": [one.stated() for one in kept]}
    storage.write_bytes(location, (_HEADING + yaml.safe_dump(document, sort_keys=False, allow_unicode=True)).encode())


def keep_given(run: str, given: list[Acknowledgement] | None) -> None:
    """So that the report can be written again from the run folder alone."""
    if given is None:
        storage.remove([storage.join(run, GIVEN)])
    else:
        write_file(storage.join(run, GIVEN), given)


def given_to(run: str) -> list[Acknowledgement]:
    return read_file(copy) if storage.exists(copy := storage.join(run, GIVEN)) else []


def stored_in(run: str) -> dict[str, Acknowledgement]:
    """By location. A damaged one accepts nothing."""
    found = {}
    for name in storage.find(storage.join(run, _FOLDER)):
        location = storage.join(run, _FOLDER, name)
        try:
            data = json.loads(storage.read_bytes(location))
            if check_format_version(data.pop("format_version"), redact(location)) == 1:
                data["sha256"] = name.removesuffix(".json")
            found[location] = Acknowledgement.from_data(data, redact(location))
        except storage.StorageError:
            raise
        except (TrojscanError, ValueError, KeyError, TypeError, AttributeError):
            log.warning("%s is damaged, so it acknowledges nothing", redact(location))
    return found


def store(run: str, review: Acknowledgement) -> None:
    """A file each, so that two reviewers never overwrite each other."""
    name = "-".join(review.subject).removesuffix("-flagged")
    content = json.dumps({"format_version": FORMAT_VERSION} | review.stated())
    storage.write_bytes(storage.join(run, _FOLDER, f"{name}.json"), content.encode())


class Reviews:
    """All that apply to one run."""

    def __init__(self, run: str) -> None:
        self._by_subject: dict[tuple[str, str], list[Acknowledgement]] = defaultdict(list)
        self._by_name: dict[str, Acknowledgement] = {}
        for review in sorted([*stored_in(run).values(), *given_to(run)], key=lambda review: review.time):
            self._by_subject[review.subject].append(review)
            self._by_name[review.model_id] = review

    def of(self, model: Acknowledgement) -> tuple[bool, str | None]:
        """Whether the model that this would cover is accepted; and by whom, or why no longer."""
        if matching := self._by_subject.get(model.subject):
            if holding := [review for review in matching if not review.has_expired]:
                return True, holding[-1].describe()
            return False, f"Expired. {matching[-1].describe()}"
        if earlier := self._by_name.get(model.model_id):
            why = "the file has changed" if earlier.covers == model.covers else f"it covered {earlier.covers}"
            return False, f"Lapsed, since {why}. {earlier.describe()}"
        return False, None
