"""A run's results: its scores on the held-out text, and its curves.

Text is scored in bits per byte, which is comparable across tokenizers, and a recall task by its share of
right answers. Each score is taken twice: as the model is, and with its memory's writes turned off.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from transformers import PreTrainedTokenizerBase

from fastweights.common.errors import FailedRun
from fastweights.common.terminal import progress_bars
from fastweights.lab.samples.corpus import TokenFile, document_positions
from fastweights.lab.samples.haystack import Haystack, Scorer
from fastweights.lab.samples.tasks import training_tasks
from fastweights.lab.training.checkpoints import Progress
from fastweights.lab.training.code import Code
from fastweights.lab.training.folder import RunFolder
from fastweights.lab.training.processes import Trained
from fastweights.lab.training.settings import TEXT
from fastweights.layers.base import has_writes, writes_disabled
from fastweights.models.base import CausalLM
from fastweights.ops.losses import cross_entropies

_PIECE_TOKENS = 2048
RECALL_SAMPLES, _RECALL_ROWS = 50, 10


class HeldOut:
    """What a prepared run is scored on: its held-out `tokens`, of so many `bytes`, and its recall `tasks`."""

    def __init__(
        self, folder: RunFolder, tokenizer: PreTrainedTokenizerBase, code: Code, processes: int
    ) -> None:
        plan = folder.read_plan()
        self.settings, self.bytes = plan.settings, plan.held_out_bytes
        self.tokens = TokenFile.pair(folder.work, tokenizer)[1]
        self.tasks = training_tasks(self.settings.recall_tasks, folder.work, held_out=True, own=code.tasks)
        self.haystack = Haystack(self.tokens.mapped(), tokenizer)
        # No more than one process trains on, as those are known to fit.
        self.rows = min(_RECALL_ROWS, self.settings.batch_size // processes)

    def recall(self, model: Trained, count: int, advance: Callable[[int], None]) -> dict[str, float]:
        """Each task's mean score on `count` samples, of the length of the longest in training."""
        length = self.settings.length * self.settings.carry
        scorer = Scorer(model, self.haystack, self.settings.seed, self.rows, advance)
        return {name: sum(scorer.score(task, length, count)) / count for name, task in self.tasks.items()}


def measure(model: Trained, held_out: HeldOut) -> dict[str, Any]:
    """The content of `metrics.json`, without its `curves`."""
    settings = held_out.settings

    def bits_per_byte() -> float:
        return count_bits(model, held_out.tokens, settings.length) / held_out.bytes

    def recall() -> dict[str, float]:
        with progress_bars(transient=True) as bars:
            total = len(held_out.tasks) * settings.length * settings.carry * RECALL_SAMPLES
            return held_out.recall(
                model, RECALL_SAMPLES, partial(bars.advance, bars.add_task("Scoring", total=total))
            )

    metrics = {
        "variant": settings.variant,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "training_tokens": settings.training_tokens,
        "held_out_bytes": held_out.bytes,
        **_with_control("bits_per_byte", bits_per_byte if TEXT in settings.tasks else None, model),
        **_with_control("recall", recall if held_out.tasks else None, model),
    }
    # The loop checks the loss before each update, so it cannot see if the last update diverged.
    with torch.no_grad():
        probe = held_out.tokens.read(0, settings.length).to(model.device)
        loss = (
            metrics["bits_per_byte"] or F.cross_entropy(model(probe[None]).logits[0, :-1], probe[1:]).item()
        )
    if not math.isfinite(loss):
        raise FailedRun(f"the held-out loss is {loss}; start anew with a lower --learning-rate")
    return metrics


def loss_scale(folder: RunFolder, tokenizer: PreTrainedTokenizerBase) -> float:
    """What turns a training loss, in nats a token, into bits per byte."""
    return len(TokenFile.pair(folder.work, tokenizer)[0]) / folder.read_plan().train_bytes / math.log(2)


def curves(progress: Progress, scale: float) -> dict[str, Any]:
    """The curves of `metrics.json`, as pairs of step and value. `scale` is the `loss_scale`."""

    def curve(entries: list[dict[str, float]], name: str, scale: float = 1) -> list[tuple[float, float]]:
        return [(entry["step"], entry[name] * scale) for entry in entries if name in entry]

    log, validations = progress.log_history, progress.validations
    tasks = dict.fromkeys(name for entry in validations for name in entry if name.startswith("recall/"))
    return {
        "training_bits_per_byte": curve(log, "loss", scale),
        "training_answer_loss": curve(log, "answer_loss"),
        "validation_bits_per_byte": curve(validations, "bits_per_byte"),
        "validation_recall": {name.removeprefix("recall/"): curve(validations, name) for name in tasks},
    }


def progress_of(metrics: dict[str, Any], step: int, scale: float) -> Progress:
    """The inverse of `curves`, for a run that finished at `step` and kept no checkpoint."""

    def entries(named: dict[str, list]) -> list[dict[str, float]]:
        by_step: dict[int, dict[str, float]] = {}
        for name, curve in named.items():
            for at, value in curve:
                by_step.setdefault(at, {"step": at})[name] = value
        return [by_step[at] for at in sorted(by_step) if at <= step]

    losses = [(at, bits / scale) for at, bits in metrics["training_bits_per_byte"]]
    recall = {f"recall/{task}": curve for task, curve in metrics.get("validation_recall", {}).items()}
    return Progress(
        step,
        log_history=entries({"loss": losses, "answer_loss": metrics.get("training_answer_loss", [])}),
        validations=entries({"bits_per_byte": metrics.get("validation_bits_per_byte", []), **recall}),
    )


@torch.no_grad()
def count_bits(model: Trained, tokens: TokenFile, training_length: int) -> float:
    """The bits that `model` needs for the text in `tokens`, each document read as one stream.

    Full attention would grow without bound, so such a model starts afresh every `training_length` tokens.
    """
    carried = not isinstance(model, CausalLM) or model.config._state_is_bounded()  # A base has a window.
    size = _PIECE_TOKENS if carried else training_length
    nats, cache = 0.0, None
    with progress_bars(transient=True) as bars:
        for start in bars.track(range(0, len(tokens) - 1, size), description="Scoring"):
            ids = tokens.read(start, size + 1).to(model.device)
            positions = document_positions(ids[:-1], tokens.separator)
            output = model(ids[None, :-1], cache=cache, position_ids=positions[None], use_cache=carried)
            cache = output.cache
            # A separator is not text, so it costs nothing.
            nats += cross_entropies(output.logits[0], ids[1:])[ids[1:] != tokens.separator].sum().item()
    return nats / math.log(2)


def _with_control(name: str, score: Callable[[], Any] | None, model: Trained) -> dict[str, Any]:
    """The entries `name` and `name_without_writes`. Each is None where there is nothing to score."""
    writing = not_writing = None
    if score is not None:
        writing = score()
        if has_writes(model):
            with writes_disabled(model):
                not_writing = score()
    return {name: writing, f"{name}_without_writes": not_writing}
