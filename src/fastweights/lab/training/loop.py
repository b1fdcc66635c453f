"""The training loop, for one process or many.

`take_steps` is the loop itself, which `compare` runs too. `Loop` gives it a run's batches, and logs,
validates and saves between its steps.

transformers' `Trainer` does not serve here: it carries no state from batch to batch, pickles its
checkpoints, and falls back from FSDP2 to DDP on a CPU, where we test both.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from transformers import set_seed

from fastweights.common.errors import FailedRun
from fastweights.common.terminal import escaped, progress_bars
from fastweights.lab.samples.corpus import DatasetStream, Windows
from fastweights.lab.training.batches import Batch, batch_loss, batches_from
from fastweights.lab.training.checkpoints import Progress, gather_weights
from fastweights.lab.training.metrics import Scoring
from fastweights.lab.training.optimizers import make_optimizer, make_schedule
from fastweights.lab.training.prepared import Prepared, dataset_of
from fastweights.lab.training.processes import Trained, accumulating
from fastweights.lab.training.trackers import Track
from fastweights.optim import Dreams

_LOG_POINTS = 200
_MAX_GRADIENT_NORM = 1.0


class Diverged(FailedRun):
    """The loss is not finite. All processes raise this at the same step."""


class NotSaved(Exception):
    """Raised by the other processes when the first cannot write a checkpoint."""


def take_steps(
    model: nn.Module, schedule: LRScheduler, steps: range, seed: tuple[int, int], backward: Callable
) -> Iterator[int]:
    """Takes each of `steps`, for which `backward` makes the gradients. `seed` has the process's rank too."""
    # Seeding every kind of device takes as long as a small model's step.
    reseed = torch.default_generator.manual_seed if next(model.parameters()).is_cpu else torch.manual_seed
    for step in steps:
        # A mixer or a base may have dropout, and a resumed run must draw what it would have drawn.
        reseed(hash((seed[0], step, seed[1])))
        backward(step)
        nn.utils.clip_grad_norm_(model.parameters(), _MAX_GRADIENT_NORM)
        schedule.optimizer.step()
        schedule.step()
        model.zero_grad()
        yield step + 1


class Loop:
    """Trains from the checkpoint of `step`, or from the start. It makes a model unless it is given one."""

    def __init__(self, run: Prepared, step: int, untrained: Trained | None = None) -> None:
        self.run, self.settings, self.processes = run, run.settings, run.processes
        settings, rank, count = self.settings, self.processes.rank, self.processes.count
        self.dataset = self.dreams = None
        if settings.streams:
            self.dataset = DatasetStream(dataset_of(settings), run.tokenizer, run.held_out, rank, count)
        self.batches = batches_from(step, run, self.dataset or Windows(run.train, settings.seed))
        set_seed(settings.seed)
        self.model = model = run.untrained_model() if untrained is None else untrained
        if settings.dreams:  # It copies the model, so this comes before any sharding or checkpoint.
            rows, seed = max(1, settings.batch_size // count // 4), hash((settings.seed, rank))
            self.dreams = Dreams(model.to(run.processes.device), length=settings.length, rows=rows, seed=seed)
        if settings.gradient_checkpointing:
            model.activation_checkpointing_enable()
        self.spread = self.processes.spread(model.train(), settings.parallel)
        optimizer = make_optimizer(settings.optimizer, model, settings.learning_rate, settings.weight_decay)
        self.progress = run.checkpoints.restore(step, model, optimizer) if step else Progress()
        shape, start = settings.schedule, settings.first_step
        self.schedule = make_schedule(optimizer, shape, settings.steps, settings.warmup, start, step)
        if self.dataset and self.progress.streams:
            self.dataset.resume(self.progress.streams[rank])
        self.cache: Any = None

    def train(self, scoring: Scoring | None = None, track: Track = lambda step, figures: None) -> None:
        """Takes the remaining steps. Only the first process has a `scoring`, and something to `track`."""
        settings, processes, saved = self.settings, self.processes, self.progress.global_step
        label = f"Training {settings.variant}"
        title = f"{label} on {processes.device.type}" + f" × {processes.count}" * (processes.count > 1)
        tallies, every = list[Tensor](), settings.validate_every

        def backward(step: int) -> None:
            tallies.append(self.accumulate_gradients())

        remaining, seed = range(saved, settings.steps), (settings.seed, processes.rank)
        rate = self.schedule.get_last_lr()[0]
        with progress_bars(hidden=processes.rank > 0) as bars:
            bar = bars.add_task(title, total=settings.steps, completed=saved)
            for step in take_steps(self.model, self.schedule, remaining, seed, backward):
                self.progress.global_step, figures = step, dict[str, Any]()
                bars.update(bar, completed=step)
                # A checkpoint holds no cache, so one that is due waits for a step at which the samples end.
                saving = step == settings.steps or (
                    settings.batch_after(step) % settings.carry == 0
                    and step // settings.save_every > saved // settings.save_every
                )
                tenth = 10 * step // settings.steps > 10 * (step - 1) // settings.steps
                if saving or tenth or step % max(1, settings.steps // _LOG_POINTS) == 0:
                    losses, tallies = self._log(tallies), []
                    bits = losses["loss"] * self.run.loss_scale if "loss" in losses else None
                    figures["training"] = {**losses, "learning_rate": float(rate), "bits_per_byte": bits}
                    said = "".join(f", {name.replace('_', ' ')} {x:.3f}" for name, x in losses.items())
                    bars.update(bar, description=title + said)
                    # A log file cannot show a live bar, so it gets a line after each tenth of the run.
                    if tenth and not bars.console.is_terminal:
                        bars.console.print(f"{label}: step {step}/{settings.steps}{said}")
                if 0 < every <= step and (step == settings.steps or not step % every):
                    # Every process gives its shards. The others then wait in their next collective.
                    weights = gather_weights(self.model)
                    if scoring:
                        figures["validation"] = scores = scoring.validate(weights)
                        self.progress.validations.append({"step": step, **scores})
                        said = ", ".join(map(_described, scores, scores.values()))
                        bars.console.print(f"Validation at step {step}: {said}", soft_wrap=True)
                    del weights
                if figures:
                    track(step, figures)
                if saving:
                    self._save()
                    saved = step
                rate = self.schedule.get_last_lr()[0]  # that of the next step

    def accumulate_gradients(self) -> Tensor:
        """The forward and backward passes of one step. Returns the sum of `batch_loss`'s tallies."""
        settings, tallies = self.settings, []
        for index in range(settings.accumulate):
            batch, number = next(self.batches), settings.batch_after(self.progress.global_step) + index
            if self.dreams:
                with accumulating(self.spread, more_follow=True):
                    with self._autocast():
                        loss = self.dreams.loss(self.spread, number)
                    (loss * settings.dreams / settings.accumulate).backward()
            # A base's logits are dear, so one row of text must not make every row compute all of them.
            parts = batch.text_and_recall() if settings.base and settings.carry == 1 else [batch]
            for part in parts:
                more_follow = index + 1 < settings.accumulate or part is not parts[-1]
                with accumulating(self.spread, more_follow):
                    loss, tally = self._forward(part, carry_on=(number + 1) % settings.carry > 0)
                    (loss * (len(part.ids) / len(batch.ids)) / settings.accumulate).backward()
                tallies.append(tally)
        for parameter in self.model.parameters():
            # FSDP gives an unused parameter a gradient of zero. Doing so too makes every engine step alike.
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        self.processes.share_gradients()
        return torch.stack(tallies).sum(0)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.processes.device.type, torch.bfloat16, self.run.autocasts)

    def _forward(self, batch: Batch, carry_on: bool) -> tuple[Tensor, Tensor]:
        """`batch_loss` of the model's output. With `carry_on`, the next batch goes on from its state."""
        with self._autocast():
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

    def _save(self) -> None:
        """Saves a checkpoint. If the first process cannot write it, the others stop too."""
        writing = self.processes.rank == 0
        if self.dataset:
            self.progress.streams = self.processes.gather(self.dataset.place())
        try:
            self.run.checkpoints.save(self.progress, self.model, self.schedule.optimizer, writing)
        except OSError:
            self.processes.gather(False)
            raise
        if not all(self.processes.gather(True)):
            raise NotSaved


def _described(name: str, score: float) -> str:
    task = escaped(name.removeprefix("recall/"))
    return f"{score:.3f} bits per byte" if name == "bits_per_byte" else f"{task} {score:.0%}"
