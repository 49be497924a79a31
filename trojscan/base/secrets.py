"""Removes credentials from text on its way out: to a report, a table, a message or the log."""

import logging
import os
import re
from functools import lru_cache
from urllib.parse import quote

MASK = "***"
_SHORTEST_SECRET = 8  # shorter values are switches and counts, and would match ordinary words
_SECRET_NAME = re.compile(
    r"SECRET|TOKEN(?!IZER)|PASSW(OR)?D|PASSPHRASE|(ACCESS|API|ACCOUNT|PRIVATE)[ _-]?KEY|CONNECTION_STRING",
    re.IGNORECASE,
)
_PLACE_OF_A_SECRET = re.compile(r"[ _-](FILE|PATH|DIR)$", re.IGNORECASE)

_SAME_URL = r"(?:(?!://)[^\n])"
# A bucket has no port, so a colon after `s3://` always starts a secret.
_PORT = r"\d{1,5}(?:[/?#\s'\",)]|$)"
_USER = r"(?:(?:(?<=s3://)|(?<=s3a://)|(?<=gs://))[^\s/:]*:|(?<=://)[^\s/:\[]*:(?!" + _PORT + "))"
# A space may stand inside a query, so it runs on to the last `&name=` of its URL.
_QUERY_END = rf"\S*(?:{_SAME_URL}{{0,2000}}&[\w.%-]+=\S*)?(?<![.,;:)'\"])"
_SIGNING = r"x-(?:amz|goog)-[\w-]+|sig|signature|awsaccesskeyid|(?:\w+_)?(?:token|key|secret|password)"
# Each pattern's first group is cut. They may overlap, as where a password holds a `?` or a query an `@`.
_CUTS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"({_USER}(?=\S){_SAME_URL}*@)",
        r"://([^\s/]*@)",
        rf"://(?:(?!://)[^\n?])*+(\?[^\s=]*={_QUERY_END})",
        rf"https?://(?:(?!://)[^\s?])*+(\?{_QUERY_END})",
        rf"([?&](?:{_SIGNING})={_QUERY_END})",
        r"\bBearer( [\w.~+/=-]{16,})",
        r"\bhf_([a-z0-9]{30,})",
    )
]


def _names_a_secret(name: str) -> bool:
    """Whether a variable or a column of this name holds credentials."""
    return bool(_SECRET_NAME.search(name)) and not _PLACE_OF_A_SECRET.search(name)


@lru_cache(maxsize=1)
def _secret_variables(names: tuple[str, ...]) -> list[str]:
    return list(filter(_names_a_secret, names))


@lru_cache(maxsize=64)
def _spellings(value: str) -> set[str]:
    value = value.strip()
    escaped = (quote(value, safe, errors="replace") for safe in ("", "/"))
    return {value, *escaped} if len(value) >= _SHORTEST_SECRET else set()


def redact(text: str) -> str:
    """`text` without the user names, passwords and queries of its URLs, and the values of secret variables."""
    spans = [(*match.span(1), "") for pattern in _CUTS for match in pattern.finditer(text)]
    if len(text) >= _SHORTEST_SECRET:
        for variable in _secret_variables(tuple(os.environ)):
            for secret in _spellings(os.environ.get(variable, "")):
                if secret in text:
                    spans += [(*match.span(), MASK) for match in re.finditer(re.escape(secret), text)]
    kept, position = [], 0
    for start, end, replacement in sorted(spans, key=lambda span: (span[0], -span[1], span[2])):
        if start >= position:
            kept += [text[position:start], replacement]
        position = max(position, end)
    return "".join(kept) + text[position:]


def redact_field(name: str, value: str) -> str:
    """As `redact`, but a field with a name such as `password` is masked whole."""
    return MASK if len(value) >= _SHORTEST_SECRET and _names_a_secret(name) else redact(value)


class RedactingFilter(logging.Filter):
    """For a handler, since a logger's filters do not see the records of its children."""

    def filter(self, record: logging.LogRecord) -> bool:
        if record.exc_info:
            record.exc_text, record.exc_info = logging.Formatter().formatException(record.exc_info), None
        record.msg, record.args = redact(record.getMessage()), None
        record.exc_text = record.exc_text and redact(record.exc_text)
        return True
