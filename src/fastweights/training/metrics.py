"""A run's results: its scores on the held-out text, its training losses, and a plot of both.

Text is scored in bits per byte, which is comparable across tokenizers, and a recall task by its share of
exact answers. Each score is taken twice: as the model is, and with its memory's writes turned off.
"""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from transformers import PreTrainedTokenizerBase

from fastweights.common.errors import FailedRun
from fastweights.common.terminal import progress_bars
from fastweights.data.corpus import TokenFile, document_positions
from fastweights.data.haystack import Haystack, Scorer
from fastweights.data.tasks import Task, training_tasks
from fastweights.layers.base import has_writes, writes_disabled
from fastweights.models.base import CausalLM
from fastweights.training.checkpoints import Progress
from fastweights.training.folder import RunFolder
from fastweights.training.settings import TEXT, TrainingSettings

_PIECE_TOKENS = 2048
_RECALL_SAMPLES, _RECALL_ROWS = 50, 10
_CURVES = {"training_bits_per_byte": "bits per byte", "training_answer_loss": "nats per token of an answer"}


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
    # The loop checks the loss before each update, so it cannot see if the last update diverged.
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
    model: CausalLM, haystack: Haystack, tasks: dict[str, Task], settings: TrainingSettings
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
    """The entries `name` and `name_without_writes`. Each is None where there is nothing to score."""
    writing = not_writing = None
    if score is not None:
        writing = score()
        if has_writes(model):
            with writes_disabled(model):
                not_writing = score()
    return {name: writing, f"{name}_without_writes": not_writing}


def plot_loss(metrics: dict[str, Any], file: Path) -> None:
    """Draws the training losses by step, with the held-out bits per byte as horizontal lines."""
    curves = {label: metrics[name] for name, label in _CURVES.items() if metrics[name]}
    figure = Figure(figsize=(7, 1 + 3 * len(curves)), layout="constrained")
    figure.suptitle(f"{metrics['variant']}, {metrics['parameters']:,} parameters")
    for row, (label, points) in enumerate(curves.items(), 1):
        axes = figure.add_subplot(len(curves), 1, row, xlabel="step", ylabel=label)
        axes.plot(*zip(*points, strict=True), color="0.45", linewidth=1, label="training")

    writing, not_writing = metrics["bits_per_byte"], metrics["bits_per_byte_without_writes"]
    if writing is not None:
        axes = figure.axes[0]
        if not_writing is not None:
            label = f"held out, memory not writing: {not_writing:.3f}"
            axes.axhline(not_writing, color="C1", linestyle="--", label=label)
        label = "held out" if not_writing is None else "held out, memory writing"
        axes.axhline(writing, color="C0", label=f"{label}: {writing:.3f}")
        axes.legend()
    figure.savefig(file, dpi=130)
