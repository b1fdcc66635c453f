"""Recall by length and depth."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from fastweights.models._causal_lm import CausalLM
from fastweights.training._recall_task import DIGITS, RecallTask

DEPTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
_ROWS, _PIECE_TOKENS = 10, 512


def recall_by_length(
    model: CausalLM, task: RecallTask, lengths: Sequence[int], samples: int, seed: int
) -> Iterator[list[int]]:
    """For each length, the exact answers out of `samples` at each of `DEPTHS`. `seed` fixes the texts."""
    for length in lengths:
        rng = np.random.default_rng([seed, length, 1])  # The 1 keeps these apart from training's seeds.
        ids = torch.stack(
            [task.sample(rng, length, depth).byte() for depth in DEPTHS for _ in range(samples)]
        )
        correct = torch.cat([answers_correctly(model, rows.long()) for rows in ids.split(_ROWS)])
        yield correct.view(len(DEPTHS), samples).sum(1).tolist()


@torch.inference_mode()
def answers_correctly(model: CausalLM, ids: Tensor) -> Tensor:
    """Whether greedy decoding gives the digits that each row of `ids` ends with, `[batch]`."""
    ids, cache = ids.to(model.device), None
    for piece in ids[:, : -DIGITS - 1].split(_PIECE_TOKENS, 1):
        cache = model(piece, cache=cache, use_cache=True, logits_to_keep=1).cache
    # Greedy decoding is right exactly when each true digit is the likeliest after the true ones before it.
    logits = model(ids[:, -DIGITS - 1 : -1], cache=cache).logits
    return (logits.argmax(-1) == ids[:, -DIGITS:]).all(1).cpu()
