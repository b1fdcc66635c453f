"""Distillation on text that a model writes itself, after Sleep (arXiv 2606.03979, section 3.3)."""

from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastweights.common.checks import Size, check
from fastweights.ops.matrices import widened

# Decoding a few rows takes nearly as long as many, so several steps' dreams are written together.
_ROWS_AT_ONCE, _TOKENS_AT_ONCE = 64, 2**15


class Dreams:
    """A loss that holds a language model to what it knows now, while it learns other text.

        loss = the mean over a dream's tokens of KL(p₀ ‖ p)

    p₀ is the next-token distribution of a frozen copy of the model, and p that of the model in training.
    A dream is a random token, and a sample of what the copy expects after it. So no earlier text is needed.

    Args:
        model: a causal language model of transformers, ours or another. It is copied as it is now.
        length: the tokens in a dream.
        rows: the dreams in a step. A quarter of the batch is enough.
        seed: with the step, it decides the dreams. Give each process its own.
    """

    def __init__(self, model: nn.Module, *, length: int, rows: int = 1, seed: int = 0) -> None:
        if not hasattr(model, "generate"):
            raise TypeError(f"Dreams needs a causal language model, unwrapped; got {type(model).__name__}")
        check(Size, length=length, rows=rows)
        self._teacher: Any = deepcopy(model).eval().requires_grad_(False)
        self._length, self._rows, self._seed = length, rows, seed
        self._steps_at_once = max(1, min(_ROWS_AT_ONCE, _TOKENS_AT_ONCE // length) // rows)
        self._written: dict[int, tuple[Tensor, ...]] = {}

    def ids(self, step: int) -> Tensor:
        """The dreams of `step`, `[rows, length]`. Each step has new ones."""
        batch, index = divmod(step, self._steps_at_once)
        if batch not in self._written:
            self._written = {batch: self._sample(hash((self._seed, batch))).split(self._rows)}
        return self._written[batch][index]

    def loss(self, model: nn.Module, step: int) -> Tensor:
        """How far `model` has moved from the copy on the dreams of `step`, in nats a token."""
        then, now = (
            widened(each(self.ids(step), use_cache=False).logits).flatten(0, 1).log_softmax(-1)
            for each in (self._teacher, model)
        )
        return F.kl_div(now, then, reduction="batchmean", log_target=True)

    @torch.no_grad()
    def _sample(self, seed: int) -> Tensor:
        """`generate` would draw from the user's random numbers, and follow the model's settings for chat."""
        table, shape = self._teacher.get_input_embeddings().weight, (self._steps_at_once * self._rows, 1)
        generator = torch.Generator().manual_seed(seed)
        tokens = [torch.randint(len(table), shape, generator=generator).to(table.device)]
        state: dict[str, Any] = {}
        while len(tokens) < self._length:
            output = self._teacher(tokens[-1], use_cache=True, **state)
            state = {name: x for name, x in output.items() if name.startswith(("cache", "past_key_values"))}
            if not state:
                raise TypeError(f"{type(self._teacher).__name__} returns no cache, so it cannot write dreams")
            # Unlike `multinomial`, this takes one number a row, and lets a diverged model reach its NaN loss.
            sums = widened(output.logits[:, -1]).softmax(-1).cumsum(-1)
            drawn = torch.rand(shape, generator=generator).to(sums) * sums[:, -1:]
            tokens.append((sums < drawn).sum(-1, keepdim=True))
        return torch.cat(tokens, 1)
