"""What the layers have in common: switching writes off, describing their levels, and checking their inputs.

Every layer is called as `y, state = layer(x, state, mask, reset)`.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fastweights.common.checks import Size, check
from fastweights.ops.layout import checked_flags

Flags = Tensor | None  # a `mask` or a `reset`: booleans, `[batch, time]`


class Writer(nn.Module):
    """A module whose weights change as it reads, unless its `writes` is False."""

    writes: bool


class FastWeightLayer(Writer):
    """A `Writer` that is a whole layer.

    Such a layer learns well only from particular starting values, some of which are in its submodules.
    `_draw_parameters` yields each of those parameters with its value.
    """

    _description: str  # the settings that give a state its meaning

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws the parameters that this layer chooses. Other submodules reset themselves."""
        for parameter, value in self._draw_parameters():
            parameter.copy_(value)

    def _draw_parameters(self) -> Iterator[tuple[Tensor, Tensor]]:
        raise NotImplementedError

    def extra_repr(self) -> str:
        return self._description


def has_writes(module: nn.Module) -> bool:
    return any(isinstance(m, Writer) and m.writes for m in module.modules())


@contextmanager
def writes_disabled(module: nn.Module) -> Iterator[None]:
    """Inside the block, no memory in `module` writes or decays. Reads go on.

    `module` is a model, a memory, one level of a continuum, or anything that holds those. Any other module is
    refused, except for a whole model without a memory, which is its own control.
    """
    memories = [m for m in module.modules() if isinstance(m, Writer)]
    if not memories and not hasattr(module, "save_pretrained"):
        raise ValueError(
            f"this {type(module).__name__} holds no memory whose writes can be stopped; "
            "pass the model, a memory layer, or a level of a continuum"
        )
    wrap_checkpointing(module, with_same_writes)
    with _writes_set(dict.fromkeys(memories, False)):
        yield


def wrap_checkpointing(model: nn.Module, wrapper: Callable[..., Any]) -> None:
    """Each block that transformers checkpoints then calls `wrapper(checkpoint, forward, *inputs)`."""
    for block in model.modules():
        checkpoint = vars(block).get("_gradient_checkpointing_func")
        if checkpoint and getattr(checkpoint, "func", None) is not wrapper:
            vars(block)["_gradient_checkpointing_func"] = partial(wrapper, checkpoint)


def with_same_writes(checkpoint: Callable[..., Any], forward: Any, *inputs: Any, **options: Any) -> Any:
    """Runs a block again with the `writes` of its first run, as `writes_disabled` may have ended by then.

    transformers gives `forward` as a `partial` whose first argument is the block.
    """
    if not isinstance(forward, partial) or torch.compiler.is_compiling():  # A graph repeats itself.
        return checkpoint(forward, *inputs, **options)
    writes = {m: m.writes for m in forward.args[0].modules() if isinstance(m, Writer)}

    def run(*inputs: Any) -> Any:
        with _writes_set(writes):
            return forward(*inputs)

    return checkpoint(run, *inputs, **options)


@contextmanager
def _writes_set(writes: Mapping[Writer, bool]) -> Iterator[None]:
    """A continuum sets all its levels, so it must come before them, as it does in `modules()`."""
    before = {memory: memory.writes for memory in writes}
    try:
        for memory, value in writes.items():
            memory.writes = value
        yield
    finally:
        for memory, value in before.items():
            memory.writes = value


@dataclass(frozen=True)
class Level:
    """One memory of a nested system. A module or an optimizer lists its own in `memory_levels()`.

    Attributes:
        name: its place in the model or the optimizer.
        parameters: the numbers that it holds; for a memory in a model, those of one row.
        compresses: the stream that it learns from.
        objective: what an update improves.
        period: the tokens, or the optimizer steps, from one update to the next.
    """

    name: str
    parameters: int
    compresses: str
    objective: str
    period: int = 1
    unit: Literal["token", "step"] = "token"


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """A block that computes in its tensors' own types. It costs less where autocast is off."""
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()


def head_size_of(dim: int, heads: int) -> int:
    """Raises unless `heads` share `dim` out evenly."""
    check(Size, dim=dim, heads=heads)
    if dim % heads:
        raise ValueError(f"the width {dim} does not divide into {heads} heads; use a multiple of {heads}")
    return dim // heads


def checked_call(layer: Any, x: Tensor, state: Any, mask: Flags, reset: Flags) -> tuple[Flags, Flags]:
    """The `checked_flags` of a call. Raises unless `x` fits the layer, and `state` is None or fits both."""
    if x.ndim != 3 or x.shape[-1] != layer.dim:
        raise ValueError(f"the input must be [batch, time, {layer.dim}], got {list(x.shape)}")
    if state is not None:
        check_owner(state, layer._description)
        if (rows := state._rows()) != x.shape[0]:
            raise ValueError(f"the state has {rows} rows but the input has {len(x)}; use state.select(rows)")
    return checked_flags(x, mask, reset)


def check_owner(state: Any, description: str) -> None:
    """Raises unless `state` is from a layer with the settings that `description` lists."""
    if (maker := getattr(state, "_owner", type(state).__name__)) != description:
        raise ValueError(
            f"the state is from another model ({maker}), not this one ({description}); "
            "pass a state that this model returned, or None to start afresh"
        )
