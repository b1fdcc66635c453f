"""The training loop, for one process or many.

`take_steps` is the loop itself, which `compare` runs too. `Loop` gives it a run's batches, and logs,
validates and saves between its steps.

transformers' `Trainer` does not serve here: it carries no state from batch to batch, pickles its
checkpoints, and falls back from FSDP2 to DDP on a CPU, where we test both.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fastweights.common.devices import is_fast_at_bfloat16
from fastweights.common.errors import FailedRun, InputError
from fastweights.common.terminal import escaped, progress_bars
from fastweights.lab.samples.corpus import DatasetStream
from fastweights.lab.training.batches import Batch, Batches, batch_loss
from fastweights.lab.training.checkpoints import Checkpoints, Progress, gather_weights
from fastweights.lab.training.optimizers import make_optimizer, make_schedule
from fastweights.lab.training.processes import Processes, Trained
from fastweights.lab.training.settings import TrainingSettings
from fastweights.optim import Dreams

_LOG_POINTS = 200
_MAX_GRADIENT_NORM = 1.0
_Tally = TypeVar("_Tally")


class Diverged(FailedRun):
    """The loss is not finite. All processes raise this at the same step."""


class NotSaved(Exception):
    """Raised by the other processes when the first cannot write a checkpoint."""


def training_dtype(name: str, device: torch.device) -> torch.dtype:
    """The activations' type, from `--dtype`. The weights stay float32."""
    if name == "auto":
        fast = device.type == "cuda" and is_fast_at_bfloat16(device)
        return torch.bfloat16 if fast else torch.float32
    if name == "bfloat16" and device.type == "cuda" and not torch.cuda.is_bf16_supported():
        raise InputError("this GPU has no bfloat16; use --dtype float32")
    return getattr(torch, name)


def take_steps(
    model: nn.Module,
    optimizer: Optimizer,
    schedule: LRScheduler,
    steps: range,
    seed: tuple[int, int],
    backward: Callable[[int], _Tally],
) -> Iterator[_Tally]:
    """Takes each of `steps`, and yields what `backward(step)` returned when it had made the gradients.

    `seed` is the run's seed and the process's rank.
    """
    # Seeding every kind of device takes as long as a small model's step.
    reseed = torch.default_generator.manual_seed if next(model.parameters()).is_cpu else torch.manual_seed
    for step in steps:
        # A mixer or a base may have dropout, and a resumed run must draw what it would have drawn.
        reseed(hash((seed[0], step, seed[1])))
        tally = backward(step)
        nn.utils.clip_grad_norm_(model.parameters(), _MAX_GRADIENT_NORM)
        optimizer.step()
        schedule.step()
        model.zero_grad()
        yield tally


class Watcher(NamedTuple):
    """What follows a run from outside.

    Attributes:
        validate: scores the model's whole weights.
        track: takes a step, the entry that it added to the log, and its scores. Either may be empty.
    """

    validate: Callable[[Mapping[str, Any]], dict[str, float]]
    track: Callable[[int, Mapping[str, float], Mapping[str, float]], None]


class Loop:
    """Trains `model` in place, from the checkpoint of `step`, or from its first weights if that is 0."""

    def __init__(
        self,
        model: Trained,
        settings: TrainingSettings,
        batches: Batches,
        checkpoints: Checkpoints,
        processes: Processes,
        step: int,
        dtype: torch.dtype,
    ) -> None:
        self.model, self.settings, self.checkpoints, self.processes = model, settings, checkpoints, processes
        self.dreams = None
        if settings.dreams:  # It copies the model, so this comes before any sharding or checkpoint.
            rows, seed = (
                max(1, settings.batch_size // processes.count // 4),
                hash((settings.seed, processes.rank)),
            )
            self.dreams = Dreams(model.to(processes.device), length=settings.length, rows=rows, seed=seed)
        if settings.gradient_checkpointing:
            model.activation_checkpointing_enable()
        self.spread: nn.Module = processes.spread(model.train(), settings.parallel)
        self.optimizer = make_optimizer(
            settings.optimizer, model, settings.learning_rate, settings.weight_decay
        )
        self.progress = checkpoints.restore(step, model, self.optimizer) if step else Progress()
        self.schedule = make_schedule(self.optimizer, settings, step)
        self.dataset = batches.text if isinstance(batches.text, DatasetStream) else None
        if self.dataset and self.progress.streams:
            self.dataset.resume(self.progress.streams[processes.rank])
        self.batches: Iterator[Batch] = batches.from_step(step)
        self.cache: Any = None
        # A base is loaded in `dtype` itself, and its memory stays in float32.
        self.bf16 = dtype == torch.bfloat16 and not settings.base

    def run(self, watcher: Watcher | None = None) -> Progress:
        """Takes the remaining steps, logging and saving. Only the first process has a `watcher`."""
        settings, progress, saved = self.settings, self.progress, self.progress.global_step
        label = f"Training {settings.variant}"
        tallies: list[Tensor] = []

        def backward(step: int) -> tuple[Any, Tensor]:
            return self.schedule.get_last_lr()[0], self.accumulate_gradients()

        with progress_bars(hidden=self.processes.rank > 0) as bars:
            where = self.processes.device.type + f" × {self.processes.count}" * (self.processes.count > 1)
            bar = bars.add_task(f"{label} on {where}", total=settings.steps, completed=saved)
            remaining, seed = range(saved, settings.steps), (settings.seed, self.processes.rank)
            steps = take_steps(self.model, self.optimizer, self.schedule, remaining, seed, backward)
            for step, (rate, tally) in enumerate(steps, saved + 1):
                progress.global_step = step
                tallies.append(tally)
                bars.update(bar, completed=step)
                # A checkpoint holds no cache, so one that is due waits for a step at which the samples end.
                saving = step == settings.steps or (
                    settings.batch_after(step) % settings.carry == 0
                    and step // settings.save_every > saved // settings.save_every
                )
                entry: dict[str, float] = {}
                tenth = 10 * step // settings.steps > 10 * (step - 1) // settings.steps
                if saving or tenth or step % max(1, settings.steps // _LOG_POINTS) == 0:
                    entry, tallies = self._log(tallies), []
                    losses = "".join(f", {name.replace('_', ' ')} {x:.3f}" for name, x in entry.items())
                    entry["learning_rate"] = float(rate)
                    bars.update(bar, description=f"{label} on {where}{losses}")
                    # A log file cannot show a live bar, so it gets a line after each tenth of the run.
                    if tenth and not bars.console.is_terminal:
                        bars.console.print(f"{label}: step {step}/{settings.steps}{losses}")
                if scores := self._validate(watcher) if settings.validates_at(step) else {}:
                    bars.console.print(f"Validation at step {step}: {_described(scores)}", soft_wrap=True)
                if watcher and (entry or scores):
                    watcher.track(step, entry, scores)
                if saving:
                    self._save()
                    saved = step
        return progress

    def accumulate_gradients(self) -> Tensor:
        """The forward and backward passes of one step. Returns the sum of `batch_loss`'s tallies."""
        settings, tallies = self.settings, []
        for index in range(settings.accumulate):
            batch, number = next(self.batches), settings.batch_after(self.progress.global_step) + index
            if self.dreams:
                with self.processes.accumulating(self.spread, more_follow=True):
                    with torch.autocast(self.processes.device.type, torch.bfloat16, self.bf16):
                        loss = self.dreams.loss(self.spread, number)
                    (loss * settings.dreams / settings.accumulate).backward()
            # A base's logits are dear, so one row of text must not make every row compute all of them.
            parts = batch.text_and_recall() if settings.base and settings.carry == 1 else [batch]
            for part in parts:
                more_follow = index + 1 < settings.accumulate or part is not parts[-1]
                with self.processes.accumulating(self.spread, more_follow):
                    loss, tally = self._forward(part, carry_on=(number + 1) % settings.carry > 0)
                    (loss * (len(part.ids) / len(batch.ids)) / settings.accumulate).backward()
                tallies.append(tally)
        for parameter in self.model.parameters():
            # FSDP gives an unused parameter a gradient of zero. Doing so too makes every engine step alike.
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        self.processes.share_gradients()
        return torch.stack(tallies).sum(0)

    def _forward(self, batch: Batch, carry_on: bool) -> tuple[Tensor, Tensor]:
        """`batch_loss` of the model's output. With `carry_on`, the next batch goes on from its state."""
        with torch.autocast(self.processes.device.type, torch.bfloat16, self.bf16):
            output = self.spread(
                batch.ids,
                cache=self.cache,
                use_cache=carry_on,
                position_ids=batch.position_ids,
                logits_to_keep=batch.logits_needed(),
                output_traces=bool(self.settings.recall_tasks or self.settings.write_cost),
            )
        self.cache = None if output.cache is None else output.cache.detach()
        return batch_loss(output, batch, self.settings, self.progress.global_step)

    def _log(self, tallies: list[Tensor]) -> dict[str, float]:
        """Records the mean losses since the last call, and returns them."""
        step, tally = self.progress.global_step, self.processes.sum(torch.stack(tallies).sum(0)).tolist()
        if not math.isfinite(total := sum(loss for loss, _ in tally)):
            raise Diverged(f"the loss is {total} at step {step}; start anew with a lower --learning-rate")
        named = zip(("loss", "answer_loss"), tally, strict=True)
        losses = {name: loss / weight for name, (loss, weight) in named if weight}
        self.progress.log_history.append({"step": step, **losses})
        return losses

    def _validate(self, watcher: Watcher | None) -> dict[str, float]:
        """Every process gives its shards. The others then wait for the first, in their next collective."""
        weights = gather_weights(self.model)
        if watcher is None:
            return {}
        scores = watcher.validate(weights)
        self.progress.validations.append({"step": self.progress.global_step, **scores})
        return scores

    def _save(self) -> None:
        """Saves a checkpoint. If the first process cannot write it, the others stop too."""
        if self.dataset:
            self.progress.streams = self.processes.gather(self.dataset.place())
        try:
            self.checkpoints.save(self.progress, self.model, self.optimizer, writing=not self.processes.rank)
        except OSError:
            self.processes.gather(False)
            raise
        if not all(self.processes.gather(True)):
            raise NotSaved


def _described(scores: Mapping[str, float]) -> str:
    return ", ".join(
        f"{x:.3f} bits per byte"
        if name == "bits_per_byte"
        else f"{escaped(name.removeprefix('recall/'))} {x:.0%}"
        for name, x in scores.items()
    )
