"""Training a prepared run from its latest checkpoint, and then scoring and saving the model."""

import shutil
import sys
from contextlib import suppress
from typing import Any

import torch
from transformers.utils import logging

from fastweights.common.errors import InputError
from fastweights.common.terminal import escaped, warn
from fastweights.lab.plots import plot_run, save_figure
from fastweights.lab.training.checkpoints import gather_weights
from fastweights.lab.training.folder import RunFolder, saving
from fastweights.lab.training.loop import Diverged, Loop, NotSaved
from fastweights.lab.training.metrics import Scoring, curves, progress_of
from fastweights.lab.training.prepared import Prepared
from fastweights.lab.training.processes import Processes
from fastweights.lab.training.trackers import tracking
from fastweights.models.backend import running_backend


def fit(run: Prepared) -> None:
    """The first process's work."""
    folder, settings, device = run.folder, run.settings, run.processes.device
    step = _starting_step(run)
    # A plain copy, which needs no other process, is validated, scored and saved. A base is not copied.
    model = run.untrained_model()
    scoring = Scoring(run, model)
    with run.planned(model), tracking(run.compute.trackers or [], folder, step) as track:
        if backend := running_backend(model, device, torch.bfloat16 if run.autocasts else torch.float32):
            wait = ", whose kernels compile on first use" if backend in ("cpu", "triton") else ""
            print(f"The memory runs on the {backend} backend{wait}.", file=sys.stderr)
        run.processes.announce_start(step)
        loop = Loop(run, step, model if settings.base else None)
        loop.train(scoring, track)
        model.load_state_dict(gather_weights(loop.model))
        history = curves(loop.progress, run.loss_scale)
        del loop  # frees the optimizer
        with run.planned(model, scored=2 * len(run.held_out)):  # with writes, and without
            scores = scoring.final()
        track(None, {"held_out": scores})
    metrics = {
        "variant": settings.variant,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "training_tokens": settings.training_tokens,
        "held_out_bytes": run.plan.held_out_bytes,
        **scores,
        **history,
    }

    logging.disable_progress_bar()
    with saving(folder.path) as draft:
        model.save_pretrained(draft)
        run.tokenizer.save_pretrained(draft)
        run.checkpoints.keep(settings.steps, draft / folder.last_step.name)
        if settings.dreams:
            shutil.copyfile(folder.first_weights, draft / folder.origin.name)
        save_figure(plot_run(metrics), draft / "loss.png")
        if start := settings.first_step:
            folder.keep_finished(start, [file.name for file in draft.iterdir()])
            print(f"The model of step {start} is kept in {escaped(folder.kept_at(start))}.", file=sys.stderr)
    folder.finish(metrics)


def follow(run: Prepared, step: int) -> None:
    """The other processes' work. If training has to stop they end quietly, as the first one says why."""
    with suppress(Diverged, NotSaved):
        loop = Loop(run, step)
        with run.planned(loop.model):
            loop.train()
        gather_weights(loop.model)


def curves_so_far(folder: RunFolder) -> dict[str, Any]:
    """The `steps` and the curves of an unfinished run, at its newest checkpoint."""
    run = Prepared(folder, Processes("cpu"))
    progress = run.checkpoints.progress()
    return {"steps": progress.global_step, **curves(progress, run.loss_scale)}


def _starting_step(run: Prepared) -> int:
    """The latest checkpoint's step. An extension that has none gets one from the finished run."""
    folder, start, count = run.folder, run.settings.first_step, run.processes.count
    if (step := run.checkpoints.latest()) < start:
        step, recovered = start, None
        if not folder.last_step.exists():
            recovered = progress_of(folder.read_metrics(), step, run.loss_scale)
            anew = "the optimizer starts anew" + ", and so does the dataset" * run.settings.streams
            warn(f"{folder.path} kept only its weights, so {anew}")
        run.checkpoints.reopen(folder, step, recovered)
    if step and (before := len(run.checkpoints.progress(step).streams)) not in (0, count):
        raise InputError(f"the run streams its dataset in {before} shares; resume it with as many processes")
    return step
