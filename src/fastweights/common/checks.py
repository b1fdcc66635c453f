"""Checks of callers' arguments. Each error names the argument and says what it may be."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, get_args

from fastweights.common.errors import InputError


def check_choice(name: str, value: object, choices: object) -> None:
    """Raises unless `value` is among `choices`, which is a `Literal` type or a sequence of names."""
    allowed = choices if isinstance(choices, Sequence) else get_args(choices)
    if value not in allowed:
        raise InputError(f"{name} must be one of {', '.join(allowed)}; got {value!r:.40}")


def check_sizes(at_least: int = 1, /, **sizes: object) -> None:
    """Raises unless each of `sizes` is a whole number that is large enough."""
    for name, size in sizes.items():
        if not isinstance(size, int) or size < at_least:
            raise ValueError(f"{name} must be a whole number of at least {at_least}, got {size!r}")


def check_range(below: float, /, **values: Any) -> None:
    """Raises unless each of `values` is a number from 0 up to, but not including, `below`."""
    for name, value in values.items():
        if not (isinstance(value, Real) and 0 <= float(value) < below):
            wanted = "finite" if below == math.inf else f"below {below}"
            raise ValueError(f"{name} must be a number that is at least 0 and {wanted}, got {value!r}")


def check_flags(**values: Any) -> None:
    for name, value in values.items():
        if not isinstance(value, bool):
            raise ValueError(f"{name} must be True or False, got {value!r}")
