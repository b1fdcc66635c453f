"""The contract that every memory keeps, as a test that you can run on your own."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastweights.layers import NeuralMemory, writes_disabled
from fastweights.layers.base import Flags
from fastweights.ops import Rule

__all__ = ["check_memory"]

_DIM, _HEADS, _CHUNK, _ROWS = 16, 2, 8, 3
_TOLERANCE = 1e-7
# Over a stream, outputs and weights may grow to this many times their size in its first chunks.
_GROWTH = 1e4


def check_memory(memory: nn.Module | Rule | Callable[..., nn.Module], *, long: int = 2048) -> None:
    """Raises `AssertionError`, naming the check, unless `memory` keeps the contract of a memory layer.

        writes       writing changes the output, every gate is used, and every gradient is finite, also at
                     the initial parameters and after padding
        causality    no output depends on a later token, or on another row
        backends     the default backend gives the reference's outputs, weights and gradients
        splits       any split of a stream into calls gives the result of one call
        padding      padding, even NaN, changes nothing
        documents    a document after a reset is read as if alone
        stability    on one repeated token, two alternating ones and noise, nothing overflows or explodes,
                     with the write gate as drawn and wide open

    All but the last run in float64, with the parameters moved off their initial values. It takes a few
    seconds, and changes neither `memory` nor torch's random state.

    Args:
        memory: a layer; or a rule, for the built-in network; or what makes a layer from `NeuralMemory`'s
            arguments, such as a `functools.partial` of it. Or what makes a mixer from `(dim, heads)`, which
            gets the checks of causality, splits, padding and documents.
        long: the tokens in each stream of the stability check.
    """
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        drawn = _layer(memory).cpu().float()
        layer = copy.deepcopy(drawn).double().requires_grad_()
        for parameter in layer.parameters():
            parameter.data *= 1 + 0.2 * torch.randn_like(parameter)
            parameter.data += 0.01 * torch.randn_like(parameter)
        x = torch.randn(_ROWS, 3 * _chunk(layer) + 3, getattr(layer, "dim", _DIM), dtype=torch.float64)
        checks = {"causality": _causality, "splits": _splits, "padding": _padding, "documents": _documents}
        if isinstance(drawn, NeuralMemory):
            first: Any = {"writes": partial(_writes, drawn), "causality": _causality, "backends": _backends}
            checks = first | checks | {"stability": lambda *_: _stability(drawn, long)}
        for name, check in checks.items():
            try:
                check(layer, x)
            except AssertionError as error:
                raise AssertionError(f"the memory fails the check of {name}: {error}") from None


def _layer(memory: Any) -> nn.Module:
    if isinstance(memory, Rule) or (isinstance(memory, type) and issubclass(memory, Rule)):
        memory = partial(NeuralMemory, rule=memory)  # type: ignore[arg-type]
    if isinstance(memory, NeuralMemory):
        return copy.deepcopy(memory)
    if callable(memory) and not isinstance(memory, nn.Module):
        bound = getattr(memory, "keywords", {})
        sizes = [size for name, size in {"dim": _DIM, "heads": _HEADS}.items() if name not in bound]
        by_name = {"dim": _DIM, "heads": _HEADS, "chunk_size": _CHUNK} | bound
        for arguments, keywords in ((), by_name), (sizes, {"chunk_size": _CHUNK} | bound), (sizes, {}):
            try:
                inspect.signature(memory).bind(*arguments, **keywords)
            except TypeError:
                continue
            return memory(*arguments, **keywords)
    raise TypeError(
        "memory must be a NeuralMemory, a Rule, or what makes a layer from (dim, heads), such as "
        f"partial(NeuralMemory, structure=...); got {memory!r:.60}"
    )


def _chunk(layer: nn.Module) -> int:
    return getattr(layer, "chunk_size", _CHUNK)


def _run(layer: nn.Module, x: Tensor, state: Any = None, mask: Flags = None, reset: Flags = None) -> Any:
    """A mixer's arguments need have no defaults."""
    return layer(x, state, mask, reset)


def _require(condition: Tensor | bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _same(what: str, ours: Tensor, theirs: Tensor) -> None:
    error = ((ours - theirs).abs().max() / (1 + theirs.abs().max())).item()
    _require(error <= _TOLERANCE, f"{what} differ by {error:.2g}")


def _flags(x: Tensor) -> tuple[Tensor, Tensor]:
    """A mask with gaps, and a reset within the second chunk of each row but the first."""
    mask, reset = torch.rand(x.shape[:2]) < 0.8, torch.zeros(x.shape[:2], dtype=torch.bool)
    reset[1:, x.shape[1] // 2] = mask[1:, x.shape[1] // 2] = True
    return mask, reset


def _results(layer: NeuralMemory, x: Tensor, *flags: Tensor) -> dict[str, Tensor]:
    """The outputs, the last weights and every gradient, by name."""
    inputs = {"the input": x.clone().requires_grad_(), **dict(layer.named_parameters())}
    y, state = layer(inputs["the input"], None, *flags)
    weights = torch.cat([w.flatten() for w in state.memory.weights])
    loss = y.sin().sum() + weights.sin().sum()
    gradients = torch.autograd.grad(loss, list(inputs.values()), materialize_grads=True)
    named = {f"the gradients of {name}": g for name, g in zip(inputs, gradients, strict=True)}
    return {"the outputs": y.detach(), "the weights": weights.detach(), **named}


def _writes(drawn: NeuralMemory, layer: NeuralMemory, x: Tensor) -> None:
    results, padded = _results(layer, x), (torch.arange(x.shape[1]) > layer.chunk_size).expand(len(x), -1)
    at_first = _results(copy.deepcopy(drawn).requires_grad_(), x.float(), padded)
    for name, result in (*results.items(), *at_first.items()):
        hint = "A rule meets gradients of zero, so put eps inside any square root"
        _require(result.isfinite().all(), f"{name} are not finite. {hint}")
    with writes_disabled(layer):
        change = (layer(x)[0] - results["the outputs"]).abs().max()
    _require(change > _TOLERANCE, "its outputs are the same with writes off")
    for gate, switch in {"momentum": "uses_momentum", "forgetting": "uses_decay"}.items():
        gradient = results.get(f"the gradients of gates.{gate}.bias")
        _require(gradient is None or gradient.any(), f"its {gate} gate does nothing; set {switch} = False")


def _backends(layer: NeuralMemory, x: Tensor) -> None:
    reference = copy.deepcopy(layer)
    reference.backend = "reference"
    for flags in (), _flags(x):
        ours, theirs = _results(layer, x, *flags), _results(reference, x, *flags)
        for name, result in ours.items():
            _same(name, result, theirs[name])


@torch.no_grad()
def _splits(layer: nn.Module, x: Tensor) -> None:
    whole, size = _run(layer, x)[0], _chunk(layer)
    for cuts in [size], [1, 2, size + 1, 2 * size + 2], [max(1, 2 * size - 1), 2 * size, 2 * size + 1]:
        state, pieces = None, []
        for piece in x.tensor_split(sorted(set(cuts)), 1):
            y, state = _run(layer, piece, state)
            pieces.append(y)
        _same(f"one call and calls cut at {cuts}", torch.cat(pieces, 1), whole)


@torch.no_grad()
def _padding(layer: nn.Module, x: Tensor) -> None:
    mask, is_memory = _flags(x)[0], isinstance(layer, NeuralMemory)
    y = _run(layer, x.where(mask[..., None], torch.nan if is_memory else 0.0), mask=mask)[0]
    _require(not is_memory or (y[~mask] == 0).all(), "the output at padding is not zero")
    for row, real in enumerate(mask):
        _same("a padded row and that row alone", y[row, real], _run(layer, x[row, real][None])[0][0])


@torch.no_grad()
def _documents(layer: nn.Module, x: Tensor) -> None:
    reset, start = _flags(x)[1], x.shape[1] // 2
    packed = _run(layer, x, reset=reset)[0]
    _same("a packed document and that document alone", packed[1:, start:], _run(layer, x[1:, start:])[0])


@torch.no_grad()
def _causality(layer: nn.Module, x: Tensor) -> None:
    y, others = _run(layer, x)[0], torch.cat([x[:1], torch.randn_like(x[1:])])
    for cut in 1, _chunk(layer) + 1, 2 * _chunk(layer):
        changed = _run(layer, torch.cat([x[:, :cut], torch.randn_like(x[:, cut:])], 1))[0]
        _same(f"the outputs before token {cut}, when later ones change,", changed[:, :cut], y[:, :cut])
    hint = "reduce over dim=(-2, -1) with keepdim=True in a rule"
    _same(f"a row's outputs, when other rows change ({hint}),", _run(layer, others)[0][0], y[0])


@torch.no_grad()
def _stability(layer: NeuralMemory, long: int) -> None:
    noise = torch.randn(max(long, 2), layer.dim)
    streams = {
        "a repeated token": noise[:1].expand_as(noise),
        "two alternating tokens": noise[torch.arange(len(noise)) % 2],
        "noise": noise,
    }
    x, gates = torch.stack(list(streams.values())), layer.gates
    for gate in "as drawn", "wide open":
        if gate == "wide open":
            gates.get_parameter("strength.bias").fill_(20)
        early, late = (_sizes(layer, stream) for stream in (x[:, : 2 * layer.chunk_size], x))
        for name, first, last in zip(streams, early.tolist(), late.tolist(), strict=True):
            _require(
                last <= _GROWTH * max(first, 1),
                f"on {name}, with the write gate {gate}, its largest weight or output goes from {first:.2g} "
                f"to {last:.2g}; lower the layer's rate or the rule's max_lr",
            )


def _sizes(layer: NeuralMemory, x: Tensor) -> Tensor:
    y, state = layer(x)
    return torch.cat([each.flatten(1) for each in (y, *state.memory.weights)], 1).abs().amax(1)
