"""The settings that shape a reader's memory, with their defaults and checks.

A folder keeps them for life, as replaying its texts needs the same ones. The two settings that can change are
`FolderPolicy`, in log.py.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any, Literal, Self

from transformers import PreTrainedModel

from fastweights.common.checks import check_choice, check_range, check_sizes
from fastweights.common.errors import InputError
from fastweights.layers.base import has_writes
from fastweights.layers.continuum import check_periods
from fastweights.models.base import CausalLM
from fastweights.pretrained.adapter import has_memory
from fastweights.pretrained.anatomy import chosen_blocks, learning_layers, position_limit, sliding_window
from fastweights.pretrained.slots.memory import PLAIN_PROSE, check_capacity, chunk_size

OptimizerName = Literal["whitened", "delta_momentum"]
Kind = Literal["slots", "mlps", "both"]

_WINDOW, _RETENTION, _SLOTS = 512, 0.998, 65_536
_MLP_SETTINGS = {"periods", "retention", "layers", "rate", "max_change", "optimizer"}
_LONGEST_PROBE = 100_000


@dataclass(frozen=True, kw_only=True)
class ReaderSettings:
    """`Reader.open` describes each. `periods[0]` is the size of a chunk, whatever the memory.

    `layers` is empty if no MLP learns, and `slots` is 0 if there are none. Titans and Hope have neither.
    If it `slides`, the reader keeps attention's keys and values, and computes each token once.
    """

    window: int
    periods: list[int]
    retention: list[float]
    layers: list[int]
    rate: float = 1.6e-3
    max_change: float = 0.02
    optimizer: OptimizerName = "whitened"
    probe: str = field(default=PLAIN_PROSE, repr=False)
    # Version 1 of the log lacks the fields from here on, so their defaults say what such a folder has.
    passages: bool = False
    slots: int = 0
    slides: bool = False  # from version 3

    @property
    def kind(self) -> Kind:
        return "mlps" if not self.slots else "both" if self.layers else "slots"

    @classmethod
    def choose(cls, model: PreTrainedModel, given: dict[str, Any]) -> Self:
        """`given`, checked and filled out with the defaults for `model`."""
        has_own_memory, limit = isinstance(model, CausalLM), position_limit(model) or math.inf
        if has_own_memory and (unused := sorted(given.keys() - {"periods", "probe", "passages"})):
            raise InputError(f"a Titans or Hope model writes by its own rule; leave out {', '.join(unused)}")
        if isinstance(model, CausalLM) and not (has_writes(model) and model.config._state_is_bounded()):
            raise InputError("this variant has no memory, or a cache that grows with the text; use another")
        kind = None if has_own_memory else _kind(given)
        slots = given.get("slots", _SLOTS) if kind in ("slots", "both") else 0
        window = given.get("window", sliding_window(model) or min(_WINDOW, limit))
        check_sizes(4, window=window)
        if window > limit:
            raise InputError(f"the model has only {limit} positions; lower the window")
        periods = given.get("periods", [chunk_size(window)])
        check_periods("periods", periods, "nested")
        if not 1 < periods[0] < window:
            raise InputError(f"the first period must be from 2 to {window - 1}; change it or the window")
        retention = given.get("retention", _RETENTION)
        retention = list(retention) if isinstance(retention, Sequence) else [retention] * len(periods)
        if len(retention) != len(periods) or not all(
            isinstance(r, Real) and 0 <= float(r) <= 1 for r in retention
        ):
            raise InputError(f"retention is {retention}; give a number from 0 to 1, or one for each period")
        layers = []
        if kind in ("mlps", "both"):
            count = len(learning_layers(model))
            layers = chosen_blocks(given.get("layers", range(count)), count)
            if len(layers) < len(periods):
                raise InputError("each level needs an MLP of its own; give fewer periods or more layers")
        chosen = dict(
            window=window, periods=list(periods), retention=list(map(float, retention)), layers=layers
        )
        chosen |= {
            name: float(x) for name in ("rate", "max_change") if isinstance(x := given.get(name), Real)
        }
        named: dict[str, Any] = {"passages": True} | given | chosen | {"slots": slots}
        named.pop("kind", None)  # It follows from the others.
        return cls(**named)

    def __post_init__(self) -> None:
        check_range(math.inf, rate=self.rate, max_change=self.max_change)
        check_choice("optimizer", self.optimizer, OptimizerName)
        if not isinstance(self.passages, bool):
            raise InputError(f"passages is {self.passages!r}; give True or False")
        if not self.max_change:
            raise InputError("max_change must be above 0; to write nothing, use score")
        if not isinstance(self.probe, str) or not 0 < len(self.probe.strip()) <= _LONGEST_PROBE:
            raise InputError(f"the probe must be text of 1 to {_LONGEST_PROBE:,} characters; give another")

    def check_all_apply(self, model: PreTrainedModel) -> None:
        """Raises if a new memory would ignore a setting, or switch off a part of `model` for it."""
        if isinstance(model, CausalLM) and len(self.periods) > 1:
            raise InputError(
                "a Titans or Hope model has its own levels; give one period, the size of a chunk"
            )
        if self.layers and has_memory(model) and sliding_window(model):
            raise InputError(
                "MLPs that learn would switch off the memories in this model's heads; leave out their "
                "settings, or use the base model"
            )

    def check_agrees(self, model: PreTrainedModel, given: dict[str, Any]) -> None:
        """Raises if `given` asks for anything else than these settings."""
        # The defaults and checks of other settings depend on these, so they are this memory's own.
        relied_on: dict[str, Any] = {"periods": self.periods}
        if not isinstance(model, CausalLM):
            if (kind := given.get("kind", self.kind)) != self.kind:
                check_choice("kind", kind, Kind)
                raise InputError(
                    f"this memory is of the kind {self.kind!r}, which cannot change; leave out kind, "
                    "or use a new folder"
                )
            of_mlps = relied_on | {"layers": self.layers} if self.layers else {}
            relied_on = of_mlps | {"window": self.window, "kind": self.kind}
        asked = self.choose(model, relied_on | given)
        for name in (each.name for each in fields(self) if each.name in given):
            if getattr(asked, name) != (own := getattr(self, name)):
                raise InputError(
                    f"this memory was made with {name} {own!r:.60}, which cannot change; "
                    f"leave out {name}, or use a new folder"
                )


def _kind(given: dict[str, Any]) -> Kind:
    """The kind that `given` names. By default there are slots, and MLPs too if it names their settings."""
    for_mlps, for_slots = sorted(given.keys() & _MLP_SETTINGS), sorted(given.keys() & {"slots"})
    kind = given.get("kind", "both" if for_mlps else "slots")
    check_choice("kind", kind, Kind)
    if kind == "slots" and isinstance(periods := given.get("periods"), Sequence) and len(periods) == 1:
        for_mlps.remove("periods")  # It is the size of a chunk, which slots have too.
    if unused := {"slots": for_mlps, "mlps": for_slots, "both": []}[kind]:
        raise InputError(
            f"a memory of the kind {kind!r} has no use for {', '.join(unused)}; leave that out, or make "
            "a new folder of the kind 'both'"
        )
    if for_slots:
        check_capacity(given["slots"], "the kind 'mlps'")
    return kind
