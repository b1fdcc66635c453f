"""transformers' `Trainer`, set up the way that all our training uses it."""

import math
from pathlib import Path
from typing import Any

import torch
from rich.progress import Progress
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments
from transformers.utils import logging

from fastweights._errors import InputError
from fastweights._progress import progress_bars

_LOG_POINTS = 200


def training_arguments(folder: Path, steps: int, **changes: Any) -> TrainingArguments:
    """AdamW with a short warm-up, a steady half and a linear decay; on the GPU, if there is one."""
    defaults = {
        "output_dir": str(folder),
        "max_steps": steps,
        "adam_beta2": 0.95,
        "warmup_steps": steps // 20,
        "lr_scheduler_type": "warmup_stable_decay",
        "lr_scheduler_kwargs": {"num_decay_steps": steps // 2, "decay_type": "linear"},
        "bf16": torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False),
        "dataloader_pin_memory": torch.cuda.is_available(),
        "train_sampling_strategy": "sequential",
        "logging_steps": max(1, steps // _LOG_POINTS),
        "logging_nan_inf_filter": False,
        "disable_tqdm": True,
        "report_to": "none",
    }
    return TrainingArguments(**{**defaults, **changes})


def samples_needed(arguments: TrainingArguments) -> int:
    return arguments.max_steps * arguments.gradient_accumulation_steps * arguments.train_batch_size


def run_trainer(trainer: Trainer, label: str, resume_from: Path | None = None) -> list[tuple[int, float]]:
    """Trains under a progress bar, and returns the logged steps and losses."""
    trainer.remove_callback(PrinterCallback)
    logging.disable_progress_bar()  # Each checkpoint would draw one through ours.
    logging.set_verbosity_error()  # Resuming would report the tied output layer as missing weights.
    with progress_bars() as bars:
        trainer.add_callback(_Watcher(bars, f"{label} on {trainer.args.device.type}", trainer.args.max_steps))
        trainer.train(resume_from_checkpoint=str(resume_from) if resume_from else None)
    return [(int(entry["step"]), entry["loss"]) for entry in trainer.state.log_history if "loss" in entry]


class _Watcher(TrainerCallback):
    """Shows the loss, and stops a run that has diverged."""

    def __init__(self, bars: Progress, label: str, steps: int) -> None:
        self.bars, self.label, self.task = bars, label, bars.add_task(label, total=steps)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bars.update(self.task, completed=state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if (loss := kwargs["logs"].get("loss")) is None:
            return
        if not math.isfinite(loss):
            raise InputError(
                f"the loss is {loss} at step {state.global_step}; start anew with a lower --learning-rate"
            )
        self.bars.update(self.task, description=f"{self.label}, loss {loss:.3f}")
        # A log file gets no live bar, so it gets a line at each tenth.
        tenth, previous = (
            10 * step // args.max_steps
            for step in (state.global_step, state.global_step - args.logging_steps)
        )
        if tenth > previous and not self.bars.console.is_terminal:
            self.bars.console.print(
                f"{self.label}: step {state.global_step}/{args.max_steps}, loss {loss:.3f}"
            )
