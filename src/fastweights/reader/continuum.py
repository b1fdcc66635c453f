"""A pretrained model's MLPs as a continuum memory: section 7.3 of Nested Learning."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fastweights.common.errors import InputError
from fastweights.ops.continuum import step
from fastweights.optim import DeltaMomentum
from fastweights.pretrained.anatomy import has_recurrent_layers, learning_layers, sizes
from fastweights.reader.memory import ReaderState, Tensors, repeats_itself, token_losses
from fastweights.reader.settings import ReaderSettings

# A change is small beside its base weight, and is never added to it, so it needs few digits.
_STORED = torch.bfloat16
# A chunk with a lower loss, in nats a token, writes and decays in proportion.
_FULL_SURPRISE = 1.0


@dataclass(frozen=True)
class _Site:
    """A linear layer, which computes x W + x ΔW. The memory holds ΔW, `[in, out]`, as `name.change`."""

    name: str
    shape: tuple[int, int]
    norm: float  # of W
    period: int
    retention: float


class MlpMemory:
    """A `Memory` on `model`, which must be the reader's own view: it gets hooks."""

    def __init__(self, model: PreTrainedModel, settings: ReaderSettings) -> None:
        accepted = inspect.signature(model.forward).parameters
        name = next((name for name in ("cache", "past_key_values") if name in accepted), None)
        if name is None or not getattr(model, "_supports_default_dynamic_cache", bool)():
            raise InputError(
                f"a {model.config.model_type} model has no cache of keys and values; use one like Llama"
            )
        self.chunk_size = settings.periods[0]
        self._model, self._settings, self._cache_name = model, settings, name
        self._trims_logits = "logits_to_keep" in accepted
        self._recurrent = has_recurrent_layers(model)
        self._changes: Tensors = {}
        self._taps: dict[str, tuple[Tensor, Tensor]] = {}
        self._sites = []
        linears = learning_layers(model)
        levels = cycle(zip(settings.periods, settings.retention, strict=True))
        for block, level in zip(reversed(settings.layers), levels, strict=False):
            linear: Any = linears[block]
            if not linear.weight.is_floating_point():
                raise InputError("a reader cannot write to quantized MLPs; load the model in floating point")
            norm = linear.weight.cpu().double().norm().item()  # Apple's GPUs have no float64.
            self._sites.append(_Site(str(block), sizes(linear), norm, *level))
            linear.register_forward_hook(partial(self._add_change, str(block)))

    def predict(self, learned: Tensors, inputs: Tensor, keep: int, cache: Any = None) -> tuple[Tensor, Any]:
        with self._using(learned):
            return self._call(inputs, keep, cache)

    def finish_chunk(self, state: ReaderState, write: bool) -> tuple[Tensor, ReaderState]:
        size, learned, tokens = self.chunk_size, state.learned, state.tokens
        with self._using(learned):
            with torch.set_grad_enabled(write):
                losses = token_losses(self._chunk_logits(tokens[:-1]), tokens)
                total = losses.sum()
            if write:
                learned = self._written(learned, total, state.count, first=len(tokens) == size + 1)
        if len(tokens) > (room := self._settings.window - size + 1):
            # Some models lean on their start token, so it stays.
            tokens = torch.cat([tokens[:1], tokens[1 - room :]])
        return losses.detach(), ReaderState(learned, tokens, state.count)

    def change(self, before: Tensors, after: Tensors) -> float:
        squares = 0.0
        for site in self._sites:
            if (name := f"{site.name}.change") in after:
                squares += (after[name].float() - before.get(name, 0)).norm().item() ** 2
        return (squares / sum(site.norm**2 for site in self._sites)) ** 0.5

    def _chunk_logits(self, inputs: Tensor) -> Tensor:
        """`[chunk, vocabulary]`, for the chunk that ends `inputs`."""
        size, cache = self.chunk_size, None
        # The gradient stops at the chunk's start. Through the window, it costs more and gains nothing.
        # But a cache overwrites a recurrent state in place, which a backward pass cannot go through.
        if len(inputs) > size and not self._recurrent:
            with torch.no_grad():
                cache, inputs = self._call(inputs[:-size], 1, None)[1], inputs[-size:]
        with nullcontext() if repeats_itself(self._model.device) else plain_attention(self._model):
            return self._call(inputs, size, cache)[0]

    def _written(self, learned: Tensors, loss: Tensor, count: int, first: bool) -> Tensors:
        inputs, outputs = zip(*(self._taps[site.name] for site in self._sites), strict=True)
        strength = min(1.0, loss.item() / self.chunk_size / _FULL_SURPRISE)
        # Attention rests on the first position, whose activations are a thousand times the others'.
        kept = self.chunk_size - int(first)
        written: Tensors = {}
        for site, x, errors in zip(self._sites, inputs, torch.autograd.grad(loss, outputs), strict=True):
            prefix = f"{site.name}."
            held = {name.removeprefix(prefix): t for name, t in learned.items() if name.startswith(prefix)}
            # A device_map may spread the blocks over several GPUs. The memory stays on the first.
            x, errors = (
                rows.flatten(0, -2)[-kept:].to(self._model.device, torch.float32) for rows in (x, errors)
            )
            held = self._step(site, held, x, errors, strength, period_ends=not count % site.period)
            written |= {prefix + name: t.contiguous() for name, t in held.items()}
        return written

    def _step(
        self, site: _Site, held: Tensors, x: Tensor, errors: Tensor, strength: float, period_ends: bool
    ) -> Tensors:
        zero = x.new_zeros(()).expand(site.shape)
        change, pending = held.pop("change", zero), held.pop("pending", zero)
        if self._settings.optimizer == "whitened":
            direction = whitened(x, errors)
        else:
            direction, held = delta_momentum(x, errors, held)
        size = strength * self._settings.rate * site.norm
        pending = pending + direction * (size / direction.norm().clamp(min=1e-30))
        if not period_ends:
            return held | {"change": change.to(_STORED), "pending": pending.to(_STORED)}
        retention = x.new_tensor(site.retention**strength)
        limit = self._settings.max_change * site.norm / site.shape[1] ** 0.5
        (moved,) = step((change.float()[None],), (pending[None],), (zero[None],), retention, limit)
        return held | {"change": moved[0].to(_STORED)}

    @contextmanager
    def _using(self, learned: Tensors) -> Iterator[None]:
        self._changes = learned
        try:
            yield
        finally:
            self._changes, self._taps = {}, {}

    def _call(self, ids: Tensor, keep: int, cache: Any) -> tuple[Tensor, Any]:
        options = {self._cache_name: cache} | ({"logits_to_keep": keep} if self._trims_logits else {})
        output = self._model(ids[None].to(self._model.device), use_cache=True, **options)
        return output.logits[0, -keep:], output[self._cache_name]

    def _add_change(self, name: str, linear: nn.Module, args: tuple[Tensor], y: Tensor) -> Tensor:
        (x,) = args
        if (change := self._changes.get(f"{name}.change")) is not None:
            y = y + x @ change.to(x)
        if torch.is_grad_enabled():
            self._taps[name] = (x.detach(), y.requires_grad_())
            return y.clone()  # Some models go on to add to it in place.
        return y


@contextmanager
def plain_attention(model: PreTrainedModel) -> Iterator[None]:
    """Attention as matrix products. The backward passes of the fused kernels do not repeat their bits."""
    before = model.config.get_text_config()._attn_implementation
    model.set_attn_implementation("eager")
    try:
        yield
    finally:
        model.set_attn_implementation(before)


# MERGED: Which way a chunk moves a linear layer. `inputs` is `[time, in]`, and `errors` is `[time, out]`.


# The ridge, in squared lengths of a token. A direction that fewer tokens than this share passes whole.
_RIDGE = 3.0
# Keeps a feature that is silent in this chunk from being scaled up without bound.
_FLOOR = 0.01
_TINY = 1e-30


def whitened(inputs: Tensor, errors: Tensor) -> Tensor:
    """(XᵀX + λI)⁻¹ XᵀE (EᵀE + μI)⁻¹, `[in, out]`, where X and E have each feature scaled to unit size.

    The plain gradient XᵀE is mostly what all tokens share, so a step that is safe for that is too small
    for what is new. Solving among the chunk's tokens is cheaper than among the features, and equal.
    """
    x, e = _balanced(inputs), _balanced(errors)
    return x.T @ _solve(x, _solve(e, e))


def delta_momentum(inputs: Tensor, errors: Tensor, slots: Tensors) -> tuple[Tensor, Tensors]:
    """`DeltaMomentum`'s preconditioned direction `[in, out]`, and its new state. `slots` is not changed."""
    weights = inputs.new_zeros(inputs.shape[1], errors.shape[1])
    weights.grad = inputs.T @ errors
    optimizer = DeltaMomentum([weights], lr=1.0, momentum=0.0, erasure=0.0, precondition=True)
    optimizer.state[weights] = {name: slot.clone() for name, slot in slots.items()}
    optimizer.step()
    return -weights, optimizer.state[weights]


def _balanced(rows: Tensor) -> Tensor:
    squares = rows.square().mean(0)
    return rows * (squares + _FLOOR * squares.mean() + _TINY).rsqrt()


def _solve(rows: Tensor, right: Tensor) -> Tensor:
    gram = rows @ rows.T
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + _TINY**0.5)
    # Rows that are not finite give a result that is not, which the reader refuses.
    return torch.cholesky_solve(right, torch.linalg.cholesky_ex(gram).L)
