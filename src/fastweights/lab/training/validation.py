"""Scoring a bounded part of the held-out data while a run trains.

The first process scores a plain copy of the model. So validation needs no other process, and cannot touch
what training depends on: a sharded model's state, an optimizer's hooks or the random numbers. A run with
a base is never sharded, and scores the model that it trains, as a second base might not fit in memory.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fastweights.lab.samples.corpus import document_positions
from fastweights.lab.training.metrics import RECALL_SAMPLES, HeldOut
from fastweights.lab.training.processes import Trained
from fastweights.lab.training.settings import TEXT, TrainingSettings
from fastweights.ops.losses import cross_entropies


@dataclass(frozen=True)
class Validation:
    """Scores weights on the same samples each time. `model` is left on its device, and in its mode."""

    model: Trained
    held_out: HeldOut
    settings: TrainingSettings
    device: torch.device

    def __call__(self, weights: Mapping[str, Any]) -> dict[str, float]:
        """The `bits_per_byte` of the text, and `recall/TASK` for each recall task."""
        length = self.settings.length * self.settings.carry
        count, scores = max(1, self.settings.validation_tokens // length), {}
        home, training = self.model.device, self.model.training
        self.model.load_state_dict(weights)
        self.model.to(self.device).eval()
        devices = [] if self.device.type == "cpu" else [self.device]
        with torch.no_grad(), torch.random.fork_rng(devices, device_type=self.device.type):
            if TEXT in self.settings.tasks:
                scores["bits_per_byte"] = self._bits_per_byte(length, count)
            recall = self.held_out.recall(self.model, min(count, RECALL_SAMPLES), lambda tokens: None)
        self.model.to(home).train(training)
        return scores | {f"recall/{task}": share for task, share in recall.items()}

    def _bits_per_byte(self, length: int, count: int) -> float:
        """On `count` samples that are spread evenly over the text, and read as those of training are."""
        tokens, nats = self.held_out.tokens, 0.0
        length = min(length, len(tokens) - 1)
        starts = np.linspace(0, len(tokens) - 1 - length, min(count, (len(tokens) - 1) // length), dtype=int)
        for rows in np.split(starts, range(self.held_out.rows, len(starts), self.held_out.rows)):
            samples = torch.stack([tokens.read(start, length + 1) for start in rows]).to(self.device)
            positions = torch.stack([document_positions(ids, tokens.separator) for ids in samples])
            fields, cache = (samples[:, :-1], positions[:, :-1], samples[:, 1:]), None
            for ids, places, targets in zip(*(x.split(self.settings.length, 1) for x in fields), strict=True):
                output = self.model(ids, cache=cache, position_ids=places, use_cache=True)
                cache, losses = output.cache, cross_entropies(output.logits.flatten(0, 1), targets.flatten())
                nats += losses[targets.flatten() != tokens.separator].sum().item()
        # The samples are taken to have as many bytes to a token as the whole text has.
        return nats / math.log(2) / (len(starts) * length * self.held_out.bytes / (len(tokens) - 1))
