"""The coefficients of a linear rule's chunked form, found by running its `step` on symbols.

If `step` only adds tensors and scales them by gates, then at every token of a piece each of a parameter's
tensors is a sum of those that the piece started with, and of the piece's gradients:

    W_t = a_t W_0 + b_t S_0 + … + Σ_j A[t,j] g_j

A `Sum` holds those coefficients in place of the matrices. It refuses any other operation, so a rule that is
not linear is found out, and never approximated.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastweights.ops.network import Update
from fastweights.ops.rules import FastWeight, StepGates
from fastweights.ops.stepping import gate_names, split_gates, step_gates

# Each starting tensor's place among a `Sum`'s coefficients. The rule's state follows, then the gradients.
VALUE, MOMENTUM, ANCHOR, INITIAL, STATE = range(5)


def terms_of(w: FastWeight) -> tuple[Tensor, ...]:
    return w.value, w.momentum, w.anchor, w.initial, *w.state


class NotLinear(TypeError):
    pass


@dataclass(frozen=True, eq=False)
class Sum:
    """A weighted sum of matrices, without the matrices.

    Attributes:
        coefficients: `[..., 1, starting tensors + gradients]`.
        terms: the starting tensors whose coefficients may not be zero.
    """

    coefficients: Tensor
    terms: frozenset[int]

    def __add__(self, other: Any) -> "Sum":
        return _combine(torch.add, self, other)

    def __sub__(self, other: Any) -> "Sum":
        return _combine(torch.sub, self, other)

    def __mul__(self, gate: Any) -> "Sum":
        return Sum(self.coefficients * _gate(gate), self.terms)

    def __truediv__(self, gate: Any) -> "Sum":
        return Sum(self.coefficients / _gate(gate), self.terms)

    def __neg__(self) -> "Sum":
        return Sum(-self.coefficients, self.terms)

    def lerp(self, end: Any, weight: Any) -> "Sum":
        return _combine(lambda a, b: torch.lerp(a, b, _gate(weight)), self, end)

    __radd__ = add = __add__
    __rmul__ = mul = __mul__
    sub, div, neg = __sub__, __truediv__, __neg__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise NotLinear(f"it uses .{name}")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> "Sum":
        name = getattr(func, "__name__", "").strip("_")
        if not kwargs:
            first, *others = args
            if name == "mul" and not isinstance(first, Sum):
                return others[0] * first
            if name in ("add", "sub", "mul", "div", "neg", "lerp") and isinstance(first, Sum):
                return getattr(first, name)(*others)
            if name == "zeros_like":
                return 0 * first
            if func is torch.where:
                return _combine(lambda a, b: torch.where(_gate(first), a, b), *others)
        raise NotLinear(f"it uses {name}")


def _combine(operation: Callable[[Tensor, Tensor], Tensor], a: Any, b: Any) -> Sum:
    if not (isinstance(a, Sum) and isinstance(b, Sum)):
        raise NotLinear("it adds a constant")
    return Sum(operation(a.coefficients, b.coefficients), a.terms | b.terms)


def _gate(x: Any) -> Any:
    if isinstance(x, Sum):
        raise NotLinear("it multiplies or divides one of its tensors by another")
    if isinstance(x, Tensor) and any(size != 1 for size in x.shape[-2:]):
        raise NotLinear("it scales a tensor by more than one number")
    return x


class Unrolled(NamedTuple):
    """A rule's effect on n memories in each of some pieces."""

    values: Sum  # W_t after each token: [pieces, n, t, coefficients]
    end: tuple[Sum | None, ...]  # W, S and the rule's state after the piece; None if unchanged


def unroll(update: Update, slots: int, gates: StepGates, filled: Tensor | None) -> Unrolled:
    """`gates` and `filled` are `[pieces, n, t, 1]`. `slots` counts the tensors in a `FastWeight.state`."""
    count, tokens = STATE + slots, gates.lr.shape[2]
    basis = torch.eye(count + tokens, dtype=gates.lr.dtype, device=gates.lr.device)
    units = basis[:, None].expand(*gates.lr.shape[:2], -1, -1, -1).unbind(2)
    start: list[Any] = [Sum(units[term], frozenset([term])) for term in range(count)]
    rest = start[INITIAL] if update.decay_to == "initial" else None
    w: Any = FastWeight(
        start[VALUE], start[MOMENTUM], tuple(start[STATE:]), start[ANCHOR], start[INITIAL], rest
    )

    values = []
    for t, token in enumerate(split_gates(gates, lambda gate: gate.split(1, 2))):
        if not t and update.rule.gradient_at(w, token) is not w.anchor:
            raise NotLinear("it takes its gradient elsewhere than at the anchor")
        gradient: Any = Sum(units[count + t], frozenset())
        stepped: Any = update.rule.step(w, gradient, token)
        pairs = zip(changing(stepped), changing(w), strict=True)
        value, S, *state = (_where(None if filled is None else filled[:, :, t : t + 1], *p) for p in pairs)
        w = w.replace(value=value, momentum=S, state=state)
        values.append(value)

    every = Sum(torch.cat([v.coefficients for v in values], 2), frozenset().union(*(v.terms for v in values)))
    before = start[VALUE], start[MOMENTUM], *start[STATE:]
    return Unrolled(every, tuple(None if a is b else a for a, b in zip(changing(w), before, strict=True)))


def changing(w: FastWeight) -> tuple[Any, ...]:
    """What a step may replace, in the order of `Unrolled.end`."""
    return w.value, w.momentum, *w.state


def _where(filled: Tensor | None, stepped: Any, before: Sum) -> Sum:
    if not isinstance(stepped, Sum):
        raise NotLinear("it returns a constant")
    if filled is None or stepped is before:
        return stepped
    return _combine(lambda a, b: torch.where(filled, a, b), stepped, before)


def misfit(update: Update) -> str | None:
    """Why the rule has no chunked form, if it has none."""
    with torch.device("cpu"), torch.no_grad():  # A model may be built on the meta device.
        parameter, gate = torch.ones(1, 1, 2, 3), torch.ones(1, 1, 1, 1)
        state = update.rule.start(parameter)
        try:
            if any(x.shape != parameter.shape for x in state):
                raise NotLinear("its state is not shaped like the weights")
            gates = step_gates(update.rule, gate, [gate] * (3 + len(gate_names(update.rule))))
            unroll(update, len(state), gates, None)
        except TypeError as error:  # Python raises one too, for an operator that a `Sum` lacks.
            cause = error if isinstance(error, NotLinear) else "it does more than add and scale its tensors"
            return f"the rule {update.rule.name} has no chunked form, as {cause}"
    return None
