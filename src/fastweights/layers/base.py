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

    Example:
        >>> layer, x = fw.NeuralMemory(dim=32, heads=2), torch.randn(1, 10, 32)
        >>> with fw.writes_disabled(layer):
        ...     _, state = layer(x)
        >>> torch.equal(state.memory.weights[0][0], layer.initial_weights[0])
        True
    """
    memories = [m for m in module.modules() if isinstance(m, Writer)]
    if not memories and not hasattr(module, "save_pretrained"):
        raise ValueError(
            f"this {type(module).__name__} holds no memory whose writes can be stopped; "
            "pass the model, a memory layer, or a level of a continuum"
        )
    repeat_writes_in_backward(module)
    with _writes_set(dict.fromkeys(memories, False)):
        yield


def repeat_writes_in_backward(model: nn.Module) -> None:
    """Makes each block that transformers checkpoints run again with the `writes` of its first run.

    The backward pass may come after `writes_disabled` has ended.
    """
    for block in model.modules():
        checkpoint = vars(block).get("_gradient_checkpointing_func")
        if checkpoint and getattr(checkpoint, "func", None) is not _with_same_writes:
            vars(block)["_gradient_checkpointing_func"] = partial(_with_same_writes, checkpoint)


def _with_same_writes(checkpoint: Callable[..., Any], forward: Any, *inputs: Any, **options: Any) -> Any:
    """transformers gives `forward` as a `partial` whose first argument is the block."""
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
    period: int
    unit: Literal["token", "step"]


PlainBackend = Literal["auto", "chunked", "reference"]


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


def check_input(x: Tensor, dim: int) -> None:
    if x.ndim != 3 or x.shape[-1] != dim:
        raise ValueError(f"the input must be [batch, time, {dim}], got {list(x.shape)}")


def check_state(state: Any, owner: str, rows: int) -> None:
    """Raises unless `state` has `rows` rows, and is from a layer with the settings that `owner` lists."""
    if getattr(state, "_owner", None) != owner:
        maker = getattr(state, "_owner", type(state).__name__)
        raise ValueError(
            f"the state is from another model ({maker}), not this one ({owner}); "
            "pass a state that this model returned, or None to start afresh"
        )
    if state._rows() != rows:
        raise ValueError(
            f"the state has {state._rows()} rows but the input has {rows}; choose rows with state.select"
        )
