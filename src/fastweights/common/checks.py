"""The one way to check an argument or a setting: against an annotation, with an error that says what to give.

    check(Size, dim=dim, heads=heads)     arguments
    check_arguments(function, locals())   every argument of a function, against its own annotation
    check_fields(self)                    every field of a dataclass, against its own annotation

An annotation is bool, str, a number with its `Within`, a `Literal`, a sequence of one of those, or a union.
Of any other class only the type is checked. JSON from a file or a request is pydantic's job, but importing
that would add a tenth of a second to every command and to a layer's first call.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from fastweights.common.errors import InputError


@dataclass(frozen=True)
class Within:
    """The finite numbers from `least` to `most`. `above` and `below` leave out those two ends."""

    least: float = -math.inf
    most: float = math.inf
    above: bool = False
    below: bool = False

    def __contains__(self, x: float) -> bool:
        left_out = (self.above and x == self.least) or (self.below and x == self.most) or abs(x) == math.inf
        return self.least <= x <= self.most and not left_out

    def __str__(self) -> str:
        start = f" {'above' if self.above else 'from'} {self.least}" * (self.least > -math.inf)
        joint = "and below" if self.below else "and up to" if self.above else "to"
        return start + f" {joint} {self.most}" * (self.most < math.inf)


Size = Annotated[int, Within(1)]
Count = Annotated[int, Within(0)]
Amount = Annotated[float, Within(0)]
Positive = Annotated[float, Within(0, above=True)]
Share = Annotated[float, Within(0, 1)]
Decay = Annotated[float, Within(0, 1, below=True)]


def check(kind: Any, /, **values: object) -> None:
    """Raises `InputError` unless each of `values` fits `kind`: an annotation, or a collection of names."""
    fits, wanted = _rule(Literal[tuple(kind)] if isinstance(kind, Collection) else kind)
    for name, value in values.items():
        if not fits(value):
            raise InputError(f"{name} is {value!r:.60}; give {wanted}")


def check_fields(settings: Any, called: Callable[[str], str] = str) -> None:
    """Checks each field of a dataclass. `called` gives a field's name in an error, such as its flag."""
    owner: type = type(settings)
    hints = _hints(owner)
    for field in fields(settings):
        check(hints[field.name], **{called(field.name): getattr(settings, field.name)})


def check_arguments(function: Callable[..., Any], values: Mapping[str, object]) -> None:
    """Checks those of `values` that `function` takes."""
    for name, kind in _hints(function).items():
        if name in values:
            check(kind, **{name: values[name]})


def check_format(version: int, newest: int, what: str) -> None:
    """Refuses the stored thing `what` if a later release wrote it."""
    if version > newest:
        raise InputError(f"{what} has a newer format than {newest}; upgrade fastweights")


@cache
def _hints(owner: Any) -> dict[str, Any]:
    return get_type_hints(owner, include_extras=True)


@cache
def _rule(kind: Any, within: Within = Within()) -> tuple[Callable[[Any], bool], str]:
    """The test of a value, and the words for what passes it."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return _rule(parts[0], next((part for part in parts if isinstance(part, Within)), within))
    if origin in (Union, UnionType):
        tests, words = zip(*(_rule(part, within) for part in parts), strict=True)
        return lambda x: any(fits(x) for fits in tests), ", or ".join(words)
    if origin is Literal:
        return lambda x: isinstance(x, str | int) and x in parts, f"one of {', '.join(map(str, parts))}"
    if origin in (list, tuple, Sequence):
        fits, wanted = _rule(parts[0], within)
        return (
            lambda x: isinstance(x, Sequence) and not isinstance(x, str) and all(map(fits, x)),
            f"a list, each {wanted}",
        )
    if kind in (int, float):
        number: Any = Integral if kind is int else Real
        wanted = f"a {'whole ' * (kind is int)}number{within}"
        return lambda x: isinstance(x, number) and not isinstance(x, bool) and x in within, wanted
    kind = object if kind is Any else origin or kind
    named = {bool: "True or False", NoneType: "None", Callable: "a function"}
    return lambda x: isinstance(x, kind), named.get(kind, f"a {kind.__name__}")
