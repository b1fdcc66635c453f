"""The mistakes that are natural in writing a rule, refused before they can cost a run or change a state."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fastweights.common.errors import InputError
from fastweights.ops.rules import BlockRule, FastWeight, Rule
from fastweights.ops.stepping import gate_names, step_gates

_METHODS = ("max_lr", "start", "gradient_at", "error", "step", "end_chunk", "window")


def check_rule(rule: Rule, shape: tuple[int, ...]) -> None:
    """Looks at `rule`'s attributes, and has it take one step on a parameter of `shape`, `(rows, columns)`."""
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
    for name in _METHODS:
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
