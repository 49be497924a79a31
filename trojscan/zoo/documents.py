"""JSON and YAML as a manifest needs them: numbers stay as written, and a repeated key is an error."""

import json
from collections.abc import Hashable
from typing import Any

import yaml

MAX_NESTING = 20
_LOADER: Any = getattr(yaml, "CBaseLoader", yaml.BaseLoader)  # keeps every scalar as text, so 007 stays 007


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} appears twice in one object")
        found[key] = value
    return found


def parse_json(text: str) -> Any:
    return json.loads(text, object_pairs_hook=_unique, parse_int=str, parse_float=str)


class _Loader(_LOADER):  # type: ignore[misc]
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        own: dict[Hashable, Any] = {}
        merged: dict[Hashable, Any] = {}
        for key_node, value_node in node.value:
            key, value, line = key_node.value, self.construct_object(value_node, deep), key_node.start_mark.line + 1
            if not isinstance(key, str):
                raise ValueError(f"line {line}: a key must be plain text")
            if key == "<<":
                for source in value if isinstance(value, list) else [value]:
                    if not isinstance(source, dict):
                        raise ValueError(f"line {line}: `<<` merges only blocks of named fields")
                    merged = source | merged
            elif key in own:
                raise ValueError(f"line {line}: the key {key!r} appears twice in one block; is a dash missing?")
            else:
                own[key] = value
        return merged | own


def parse_yaml(text: str) -> Any:
    depth = 0
    for event in yaml.parse(text, _LOADER):  # the C loader has no limit of its own, and would overflow the stack
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_NESTING:
            raise ValueError(f"it is nested more than {MAX_NESTING} deep")
    return yaml.load(text, _Loader)
