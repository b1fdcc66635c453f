"""The settings of Titans and of Hope. `config.py` has those that they share."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, get_args

from fastweights.common.checks import Count, Size, check
from fastweights.layers import NeuralMemory
from fastweights.layers.base import head_size_of
from fastweights.layers.continuum import Form, check_periods
from fastweights.layers.self_modifying import Depth
from fastweights.memories import MEMORIES
from fastweights.models.config import Config
from fastweights.ops.network import NamedObjective
from fastweights.ops.rules import DecayTo, RuleName

Variant = Literal["mac", "mag", "mal", "lmm", "window", "full"]
WITH_MEMORY = ("mac", "mag", "mal", "lmm")
HOPES = {"hope": "hope", "hope-attention": "attention"}  # Hope's variants, by their names in a pattern
BUILT_IN_MIXERS = (*get_args(Variant), *HOPES)
MIXER_NAME = r"\w[\w-]*"

# `NeuralMemory`, or usually a `functools.partial` of it, which fixes some of its arguments.
MakeMemory = Callable[..., NeuralMemory]
# The settings that reach a memory. Its argument has the same name, without "memory_".
_MEMORY_SIZES = ("memory_depth", "memory_expansion", "chunk_size", "convolution_size")
_MEMORY_SETTINGS = (
    *(*_MEMORY_SIZES, "memory_head_size", "memory_objective", "memory_rule", "memory_decay_to"),
    *("memory_momentum", "memory_decay", "memory_rate", "memory_writes"),
)


class TitansConfig(Config):
    """The architecture of a `TitansForCausalLM`. docs/models.md has the defaults and the common sizes.

    Args:
        variant: memory as a context ("mac"), as a gate ("mag"), as a layer ("mal") or alone ("lmm");
            or a control without memory, with "window" or "full" attention.
        layer_pattern: each block's mixer, repeated over the blocks, in place of `variant`, which becomes
            "hybrid". An entry is a variant, a variant with a shipped memory as in "lmm:gated-deltanet",
            "hope", "hope-attention", or a name in the model's `mixers`. A list, or text with commas.
        window_size: tokens that attention sees. For "mac" it is the segment, a multiple of `chunk_size`.
        memory_type: a name in `fastweights.memories.MEMORIES`, in place of Titans' own memory.
        chunk_size, convolution_size, memory_*: as in `NeuralMemory`. `memory_heads` defaults to attention's,
            `memory_starts_empty` is on where Titans' own memory can follow it, and the backend is not saved.
        error_memory_size: the key size of an `ErrorMemory` before the head, or None for none.
        continuum_gated: as in `HopeConfig`, for the blocks "hope" of a pattern.
        custom_memory, custom_mixers: describe the `memory` and `mixers` that the model was given. It cannot
            be built with others.
    """

    _family = "Titans"
    model_type = "fastweights_titans"

    variant: Literal[Variant, "hybrid"] = "mag"
    window_size: Size = 128
    persistent_tokens: Count = 4
    memory_heads: Size | None = None
    memory_head_size: Size | None = None
    memory_objective: NamedObjective = "squared_error"
    memory_rule: RuleName = "delta"
    memory_decay_to: DecayTo = "initial"
    memory_momentum: bool = True
    memory_decay: bool = True
    memory_starts_empty: bool | None = None
    custom_memory: dict[str, Any] | None = None
    memory_type: str | None = None
    layer_pattern: list[str] | str | None = None
    custom_mixers: dict[str, dict[str, Any]] | None = None

    def _pattern(self) -> list[tuple[str, str | None]]:
        """The blocks that repeat: each one's mixer, and its shipped memory if it names one."""
        entries = [self.variant] if self.layer_pattern is None else _entries(self.layer_pattern)
        return [(mixer, memory or None) for mixer, _, memory in (entry.partition(":") for entry in entries)]

    def _mixers(self) -> set[str]:
        return {mixer for mixer, _ in self._pattern()}

    def _has_default_memory(self) -> bool:
        """Whether any block takes the memory that `memory_type` or the model's `memory` chooses."""
        return any(mixer in WITH_MEMORY and memory is None for mixer, memory in self._pattern())

    def _memories(self, own: MakeMemory | None = None) -> dict[str, MakeMemory]:
        """What makes each of the blocks' memories, by name. `own` is the model's `memory`."""
        shipped = [memory or self.memory_type for mixer, memory in self._pattern() if mixer in WITH_MEMORY]
        memories: dict[str, MakeMemory] = {name: make for name, make in MEMORIES.items() if name in shipped}
        if None in shipped:
            memories["your memory" if own else "Titans' memory"] = own or NeuralMemory
        return memories

    def _memory_arguments(self, make: MakeMemory) -> dict[str, Any]:
        """The settings that `make` leaves open. A user's function may not know those that are None."""
        settings = {name.removeprefix("memory_"): getattr(self, name) for name in _MEMORY_SETTINGS}
        arguments = {name: x for name, x in settings.items() if x is not None and _is_open(make, name)}
        if self.memory_starts_empty and make not in MEMORIES.values():
            arguments["starts_empty"] = True
        return arguments

    def _hope(self, mixer: str) -> "HopeConfig":
        """For a block of Hope's: the settings that both families have, and Hope's defaults for its own."""
        shared = {name: getattr(self, name) for name in Config._settings()}
        own: dict[str, Any] = {"variant": HOPES[mixer]}
        return HopeConfig(**HopeConfig._in_use(shared, own) | own)

    def _state_is_bounded(self) -> bool:
        declared = [name for name, about in (self.custom_mixers or {}).items() if about["state_is_bounded"]]
        return self._mixers() <= {*WITH_MEMORY, "window", "hope", *declared}

    def _idle_settings(self, own: MakeMemory | None = None) -> dict[str, str]:
        """LMM still takes a window, and the controls a memory's sizes, so that one recipe serves all."""
        mixers, memories, idle = self._mixers(), self._memories(own), {}
        if mixers & {"full", *HOPES} and not mixers & {"mac", "mag", "mal", "window"}:
            idle["window_size"] = "no block's attention has a window"
        if not mixers & {*get_args(Variant)}:
            idle["persistent_tokens"] = "only Titans' own blocks have them"
        if "hope" not in mixers:
            idle["continuum_gated"] = 'no block is a "hope"'
        if not self._has_default_memory():
            idle["memory_type"] = f"no block would use {self.memory_type}"

        if memories:
            reason, taken = f"{' and '.join(memories)} would not follow it", set()
        else:
            reason, taken = "no block has a memory of Titans' family", {*_MEMORY_SIZES, "memory_writes"}
            idle["memory_heads"] = reason
        if "hope" in mixers:
            taken |= Config._settings().keys()
        for name in _MEMORY_SETTINGS:
            argument, value = name.removeprefix("memory_"), getattr(self, name)
            if name not in taken and not any(_follows(make, argument, value) for make in memories.values()):
                idle[name] = reason

        if not self.memory_decay:
            idle["memory_decay_to"] = "the memory does not decay"
        deep_and_wide = min(self.memory_depth, self.memory_expansion) > 1
        if not (deep_and_wide and self.memory_rule == "delta" and "Titans' memory" in memories):
            idle["memory_starts_empty"] = 'no block has Titans\' own deep and wide memory under "delta"'
        return idle

    def _check(self) -> None:
        super()._check()
        if self.memory_type is not None:
            check(MEMORIES, memory_type=self.memory_type)
        if self.memory_heads and not self.memory_head_size:
            head_size_of(self.hidden_size, self.memory_heads)
        if self.layer_pattern is not None:
            self._check_pattern()
            self.variant, self.layer_pattern = "hybrid", _entries(self.layer_pattern)
        elif self.variant == "hybrid":
            raise ValueError('the variant "hybrid" needs a layer_pattern; give one, as in "lmm,window"')
        if "mac" in self._mixers() and self.window_size % self.chunk_size:
            raise ValueError(
                f"mac's window_size {self.window_size} does not divide into chunks of {self.chunk_size}; "
                f"use a multiple of {self.chunk_size}"
            )

    def _check_pattern(self) -> None:
        if self.variant not in ("hybrid", TitansConfig.variant):
            raise ValueError(f"layer_pattern takes the place of variant {self.variant!r}; leave one out")
        if len(pattern := self._pattern()) > self.num_hidden_layers:
            raise ValueError(
                f"layer_pattern has {len(pattern)} entries, but the model has {self.num_hidden_layers} "
                "blocks; raise num_hidden_layers"
            )
        for mixer, memory in pattern:
            if memory is not None:
                check(WITH_MEMORY, **{f"in layer_pattern, the mixer before :{memory}": mixer})
                check(MEMORIES, **{f"in layer_pattern, the memory after {mixer}:": memory})
            if mixer in HOPES:
                self._hope(mixer)  # It checks itself.


def _entries(pattern: list[str] | str) -> list[str]:
    entries = [entry.strip() for entry in (pattern.split(",") if isinstance(pattern, str) else pattern)]
    if not entries or not all(re.fullmatch(f"{MIXER_NAME}(:{MIXER_NAME})?", entry) for entry in entries):
        raise ValueError(f"layer_pattern is {pattern!r}; list names, as in lmm:gated-deltanet,window")
    return entries


def _is_open(make: MakeMemory, argument: str) -> bool:
    """Whether `make` leaves this argument of `NeuralMemory` to the config, and has a use for it."""
    fixed = make.keywords if isinstance(make, partial) else {}
    if argument in ("depth", "expansion") and fixed.get("structure") is not None:
        return False
    if argument == "decay_to" and not getattr(fixed.get("rule"), "uses_decay", True):
        return False
    return argument not in fixed and not (argument == "expansion" and fixed.get("depth") == 1)


def _follows(make: MakeMemory, argument: str, value: Any) -> bool:
    return _is_open(make, argument) or (isinstance(make, partial) and make.keywords.get(argument) == value)


class HopeConfig(Config):
    """The architecture of a `HopeForCausalLM`. Its sizes and its error memory are as in `TitansConfig`.

    Args:
        variant: "hope" has self-modifying Titans before its continuum, and "attention" has full attention.
        intermediate_size: the hidden width of all levels together; three times `hidden_size` if None.
        continuum_periods, continuum_form: as in `ContinuumMemory`. The default periods are one, two and four
            times `chunk_size`, and `[]` puts an ordinary feed-forward network in the continuum's place.
        continuum_gated: True, the default where a block has both, lets the continuum learn from a token only
            as hard as the memory writes it. False is the paper's continuum, which learns from every token.
        self_modifying: False puts a `NeuralMemory` without momentum in the self-modifying memory's place.
        self_modifying_objective, chunk_size, projection_chunk_size, convolution_size, memory_*: as in
            `SelfModifyingMemory`. `memory_writes` and `memory_backend` cover the continuum too.
    """

    _family = "Hope"
    model_type = "fastweights_hope"

    variant: Literal["hope", "attention"] = "hope"
    continuum_periods: list[Size] | None = None
    continuum_form: Form = "sequential"
    self_modifying: bool = True
    projection_chunk_size: Size | None = None
    self_modifying_objective: NamedObjective = "dot_product"

    def _state_is_bounded(self) -> bool:
        return self.variant != "attention"

    def _idle_settings(self) -> dict[str, str]:
        idle: dict[str, str] = {}
        own = "projection_chunk_size", "self_modifying_objective"
        if self.variant == "attention":
            memory = "self_modifying", "memory_depth", "memory_expansion", "memory_rate", "continuum_gated"
            idle |= dict.fromkeys((*own, *memory), "attention stands in the memory's place")
        elif not self.self_modifying:
            idle |= dict.fromkeys(own, "the memory does not modify itself")
        if self.continuum_periods in ([], ()):
            idle |= dict.fromkeys(("continuum_form", "continuum_gated"), "there is no continuum")
        return idle

    def _check_each(self) -> None:
        if isinstance(text := self.continuum_periods, str):  # from `--set continuum_periods=16,64`
            raise ValueError(f"continuum_periods is {text!r}; give a list, such as [16, 64]")
        super()._check_each()

    def _default(self, name: str) -> Any:
        return self.chunk_size if name == "projection_chunk_size" else super()._default(name)

    def _check(self) -> None:
        super()._check()
        size, periods = self.chunk_size, self.continuum_periods
        self.projection_chunk_size = self.projection_chunk_size or size
        self.continuum_periods = [size, 2 * size, 4 * size] if periods is None else list(periods)
        if self.continuum_periods:
            check_periods("continuum_periods", self.continuum_periods, self.continuum_form)
        if self.variant == "hope" and self.self_modifying:
            check(Depth, **{"a self-modifying memory's depth": self.memory_depth})


def periods_within(length: int, chunk_size: int) -> list[int]:
    """The default periods, halved until the longest ends inside a training sample of `length` tokens.

    A level whose period never ends in training cannot learn its rate.
    """
    while chunk_size > 1 and 4 * chunk_size >= length:
        chunk_size //= 2
    return [chunk_size, 2 * chunk_size, 4 * chunk_size]
