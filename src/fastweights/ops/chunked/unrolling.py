"""The coefficients of a linear rule's chunked form, found by running its `step` on symbols.

If `step` only adds tensors and scales them by gates, then at every token of a piece each of a parameter's
tensors is a sum of those that the piece started with, and of the piece's gradients:

    W_t = a_t W_0 + b_t S_0 + … + Σ_j A[t,j] g_j

A `Sum` holds those coefficients in place of the matrices. It refuses any other operation, so a rule that is
not linear is found out, and never approximated.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastweights.ops.network import Update
from fastweights.ops.rules import FastWeight, StepGates, gate_names, step_gates
from fastweights.ops.state import split_tensors
from fastweights.ops.stepping import Write

VALUE, _STATE = 0, 4  # the places of W and of the rule's state in `terms_of`


def terms_of(w: FastWeight) -> tuple[Tensor, ...]:
    """The starting tensors, in the order of a `Sum`'s coefficients. Those of the gradients follow."""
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


class Coefficients(NamedTuple):
    """A `Sum` taken apart, with a row for each of some tokens."""

    of_terms: dict[int, Tensor]  # [..., rows, 1] for each starting tensor that counts
    of_gradients: Tensor  # [..., rows, t]

    @staticmethod
    def of(rows: Sequence[Sum], tokens: int) -> "Coefficients":
        table = torch.cat([row.coefficients for row in rows], 2)
        *of_terms, of_gradients = table.split([*[1] * (table.shape[-1] - tokens), tokens], -1)
        # A sum of gradients alone still needs a term, to give its zero a shape.
        terms = sorted(frozenset().union(*(row.terms for row in rows))) or [VALUE]
        return Coefficients({term: of_terms[term] for term in terms}, of_gradients)


class Unrolled(NamedTuple):
    """A rule's effect on n memories in each of some pieces. Its tensors start with `[pieces, n]`."""

    at: Coefficients | None  # where each token's gradient is taken; None is the anchor
    values: Coefficients  # W_t after each token
    end: tuple[Coefficients | None, ...]  # W, S and the rule's state after the piece; None if unchanged


def unroll(update: Update, slots: int, gates: StepGates, filled: Tensor | None) -> Unrolled:
    """`gates` and `filled` are `[pieces, n, t, 1]`. `slots` counts the tensors in a `FastWeight.state`."""
    count, tokens = _STATE + slots, gates.lr.shape[2]
    basis = torch.eye(count + tokens, dtype=gates.lr.dtype, device=gates.lr.device)
    units = basis[:, None].expand(*gates.lr.shape[:2], -1, -1, -1).unbind(2)
    symbols: list[Any] = [Sum(units[term], frozenset([term])) for term in range(count)]
    W, S, anchor, R, *state = symbols
    start = w = FastWeight(W, S, tuple(state), anchor, R, R if update.decay_to == "initial" else None)

    at, values = [], []
    for t, token in enumerate(split_tensors(lambda gate: gate.split(1, 2), gates)):
        at.append(_where(None, update.rule.gradient_at(w, token), anchor))
        gradient: Any = Sum(units[count + t], frozenset())
        pairs = zip(_changing(update.rule.step(w, gradient, token)), _changing(w), strict=True)
        W, S, *state = (_where(None if filled is None else filled[:, :, t : t + 1], *p) for p in pairs)
        w = w.replace(value=W, momentum=S, state=tuple(state))
        values.append(W)

    ends = zip(_changing(w), _changing(start), strict=True)
    return Unrolled(
        None if not update.is_delta and all(each is anchor for each in at) else Coefficients.of(at, tokens),
        Coefficients.of(values, tokens),
        tuple(None if last is first else Coefficients.of([last], tokens) for last, first in ends),
    )


def _changing(w: FastWeight) -> tuple[Any, ...]:
    """What a step may replace, in the order of `Unrolled.end`."""
    return w.value, w.momentum, *w.state


def _where(filled: Tensor | None, stepped: Any, before: Sum) -> Any:
    """`stepped` in the slots that hold a token. It must be a `Sum`, which poses as a tensor."""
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


class TokenWeights(NamedTuple):
    """`Parameters` that give each token the weights that its row of `at` describes."""

    terms: Sequence[Sequence[Tensor] | dict[int, Tensor]]  # each parameter's `terms_of`
    writes: Sequence[Sequence[Write]]
    at: Coefficients
    fast: Sequence[bool]

    def term(self, index: int, term: int, transposed: bool = False) -> Tensor:
        return self.terms[index][term].mT if transposed else self.terms[index][term]

    def product(self, x: Tensor, index: int, transposed: bool) -> Tensor:
        if not self.fast[index]:
            return torch.bmm(x, self.term(index, VALUE, transposed))
        y = None
        # On a CPU, a pass over memory costs as much as a product. So this adds in place.
        for left, right in self.writes[index]:
            assert left is not None
            inputs, errors = (right, left) if transposed else (left, right)
            y = _add_product(y, torch.bmm(x, inputs.mT) * self.at.of_gradients, errors)
        for term, coefficient in self.at.of_terms.items():
            y = _add_product(y, x * coefficient, self.term(index, term, transposed))
        assert y is not None
        return y

    def vector(self, index: int) -> Tensor:
        if not self.fast[index]:
            return self.term(index, VALUE).expand(-1, self.at.of_gradients.shape[1], -1)
        coefficients = [*self.at.of_terms.values(), *[self.at.of_gradients] * len(self.writes[index])]
        rows = [self.term(index, term) for term in self.at.of_terms] + [w.right for w in self.writes[index]]
        return torch.bmm(torch.cat(coefficients, 2), torch.cat(rows, 1))


def advance(w: FastWeight, writes: Sequence[Write], end: Sequence[Coefficients | None]) -> FastWeight:
    """A parameter after a piece, given that piece's `Unrolled.end`."""
    terms = terms_of(w)

    def evaluate(of_terms: dict[int, Tensor], of_gradients: Tensor) -> Any:
        total = None
        for left, right in writes:
            total = _add_product(total, of_gradients if left is None else left.mT * of_gradients, right)
        for term, coefficient in of_terms.items():
            total = terms[term] * coefficient if total is None else total.addcmul_(terms[term], coefficient)
        return total

    W, S, *state = (x if last is None else evaluate(*last) for x, last in zip(_changing(w), end, strict=True))
    return w.replace(value=W, momentum=S, state=tuple(state))


def _add_product(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """Adds ab in place. None is zero."""
    return torch.bmm(a, b) if total is None else total.baddbmm_(a, b)
