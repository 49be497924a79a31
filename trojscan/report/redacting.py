"""The way out for all that a report says."""

from functools import cache
from typing import Any

import pandas as pd

from trojscan.base.secrets import redact_field

_OWN_WORDS = ("sha256", "verdict", "cause", "confirmation")  # columns that other outputs look things up by


def without_secrets[T](content: T) -> T:
    """For tables and JSON-like values, before anything is shortened or escaped: half a secret matches no pattern."""
    text = cache(redact_field)

    def cleaned(value: Any, name: str = "") -> Any:
        if isinstance(value, pd.DataFrame):
            table = value.copy()
            for column in table.select_dtypes("string").columns.difference(_OWN_WORDS):
                cells = {cell: text(column, cell) for cell in table[column].dropna().unique()}
                table[column] = table[column].map(cells).astype("string")
            return table.rename(columns=cleaned)
        if isinstance(value, dict):
            return {cleaned(key): cleaned(item, key) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [cleaned(item) for item in value]
        return text(name, value) if isinstance(value, str) else value

    return cleaned(content)
