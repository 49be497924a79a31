"""Lists and fetches the files of `hf://` models. The hub is always asked, so a stale cached copy is never audited."""

import contextlib
import re
from collections.abc import Iterator

from trojscan.base import storage
from trojscan.base.errors import Cause, UnscannableError, describe
from trojscan.base.secrets import redact
from trojscan.base.storage import FileInfo
from trojscan.zoo.listing import HUB_PREFIX

_PINNED_FILE = re.compile(rf"{HUB_PREFIX}([^@]+)@([^/]+)/(.+)", re.DOTALL)
_SECONDS, _MOST_SECONDS = 30, 86_400


def limit_hub_timeout() -> None:
    """People set HF_HUB_ETAG_TIMEOUT to years to mean no limit, and that overflows the client's `poll`."""
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MOST_SECONDS)


def _refusal(uri: str, error: Exception) -> UnscannableError:
    from huggingface_hub import errors

    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        reason = f"{uri} is gated; accept its terms on the hub, and set HF_TOKEN to a token of that account."
        return UnscannableError(Cause.STORAGE, reason)
    if isinstance(error, errors.RevisionNotFoundError):
        return UnscannableError(Cause.MISSING, f"The hub has no such revision of {uri}; check the part after the @.")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status == 404:
        reason = f"The hub shows no model {uri}; check the name, and if it is private, set HF_TOKEN."
        return UnscannableError(Cause.MISSING, reason)
    if status in (401, 403):
        return UnscannableError(Cause.STORAGE, f"The hub denies access to {uri} ({status}); check HF_TOKEN.")
    return UnscannableError(
        Cause.STORAGE,
        redact(
            f"The hub cannot be reached for {uri} ({describe(error.__cause__ or error)}); the next run tries again. "
            "To scan a copy that was downloaded earlier, give its folder as `uri`."
        ),
    )


@contextlib.contextmanager
def _asking(uri: str) -> Iterator[None]:
    try:
        limit_hub_timeout()
        yield
    except ModuleNotFoundError:
        raise UnscannableError(
            Cause.MISSING, f"Fetching {uri} needs an extra; run `pip install 'trojscan[huggingface]'`."
        ) from None
    except Exception as error:  # the client has many errors of its own
        raise _refusal(uri, error) from None


def find(uri: str) -> tuple[str, dict[str, FileInfo]]:
    """The model pinned to the commit that its revision names now, and its files."""
    repository, _, revision = uri.removeprefix(HUB_PREFIX).partition("@")
    with _asking(uri):
        from huggingface_hub import model_info

        found = model_info(repository, revision=revision or None, files_metadata=True, timeout=_SECONDS)
    listing = {file.rfilename: FileInfo(file.size or 0, found.sha or "") for file in found.siblings or []}
    return f"{HUB_PREFIX}{repository}@{found.sha}", listing


def info(location: str) -> FileInfo:
    ((repository, commit, name),) = _PINNED_FILE.findall(location)
    if not (details := find(f"{HUB_PREFIX}{repository}@{commit}")[1].get(name)):
        raise FileNotFoundError(location)
    return details


def read_bytes(location: str) -> bytes:
    """A file of a pinned model. Its bytes never change, so the client's cache may serve them."""
    ((repository, commit, name),) = _PINNED_FILE.findall(location)
    with _asking(f"{HUB_PREFIX}{repository}"):
        from huggingface_hub import hf_hub_download

        path = hf_hub_download(repository, name, revision=commit)
    return storage.read_bytes(path)
