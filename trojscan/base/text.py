"""Keeps strangers' text as text in spreadsheets, Markdown and terminals."""

import re

# Control characters move a terminal's cursor, and direction marks make one name read as another.
_INVISIBLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
# A spreadsheet that splits on another separator starts a new cell there.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@])")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def encodable(text: str) -> str:
    """File names and pickles can hold lone surrogates, which no output format takes."""
    return text.encode(errors="backslashreplace").decode()


def printable(text: str) -> str:
    return _INVISIBLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def spreadsheet_cell(text: str) -> str:
    return text if _NUMBER.fullmatch(text) else _FORMULA.sub(r"\1'", text)


def markdown_code(text: str) -> str:
    """A code span, in which links, mentions and HTML do nothing."""
    return "`" + printable(text).replace("`", "'").replace("<", "\u2039").replace("|", "\u00a6") + "`"
