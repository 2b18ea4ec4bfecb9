"""Checks of the values that TAIDL's calls take."""

import operator
from collections.abc import Iterable
from typing import Any

from sessile._error import Error

Expression = str | int


def whole_number(value: Any, what: str) -> int:
    try:
        number = int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError):
        raise Error(f"{what} must be an integer, but is {value!r}") from None
    if not -(2**63) <= number < 2**63:
        raise Error(f"{what} must fit in 64 bits, but is {number}")
    return number


def listed(values: Any, what: str) -> list[Any]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise Error(f"{what} must be a list, but is {values!r}")
    return list(values)
