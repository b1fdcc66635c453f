"""The neural memory layer: gates from local context, and `ops.memory_scan`."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from fastweights.layers._gates import Gates
from fastweights.layers._inputs import check_heads
from fastweights.layers._level import Level
from fastweights.layers._memory_layer import MemoryLayer, NeuralMemoryState, Scanned
from fastweights.layers._memory_step import fused_step
from fastweights.layers._structure import ModuleStructure, draw_mlp, mlp_weights
from fastweights.ops import MemoryState, _reference, memory_read, memory_scan
from fastweights.ops._backends import Backend
from fastweights.ops._network import DecayTo, Objective, Rule, Tokens, Update
from fastweights.ops._scan import check_choice, check_objective, check_sizes


class NeuralMemory(MemoryLayer):
    """A long-term memory for any `[batch, time, dim]` input: a small network, trained as it reads.

    Args:
        dim: the size of the input and the output.
        heads: independent memories, each of size `dim / heads`.
        depth: layers in each memory; 1 is a matrix.
        expansion: the size of its hidden layers, in head sizes.
        chunk_size: tokens that share an anchor. It is part of the model.
        structure: makes a head's network from the head's size, in place of `depth` and `expansion`. The
            module maps `[..., size]` to the same shape. It runs a token at a time, which is slow.
        objective, rule, decay_to, backend: as in `ops.memory_scan`.
        rate: scales the bound on θ. 1 is stable for the built-in structures under the squared error.
        momentum, decay: False removes that gate.
        convolution_size: tokens that a query, key or value sees; gates see twice as many. 0 removes both.
        writes: False leaves the memory at its initial weights. See also `writes_disabled`.
    """

    def __init__(
        self,
        dim: int,
        heads: int = 4,
        depth: int = 2,
        expansion: int = 2,
        chunk_size: int = 64,
        *,
        structure: Callable[[int], nn.Module] | None = None,
        objective: Objective = "squared_error",
        rule: Rule = "delta",
        decay_to: DecayTo = "initial",
        momentum: bool = True,
        decay: bool = True,
        rate: float = 1.0,
        convolution_size: int = 4,
        writes: bool = True,
        backend: Backend = "auto",
    ) -> None:
        check_heads(dim, heads)
        check_sizes(depth=depth, expansion=expansion, chunk_size=chunk_size)
        check_sizes(0, convolution_size=convolution_size)
        check_objective(objective)
        check_choice("rule", rule, Rule)
        check_choice("decay_to", decay_to, DecayTo)
        check_choice("backend", backend, Backend)
        if not 0 < rate < math.inf:
            raise ValueError(f"rate must be a positive number, got {rate!r}")
        if isinstance(objective, nn.Module) and objective.state_dict():
            raise ValueError(
                "the objective must have no parameters or buffers, as nothing would train or save them"
            )
        if (structure is not None or callable(objective)) and backend not in ("auto", "reference"):
            raise ValueError(f'the {backend} backend takes only the built-in parts; use backend="auto"')

        module = None if structure is None else ModuleStructure(structure, dim // heads)
        if module is None:
            weights, shape = mlp_weights(heads, dim // heads, depth, expansion), f"{depth=}, {expansion=}"
        else:
            weights = nn.ParameterList([torch.empty(heads, 1, sum(module.counts))])
            shape = f"structure={module.name} of {sum(module.counts)}"
        # Under "minibatch", a chunk of equal keys takes chunk_size steps from one anchor.
        max_lr = rate / chunk_size if rule == "minibatch" else rate
        gates = Gates(dim, heads, context=2 * convolution_size, max_lr=max_lr, momentum=momentum, decay=decay)
        super().__init__(dim, heads, chunk_size, convolution_size, weights, gates)
        self._update = Update(rule, decay_to, chunk_size, objective, module)
        self.backend, self.writes = backend, writes
        # What a checkpoint's weights do not reveal about a memory from parts.
        self._parts = {
            "structure": module and module.name,
            "objective": _name(objective),
            "rule": rule,
            "decay_to": decay_to,
            "rate": rate,
            "chunk_size": chunk_size,
        }
        self._description = (
            f"{dim=}, {heads=}, {shape}, {chunk_size=}, objective={_name(objective)}, {rule=}, {decay_to=}, "
            f"{momentum=}, {decay=}, {convolution_size=}"
        )
        self.reset_parameters()

    def memory_levels(self) -> list[Level]:
        """The weights, and their momentum if there is one. See `describe_levels`."""
        if not self.writes:
            return []
        weights = Level(
            name="weights",
            parameters=sum(w.numel() for w in self.initial_weights),
            compresses="keys → values",
            objective=_name(self._update.objective).replace("_", " "),
            period=1,
            unit="token",
        )
        momentum = replace(
            weights, name="momentum", compresses="the memory's gradients", objective="dot product"
        )
        return [weights] if self.gates.momentum is None else [momentum, weights]

    def _draw_parameters(self) -> Iterator[tuple[Tensor, Tensor]]:
        if isinstance(structure := self._update.structure, ModuleStructure):
            yield self.initial_weights[0], structure.draw(self.heads)
        else:
            yield from draw_mlp(self.initial_weights)
        yield from super()._draw_parameters()

    def _read(self, q: Tensor, memory: MemoryState) -> Tensor:
        """`ops.memory_read`, for any structure."""
        if self._update.structure is None:
            return memory_read(q, memory)
        q = q.transpose(1, 2).to(memory.weights[0].dtype)
        return self._update.structure(q, memory.weights).transpose(1, 2)

    def _step(
        self, x: Tensor, state: NeuralMemoryState, mask: Tensor | None, reset: Tensor | None
    ) -> tuple[Tensor, NeuralMemoryState] | None:
        return fused_step(self, self._update, x, state, mask, reset)

    def _write_and_read(
        self,
        x: Tensor,
        qkv: Tensor,
        state: NeuralMemoryState,
        mask: Tensor | None,
        reset: Tensor | None,
        write: bool,
    ) -> Scanned:
        gates, history = self.gates(x, state._gate_history, mask, reset, self.backend)
        gates, update = gates if write else gates.closed(), self._update
        q, k, v = qkv.unbind(2)
        if update.structure is not None and x.numel():
            tokens = Tokens.of(q, k, v, gates.lr, gates.log_momentum, gates.log_retention)
            read, memory, surprise = _reference.scan(
                tokens, state.memory._wide_enough(q.dtype), update, mask, reset
            )
        elif update.structure is not None:
            read, memory, surprise = q, state.memory, gates.lr.detach()
        else:
            read, memory, surprise = memory_scan(
                q,
                k,
                v,
                state.memory,
                lr=gates.lr,
                log_momentum=gates.log_momentum,
                log_retention=gates.log_retention,
                objective=update.objective,
                rule=update.rule,
                decay_to=update.decay_to,
                chunk_size=update.chunk_size,
                mask=mask,
                reset=reset,
                backend=self.backend,
                return_surprise=True,
            )
        return read, replace(state, memory=memory, _gate_history=history), gates, surprise


def _name(objective: Objective) -> str:
    return (
        objective if isinstance(objective, str) else getattr(objective, "__name__", type(objective).__name__)
    )
