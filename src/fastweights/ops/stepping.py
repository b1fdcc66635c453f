"""Between a scan and a rule: the state and the gradients, in the form that a rule takes.

Vectors are `[..., tokens, size]`, and parameters `[..., rows, columns]`. Leading dimensions count memories.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from fastweights.ops import network
from fastweights.ops.fusing import wrapper_misfit
from fastweights.ops.layout import known, zero_padding
from fastweights.ops.matrices import product
from fastweights.ops.network import Call, Objective, Scan, Scanned, Update
from fastweights.ops.rules import BlockRule, FastWeight, StepGates, gate_names
from fastweights.ops.state import MemoryState, Weights, where_rows
from fastweights.ops.structure import Constant, Parameters, Structure, Tap, Tapped

FastWeights = tuple[FastWeight, ...]


def in_state_precision(scan: Scan) -> Scan:
    """Gives `scan` its inputs in the state's type, without autocast, and with zeros for padding."""

    def converting(call: Call) -> Scanned:
        q, mask = call.tokens.q, call.mask
        inputs = [zero_padding(x, mask).to(call.state.weights[0].dtype) for x in call.inputs]
        with torch.autocast(q.device.type, enabled=False):
            y, state, surprise = scan(call.with_inputs(inputs))
        return zero_padding(y, mask).to(q.dtype), state, zero_padding(surprise, mask)

    return converting


def unpack(state: MemoryState, update: Update) -> FastWeights:
    tensors = state.weights, state.momentum, state.anchor, state.initial_weights
    values, *others = map(update.network(state.weights).split, tensors)
    each = zip(values, *others, state.rule_state or [()] * len(values), strict=True)
    decays = update.decay_to == "initial"
    return tuple([FastWeight(W, S, own, anchor, R, R if decays else None) for W, S, anchor, R, own in each])


def pack(weights: FastWeights, before: FastWeights, state: MemoryState, update: Update) -> MemoryState:
    """`state`, with `weights` in place of those that `unpack` took from it `before`."""

    def joined(field: str, old: Weights) -> Weights:
        new = [getattr(w, field) for w in weights]
        unchanged = all(x is getattr(w, field) for x, w in zip(new, before, strict=True))
        return old if unchanged else update.network(old).join(new)

    value, momentum = joined("value", state.weights), joined("momentum", state.momentum)
    anchor = value if all(w.anchor is w.value for w in weights) else joined("anchor", state.anchor)
    kept = tuple([w.state for w in weights]) if state.rule_state else ()
    return MemoryState(value, momentum, anchor, state.initial_weights, state.position, kept, state.recent)


def fresh(state: MemoryState, update: Update) -> MemoryState:
    """What a document's first token meets."""
    return started(MemoryState.initial(state.initial_weights), update)


def fresh_weights(weights: FastWeights, update: Update) -> FastWeights:
    """The same for unpacked weights."""
    return tuple(
        FastWeight(R, torch.zeros_like(R), tuple(update.rule.start(R)), R, R, rest) for *_, R, rest in weights
    )


def started(state: MemoryState, update: Update) -> MemoryState:
    """`state` with what the rule keeps, which `MemoryState.initial` cannot know."""
    if update.has_built_in_rule or state.rule_state or state.recent is not None:
        return state
    rule = update.rule
    kept = tuple([tuple(rule.start(w)) for w in update.network(state.weights).split(state.weights)])
    recent = _no_tokens(state, update, rule) if isinstance(rule, BlockRule) else None
    return replace(state, rule_state=kept if any(kept) else (), recent=recent)


def _no_tokens(state: MemoryState, update: Update, rule: BlockRule) -> Tensor:
    """`[batch, window, heads, features]`: each token's key, value, three gates and extra gates."""
    W, window = state.weights[0], rule.window(update.chunk_size)
    if window < update.chunk_size:
        raise ValueError(f"a rule's window must cover its chunk of {update.chunk_size} tokens, got {window}")
    size = getattr(update.structure, "size", None)
    key, value = W.new_empty(size or W.shape[2]), W.new_empty(size or state.weights[-1].shape[3])
    token = torch.cat([filler(key), -filler(value), W.new_zeros(3 + len(gate_names(rule)))])
    return token.repeat(len(W), window, W.shape[1], 1)


def filler(x: Tensor) -> Tensor:
    """A unit vector for slots that hold no token. At zero, a user's norm or loss may have no gradient."""
    return x.new_full(x.shape[-1:], x.shape[-1] ** -0.5)


def apply(x: Tensor, parameters: Sequence[Tensor], update: Update) -> Tensor:
    """M(x), by the faster way if `update` allows it."""
    structure = update.network(parameters)
    if update.layered:
        return structure.run(x, Constant(parameters, x.shape[2]))
    return structure.apply(x, parameters)


def surprise(k: Tensor, v: Tensor, parameters: Sequence[Tensor], update: Update) -> Tensor:
    with torch.no_grad():
        return error_and_loss(update.objective, apply(k, parameters, update), v)[1]


def read(vectors: Sequence[Tensor], weights: Weights, update: Update) -> tuple[Tensor, Tensor]:
    """M(q), and the loss on k and v, without a write. `vectors` are those three, `[batch, t, heads, dim]`."""
    parameters, (q, k, v) = update.network(weights).split(weights), (x.transpose(1, 2) for x in vectors)
    if update.layered and q.shape[2] == 1 and not torch.is_grad_enabled():  # Two tokens cost as much as one.
        y, prediction = apply(torch.cat([q, k], 2), parameters, update).chunk(2, 2)
        return y.transpose(1, 2), error_and_loss(update.objective, prediction, v)[1].mT
    return apply(q, parameters, update).transpose(1, 2), surprise(k, v, parameters, update).mT


def gradients(
    k: Tensor, v: Tensor, at: Sequence[Tensor], adjust: Callable[[Tensor], Tensor], update: Update
) -> tuple[dict[int, Tensor], Tensor]:
    """Each fast parameter's gradient by its number, summed over the tokens; and each token's loss.

    `adjust` makes what is backpropagated from ∂loss/∂M(k).
    """
    structure = update.network(at)
    fast = {i: p for i, p in enumerate(at) if structure.fast[i]}
    if update.layered:
        found = backpropagate(k, v, Constant(at, k.shape[2]), at, adjust, update)
        totals = [[*map(Write.total, writes)] for writes in found.writes(structure)]
        return {i: reduce(add, totals[i] or [torch.zeros_like(p)]) for i, p in fast.items()}, found.loss

    def predict(written: dict[int, Tensor]) -> Tensor:
        return structure.apply(k, [written.get(i, p) for i, p in enumerate(at)])

    prediction, pull_back = torch.func.vjp(predict, fast)[:2]
    error, loss = error_and_loss(update.objective, prediction, v)
    return pull_back(adjust(error))[0], loss


def step(weights: FastWeights, gradients: dict[int, Tensor], gates: StepGates, update: Update) -> FastWeights:
    """The rule's step on each parameter that has a gradient."""
    step = update.rule.step
    return tuple([step(w, gradients[i], gates) if i in gradients else w for i, w in enumerate(weights)])


def end_chunks(ends: Tensor, weights: FastWeights, update: Update) -> FastWeights:
    """`weights`, after the end of a chunk where `ends` flags their first dimension."""
    if known(~ends.any()):
        return weights
    each = zip(weights, update.network(weights).fast, strict=True)
    ended = [update.rule.end_chunk(w) if fast else w for w, fast in each]
    return choose(ends, tuple([w._replace(anchor=w.value) for w in ended]), weights)


def choose(rows: Tensor, chosen: FastWeights, others: FastWeights) -> FastWeights:
    """`where_rows`, at no cost if it is known to choose all."""
    return chosen if known(rows.all()) else where_rows(rows, chosen, others)


# Gradients inside a forward pass, which the outer autograd can differentiate in turn. In a layered structure,
# a token's gradient for a matrix is an outer product xᵀδ, of the layer's input and the error at its output.
# So no token needs a matrix of its own.


class Write(NamedTuple):
    """Each token's gradient for one use of a parameter, as leftᵀ right."""

    left: Tensor | None  # None for a vector, whose gradient is `right`
    right: Tensor

    def total(self) -> Tensor:
        """The sum over the tokens, `[..., rows, columns]`."""
        if self.left is None:
            return self.right.sum(-2, keepdim=True)
        # BLAS is slow at a product of one term.
        return self.left.mT * self.right if self.left.shape[-2] == 1 else product(self.left.mT, self.right)


class Gradients(NamedTuple):
    """For each of `Structure.fast_uses`, its input and the error at its output; and each token's loss."""

    inputs: Sequence[Any]  # None for a vector
    errors: Sequence[Tensor]
    loss: Tensor

    def writes(self, structure: Structure) -> list[list[Write]]:
        """Those of each parameter."""
        writes: list[list[Write]] = [[] for _ in structure.fast]
        for use, x, delta in zip(structure.fast_uses, self.inputs, self.errors, strict=True):
            writes[use.parameter].append(Write(delta, x) if use.transposed else Write(x, delta))
        return writes


def backpropagate(
    k: Tensor,
    v: Tensor,
    source: Parameters,
    like: Sequence[Tensor],
    adjust: Callable[[Tensor], Tensor],
    update: Update,
) -> Gradients:
    """At the weights of `source`, shaped `like` these. `adjust` makes what is propagated from ∂loss/∂M(k)."""
    structure = update.network(like)

    def predict(tap: Tap) -> list[Tensor]:
        tapped = Tapped(source, structure, tap)
        return [structure.run(k, tapped), *tapped.inputs[len(tapped.vectors) :]]

    shapes = [(*k.shape[:-1], use.output_size(like)) for use in structure.fast_uses]
    (prediction, *inputs), pull_back = _differentiate(predict, shapes, k, *like)
    error, loss = error_and_loss(update.objective, prediction, v)
    errors = pull_back(adjust(error))
    return Gradients([None] * (len(errors) - len(inputs)) + inputs, errors, loss)


def error_and_loss(objective: Objective, prediction: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The loss's gradient with respect to M(k), and each pair's loss without gradient."""
    if objective == "squared_error":
        miss = prediction - v
        return miss, network.surprise(miss)
    if objective == "dot_product":
        return -v, -torch.linalg.vecdot(prediction.detach(), v.detach())
    (loss,), pull_back = _differentiate(lambda tap: [objective(tap(prediction), v)], [v.shape], prediction, v)
    if loss.shape != v.shape[:-1]:
        raise ValueError(
            f"the objective must give one loss for each pair, {list(v.shape[:-1])}, got {list(loss.shape)}; "
            "reduce over the last dimension alone"
        )
    return pull_back(torch.ones_like(loss))[0], loss.detach()


def _differentiate(
    function: Callable[[Tap], list[Tensor]], shapes: Sequence[Sequence[int]], *inputs: Tensor
) -> tuple[list[Tensor], Callable[[Tensor], Sequence[Tensor]]]:
    """`function`'s results, and the map from the first one's gradient to those of the tapped tensors.

    The map serves once. `shapes` are those tensors', in their order. The first result is made from `inputs`.
    `torch.func.vjp` works under any transform. Where there is none, plain autograd takes half the time.
    """
    if not _suits_plain_autograd(inputs):

        def with_added(*zeros: Tensor) -> tuple[Tensor, list[Tensor]]:
            left = list(zeros)
            first, *others = function(lambda y: y + left.pop(0))
            return first, others

        zeros = [inputs[0].new_zeros(()).expand(*shape) for shape in shapes]
        first, vjp, *others = torch.func.vjp(with_added, *zeros, has_aux=True)
        return [first, *others[0]], vjp

    recorded, edges = torch.is_grad_enabled(), list[GradientEdge]()

    def tap(y: Tensor) -> Tensor:
        # An edge outlasts a change in place, which a leaf would refuse.
        y = y.view_as(y) if y.requires_grad else y.detach().requires_grad_().clone()
        edges.append(get_gradient_edge(y))
        return y

    with torch.enable_grad():
        results = function(tap)
        total = results[0].sum()

    def pull_back(gradient: Tensor) -> Sequence[Tensor]:
        found: Sequence[Tensor | None] = [None] * len(edges)
        if edges and total.grad_fn is not None:
            # Passing it as `grad_outputs` would import SymPy, which takes longer than a small job.
            total.grad_fn.register_hook(lambda *_: (gradient,))
            found = torch.autograd.grad(total, edges, create_graph=recorded, allow_unused=True)
        return [gradient.new_zeros(s) if d is None else d for d, s in zip(found, shapes, strict=True)]

    return results if recorded else [x.detach() for x in results], pull_back


def _suits_plain_autograd(inputs: Sequence[Tensor]) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch.is_inference_mode_enabled():
        return False
    # A non-reentrant checkpoint would run again for each gradient. torch has no public way to ask about one.
    if wrapper_misfit(*inputs) or torch._C._autograd._top_saved_tensors_default_hooks(True):
        return False
    if any(x.is_inference() for x in inputs):
        return False
    # Otherwise a tap would make the results require a gradient that nobody asked for.
    return not torch.is_grad_enabled() or any(x.requires_grad for x in inputs)
