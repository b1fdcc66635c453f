"""Teaching a model the recall task, so that what it learns on short texts holds on long ones."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset
from transformers import Trainer

from fastweights.models._causal_lm import CausalLM
from fastweights.training._recall_task import DIGITS, RecallTask
from fastweights.training._trainer import run_trainer, samples_needed, training_arguments

TRAINING_LENGTH = 128
_BATCH_SIZE = 16
_LEARNING_RATE = 1e-2
_WRITE_PENALTY = 2.0
# The shares of training between which the penalty grows from nothing to its full weight.
_PENALTY_RAMP = (0.4, 0.6)


def train_recall(model: CausalLM, task: RecallTask, steps: int, seed: int, label: str) -> None:
    """Trains `model` in place, on the answer's digits alone."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = training_arguments(
            Path(folder),
            steps,
            learning_rate=_LEARNING_RATE,
            per_device_train_batch_size=_BATCH_SIZE,
            save_strategy="no",
            seed=seed,
        )
        samples = _Samples(task, samples_needed(arguments), seed)
        run_trainer(_RecallTrainer(model, arguments, train_dataset=samples), label)
    model.eval()


class _Samples(Dataset):
    def __init__(self, task: RecallTask, count: int, seed: int) -> None:
        self.task, self.count, self.seed = task, count, seed

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        rng = np.random.default_rng([self.seed, index])
        return {"input_ids": self.task.sample(rng, TRAINING_LENGTH, depth=rng.random())}


class _RecallTrainer(Trainer):
    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        ids = inputs["input_ids"]
        output = model(ids[:, :-1], logits_to_keep=DIGITS, output_traces=True)
        loss = F.cross_entropy(output.logits.flatten(0, 1), ids[:, -DIGITS:].flatten())
        # Stray writes cost nothing in a short text, and bury the key in a long one. The penalty
        # waits until the model has a use for writing, or it would close every gate for good.
        penalty = np.interp(self.state.global_step / self.args.max_steps, _PENALTY_RAMP, (0, _WRITE_PENALTY))
        for trace in output.traces:
            loss = loss + penalty * _stray_writes(trace.strength) / len(output.traces)
        return loss


def _stray_writes(strength: Tensor) -> Tensor:
    """The mean of `strength` `[batch, time, heads]` before the answer, less each row's strongest few.

    A key needs one write for each digit, so that many are free. Reads are normalised, so nothing resists
    a penalty on them until one gate closes, and a closed gate has no gradient to open it.
    """
    by_token = strength[:, : 1 - DIGITS].mean(-1)
    return by_token.sort(descending=True).values[:, DIGITS:].mean()
