"""A pretrained model's MLPs as a memory: section 7.3 of Nested Learning, with one level.

The last linear layer of each chosen MLP computes x (W + ΔW). W never changes, and ΔW is the memory. For block
3 it is the learned tensor "3.change". After each chunk, one backward pass gives every layer its inputs X and
the loss's gradient E at its outputs, with a row for each token. Then

    D  = whitened(X, E)                    the direction
    s  = min(1, the chunk's mean loss)     a chunk that is already known writes and decays less
    P  = s · rate · ‖W‖ · D / ‖D‖          the step
    ΔW ← retentionˢ · ΔW − P / √(1 + (‖P‖ / (max_change · ‖W‖))²)

The paper's slower levels are left out, as they gained nothing on books.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fastweights.common.errors import InputError
from fastweights.ops.continuum import step
from fastweights.pretrained.anatomy import (
    attention_implementation,
    cache_argument,
    has_recurrent_layers,
    learning_layers,
)
from fastweights.reader.memory import Memory, ReaderState, Tensors, is_deterministic, token_losses
from fastweights.reader.settings import ReaderSettings

# ΔW is small beside W, and is applied in a product of its own, so bfloat16 is precise enough.
_STORED = torch.bfloat16
# The ridge of `whitened`, as a multiple of a token's mean squared length. Only a direction that more tokens
# than this share is scaled down much.
_RIDGE = 3.0
# Keeps a feature that is near zero in this chunk from being scaled up without bound.
_FLOOR = 0.01
_TINY = 1e-30


class MlpMemory(Memory):
    """It puts hooks on `model`, which must be a `FrozenModel.view`."""

    def __init__(self, model: PreTrainedModel, settings: ReaderSettings) -> None:
        if cache_argument(model) is None:
            raise InputError(
                f"a {model.config.model_type} model has no cache of keys and values; use one like Llama"
            )
        super().__init__(model, settings)
        self._recurrent = has_recurrent_layers(model)
        # During a call, the hooks take ΔW from `_learned`, and leave each layer's x and y in `_recorded`.
        self._learned: Tensors = {}
        self._recorded: dict[str, tuple[Tensor, Tensor]] = {}
        self._norms: dict[str, float] = {}  # ‖W‖, by the name of its ΔW
        linears: list[Any] = learning_layers(model)
        for block in settings.layers:
            name, linear = f"{block}.change", linears[block]
            if not linear.weight.is_floating_point():
                raise InputError(
                    "a reader cannot write to quantized MLPs; use slots, or load the model in floating point"
                )
            self._norms[name] = linear.weight.cpu().double().norm().item()  # Apple's GPUs have no float64.
            linear.register_forward_hook(partial(self._add_change, name))

    def predict(self, learned: Tensors, inputs: Tensor, keep: int, cache: Any = None) -> tuple[Tensor, Any]:
        with self._using(learned):
            return super().predict(learned, inputs, keep, cache)

    def read_chunk(self, state: ReaderState, write: bool) -> tuple[Tensor, ReaderState]:
        logits, learned = self._learn(state, self.chunk_size, write)
        return logits, self._moved_on(replace(state, learned=learned))

    def settled(self, state: ReaderState) -> Tensors:
        waiting = state.count % self.chunk_size
        return self._learn(state, waiting, True)[1] if waiting and len(state.tokens) > 2 else state.learned

    def change(self, before: Tensors, after: Tensors) -> float:
        moves = (after[name].float() - before.get(name, 0) for name in self._norms if name in after)
        moved = sum(move.norm().item() ** 2 for move in moves)
        return (moved / sum(norm**2 for norm in self._norms.values())) ** 0.5

    def _learn(self, state: ReaderState, size: int, write: bool) -> tuple[Tensor, Tensors]:
        """The logits `[size, vocabulary]` that predict the last `size` tokens, and what is learned then."""
        with self._using(state.learned), torch.set_grad_enabled(write):
            logits = self._chunk_logits(state.tokens[:-1], size)
            if not write:
                return logits, state.learned
            loss = token_losses(logits, state.tokens).sum()
            inputs, outputs = zip(*(self._recorded[name] for name in self._norms), strict=True)
        # A part of a chunk gets the share of a step's norm that it would have in a whole one.
        strength = min(1.0, loss.item() / size) * (size / self.chunk_size) ** 0.5
        # The stream's first position is left out. As the attention sink, its activations are about a
        # thousand times the others'.
        kept = min(size, len(state.tokens) - 2)
        learned = {}
        for name, x, errors in zip(self._norms, inputs, torch.autograd.grad(loss, outputs), strict=True):
            # A device_map may spread the blocks over several GPUs. The memory stays on the first.
            rows = (each.flatten(0, -2)[-kept:].to(self.model.device, torch.float32) for each in (x, errors))
            learned[name] = self._stepped(name, state.learned.get(name), whitened(*rows), strength)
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

    def _stepped(self, name: str, change: Tensor | None, direction: Tensor, strength: float) -> Tensor:
        """ΔW `[in, out]` after the update at the top of this file."""
        norm, zero = self._norms[name], direction.new_zeros(()).expand_as(direction)
        change = zero if change is None else change.float()
        move = direction * (strength * self.settings.rate * norm / direction.norm().clamp(min=_TINY))
        retention = direction.new_tensor(self.settings.retention**strength)
        limit = self.settings.max_change * norm / direction.shape[1] ** 0.5  # The cap is limit · √out.
        (moved,) = step((change[None],), (move[None],), (zero[None],), retention, limit)
        return moved[0].to(_STORED).contiguous()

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
        if name in self._learned:
            y = y + x @ self._learned[name].to(x)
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


def whitened(inputs: Tensor, errors: Tensor) -> Tensor:
    """(XᵀX + λI)⁻¹ XᵀE (EᵀE + μI)⁻¹, `[in, out]`. X is `inputs` `[time, in]`, and E `errors` `[time, out]`.

    Each feature is first scaled to unit size. The plain gradient XᵀE is dominated by directions that all
    tokens share, so a step that is safe for those is too small for what is new. This evens the directions
    out. It is computed as Xᵀ (XXᵀ + λI)⁻¹ (EEᵀ + μI)⁻¹ E, whose matrices are only `[time, time]`.
    """
    x, e = _balanced(inputs), _balanced(errors)
    return x.T @ _solve(x, _solve(e, e))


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
