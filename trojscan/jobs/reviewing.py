"""`trojscan acknowledge`: accepts a model after review, or withdraws that."""

import getpass
from dataclasses import replace
from datetime import UTC, datetime

from trojscan.base import storage
from trojscan.base.errors import TrojscanError
from trojscan.base.secrets import redact
from trojscan.base.text import encodable, printable
from trojscan.jobs.options import Location
from trojscan.jobs.stored_runs import place_of, report
from trojscan.report import acknowledgements
from trojscan.report.acknowledgements import Acknowledgement
from trojscan.report.verdicts import blank_reviews
from trojscan.run.description import RunDescription
from trojscan.run.store import DamagedFileError, read_parquet


def _published(run: str) -> list[Acknowledgement]:
    """A review is of the verdicts that someone could read, so they are not worked out again."""
    RunDescription.load(run)
    try:
        return blank_reviews(read_parquet(storage.join(run, "verdicts.parquet")).to_pandas())
    except (FileNotFoundError, DamagedFileError, AttributeError):
        name = redact(run)
        raise TrojscanError(
            f"verdicts.parquet in {name} is missing or damaged; `trojscan report {name}` writes it again"
        ) from None


def _rewrite(run: str, file: str, kept: list[Acknowledgement]) -> None:
    acknowledgements.write_file(file, kept)
    acknowledgements.keep_given(run, kept)


def acknowledge(
    run: Location,
    model_id: str,
    note: str = "",
    by: str | None = None,
    until: str | None = None,
    file: Location | None = None,
) -> Acknowledgement:
    """Accept a flagged or unscanned model: in the run folder, or else in `file`, which then applies to this run."""
    last_day = None if until is None else acknowledgements.parse_day(until, "--until")
    if last_day and last_day < acknowledgements.today():
        raise TrojscanError(f"--until {last_day} has already passed")
    models = _published(run := storage.absolute(run))
    model = models[place_of([model.model_id for model in models], model_id)]
    if model.covers == "clear":
        raise TrojscanError(f"{model_id!r} is clear; only a flagged or unscanned model can be acknowledged")
    now = datetime.now(UTC).isoformat(timespec="seconds")
    review = replace(model, by=encodable(by or _user()), time=now, until=str(last_day or ""), note=encodable(note))
    if file is None:
        acknowledgements.store(run, review)
    else:
        earlier = acknowledgements.read_file(file) if storage.exists(file := storage.absolute(file)) else []
        _rewrite(run, file, [*(one for one in earlier if one.subject != review.subject), review])
    report(run)
    return review


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container may run under a number alone
        raise TrojscanError("this process has no user name; say who acknowledges with --by") from None


def revoke(run: Location, model_id: str, file: Location | None = None) -> None:
    """Withdraw every acknowledgement of a model or of its bytes, also after it has left the zoo."""
    models = _published(run := storage.absolute(run))
    hashes = {model.sha256 for model in models if model_id in (model.model_id, printable(model.model_id))} - {""}

    def concerns(review: Acknowledgement) -> bool:
        return model_id in (review.model_id, printable(review.model_id)) or review.sha256 in hashes

    listed = acknowledgements.given_to(run) if file is None else acknowledgements.read_file(storage.absolute(file))
    kept = [review for review in listed if not concerns(review)]
    stored = [location for location, review in acknowledgements.stored_in(run).items() if concerns(review)]
    if kept != listed and file is None:
        raise TrojscanError(f"{model_id!r} is acknowledged in a file of yours; name it with --acknowledgements")
    if kept == listed and not stored:
        raise TrojscanError(f"{model_id!r} has no acknowledgement to revoke")
    if file is not None and kept != listed:
        _rewrite(run, storage.absolute(file), kept)
    storage.remove(stored)
    report(run)
