"""The files that an ONNX graph names. The driver asks, so this reads the wire format and imports no library."""

import posixpath
from collections.abc import Iterator

from trojscan.base.errors import Cause, UnscannableError
from trojscan.loading import limits

_MAX_FIELDS = 5_000_000
# The fields of onnx.proto that lead to a tensor, by number.
_CHILDREN = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "tensor"},
    "function": {7: "node", 11: "attribute"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {13: "external_data"},
}
_FIXED_WIDTHS = {1: 8, 5: 4}


def is_onnx(content: bytes) -> bool:
    """Every writer begins with the IR version."""
    return content.startswith(b"\x08")


def name_in_folder(location: str) -> str:
    name = posixpath.normpath(location.replace("\\", "/"))
    if name.partition("/")[0] in ("", ".", "..") or ":" in name or not name.isprintable():
        raise UnscannableError(
            Cause.UNSAFE, f"The graph takes weights from {location[:200]!r}, outside its folder; that was not read."
        )
    return name


def external_files(content: bytes) -> list[str]:
    """Paths relative to the graph's folder. A damaged graph names none, and is refused when it is loaded."""
    names, visited = set(), 0
    pending = [("model", memoryview(content))]
    try:
        while pending:
            kind, message = pending.pop()
            entry = {}
            for number, payload in _fields(message):
                visited += 1
                limits.check("fields of a graph", visited, _MAX_FIELDS)
                if payload is None:
                    continue
                if kind == "external_data" and number in (1, 2):
                    entry[number] = str(payload, "utf-8")
                elif number in _CHILDREN.get(kind, ()):
                    pending.append((_CHILDREN[kind][number], payload))
            if entry.get(1) == "location":
                names.add(name_in_folder(entry.get(2, "")))
    except (IndexError, ValueError):
        return []
    return sorted(names)


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview | None]]:
    """Each field's number, and its bytes where it is a string or a message."""
    position = 0
    while position < len(message):
        key, position = _varint(message, position)
        number, wire_type = divmod(key, 8)
        payload = None
        if wire_type in _FIXED_WIDTHS:
            position += _FIXED_WIDTHS[wire_type]
        elif wire_type == 0:
            _, position = _varint(message, position)
        elif wire_type == 2:
            length, start = _varint(message, position)
            position = start + length
            payload = message[start:position]
        else:
            raise ValueError("an unknown wire type")
        yield number, payload


def _varint(message: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        byte = message[position + index]
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise ValueError("an endless number")
