"""The settings that shape a reader's memory. A folder keeps them for life, as a replay needs the same ones.

This module needs no torch. `learning.new_settings` fits the defaults to a model.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Annotated, Any, Literal

from fastweights.common.checks import Amount, Count, Positive, Share, Size, Within, check, check_fields
from fastweights.common.errors import InputError
from fastweights.common.options import option, parse_lengths

Kind = Literal["slots", "mlps", "both"]

_LONGEST_PROBE = 100_000
FIXED = "Fixed when the memory is made"  # a heading of `read --help`
_fixed = partial(option, panel=FIXED)


@dataclass(frozen=True, kw_only=True)
class ReaderSettings:
    """`Reader.open` describes each.

    `layers` is empty if no MLP learns, and `slots` is 0 if there are none. A Titans or Hope model has
    neither, and is of the kind "mlps". If attention `slides`, the reader keeps its keys and values.
    """

    kind: Kind = _fixed(
        "slots",
        "The memory: slots, MLPs that learn, or both.",
        shown="slots, or both if a setting of the MLPs is given",
    )
    slots: Count = _fixed(65_536, "How many tokens the slots hold.")
    passages: bool = _fixed(True, "Keep a copy of each text, for `ask` and `chat` to quote from.")
    window: Annotated[int, Within(4)] = _fixed(
        512, "The most tokens that attention sees.", shown="512, or a converted model's own"
    )
    periods: Sequence[Annotated[int, Within(2)]] = _fixed(
        (256,), "The tokens in a chunk, after which the MLPs take a step.", parse=parse_lengths
    )
    rate: Amount = _fixed(0.0016, "The norm of an MLP's step divided by its weight's.")
    retention: Share = 0.998
    max_change: Positive = 0.02
    layers: Sequence[Count] = ()
    probe: str = field(repr=False)
    slides: bool = False

    def __post_init__(self) -> None:
        check_fields(self)
        if self.chunk_size >= self.window:
            raise InputError(f"the period must be from 2 to {self.window - 1}; change it or the window")
        if not 0 < len(self.probe.strip()) <= _LONGEST_PROBE:
            raise InputError(f"the probe must be text of 1 to {_LONGEST_PROBE:,} characters; give another")

    @property
    def chunk_size(self) -> int:
        return self.periods[0]

    def check_agrees(self, given: dict[str, Any]) -> None:
        """Raises if `given` asks for anything else than these settings."""
        for name, value in given.items():
            if value != (own := getattr(self, name)):
                raise InputError(
                    f"this memory was made with {name} {own!r:.60}, which cannot change; "
                    f"leave out {name}, or use a new folder"
                )


_LIMITS: dict[str, Any] = {"keep": Size, "probe_margin": Amount}
_KEYWORDS = [*(each.name for each in fields(ReaderSettings) if each.name != "slides"), "optimizer", *_LIMITS]


def split_settings(keywords: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of `Reader.open` that are not None: the fixed settings, and the limits of `Log`, checked."""
    import numpy as np  # Not above, as it would slow `read --help`.

    if unknown := keywords.keys() - _KEYWORDS:
        raise TypeError(f"a reader has no setting {min(unknown)!r}; choose from {', '.join(_KEYWORDS)}")
    # The log is JSON, so NumPy's numbers, tuples and ranges become plain numbers and lists.
    given = {name: x if isinstance(x, str) else np.array(x).tolist() for name, x in keywords.items()}
    given, limits = {name: x for name, x in given.items() if x is not None}, {}
    for name in given.keys() & _LIMITS:
        limits[name] = None if (limit := given.pop(name)) == math.inf else limit
        check(_LIMITS[name] | None, **{name: limits[name]})
    return given, limits


def migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """Today's settings from those in a log of version 1 to 3.

    Version 1 had no texts and no slots, and attention slid only from version 3. All three allowed several
    periods, and the optimizer "delta_momentum". Such a folder goes on with its first period and today's
    update. Its revisions need no change: a prediction uses only each block's ΔW, and the next step drops the
    rest, which is the optimizer's state and any step that still waited for a longer period to end.
    """
    settings = {"passages": False, "slots": 0} | stored
    del settings["optimizer"]
    kind = "mlps" if not settings["slots"] else "both" if settings["layers"] else "slots"
    return settings | {"kind": kind, "periods": stored["periods"][:1], "retention": stored["retention"][0]}


def used_removed_update(stored: dict[str, Any]) -> bool:
    """Whether the MLPs of a log with these settings learned in a way that can no longer be replayed."""
    is_removed = len(stored["periods"]) > 1 or stored.get("optimizer") == "delta_momentum"
    return is_removed and bool(stored["layers"])
