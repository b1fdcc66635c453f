"""Storing all that a run needs in its folder, before the first step, and reading it back.

Training reads only what `prepare` has stored. So a new run and a resumed one take the same path.
"""

import copy
import math
import shutil
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_model as load_weights
from transformers import PreTrainedTokenizerBase

from fastweights.common.devices import find_device
from fastweights.common.errors import InputError
from fastweights.common.integrity import Damaged, check_model_files, checksums
from fastweights.common.terminal import warn
from fastweights.data.documents import FileSplit
from fastweights.data.problems import Task
from fastweights.lab.samples.corpus import MAX_UNKNOWN_SHARE, Dataset, TokenFile, write_corpus
from fastweights.lab.samples.haystack import Haystack
from fastweights.lab.samples.tasks import find_babi_file
from fastweights.lab.training.checkpoints import Checkpoints
from fastweights.lab.training.code import NO_CODE, Code
from fastweights.lab.training.folder import RESTORE, Plan, RunFolder, saving
from fastweights.lab.training.origin import starting_point, stored_adapter, stored_config, training_dtype
from fastweights.lab.training.processes import Processes, Trained
from fastweights.lab.training.settings import AUTOMATIC, BYTES, TEXT, Compute, TrainingSettings
from fastweights.lab.training.trackers import check_installed
from fastweights.models.base import CausalLM
from fastweights.models.config import Config
from fastweights.models.presets import build
from fastweights.models.user_code import UserCode
from fastweights.ops import workload
from fastweights.pretrained.loading import pretrained_tokenizer, use_backend

_MIN_HELD_OUT_TOKENS = 16


class Prepared:
    """A run that `prepare` has stored, as one of its `processes` meets it."""

    def __init__(
        self, folder: RunFolder, processes: Processes, compute: Compute = AUTOMATIC, code: Code = NO_CODE
    ) -> None:
        self.folder, self.processes, self.code = folder, processes, code
        self.plan = folder.read_plan()
        self.settings, self.compute = self.plan.settings, self.plan.continued(compute)
        self.checkpoints = Checkpoints(folder.work)
        try:
            self.tokenizer = pretrained_tokenizer(folder.work)
        except Exception:  # tokenizers has no error class of its own.
            check_model_files(folder.work, RESTORE, needed=["tokenizer_config.json"])
            raise Damaged(folder.work / "tokenizer.json", RESTORE) from None
        self.train, self.held_out = TokenFile.pair(folder.work, self.tokenizer)
        dtype = training_dtype(self.compute.dtype, processes.device)
        # A base is loaded in that type itself, and its memory stays in float32.
        self.autocasts = dtype == "bfloat16" and not self.settings.base

    @property
    def loss_scale(self) -> float:
        """What turns a training loss, in nats a token, into bits per byte."""
        return len(self.train) / self.plan.train_bytes / math.log(2)

    def tasks(self, held_out: bool) -> dict[str, Task]:
        return self.code.recall_tasks(self.settings, self.folder.work, held_out)

    def untrained_model(self) -> Trained:
        """One of ours is on the CPU, and a base on the device. Raises if the backend could not run it."""
        settings, device = self.settings, self.processes.device
        if settings.base:
            return stored_adapter(self.folder.work, settings, self.compute, device)[0]
        model = _built(stored_config(self.folder.work), self.code, self.compute, device)
        if settings.dreams or (settings.init_from and not settings.extended_at):
            load_weights(model, self.folder.first_weights)
        return model

    def planned(self, model: Trained, scored: int = 0) -> AbstractContextManager[None]:
        """Decides on the CPU kernels. A short run may have many `scored` tokens, at a third of the cost."""
        batches, tokens = self.settings.steps * self.settings.accumulate, self.settings.training_tokens
        return workload.planned(batches, tokens + scored / 3, sum(x.numel() for x in model.parameters()))


def prepare(
    settings: TrainingSettings,
    split: FileSplit | None,
    folder: RunFolder,
    compute: Compute = AUTOMATIC,
    code: Code = NO_CODE,
) -> None:
    """Stores the model to start from, the tokenizer and the corpus, and then the plan.

    `split` is None for a dataset. An extension takes the config and the tokenizer of the finished run, and
    tokenizes its text again.
    """
    if before := folder.read_plan() if settings.extended_at else None:
        compute = before.continued(compute)
        for leftover in folder.work.glob("checkpoint-*"):  # of a run that was killed while it cleared up
            shutil.rmtree(leftover)
    text = split or dataset_of(settings)
    start, tokenizer = starting_point(settings, text, folder.path, compute, code)
    _check_trainable(settings, start, tokenizer, compute, code)  # before tokenizing, which can take hours
    with saving(folder.work) as draft:
        for name in settings.babi_tasks:
            file = find_babi_file(settings.babi, name, "train")
            shutil.copyfile(file, draft / file.name)
        start.save_pretrained(draft)
        del start  # frees a base
        if settings.dreams and before:  # They come from the same model as those of the first steps.
            if not folder.origin.exists():
                raise InputError(f"--dreams needs {folder.origin}; restore it, or use --init-from anew")
            shutil.copyfile(folder.origin, draft / folder.first_weights.name)
        tokenizer.save_pretrained(draft)
        as_bytes = settings.tokenizer == BYTES and not settings.base
        train_bytes, held_out_bytes, unknown_tokens = write_corpus(text, tokenizer, draft, as_bytes=as_bytes)
        _check_corpus(settings, tokenizer, draft, unknown_tokens)
        # A config saves modeling_fastweights.py beside it. That copy is never loaded, so it may change.
        sums = checksums(file for file in draft.iterdir() if file.is_file() and file.suffix != ".py")
    trackers = compute.trackers or []
    plan = Plan(settings, train_bytes, held_out_bytes, compute.dtype, sums, trackers, code.digests)
    # On other text, an extension might train on what was held out, and its curves would not join up.
    if before and not _has_same_text(before, plan):
        raise InputError(f"the text is not what the run in {folder.path} trained on; give it that text")
    folder.write_plan(plan)


def dataset_of(settings: TrainingSettings) -> Dataset:
    held_out, share = settings.texts_at(settings.held_out), settings.held_out_share
    return Dataset(str(settings.dataset), settings.subset, settings.text_key, held_out, share)


def _built(config: Config, code: Code, compute: Compute, device: torch.device) -> CausalLM:
    with UserCode().explained():
        model = build(config, **code.model)
    use_backend(model, compute.backend, device)
    return model


def _has_same_text(before: Plan, plan: Plan) -> bool:
    def text(checksums: dict[str, str] | None) -> dict[str, str]:
        return {name: x for name, x in (checksums or {}).items() if name.endswith((".tokens", "_train.txt"))}

    same_sizes = (before.train_bytes, before.held_out_bytes) == (plan.train_bytes, plan.held_out_bytes)
    return same_sizes and (not before.checksums or text(before.checksums) == text(plan.checksums))


def _check_trainable(
    settings: TrainingSettings,
    start: Config | Trained,
    tokenizer: PreTrainedTokenizerBase,
    compute: Compute,
    code: Code,
) -> None:
    """Refuses a backend or a type that this machine cannot run, and a length that a task does not fit in."""
    device, length = find_device(compute.device), settings.length
    training_dtype(compute.dtype, device)
    check_installed(compute.trackers or [])
    if tokenizer.eos_token_id is None:
        raise InputError("the model's tokenizer has no eos_token to separate documents; give it one")
    if isinstance(config := start.config if isinstance(start, CausalLM) else start, Config):
        with torch.device("meta"):  # There a model costs nothing.
            model = _built(copy.deepcopy(config), code, compute, device)
        if settings.write_cost and not any(block.has_trace for block in model.layers):
            raise InputError("no block of this model has a write gate; leave out --write-cost")
        if (longest := max(getattr(config, "continuum_periods", ()), default=0)) >= length:
            cause = f"the level of period {longest} cannot learn its rate from samples of {length} tokens"
            warn(f"{cause}; raise --length, or lower continuum_periods with --set")
    blank = Haystack(np.zeros(1, int), tokenizer)
    for held_out, shortest in ((False, settings.length_at(0)), (True, length)):
        for name, task in code.recall_tasks(settings, settings.babi, held_out).items():
            blank.check_fits(name, task, shortest * settings.carry)


def _check_corpus(
    settings: TrainingSettings, tokenizer: PreTrainedTokenizerBase, folder: Path, unknown_tokens: int
) -> None:
    """Refuses a corpus that is too short to train on or to score, or that the tokenizer has mangled."""
    train, held_out = TokenFile.pair(folder, tokenizer)
    # Haystacks and datasets wrap around, so only `Windows` needs a file that is longer than a whole sample.
    windows = TEXT in settings.tasks and not settings.dataset
    if len(train) <= (sample := settings.length * (settings.carry if windows else 1)):
        cause = f"{len(train)} tokens, and one sample takes {sample}"
        raise InputError(f"the text is too short to train on: {cause}; add text or lower --length")
    if len(held_out) < _MIN_HELD_OUT_TOKENS:
        remedy = "give --held-out more text" if settings.held_out else "add text or raise --held-out-share"
        raise InputError(f"the held-out text is too short: under {_MIN_HELD_OUT_TOKENS} tokens; {remedy}")
    if (share := unknown_tokens / (len(train) + len(held_out))) > MAX_UNKNOWN_SHARE:
        other = "model" if settings.init_from else "--base" if settings.base else "--tokenizer, such as bytes"
        cause = f"{share:.0%} of its tokens are {tokenizer.unk_token}"
        raise InputError(f"the tokenizer cannot spell this text ({cause}); choose another {other}")
