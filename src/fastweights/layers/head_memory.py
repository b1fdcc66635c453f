"""A memory for attention's own heads: it learns what a head would have said about the text beyond its window.

This is Titans' memory as a gate. A token is written as it leaves the window, and a head reads with its query.
With q and k whitened, v standardised, o the window's output and p the sink's share of the attention:

    key   = φ(k P_k + b_k)          query = φ(q P_q + b_q)          φ(z) = unit(relu(z A + a)³)
    θ, β  = gates, linear in the key, k and v of the token that leaves
    y     = M(query), after M has learned key → v
    g, h  = sigmoids, linear in the query, q, log p and log ‖y‖²
    out   = (1 − g) o + g c + 2h (y + y C)

φ makes keys sparse, so that a write disturbs few others. One A serves keys and queries, which `align` has
brought into one space.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastweights.common.checks import Size, check
from fastweights.layers.base import FastWeightLayer, Level
from fastweights.layers.decoding import array, can_fuse, is_sharded
from fastweights.layers.gates import DEAD_ZONE, MAX_MOMENTUM, GateValues, write_strength
from fastweights.layers.neural_memory import MemoryTrace, gated_scan, memory_levels
from fastweights.layers.structure import draw_mlp, mlp_weights
from fastweights.ops import MemoryState
from fastweights.ops.backends import Backend
from fastweights.ops.fusing import kernels
from fastweights.ops.layout import zero_padding
from fastweights.ops.matrices import widened
from fastweights.ops.network import Objective, Update, surprise
from fastweights.ops.rules import DecayTo, Delta, Rule, RuleName, as_rule
from fastweights.ops.state import Weights
from fastweights.ops.structure import ModuleStructure

# Where θ, the forgetting and the momentum start, and g and h if the sink has all the attention.
_FIRST_RATE, _FORGETTING_BIAS, _MOMENTUM_BIAS, _READ_BIAS = 0.03, -6.0, -2.0, -1.5
# Adam moves all parameters equally fast. These factors give each its own pace.
_BIAS_PACE, _GATE_PACE, _MIX_PACE = 2.0, 0.125, 0.25
_LEAST_LENGTH, _LEAST_ENERGY = 1e-4, 1e-5
_RIDGE = 0.01


class HeadInputs(NamedTuple):
    """What a block's attention hands to its memories. Queries and keys are unrotated."""

    q: Tensor  # `[batch, time, query heads, size]`
    leaving: Tensor  # `[batch, time, 2 × key heads, size]`, the keys and values that leave the window
    output: Tensor  # `[batch, time, query heads, size]`, the window's
    sink_share: Tensor  # `[batch, time, query heads]`, log p
    sinks: Tensor  # `[batch, time or 1, 2 × key heads, size]`, the first pair of each token's document
    mask: Tensor | None = None  # `[batch, time]`, True where a token leaves
    reset: Tensor | None = None  # `[batch, time]`, True where the first of a document does


class HeadMemory(FastWeightLayer):
    """The memories of some query heads of one block, all with keys of one size.

    Args:
        chosen: the query heads.
        shape: the block's query heads, its key heads, and a head's size.
        key_size: the rows of a linear memory. Any other memory takes the head's size.
        The others are as in `NeuralMemory`.
    """

    chosen: Tensor
    centre: Tensor
    whitening: Tensor
    value_scale: Tensor

    def __init__(
        self,
        chosen: list[int],
        shape: Sequence[int],
        key_size: int,
        *,
        depth: int = 1,
        chunk_size: int = 64,
        structure: Callable[[int], nn.Module] | None = None,
        objective: Objective = "squared_error",
        rule: RuleName | Rule = "delta",
        decay_to: DecayTo = "initial",
        momentum: bool = False,
        decay: bool = True,
        rate: float = 1.0,
        writes: bool = True,
    ) -> None:
        super().__init__()
        check(Size, key_size=key_size, depth=depth, chunk_size=chunk_size)
        (query_heads, key_heads, size), heads, rule = shape, len(chosen), as_rule(rule)
        module = None if structure is None else ModuleStructure(structure, size)
        is_linear = module is None and depth == 1
        if not is_linear and key_size != size:
            raise ValueError(f"only a linear memory takes another key_size than the head's size, {size}")
        self.heads, self.head_size, self.key_size = heads, size, key_size
        self.shape, self.group = shape, query_heads // key_heads
        self.has_momentum, self.has_decay = momentum and rule.uses_momentum, decay and rule.uses_decay
        self.max_lr = rate * rule.max_lr(chunk_size) * (1 - MAX_MOMENTUM if self.has_momentum else 1)
        self._update = Update(rule, "zero" if is_linear else decay_to, chunk_size, objective, module)
        # Such a memory is its weights alone, so the cache need hold no more.
        self.is_plain = is_linear and type(rule) is Delta and objective == "squared_error" and not momentum
        self.backend: Backend = "auto"
        self.writes = writes

        def new(*sizes: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(sizes))

        self.register_buffer("chosen", torch.tensor(chosen))
        # Where these come in twos or threes, the order is queries, keys, values.
        self.register_buffer("centre", torch.zeros(3, heads, size))
        self.register_buffer("whitening", torch.eye(size).repeat(2, heads, 1, 1))
        self.register_buffer("value_scale", torch.ones(heads, size))
        self.turn, self.shift = new(2, heads, size, size), new(2, heads, size)
        self.features, self.thresholds = new(heads, size, key_size), new(heads, key_size)
        gates = 1 + self.has_decay + self.has_momentum + len(rule.extra_gates)
        # A gate's weights for q or k, for its features, and for what else it sees.
        self.write_weight, self.write_bias = new(heads, size + key_size + size, gates), new(heads, gates)
        self.read_weight, self.read_bias = new(heads, size + key_size + 2, 2), new(heads, 2)
        self.mix, self.constant = new(heads, size, size), new(heads, size)
        self.place_gates = new(len(rule.place_gates), chunk_size) if rule.place_gates else None
        # A linear memory starts empty: learned weights gained nothing over `constant`.
        self.initial_weights = mlp_weights(heads, size, depth, 2) if depth > 1 else None
        if module:
            self.initial_weights = nn.ParameterList([new(heads, 1, sum(module.counts))])
        self._description = f"heads={chosen}, {key_size=}, rule={rule.name!r}, {depth=}"
        self.reset_parameters()

    def _draw_parameters(self) -> Iterator[tuple[Tensor, Tensor]]:
        for parameter in self.parameters(recurse=False):
            yield parameter, torch.zeros_like(parameter)
        yield self.turn, torch.eye(self.head_size)
        yield self.features, torch.randn_like(self.features) * self.head_size**-0.5
        strength = min(_FIRST_RATE / self.max_lr, 0.5) ** 0.5 * (1 - DEAD_ZONE) + DEAD_ZONE
        biases = [math.log(strength / (1 - strength))]
        biases += [_FORGETTING_BIAS] * self.has_decay + [_MOMENTUM_BIAS] * self.has_momentum
        biases += self._update.rule.extra_gates.values()
        yield self.write_bias, torch.tensor(biases) / _BIAS_PACE
        yield self.read_bias, torch.tensor(_READ_BIAS / _BIAS_PACE)
        if isinstance(structure := self._update.structure, ModuleStructure):
            yield self._first_weights()[0][0], structure.draw(self.heads)
        elif self.initial_weights is not None:
            yield from draw_mlp(self.initial_weights)

    def _first_weights(self) -> list[Weights]:
        weights = self.initial_weights or [self.mix.new_zeros(self.heads, self.key_size, self.head_size)]
        return [tuple(weights)]

    def memory_levels(self) -> list[Level]:
        size = sum(w.numel() for w in self._first_weights()[0])
        return memory_levels(self._update, size, self.has_momentum) if self.writes else []

    @torch.no_grad()
    def align(self, q: Tensor, k: Tensor, v: Tensor, weight: Tensor) -> None:
        """Fits the fixed tensors, and starts P, so that a query lands near the key that it attends to.

        This is canonical correlation analysis. Each direction counts as much as its squared correlation.

        Args:
            q, k, v: `[samples, query heads, size]`: queries, each with a pair from beyond its window.
            weight: `[samples, query heads]`, how much of that query's attention goes beyond the window.
        """
        chosen = self.chosen.cpu()
        x = torch.stack([q, k, v]).cpu()[:, :, chosen].transpose(1, 2).double()
        shares = F.normalize(weight.cpu()[:, chosen].double() + 1e-12, p=1, dim=0).T[..., None]
        centre = (x * shares).sum(2, keepdim=True)
        x = (x - centre) * shares.sqrt()
        scale = x.norm(dim=2, keepdim=True)
        scale = scale.maximum(1e-3 * scale.mean(3, keepdim=True)).clamp(min=1e-6)
        x = (x / scale)[:2]
        variances, axes = torch.linalg.eigh(x.mT @ x)
        whitening = axes * (variances[:, :, None] + _RIDGE).rsqrt()
        white_q, white_k = x @ whitening
        left, correlations, right = torch.linalg.svd(white_q.mT @ white_k)
        self.centre.copy_(centre[:, :, 0])
        self.whitening.copy_(whitening @ torch.stack([left, right.mT]) / scale[:2].mT)
        self.value_scale.copy_(scale[2, :, 0])
        self.turn.copy_(torch.diag_embed(F.normalize(correlations.square()) * self.head_size**0.5))

    def forward(self, x: HeadInputs, state: MemoryState | None) -> tuple[Tensor, MemoryState | None]:
        """What to add to the chosen heads' outputs, `[batch, time, heads, size]`, and the new state."""
        if state is not None and x.q.shape[1] == 1 and (stepped := self._fused_step(x, state)):
            return stepped
        query, logits = self._vectors(0, x.q[:, :, self.chosen])
        if state is None and not self.writes and self.initial_weights is None:
            y = query.new_zeros(*query.shape[:3], self.head_size)  # It is still empty.
        else:
            y, state = self._scan(query, x, state)
        y = y * self.head_size**0.5
        energy = y.square().mean(-1, keepdim=True) + _LEAST_ENERGY
        by_share, by_energy = self.read_weight[:, -2:].unbind(1)
        logits = logits + (1 + by_share) * x.sink_share[:, :, self.chosen, None]
        logits = logits + by_energy * energy.log() / 2
        g, h = torch.sigmoid(logits + _BIAS_PACE * self.read_bias).split(1, -1)
        y = y + _MIX_PACE * _each_head(y.to(x.q.dtype), self.mix)
        added = self.value_scale * (g * self.constant + 2 * h * y)
        added = added + g * (self.centre[2] - x.output[:, :, self.chosen])
        return zero_padding(added, x.mask), state

    def trace(self, x: HeadInputs, pairs: Tensor, state: MemoryState | None) -> MemoryTrace:
        """What each of the call's own `pairs` will do when it leaves, and its surprise as it arrives.

        A loss on it moves the gates' own weights alone. Moving the keys too would undo their alignment.
        """
        key, value, gates = self._to_write(pairs.detach(), trains_keys=False)
        with torch.no_grad():
            recalled = self._scan(key, x, state)[0]
        return gates.trace(surprise(recalled - value))

    def _fused_step(self, x: HeadInputs, state: MemoryState) -> tuple[Tensor, MemoryState] | None:
        """`forward` for one decoded token on a CPU, or None unless all fits: the kernel checks no index."""
        if not (self.is_plain and self.writes and x.mask is None and x.reset is None) or is_sharded(self):
            return None
        inputs, (weights,) = list(map(widened, x[:4])), state.weights
        if not can_fuse(self.backend, *inputs, weights, self.mix):
            return None
        kernel, (query_heads, key_heads, size), batch = kernels("heads"), self.shape, len(x.q)
        own: Any = self._parameters | self._buffers  # As attributes, each would first raise and be caught.
        parameters = kernel.Parameters(*[array(own[name]) for name in kernel.Parameters._fields])
        if (
            size % kernel.LANES
            or self.key_size % kernel.LANES
            or (x.q.shape[2:], x.leaving.shape[2]) != ((query_heads, size), 2 * key_heads)
            or weights.shape != (batch, self.heads, self.key_size, size)
            or not 0 <= parameters.chosen.min() <= parameters.chosen.max() < query_heads
        ):
            return None
        paces = _BIAS_PACE, _GATE_PACE, _MIX_PACE
        constants = kernel.Constants(*paces, _LEAST_LENGTH, _LEAST_ENERGY, DEAD_ZONE, self.max_lr)
        added, weights = kernel.run_memory(parameters, constants, inputs, weights)
        return added, MemoryState((weights,), (), (), (), state.position)  # Its chunks change nothing.

    def _vectors(self, side: int, x: Tensor, trains: bool = True) -> tuple[Tensor, Tensor]:
        """φ of the heads' queries (`side` 0) or keys (1), and their part in the gates' logits."""
        size, gate_weight = self.head_size, self.write_weight if side else self.read_weight
        by_input, by_features = gate_weight[:, :size], gate_weight[:, size : size + self.key_size]
        shaping = self.turn[side], self.shift[side], self.features, self.thresholds
        turn, shift, *to_features = shaping if trains else (each.detach() for each in shaping)
        matrix = self.whitening[side] @ torch.cat([turn, _GATE_PACE * by_input], 2)
        z = _each_head((x - self.centre[side]).to(x.dtype), matrix)  # Large products are in the base's type.
        u = _each_head((z[..., :size] + shift).to(x.dtype), *to_features)
        features, logits = _Features.apply(u, by_features)
        return features, logits + z[..., size:]

    def _to_write(self, pairs: Tensor, trains_keys: bool = True) -> tuple[Tensor, Tensor, GateValues]:
        """The memory's keys and values, both of about unit length, and the gates."""
        k, v = (x[:, :, self.chosen // self.group] for x in pairs.chunk(2, 2))
        key, by_key = self._vectors(1, k, trains_keys)
        v = (v - self.centre[2]) / self.value_scale
        by_value = _GATE_PACE * _each_head(v, self.write_weight[:, -self.head_size :])
        logit, *others = (by_key + by_value + _BIAS_PACE * self.write_bias).unbind(-1)
        # Squared, as most writes are best kept weak. It can still be exactly zero.
        strength = write_strength(logit).square()
        forgetting = others.pop(0) if self.has_decay else None
        momentum = others.pop(0) if self.has_momentum else None
        gates = GateValues.of(logit, strength, self.max_lr, momentum, forgetting, tuple(others))
        return key, v * self.head_size**-0.5, gates if self.writes else gates.closed()

    def _scan(self, query: Tensor, x: HeadInputs, state: MemoryState | None) -> tuple[Tensor, MemoryState]:
        """Writes the pairs that leave, and reads. To keep the cache small, a state omits what is known."""
        key, value, gates = self._to_write(x.leaving)
        first = tuple(w.expand(len(query), *w.shape) for w in self._first_weights()[0])
        if state is None:
            state = MemoryState.initial(first)
        elif self.is_plain:
            state = MemoryState(state.weights, first, state.weights, first, state.position)
        else:
            state = replace(state, initial_weights=first)
        qkv = query, key, value
        tokens = gates.tokens(*qkv)
        y, state, _ = gated_scan(self, tokens, gates.extra, state, x.mask, x.reset, self.writes)
        if self.is_plain:
            state = replace(state, momentum=(), anchor=())
        return y, replace(state, initial_weights=())


def _each_head(x: Tensor, matrices: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x` `[batch, time, heads, in]` times `matrices` `[heads, in, out]`, in x's type."""
    rows, matrices = x.flatten(0, 1).transpose(0, 1), matrices.to(x.dtype)
    y = rows @ matrices if bias is None else torch.baddbmm(bias[:, None].to(x.dtype), rows, matrices)
    return y.transpose(0, 1).unflatten(0, x.shape[:2])


class _Features(torch.autograd.Function):
    """unit(relu(u)³), and its product with each head's `weight` `[heads, key size, gates]`, in that type.

    These are the layer's largest tensors. Autograd would keep four of them, and pass over each more often.
    """

    @staticmethod
    def forward(ctx: Any, u: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        y = u.to(weight.dtype, memory_format=torch.contiguous_format, copy=True).relu_().pow_(3)
        length = torch.linalg.vector_norm(y, dim=-1, keepdim=True).square_().add_(_LEAST_LENGTH**2).sqrt_()
        ctx.save_for_backward(u, weight, y.div_(length), length)
        return y, _each_head(y, weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dlogits: Tensor) -> tuple[Tensor, Tensor]:
        u, weight, y, length = ctx.saved_tensors
        dy = dy.clone()
        for gate in range(weight.shape[2]):
            dy.addcmul_(dlogits[..., gate, None], weight[..., gate].contiguous())
        dy.addcmul_(y, torch.linalg.vecdot(dy, y)[..., None], value=-1).mul_(3 / length)
        return u.relu().square_().mul_(dy), torch.einsum("bthg,bthk->hgk", dlogits, y).mT
