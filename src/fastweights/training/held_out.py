"""A run's metrics: its losses in training, and its scores on the held-out text."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from transformers import PreTrainedTokenizerBase

from fastweights.common.errors import FailedRun
from fastweights.common.terminal import progress_bars
from fastweights.data.corpus import TokenFile, document_positions
from fastweights.data.tasks.babi import training_tasks
from fastweights.data.tasks.haystack import Haystack
from fastweights.data.tasks.problem import Task
from fastweights.data.tasks.scoring import Scorer
from fastweights.layers.base import has_writes, writes_disabled
from fastweights.models.base import CausalLM
from fastweights.training.checkpoints import Progress
from fastweights.training.folder import RunFolder
from fastweights.training.settings import TEXT, Settings

_PIECE_TOKENS = 2048
_RECALL_SAMPLES, _RECALL_ROWS = 50, 10


def measure(
    model: CausalLM, tokenizer: PreTrainedTokenizerBase, folder: RunFolder, progress: Progress
) -> dict[str, Any]:
    """The content of `metrics.json`."""
    plan = folder.read_plan()
    settings, (train, held_out) = plan.settings, TokenFile.pair(folder.work, tokenizer)

    def curve(name: str, scale: float) -> list[tuple[float, float]]:
        return [(entry["step"], entry[name] * scale) for entry in progress.log_history if name in entry]

    def bits_per_byte() -> float:
        return count_bits(model, held_out, settings.length) / plan.held_out_bytes

    tasks = training_tasks(settings.recall_tasks, folder.work, held_out=True)
    recall = partial(_recall, model, Haystack(held_out.mapped(), tokenizer), tasks, settings)
    metrics = {
        "variant": model.config.variant,
        "parameters": model.num_parameters(),
        "training_tokens": settings.training_tokens,
        "held_out_bytes": plan.held_out_bytes,
        **_with_control("bits_per_byte", bits_per_byte if TEXT in settings.tasks else None, model),
        **_with_control("recall", recall if tasks else None, model),
        "training_bits_per_byte": curve("loss", len(train) / plan.train_bytes / math.log(2)),
        "training_answer_loss": curve("answer_loss", 1),
    }
    # Training's own check sees the loss before each step, so it misses what the last step did.
    with torch.no_grad():
        probe = held_out.read(0, settings.length)[None].to(model.device)
        loss = metrics["bits_per_byte"] or model(probe, labels=probe).loss.item()
    if not math.isfinite(loss):
        raise FailedRun(f"the held-out loss is {loss}; start anew with a lower --learning-rate")
    return metrics


@torch.no_grad()
def count_bits(model: CausalLM, tokens: TokenFile, training_length: int) -> float:
    """The bits that `model` needs for the text in `tokens`, each document read as one stream.

    Full attention would grow without bound, so such a model starts afresh every `training_length` tokens.
    """
    carried = model.config._state_is_bounded()
    size = _PIECE_TOKENS if carried else training_length
    nats, cache = 0.0, None
    with progress_bars(transient=True) as bars:
        for start in bars.track(range(0, len(tokens) - 1, size), description="Scoring"):
            ids = tokens.read(start, size + 1).to(model.device)
            positions = document_positions(ids[:-1], tokens.separator)
            output = model(ids[None, :-1], cache=cache, position_ids=positions[None], use_cache=carried)
            cache = output.cache
            # A separator is not text, so it costs nothing.
            nats += F.cross_entropy(
                output.logits[0], ids[1:], ignore_index=tokens.separator, reduction="sum"
            ).item()
    return nats / math.log(2)


def _recall(
    model: CausalLM, haystack: Haystack, tasks: dict[str, Task], settings: Settings
) -> dict[str, float]:
    """Each task's share of exact answers, at the length of the longest training samples."""
    length, rows = settings.length * settings.carry, min(_RECALL_ROWS, settings.batch_size)
    with progress_bars(transient=True) as bars:
        bar = bars.add_task("Scoring", total=len(tasks) * length * _RECALL_SAMPLES)
        scorer = Scorer(model, haystack, settings.seed, rows, partial(bars.advance, bar))
        return {
            name: sum(scorer.score(task, length, _RECALL_SAMPLES)) / _RECALL_SAMPLES
            for name, task in tasks.items()
        }


def _with_control(name: str, score: Callable[[], Any] | None, model: CausalLM) -> dict[str, Any]:
    writing, controlled = score and score(), score is not None and has_writes(model)
    with writes_disabled(model):
        return {name: writing, f"{name}_without_writes": score() if score and controlled else None}
