"""Formatting of numbers and name lists for the HTML pages and the command line."""

import math
from collections.abc import Iterable
from typing import Any

MISSING_VALUE = "\N{EN DASH}"


def is_number(value: Any) -> bool:
    """Return True if `value` is an int or a float other than NaN."""
    return isinstance(value, int | float) and not math.isnan(value)


def format_number(value: Any, format_spec: str = ",.0f", scale: float = 1) -> str:
    """Format a value of a summary or a table.

    Args:
        value: A number, or a string that explains its absence, such as "too few impostors".
        format_spec: The specification for the built-in `format`.
        scale: The factor applied before formatting.

    Returns:
        The formatted number, the unchanged string, or `MISSING_VALUE` for None and NaN.
    """
    if is_number(value):
        return format(value * scale, format_spec)
    return value if isinstance(value, str) else MISSING_VALUE


def format_percent(value: Any, digits: int = 1) -> str:
    """Format a fraction as a percentage with `digits` decimals. Non-numbers are handled as in `format_number`."""
    return format_number(value, f".{digits}%")


def format_expected_count(count: float) -> str:
    """Format a fractional `count` as "about 5" or "under 1"."""
    return f"about {format_number(count)}" if count >= 1 else "under 1"


def format_one_in(rate: float) -> str:
    """Format a `rate` such as 0.001 as "1 in 1,000"."""
    return f"1 in {format_number(1 / rate)}"


def quote_name(name: str) -> str:
    """Quote a name from the config, so that one such as `test` does not read as a word of the sentence."""
    return f"'{name}'"


def join_names(names: Iterable[str], max_count: int | None = None) -> str:
    """Join `names` as "a, b and c". Two or more names beyond `max_count` are replaced by "N others"."""
    items = list(names)
    if max_count and len(items) > max_count + 1:
        items[max_count:] = [f"{len(items) - max_count} others"]
    return " and ".join([", ".join(items[:-1]), items[-1]] if len(items) > 1 else items)
