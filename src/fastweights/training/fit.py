"""The stages of a run that need torch: making the corpus and the config, then training and saving."""

import copy
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerBase, set_seed
from transformers.utils import logging

from fastweights.common.devices import find_device
from fastweights.common.errors import FailedRun, InputError
from fastweights.common.integrity import checksums
from fastweights.common.terminal import warn
from fastweights.data.corpus import TokenFile, Windows, write_corpus
from fastweights.data.dataset import DatasetOpening, DatasetText
from fastweights.data.split import Split
from fastweights.data.tasks.babi import find_babi_file, training_tasks
from fastweights.data.tasks.haystack import Haystack
from fastweights.data.tokenizer import load_tokenizer
from fastweights.models.backend import running_backend
from fastweights.models.base import CausalLM
from fastweights.models.config import Config
from fastweights.models.presets import CONFIGS, build, preset
from fastweights.ops.backends import Backend
from fastweights.pretrained.loading import use_backend
from fastweights.training.batches import Batches, TextSource
from fastweights.training.checkpoints import Checkpoints, load_weights, whole_weights
from fastweights.training.folder import Plan, RunFolder, saving
from fastweights.training.held_out import measure
from fastweights.training.loop import Diverged, Loop, NotSaved, training_dtype
from fastweights.training.loss_plot import plot_loss
from fastweights.training.processes import Processes
from fastweights.training.settings import AUTOMATIC, TEXT, Compute, Settings


def prepare(settings: Settings, split: Split | None, folder: RunFolder, compute: Compute = AUTOMATIC) -> None:
    """Stores all that training needs but a streamed dataset, so that a run resumes from its folder."""
    tokenizer = load_tokenizer(settings.tokenizer)
    config, length = _make_config(settings, tokenizer), settings.length
    # A refusal should not wait for the corpus.
    _outline(config, compute.backend, device := find_device(compute.device))
    training_dtype(compute.dtype, device)
    if (longest := max(getattr(config, "continuum_periods", ()), default=0)) >= length:
        warn(
            f"the level of period {longest} cannot learn its rate from samples of {length} tokens; "
            "raise --length, or lower continuum_periods with --set"
        )
    blank = Haystack(np.zeros(1, int), tokenizer)
    for held_out, shortest in ((False, settings.length_at(0)), (True, length)):
        for name, task in training_tasks(settings.recall_tasks, settings.babi, held_out).items():
            blank.check_fits(name, task, shortest * settings.carry)
    with saving(folder.work) as draft:
        for name in settings.babi_tasks:
            file = find_babi_file(settings.babi, name, "train")
            shutil.copyfile(file, draft / file.name)
        config.save_pretrained(draft)
        tokenizer.save_pretrained(draft)
        sizes = write_corpus(split or DatasetOpening(settings), tokenizer, draft)
        # The config's shim is never loaded from here.
        sums = checksums(file for file in draft.iterdir() if file.is_file() and file.suffix != ".py")
    folder.write_plan(Plan(settings, *sizes, compute.dtype, sums))


def fit(folder: RunFolder, processes: Processes, compute: Compute) -> None:
    """The first process's work: trains from the latest checkpoint, then scores the model and saves it."""
    checkpoints = Checkpoints(folder.work)
    step = checkpoints.latest()
    if step and (before := len(checkpoints.progress(step).streams)) not in (0, processes.count):
        raise InputError(
            f"the run streams its dataset in {before} shares, one for each process, and there are now "
            f"{processes.count}; resume it with {before}"
        )
    device = processes.device
    _say_backend(_stored_config(folder), compute.backend, device, _dtype(folder, compute, device))
    processes.announce_start(step)
    with _explaining_memory():
        loop = make_loop(folder, processes, step, compute)
        progress, weights = loop.run(), whole_weights(loop.model, wanted=True)
        # Scoring and saving take a model that needs no other process, and no optimizer beside it.
        del loop
        model, tokenizer = _untrained_model(folder, compute.backend), _stored_tokenizer(folder)
        load_weights(model, weights)
        metrics = measure(model.to(device).eval(), tokenizer, folder, progress)

    logging.disable_progress_bar()
    with saving(folder.path) as draft:
        model.save_pretrained(draft)
        tokenizer.save_pretrained(draft)
        plot_loss(metrics, draft / "loss.png")
    folder.write_metrics(metrics)


def follow(folder: RunFolder, processes: Processes, step: int, compute: Compute) -> None:
    """The other processes' work. The first one speaks for all when they have to stop."""
    with _explaining_memory(), suppress(Diverged, NotSaved):
        loop = make_loop(folder, processes, step, compute)
        loop.run()
        whole_weights(loop.model, wanted=False)


def make_loop(folder: RunFolder, processes: Processes, step: int, compute: Compute = AUTOMATIC) -> Loop:
    settings, tokenizer = folder.read_plan().settings, _stored_tokenizer(folder)
    train, held_out = TokenFile.pair(folder.work, tokenizer)
    text: TextSource = Windows(train, settings.seed)
    if settings.dataset and TEXT in settings.tasks:
        text = DatasetText(settings, tokenizer, held_out, processes)
    tasks = training_tasks(settings.recall_tasks, folder.work)
    batches = Batches(settings, text, train.separator, Haystack(train.mapped(), tokenizer), tasks, processes)
    set_seed(settings.seed)
    model, dtype = _untrained_model(folder, compute.backend), _dtype(folder, compute, processes.device)
    return Loop(model, settings, batches, Checkpoints(folder.work), processes, step, dtype)


def _dtype(folder: RunFolder, compute: Compute, device: torch.device) -> torch.dtype:
    """A resumed run keeps the type that it was given, unless it is given another."""
    return training_dtype(folder.read_plan().dtype if compute.dtype == "auto" else compute.dtype, device)


def _untrained_model(folder: RunFolder, backend: Backend) -> CausalLM:
    model = build(_stored_config(folder))
    model.memory_backend = backend
    return model


def _outline(config: Config, backend: Backend, device: torch.device) -> CausalLM:
    """The model without its weights, on `backend`. Raises if it could not run so on `device`."""
    with torch.device("meta"):
        model = build(copy.deepcopy(config))
    use_backend(model, backend, device)
    return model


def _say_backend(config: Config, backend: Backend, device: torch.device, dtype: torch.dtype) -> None:
    if running := running_backend(_outline(config, backend, device), device, dtype):
        wait = ", whose kernels compile on first use" if running in ("cpu", "triton") else ""
        print(f"The memory runs on the {running} backend{wait}.", file=sys.stderr)


@contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # The CPU's allocator has no error class of its own.
        if not isinstance(error, torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error):
            raise
        raise FailedRun(
            "the run does not fit in memory; start anew with a lower --batch-size (--accumulate makes "
            "up for it), a lower --length or a smaller model"
        ) from None


def _stored_config(folder: RunFolder) -> Config:
    return AutoConfig.from_pretrained(folder.work, trust_remote_code=False)


def _stored_tokenizer(folder: RunFolder) -> PreTrainedTokenizerBase:
    return AutoTokenizer.from_pretrained(folder.work, trust_remote_code=False)


def _make_config(settings: Settings, tokenizer: PreTrainedTokenizerBase) -> Config:
    kind, separator = CONFIGS[settings.model], tokenizer.eos_token_id
    fixed = {
        "variant": settings.variant,
        "vocab_size": len(tokenizer),
        "bos_token_id": separator,
        "eos_token_id": separator,
    }
    if "memory_backend" in settings.changes:
        raise InputError("--set cannot change 'memory_backend', which is not saved; use --backend")
    free = [
        name
        for name in kind._settings()
        if name
        not in (*fixed, "use_cache", "pad_token_id", "format_version", "custom_memory", "memory_backend")
    ]
    for name in settings.changes:
        if name not in free:
            raise InputError(f"--set cannot change {name!r}; choose from {', '.join(free)}")
    try:
        return preset(settings.preset, model=settings.model, **fixed, **settings.changes)
    except ValueError as error:
        raise InputError(f"{error}; see --model, --preset, --variant and --set") from None
