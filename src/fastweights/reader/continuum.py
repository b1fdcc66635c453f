"""A pretrained model's MLPs as a continuum memory: section 7.3 of Nested Learning.

The last linear layer of each chosen MLP computes x (W + ΔW). W never changes, and ΔW is the memory. Each
layer belongs to a level, which has a period and a retention. After each chunk, one backward pass gives every
layer its inputs X and the loss's gradient E at its outputs, with a row for each token. Then

    D  = a direction from X and E: `whitened` or `delta_momentum`
    s  = min(1, the chunk's mean loss)                   a chunk that is already known writes less
    P  ← P + s · rate · ‖W‖ · D / ‖D‖                    the pending step

and, when the level's period ends,

    ΔW ← retentionˢ · ΔW − P / √(1 + (‖P‖ / (max_change · ‖W‖))²),    P ← 0

For block 3, the learned tensors are "3.change" (ΔW), "3.pending" (P, within a period), and any state of the
optimizer under the same prefix.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fastweights.common.errors import InputError
from fastweights.ops.continuum import step
from fastweights.optim import DeltaMomentum
from fastweights.pretrained.anatomy import (
    attention_implementation,
    cache_argument,
    has_recurrent_layers,
    learning_layers,
    linear_shape,
)
from fastweights.reader.memory import FrozenWindow, ReaderState, Tensors, is_deterministic, token_losses
from fastweights.reader.settings import ReaderSettings

# ΔW is small beside W, and is applied in a product of its own, so bfloat16 is precise enough.
_STORED = torch.bfloat16
# The mean loss, in nats, from which a chunk writes at full strength.
_FULL_SURPRISE = 1.0
# The ridge of `whitened`, as a multiple of a token's mean squared length. Only a direction that more tokens
# than this share is scaled down much.
_RIDGE = 3.0
# Keeps a feature that is near zero in this chunk from being scaled up without bound.
_FLOOR = 0.01
_TINY = 1e-30


@dataclass(frozen=True)
class _LearningLayer:
    """A linear layer that has a ΔW, and the settings of its level."""

    name: str  # its block's index
    shape: tuple[int, int]  # of ΔW: `[in, out]`
    norm: float  # ‖W‖
    period: int
    retention: float


class MlpMemory(FrozenWindow):
    """The `Memory` of a transformer. It puts hooks on `model`, which must be a `FrozenModel.view`."""

    def __init__(self, model: PreTrainedModel, settings: ReaderSettings) -> None:
        if cache_argument(model) is None:
            raise InputError(
                f"a {model.config.model_type} model has no cache of keys and values; use one like Llama"
            )
        super().__init__(model, settings.window, settings.periods[0])
        self._settings = settings
        self._recurrent = has_recurrent_layers(model)
        # During a call, the hooks take ΔW from `_learned`, and leave each layer's x and y in `_recorded`.
        self._learned: Tensors = {}
        self._recorded: dict[str, tuple[Tensor, Tensor]] = {}
        self._layers = []
        linears = learning_layers(model)
        # The top block gets the first level, the next block the second, and so on round.
        levels = cycle(zip(settings.periods, settings.retention, strict=True))
        for block, (period, retention) in zip(reversed(settings.layers), levels, strict=False):
            linear: Any = linears[block]
            if not linear.weight.is_floating_point():
                raise InputError(
                    "a reader cannot write to quantized MLPs; use slots, or load the model in floating point"
                )
            norm = linear.weight.cpu().double().norm().item()  # Apple's GPUs have no float64.
            self._layers.append(_LearningLayer(str(block), linear_shape(linear), norm, period, retention))
            linear.register_forward_hook(partial(self._add_change, str(block)))

    def predict(self, learned: Tensors, inputs: Tensor, keep: int, cache: Any = None) -> tuple[Tensor, Any]:
        with self._using(learned):
            return super().predict(learned, inputs, keep, cache)

    def read_chunk(self, state: ReaderState, write: bool) -> tuple[Tensor, ReaderState]:
        logits, learned = self._learn(state, self.chunk_size, write)
        return logits, self._moved_on(state, learned)

    def settled(self, state: ReaderState) -> Tensors:
        if not state.count % self._settings.periods[-1] or len(state.tokens) <= 2:
            return state.learned
        # At a count of 0 every period ends. If only a slow level waits, one token sets its step off.
        return self._learn(replace(state, count=0), state.count % self.chunk_size or 1, True)[1]

    def change(self, before: Tensors, after: Tensors) -> float:
        squares = 0.0
        for layer in self._layers:
            if (name := f"{layer.name}.change") in after:
                squares += (after[name].float() - before.get(name, 0)).norm().item() ** 2
        return (squares / sum(layer.norm**2 for layer in self._layers)) ** 0.5

    def _learn(self, state: ReaderState, size: int, write: bool) -> tuple[Tensor, Tensors]:
        """The logits `[size, vocabulary]` that predict the last `size` tokens, and what is learned then."""
        learned, tokens = state.learned, state.tokens
        with self._using(learned):
            with torch.set_grad_enabled(write):
                logits = self._chunk_logits(tokens[:-1], size)
                total = token_losses(logits, tokens).sum()
            if write:
                learned = self._written(learned, total, size, state.count, first=len(tokens) == size + 1)
        return logits.detach(), learned

    def _chunk_logits(self, inputs: Tensor, size: int) -> Tensor:
        """The logits `[size, vocabulary]` of the last `size` of `inputs`."""
        cache = None
        # The tokens before the chunk go into a cache without gradients: a backward pass through them costs
        # more and gains nothing. Recurrent layers cannot do this, as they overwrite their cached state in
        # place, which autograd refuses.
        if len(inputs) > size and not self._recurrent:
            with torch.no_grad():
                cache, inputs = super().predict({}, inputs[:-size], 1)[1], inputs[-size:]
        with nullcontext() if is_deterministic(self.model.device) else _eager_attention(self.model):
            return super().predict({}, inputs, size, cache)[0]

    def _written(self, learned: Tensors, loss: Tensor, size: int, count: int, first: bool) -> Tensors:
        """`learned` after `size` tokens whose summed loss is `loss`, and which end at token `count`."""
        inputs, outputs = zip(*(self._recorded[layer.name] for layer in self._layers), strict=True)
        # A part of a chunk gets the share of a step's norm that it would have in a whole one.
        strength = min(1.0, loss.item() / size / _FULL_SURPRISE) * (size / self.chunk_size) ** 0.5
        # The stream's first position is left out. As the attention sink, its activations are about a
        # thousand times the others'.
        kept = size - int(first)
        written: Tensors = {}
        for layer, x, errors in zip(self._layers, inputs, torch.autograd.grad(loss, outputs), strict=True):
            prefix = f"{layer.name}."
            held = {name.removeprefix(prefix): t for name, t in learned.items() if name.startswith(prefix)}
            # A device_map may spread the blocks over several GPUs. The memory stays on the first.
            x, errors = (
                rows.flatten(0, -2)[-kept:].to(self.model.device, torch.float32) for rows in (x, errors)
            )
            held = self._step(layer, held, x, errors, strength, period_ends=not count % layer.period)
            written |= {prefix + name: t.contiguous() for name, t in held.items()}
        return written

    def _step(
        self,
        layer: _LearningLayer,
        held: Tensors,
        x: Tensor,
        errors: Tensor,
        strength: float,
        period_ends: bool,
    ) -> Tensors:
        """The update at the top of this file, for one layer. `held` is its tensors, without the prefix."""
        zero = x.new_zeros(()).expand(layer.shape)
        change, pending = held.pop("change", zero), held.pop("pending", zero)
        if self._settings.optimizer == "whitened":
            direction = whitened(x, errors)
        else:
            direction, held = delta_momentum(x, errors, held)
        size = strength * self._settings.rate * layer.norm
        pending = pending + direction * (size / direction.norm().clamp(min=_TINY))
        if not period_ends:
            return held | {"change": change.to(_STORED), "pending": pending.to(_STORED)}
        retention = x.new_tensor(layer.retention**strength)
        # `step` caps the norm of a step at limit · √out.
        limit = self._settings.max_change * layer.norm / layer.shape[1] ** 0.5
        (moved,) = step((change.float()[None],), (pending[None],), (zero[None],), retention, limit)
        return held | {"change": moved[0].to(_STORED)}

    @contextmanager
    def _using(self, learned: Tensors) -> Iterator[None]:
        self._learned = learned
        try:
            yield
        finally:
            self._learned, self._recorded = {}, {}

    def _add_change(self, name: str, linear: nn.Module, args: tuple[Tensor], y: Tensor) -> Tensor:
        """A forward hook that adds x ΔW to the layer's output, and records what a write needs."""
        (x,) = args
        if (change := self._learned.get(f"{name}.change")) is not None:
            y = y + x @ change.to(x)
        if torch.is_grad_enabled():
            self._recorded[name] = (x.detach(), y.requires_grad_())
            return y.clone()  # Some models, such as Falcon, go on to add to it in place.
        return y


@contextmanager
def _eager_attention(model: PreTrainedModel) -> Iterator[None]:
    """Attention as plain matrix products. The fused kernels' backward passes are not deterministic."""
    before = attention_implementation(model)
    model.set_attn_implementation("eager")
    try:
        yield
    finally:
        model.set_attn_implementation(before)


# The direction of a step. `inputs` is X, `[time, in]`, and `errors` is E, `[time, out]`.


def whitened(inputs: Tensor, errors: Tensor) -> Tensor:
    """(XᵀX + λI)⁻¹ XᵀE (EᵀE + μI)⁻¹, `[in, out]`, where X and E have each feature scaled to unit size.

    The plain gradient XᵀE is dominated by directions that all tokens share, so a step that is safe for those
    is too small for what is new. This evens the directions out. It is computed in the equal form
    Xᵀ (XXᵀ + λI)⁻¹ (EEᵀ + μI)⁻¹ E, whose matrices are only `[time, time]`.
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
    """`rows` with each column divided by its root mean square."""
    squares = rows.square().mean(0)
    return rows * (squares + _FLOOR * squares.mean() + _TINY).rsqrt()


def _solve(rows: Tensor, right: Tensor) -> Tensor:
    """(rows rowsᵀ + ridge · I)⁻¹ right."""
    gram = rows @ rows.T
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + _TINY**0.5)
    # Unlike `cholesky`, this does not raise on NaN. It passes it on, and the reader rejects the read.
    return torch.cholesky_solve(right, torch.linalg.cholesky_ex(gram).L)
