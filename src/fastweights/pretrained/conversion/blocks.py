"""Running the base one block at a time. Its weights stay on the CPU, and one block's go to the device."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from fastweights.ops.state import map_tensors
from fastweights.pretrained.adapter.attention import Seen, inspect_heads, slide
from fastweights.pretrained.adapter.calls import BRANCH, INPUTS_KEYWORD, MemoryInputs
from fastweights.pretrained.anatomy import attention_modules, random_ids, trial, weight_sharing_copy
from fastweights.pretrained.sliding import SPAN, Places

# Logits are made for this many tokens at a time, as they are far larger than hidden states.
_LOGITS_AT_ONCE = 256


class Blocks:
    """The blocks of `base`, for texts of up to `length` tokens. Hidden states are `[1, time, width]`."""

    def __init__(self, base: PreTrainedModel, length: int, device: torch.device) -> None:
        self.length, self.device, heads = length, device, inspect_heads(base)
        self.shape = heads[0].shape
        # The most tokens that the base sees in each block, in such a text.
        self.own_windows = [min(seen.scoring.own_window or length, length) for seen in heads]
        self._model = model = weight_sharing_copy(base)
        self._attention, self._keywords = attention_modules(model), dict[nn.Module, Any]()
        self._blocks = list(self._attention)

        def record(block: nn.Module, args: Any, kwargs: Any) -> None:
            self._keywords[block] = kwargs

        # This call leaves each block's arguments, with a table of rotations that serves any window.
        slide(model, length + min(length, SPAN))
        with trial(model, dict.fromkeys(self._blocks, record)):
            model.base_model(random_ids(model, 1, 2), use_cache=False)
        decoder = model.get_decoder()
        self._head = nn.Sequential(decoder.norm, model.get_output_embeddings())
        # What is left of the copy only embeds, in its family's own way.
        decoder.layers, decoder.norm = nn.ModuleList(), nn.Identity()
        self._weights = lru_cache(1)(self._on_device)

    def __len__(self) -> int:
        return len(self._blocks)

    def embed(self, ids: Tensor) -> Tensor:
        """The first block's input for `ids` `[time]`, on the CPU."""
        return self._model.base_model(ids[None], use_cache=False)[0]

    @torch.no_grad()
    def run_base(self, number: int, hidden: Tensor, observe: Callable[[Seen], None] | None = None) -> Tensor:
        """`run` with the base's own attention, which `observe` is shown."""
        return self.run(number, hidden, self.length, observe=observe)

    def run(self, number: int, hidden: Tensor, window: int, branch: Any = None, **more: Any) -> Tensor:
        """One block's output, on the device, with `branch` in its attention. `more` go to `MemoryInputs`."""
        block, places = self._blocks[number], Places(torch.zeros(1, dtype=torch.long), hidden.shape[1])
        keywords = {name: map_tensors(self._moved, x) for name, x in self._keywords[block].items()}
        keywords[INPUTS_KEYWORD] = MemoryInputs({}, {}, places=places, window=window, **more)
        weights = self._weights(block)
        with ExitStack() as undo:
            if branch is not None:
                self._attention[block].add_module(BRANCH, branch)
                undo.callback(delattr, self._attention[block], BRANCH)
            return functional_call(block, weights, (self._moved(hidden),), keywords)

    def run_from(self, first: int, hidden: Tensor, window: int, branches: Mapping[int, nn.Module]) -> Tensor:
        """The last block's output. The backward pass runs each block again, so it too holds one at a time."""
        hidden = hidden.detach().requires_grad_()
        for number in range(first, len(self)):
            arguments = number, hidden, window, branches.get(number)
            # The other kind cannot run a memory that is made from parts.
            hidden = checkpoint(self.run, *arguments, use_reentrant=True)
        return hidden

    def pull_toward(self, hidden: Tensor, target: Tensor, window: int) -> float:
        """Backpropagates the mean KL divergence of the predictions beyond `window` from the `target`'s.

        Both are outputs of the last block. Returns that divergence.
        """
        weights, total, gradients = self._weights(self._head), 0.0, []
        beyond = hidden[0, window:]
        pieces = (x.split(_LOGITS_AT_ONCE) for x in (beyond.detach(), self._moved(target[0, window:])))
        for ours, theirs in zip(*pieces, strict=True):
            logits = functional_call(self._head, weights, ours.requires_grad_())
            with torch.no_grad():
                log_q = logits.log_softmax(1, torch.float32)
                log_p = functional_call(self._head, weights, theirs).log_softmax(1, torch.float32)
                p = log_p.exp()
                total += torch.dot(p.flatten(), log_p.sub_(log_q).flatten()).item()
                error = log_q.exp_().sub_(p).to(logits.dtype)
            gradients += torch.autograd.grad(logits, ours, error)
        beyond.backward(torch.cat(gradients) / len(beyond))
        return total / len(beyond)

    def _moved(self, x: Tensor) -> Tensor:
        return x.to(self.device)

    def _on_device(self, module: nn.Module) -> dict[str, Tensor]:
        return {name: self._moved(x) for name, x in (*module.named_parameters(), *module.named_buffers())}
