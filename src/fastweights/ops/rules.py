"""Update rules: how a memory's weights follow from their gradients.

`Rule` steps at every token, and `BlockRule` once a chunk. `Minibatch` and `Delta` are the two that the
kernels know. docs/memory.md is the guide to writing one.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from fastweights.common.errors import InputError
from fastweights.ops.state import MemoryState

RuleName = Literal["minibatch", "delta"]
DecayTo = Literal["initial", "zero"]


class FastWeight(NamedTuple):
    """One of a memory's parameters, as a rule sees it. Tensors are `[..., rows, columns]`.

    The leading dimensions count memories. A vector is one row, and an `nn.Linear`'s weight is `[out, in]`.

    Attributes:
        value: W.
        momentum: S, which starts at zero.
        state: what else the rule keeps, from `Rule.start`.
        anchor: W at the start of the chunk.
        initial: W at the start of the document.
        rest: R, where decay leads: `initial`, or None for zero.
    """

    value: Tensor
    momentum: Tensor
    state: tuple[Tensor, ...]
    anchor: Tensor
    initial: Tensor
    rest: Tensor | None

    def decayed(self, retention: Tensor, value: Tensor | None = None) -> Tensor:
        """R + β (W − R). `value` takes the place of W."""
        value = self.value if value is None else value
        return retention * value if self.rest is None else torch.lerp(self.rest, value, retention)

    def replace(
        self,
        *,
        value: Tensor | None = None,
        momentum: Tensor | None = None,
        state: tuple[Tensor, ...] | None = None,
    ) -> "FastWeight":
        """The parameter after a step. What is left out stays as it is."""
        value = self.value if value is None else value
        momentum = self.momentum if momentum is None else momentum
        state = self.state if state is None else tuple(state)
        return FastWeight(value, momentum, state, self.anchor, self.initial, self.rest)


class StepGates(NamedTuple):
    """What the input decides about a step. Tensors are `[..., 1, 1]`, so that they scale a `FastWeight`'s.

    Attributes:
        lr: θ. It is 0 where the write gate is closed.
        momentum: η, or 0 without that gate.
        retention: β, or 1 without that gate.
        place: the tokens of its chunk that come before this one.
        extra: the rule's `extra_gates` and `place_gates`, by name.
    """

    lr: Tensor
    momentum: Tensor
    retention: Tensor
    place: Tensor
    extra: Mapping[str, Tensor]


class Rule:
    """An update rule that steps at every token, so that a token reads its own write. Subclasses give `step`.

    A rule holds settings, but no tensors, and changes no tensor in place. Autograd differentiates it. It runs
    a chunk at a time if `step` and `gradient_at` only add its tensors and scale them by gates, and fastest if
    `gradient_at` is the anchor. Anything nonlinear can go in `error` or `end_chunk` at no such cost.

    Attributes:
        uses_momentum, uses_decay: False tells a layer not to build that gate.
        extra_gates: more gates for the layer to make from its input: each one's name, and the value that it
            starts near. They are unbounded, so pass them through a sigmoid or a softplus.
        place_gates: names of gates that are one learned number for each place in a chunk, and start at 0.

    Example:
        >>> class Descent(fw.ops.Rule):
        ...     uses_momentum = False
        ...
        ...     def step(self, w, gradient, gates):
        ...         return w.replace(value=w.decayed(gates.retention) - gates.lr * gradient)
        >>> y, state = fw.NeuralMemory(dim=32, heads=2, rule=Descent())(torch.randn(1, 100, 32))
    """

    uses_momentum: ClassVar[bool] = True
    uses_decay: ClassVar[bool] = True
    extra_gates: ClassVar[Mapping[str, float]] = {}
    place_gates: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A parent's fast path computes the parent's equations.
        equations = {"start", "gradient_at", "error", "step", "end_chunk"}
        if equations & vars(cls).keys() and "backends" not in vars(cls):
            cls.backends = Rule.backends  # type: ignore[method-assign]

    @property
    def name(self) -> str:
        """What a checkpoint records: the class, and those of its attributes that are numbers or text."""
        attributes = {k: v for owner in (*type(self).__mro__[::-1], self) for k, v in vars(owner).items()}
        settings = (
            f"{name}={value!r}"
            for name, value in attributes.items()
            if isinstance(value, int | float | str) and not name.startswith("_") and not hasattr(Rule, name)
        )
        return f"{type(self).__name__}({', '.join(settings)})"

    def max_lr(self, chunk_size: int) -> float:
        """The largest stable θ. A chunk of equal keys takes `chunk_size` steps from one anchor.

        A layer multiplies it by its `rate`, and by 0.2 if it has a momentum gate, whose η reaches 0.8.
        """
        return 1 / chunk_size

    def start(self, initial: Tensor) -> tuple[Tensor, ...]:
        """A parameter's `FastWeight.state` before any token. Each tensor keeps the leading dimensions."""
        return ()

    def gradient_at(self, w: FastWeight, gates: StepGates) -> Tensor:
        """The weights at which a token's gradient is taken."""
        return w.anchor

    def error(self, error: Tensor, gates: StepGates) -> Tensor:
        """What is backpropagated, given ∂loss/∂M(k) `[..., tokens, size]`. Gates are `[..., tokens, 1]`."""
        return error

    def step(self, w: FastWeight, gradient: Tensor, gates: StepGates) -> FastWeight:
        """A parameter after a token, from the gradient of that token's loss."""
        raise NotImplementedError(f"the rule {type(self).__name__} has no step method")

    def end_chunk(self, w: FastWeight) -> FastWeight:
        """Runs when a chunk's last token has been written and read. Its value is the next anchor."""
        return w

    def backends(self, depth: int, objective: str, decay_to: DecayTo) -> tuple[str, ...]:
        """The backends on which `scan` runs the built-in network with these options."""
        return ()

    def scan(
        self, q: Tensor, k: Tensor, v: Tensor, state: MemoryState, **options: Any
    ) -> tuple[Tensor, MemoryState, Tensor]:
        """A fast path of the rule's own, for calls that `backends` accepts.

        It gets `memory_scan`'s arguments but for `rule`, and returns the reads, the state and the surprise.
        """
        raise NotImplementedError(f"the rule {type(self).__name__} lists backends, but has no scan method")


class BlockRule(Rule):
    """An update rule that steps once a chunk. `step` may do anything, and the memory may be any module.

    All of a chunk's tokens read the weights that it started with, so attention should cover a chunk.

    `step` gets the gradient of Σ θ_t loss_t over the last `window` tokens, at the current weights. Its
    gates stand for the whole chunk: `lr` is 1, `retention` is the tokens' product, and the rest are means.

    Example:
        >>> class Sign(fw.ops.BlockRule):
        ...     uses_momentum = False
        ...
        ...     def step(self, w, gradient, gates):
        ...         return w.replace(value=w.decayed(gates.retention) - 0.01 * torch.tanh(100 * gradient))
        >>> y, state = fw.NeuralMemory(dim=32, heads=2, rule=Sign())(torch.randn(1, 100, 32))
    """

    def window(self, chunk_size: int) -> int:
        """The tokens that a step's loss covers. More than a chunk makes the steps' losses overlap."""
        return chunk_size


class Minibatch(Rule):
    """Titans' rule, `"minibatch"`: gradients at the anchor, with momentum and decay.

    S_t = η_t S_{t−1} − θ_t g_t
    W_t = R + β_t (W_{t−1} − R) + S_t
    """

    @property
    def name(self) -> str:
        return "minibatch" if type(self) is Minibatch else super().name

    def step(self, w: FastWeight, gradient: Tensor, gates: StepGates) -> FastWeight:
        S = gates.momentum * w.momentum - gates.lr * gradient
        return w.replace(value=w.decayed(gates.retention) + S, momentum=S)


class Delta(Minibatch):
    """The default rule, `"delta"`: the same step, with the error taken at the current weights.

    In the built-in network only the last layer does so, which is what keeps it fast. See docs/memory.md.
    """

    @property
    def name(self) -> str:
        return "delta" if type(self) is Delta else super().name

    def max_lr(self, chunk_size: int) -> float:
        return 1.0

    def gradient_at(self, w: FastWeight, gates: StepGates) -> Tensor:
        return w.value


MINIBATCH, DELTA = Minibatch(), Delta()


def as_rule(rule: RuleName | Rule) -> Rule:
    """A caller's `rule` as an object."""
    if isinstance(rule, Rule):
        return rule
    if isinstance(rule, type) and issubclass(rule, Rule):
        raise ValueError(f"rule must be an instance; pass {rule.__name__}(), not the class")
    if rule not in ("minibatch", "delta"):
        raise InputError(f"rule is {rule!r:.60}; give one of minibatch, delta, or a Rule")
    return DELTA if rule == "delta" else MINIBATCH


def gate_names(rule: Rule) -> list[str]:
    """The rule's own gates, in the order in which a scan passes them around."""
    return [*rule.extra_gates, *rule.place_gates]


def step_gates(rule: Rule, place: Tensor, gates: Sequence[Tensor]) -> StepGates:
    """From θ, log η, log β and the rule's own gates."""
    lr, log_momentum, log_retention, *extra = gates
    named = dict(zip(gate_names(rule), extra, strict=True))
    return StepGates(lr, log_momentum.exp(), log_retention.exp(), place.to(lr.dtype), named)


def check_rule(rule: Rule, shape: tuple[int, ...]) -> None:
    """Refuses the mistakes that are natural in writing a rule. It tries a step on a parameter of `shape`."""
    if fault := _wrong_attribute(rule) or _wrong_step(rule, shape):
        raise InputError(f"the rule {type(rule).__name__} {fault}")


def _wrong_attribute(rule: Rule) -> str | None:
    attributes = [value for owner in (rule, *type(rule).__mro__) for value in vars(owner).values()]
    if isinstance(rule, nn.Module) or any(isinstance(x, Tensor | nn.Module) for x in attributes):
        return "holds tensors, which nothing would train or save; use numbers, extra_gates or place_gates"
    if not isinstance(rule.extra_gates, Mapping):
        return 'needs a dict as its extra_gates; give each name a starting logit, as in {"gamma": -3.0}'
    if isinstance(rule.place_gates, str):
        return 'needs a tuple as its place_gates; write it as ("offset",)'
    for name in ("max_lr", "start", "gradient_at", "error", "step", "end_chunk", "window"):
        if not callable(getattr(rule, name, len)):
            return f"has a value as its {name}; make that a method"
    if isinstance(rule, BlockRule) and type(rule).gradient_at is not Rule.gradient_at:
        return "has a gradient_at, but a block rule's gradient is at the current weights; leave it out"
    return None


def _wrong_step(rule: Rule, shape: tuple[int, ...]) -> str | None:
    with torch.device("cpu"), torch.no_grad():  # A model may be built on the meta device.
        drawn = torch.rand(5, 1, 1, *shape, generator=torch.Generator().manual_seed(0))
        value, momentum, anchor, initial, gradient = drawn
        state = rule.start(initial)
        if not isinstance(state, tuple | list) or not all(isinstance(x, Tensor) for x in state):
            return "must return a tuple of tensors from start; write it as (torch.zeros_like(initial),)"
        if any(x.shape[:2] != (1, 1) or x.ndim < 3 for x in state):
            return "must keep the leading dimensions in start; make a counter from initial[..., :1, :1]"
        gates = torch.full((4 + len(gate_names(rule)), 1, 1, 1, 1), 0.5)
        w, token = FastWeight(value, momentum, tuple(state), anchor, initial, initial), gates.unbind()
        given = step_gates(rule, token[0], token[1:])
        watched = [drawn, *state, *given[:-1], *given.extra.values()]
        before = [x.clone() for x in watched]
        rule.error(gradient, given)
        for name, result in {"step": rule.step(w, gradient, given), "end_chunk": rule.end_chunk(w)}.items():
            if not isinstance(result, FastWeight) or len(result.state) != len(state):
                return f"must return w.replace(...) from {name}; keep its state as long as start's"
        if not all(map(torch.equal, watched, before)):
            return "changes a tensor in place, which callers' states share; write W = W - x for W -= x"
    return None
