"""The training loop, for one process or many.

A step sums the gradients of `accumulate` batches, clips them, and calls the optimizer. The learning rate
warms up over the first 5% of the steps, holds, and falls linearly over the second half.

transformers' `Trainer` does not serve here: it carries no state from batch to batch, pickles its
checkpoints, and falls back from FSDP2 to DDP on a CPU, where we test both.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from transformers import get_wsd_schedule

from fastweights.common.errors import FailedRun, InputError
from fastweights.common.terminal import progress_bars
from fastweights.data.corpus import DatasetStream
from fastweights.models.base import CausalLM
from fastweights.models.cache import MemoryCache
from fastweights.training.batches import Batch, Batches, batch_loss
from fastweights.training.checkpoints import Checkpoints, Progress
from fastweights.training.optimizers import make_optimizer
from fastweights.training.processes import Processes
from fastweights.training.settings import TrainingSettings

_LOG_POINTS = 200
_MAX_GRADIENT_NORM = 1.0


class Diverged(FailedRun):
    """The loss is not finite. All processes raise this at the same step."""


class NotSaved(Exception):
    """Raised by the other processes when the first cannot write a checkpoint."""


def training_dtype(name: str, device: torch.device) -> torch.dtype:
    """The activations' type, from `--dtype`. The weights stay float32."""
    if name == "auto":
        fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if fast else torch.float32
    if name == "bfloat16" and device.type == "cuda" and not torch.cuda.is_bf16_supported():
        raise InputError("this GPU has no bfloat16; use --dtype float32")
    return getattr(torch, name)


class Loop:
    """Trains `model` in place, from the checkpoint of `step`, or from its first weights if that is 0."""

    def __init__(
        self,
        model: CausalLM,
        settings: TrainingSettings,
        batches: Batches,
        checkpoints: Checkpoints,
        processes: Processes,
        step: int,
        dtype: torch.dtype,
    ) -> None:
        self.model, self.settings, self.checkpoints, self.processes = model, settings, checkpoints, processes
        if settings.gradient_checkpointing:
            model.activation_checkpointing_enable()
        self.spread: nn.Module = processes.spread(model.train(), settings.parallel)
        self.optimizer = make_optimizer(settings.optimizer, model, settings.learning_rate)
        self.progress = checkpoints.restore(step, model, self.optimizer) if step else Progress()
        self.schedule = get_wsd_schedule(
            self.optimizer,
            num_warmup_steps=settings.steps // 20,
            num_decay_steps=settings.steps // 2,
            num_training_steps=settings.steps,
            decay_type="linear",
            last_epoch=step - 1,
        )
        self.dataset = batches.text if isinstance(batches.text, DatasetStream) else None
        if self.dataset and step:
            self.dataset.resume(self.progress.streams[processes.rank])
        self.batches: Iterator[Batch] = batches.from_step(step)
        self.cache: MemoryCache | None = None
        self.bf16 = dtype == torch.bfloat16

    def run(self) -> Progress:
        """Takes the remaining steps, logging and saving on the way."""
        settings, progress, saved = self.settings, self.progress, self.progress.global_step
        label = f"Training {self.model.config.variant}"
        tallies: list[Tensor] = []
        with progress_bars(hidden=self.processes.rank > 0) as bars:
            where = self.processes.device.type + f" × {self.processes.count}" * (self.processes.count > 1)
            bar = bars.add_task(f"{label} on {where}", total=settings.steps, completed=saved)
            for step in range(saved + 1, settings.steps + 1):
                tallies.append(self._step())
                bars.update(bar, completed=step)
                # A checkpoint holds no cache, so one that is due waits for a step at which the samples end.
                saving = step * settings.accumulate % settings.carry == 0 and (
                    step // settings.save_every > saved // settings.save_every or step == settings.steps
                )
                tenth = 10 * step // settings.steps > 10 * (step - 1) // settings.steps
                if saving or tenth or step % max(1, settings.steps // _LOG_POINTS) == 0:
                    losses, tallies = self._log(tallies), []
                    bars.update(bar, description=f"{label} on {where}{losses}")
                    # A log file cannot show a live bar, so it gets a line after each tenth of the run.
                    if tenth and not bars.console.is_terminal:
                        bars.console.print(f"{label}: step {step}/{settings.steps}{losses}")
                if saving:
                    self._save()
                    saved = step
        return progress

    def accumulate_gradients(self) -> Tensor:
        """The forward and backward passes of one step. Returns the sum of `batch_loss`'s tallies."""
        settings, tallies = self.settings, []
        for index in range(settings.accumulate):
            batch, number = next(self.batches), self.progress.global_step * settings.accumulate + index
            with self.processes.accumulating(self.spread, index + 1 < settings.accumulate):
                with torch.autocast(self.processes.device.type, torch.bfloat16, self.bf16):
                    output = self.spread(
                        batch.ids,
                        cache=self.cache,
                        use_cache=(number + 1) % settings.carry > 0,
                        position_ids=batch.position_ids,
                        logits_to_keep=batch.logits_needed(),
                        output_traces=bool(settings.recall_tasks),
                    )
                loss, tally = batch_loss(output, batch, settings.guide)
                (loss / settings.accumulate).backward()
            self.cache = None if output.cache is None else output.cache.detach()
            tallies.append(tally)
        for parameter in self.model.parameters():
            # FSDP gives an unused parameter a gradient of zero. Doing so too makes every engine step alike.
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        return torch.stack(tallies).sum(0)

    def _step(self) -> Tensor:
        tally = self.accumulate_gradients()
        nn.utils.clip_grad_norm_(self.model.parameters(), _MAX_GRADIENT_NORM)
        self.optimizer.step()
        self.schedule.step()
        self.model.zero_grad()
        self.progress.global_step += 1
        return tally

    def _log(self, tallies: list[Tensor]) -> str:
        """Records the mean losses since the last call, and returns them as text."""
        step, tally = self.progress.global_step, self.processes.sum(torch.stack(tallies).sum(0)).tolist()
        if not math.isfinite(total := sum(loss for loss, _ in tally)):
            raise Diverged(f"the loss is {total} at step {step}; start anew with a lower --learning-rate")
        named = zip(("loss", "answer_loss"), tally, strict=True)
        losses = {name: loss / weight for name, (loss, weight) in named if weight}
        self.progress.log_history.append({"step": step, **losses})
        return "".join(f", {name.replace('_', ' ')} {loss:.3f}" for name, loss in losses.items())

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
