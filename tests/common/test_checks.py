import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
import pytest

from fastweights.common.checks import (
    Amount,
    Decay,
    Positive,
    Share,
    Size,
    Within,
    check,
    check_fields,
    check_format,
)
from fastweights.common.errors import InputError


@pytest.mark.parametrize(
    ("kind", "good", "bad", "wanted"),
    [
        (Size, [1, np.int64(3), 10**400], [0, 1.0, True, "1", None], "a whole number from 1"),
        (Amount, [0, np.float32(2.5)], [-1e-9, math.inf, math.nan, False], "a number from 0"),
        (Positive, [1e-30], [0], "a number above 0"),
        (Share, [0, 1], [1.01], "a number from 0 to 1"),
        (Decay, [0, 0.99], [1], "a number from 0 and below 1"),
        (Annotated[int | None, Within(2)], [None, 2], [1], "a whole number from 2, or None"),
        (list[Size], [[], (1, 2), range(1, 3)], [[0], "", 1], "a list, each a whole number from 1"),
        (Literal["a", "b"], ["b"], ["c", ["a"], np.zeros(2)], "one of a, b"),
        ({"a": 1, "b": 2}, ["a"], [1], "one of a, b"),
        (bool, [False], [0], "True or False"),
        (Callable[[str], None] | None, [print], ["print"], "a function, or None"),
    ],
)
def test_a_value_is_held_to_its_annotation(kind, good, bad, wanted):
    for value in good:
        check(kind, x=value)
    for value in bad:
        with pytest.raises(InputError) as caught:
            check(kind, x=value)
        assert str(caught.value) == f"x is {value!r}; give {wanted}"


def test_a_dataclass_is_checked_under_the_names_that_its_user_knows():
    @dataclass
    class Settings:
        name: str
        steps: Size

    check_fields(Settings("a", 1))
    with pytest.raises(InputError, match="--steps is 0"):
        check_fields(Settings("a", 0), "--{}".format)


def test_only_a_later_format_is_refused():
    check_format(2, 2, "a.db")
    with pytest.raises(InputError, match=r"a\.db has a newer format than 2; upgrade"):
        check_format(3, 2, "a.db")
