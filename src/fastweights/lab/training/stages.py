"""The stages of a run. `run.py` decides which of them are due.

    `prepare`          stores the config, the tokenizer and the corpus of a new run, or of an extension
    `check_prepared`   checks that those are still whole, when a run is resumed
    `follow_changes`   notes a pretrained base that has moved, and the user's code as it now is
    `fit`              trains, scores the model and saves it
    `follow`           takes the same training steps in the other processes

After `prepare`, everything is read from the run's folder. So a new run and a resumed one take the same path.
"""

import copy
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_model as load_weights
from transformers import AutoConfig, PreTrainedTokenizerBase, set_seed
from transformers.utils import logging

from fastweights.common.devices import OUT_OF_MEMORY, failure_of, find_device
from fastweights.common.errors import FailedRun, InputError
from fastweights.common.integrity import Damaged, check_model_files, checksums, first_changed
from fastweights.common.terminal import escaped, warn
from fastweights.data.documents import FileSplit
from fastweights.lab.samples.corpus import (
    MAX_UNKNOWN_SHARE,
    Dataset,
    DatasetSplit,
    DatasetStream,
    TokenFile,
    Windows,
    write_corpus,
)
from fastweights.lab.samples.haystack import Haystack
from fastweights.lab.samples.tasks import find_babi_file, training_tasks
from fastweights.lab.samples.tokenizer import byte_tokenizer, load_tokenizer, train_tokenizer
from fastweights.lab.training.adapters import new_adapter, stored_adapter
from fastweights.lab.training.batches import Batches, TextSource
from fastweights.lab.training.checkpoints import Checkpoints, gather_weights
from fastweights.lab.training.code import NO_CODE, Code
from fastweights.lab.training.folder import RESTORE, Plan, RunFolder, saving
from fastweights.lab.training.loop import Diverged, Loop, NotSaved, Watcher, training_dtype
from fastweights.lab.training.metrics import HeldOut, curves, loss_scale, measure, progress_of
from fastweights.lab.training.origin import load_origin
from fastweights.lab.training.plots import plot_run, save
from fastweights.lab.training.processes import Processes, Trained
from fastweights.lab.training.settings import AUTOMATIC, BYTES, TEXT, Compute, TrainingSettings
from fastweights.lab.training.trackers import check_installed, tracking
from fastweights.lab.training.validation import Validation
from fastweights.memories import MEMORIES
from fastweights.models.backend import running_backend
from fastweights.models.base import CausalLM
from fastweights.models.config import Config
from fastweights.models.presets import CONFIGS, build, preset
from fastweights.models.settings import HopeConfig, periods_within
from fastweights.models.user_code import UserCode
from fastweights.ops import workload
from fastweights.ops.backends import Backend
from fastweights.pretrained.adapter import AdaptedModel
from fastweights.pretrained.loading import encode, pretrained_tokenizer, use_backend

_NOT_SETTABLE = (
    "use_cache",
    "pad_token_id",
    "format_version",
    "custom_memory",
    "custom_mixers",
    "memory_backend",
)
_FIRST_WEIGHTS, _KEPT_ORIGIN = "model.safetensors", "origin.safetensors"
_MIN_HELD_OUT_TOKENS = 16
_TOKENIZER_BYTES = 100_000_000
# These serve the checks of a version 1 run.
_PIECE_TOKENS = 1 << 20
_SECTOR_TOKENS = 256
_NORMALIZING_PROBE = "A  b .\n\n\te\u0301 \u9be8\uff01"  # A tokenizer that normalizes text would change this.
_LEAST_SHARE_IF_NORMALIZED = 0.9


def prepare(
    settings: TrainingSettings,
    split: FileSplit | None,
    folder: RunFolder,
    compute: Compute = AUTOMATIC,
    code: Code = NO_CODE,
) -> None:
    """Stores what training needs in the run's folder, and then its plan. `split` is None for a dataset.

    An extension takes the config and the tokenizer of the finished run, and tokenizes its text again. With a
    base, the memory's file stands in for the config. With `--init-from`, the first weights are stored too.
    """
    as_bytes = settings.tokenizer == BYTES and not settings.base
    if before := folder.read_plan() if settings.extended_at else None:
        compute = compute.after(before.dtype, before.trackers)
        for leftover in folder.work.glob("checkpoint-*"):  # of a run that was killed while it cleared up
            shutil.rmtree(leftover)
    text = split or DatasetSplit(
        _dataset(settings), settings.texts_at(settings.held_out), settings.held_out_share
    )
    with _reporting_out_of_memory():
        start, tokenizer = _starting_point(settings, text, folder, compute, code)
    _check_trainable(settings, start, tokenizer, compute, code)  # before tokenizing, which can take hours
    with saving(folder.work) as draft:
        for name in settings.babi_tasks:
            file = find_babi_file(settings.babi, name, "train")
            shutil.copyfile(file, draft / file.name)
        start.save_pretrained(draft)
        if settings.dreams and before:
            shutil.copyfile(_kept_origin(folder), draft / _FIRST_WEIGHTS)
        tokenizer.save_pretrained(draft)
        del start  # frees a base
        counts = write_corpus(text, tokenizer, draft, as_bytes=as_bytes)
        _check_corpus(settings, tokenizer, draft, counts.unknown_tokens)
        # A config saves modeling_fastweights.py beside it. That copy is never loaded, so it may change.
        sums = checksums(file for file in draft.iterdir() if file.is_file() and file.suffix != ".py")
    trackers = list(compute.trackers or ())
    plan = Plan(
        settings, counts.train_bytes, counts.held_out_bytes, compute.dtype, sums, trackers, code.digests
    )
    if before:
        _check_same_text(before, plan, folder)
    folder.write_plan(plan)


def check_prepared(folder: RunFolder) -> None:
    """Raises `Damaged` if a file that `prepare` stored has changed. `Checkpoints` checks its own files."""
    plan = folder.read_plan()
    if plan.checksums is None:
        _check_without_checksums(folder, plan)
    elif changed := first_changed(folder.work, plan.checksums):
        raise Damaged(changed, RESTORE)


def follow_changes(folder: RunFolder, settings: TrainingSettings, compute: Compute, code: Code) -> None:
    """Stores what a resumed run was given anew: its base's place, if that is the same model, and its code."""
    if settings.base != (plan := folder.read_plan()).settings.base:
        stored_adapter(folder.work, settings, compute.after(plan.dtype, plan.trackers), torch.device("cpu"))
    if settings.base != plan.settings.base or code.digests != (plan.code or {}):
        folder.write_plan(replace(plan, settings=settings, code=code.digests))


def fit(folder: RunFolder, processes: Processes, compute: Compute, code: Code) -> None:
    """The first process's work: trains from the latest checkpoint, then scores the model and saves it."""
    plan, tokenizer, device = folder.read_plan(), pretrained_tokenizer(folder.work), processes.device
    compute, scale = compute.after(plan.dtype, plan.trackers), loss_scale(folder, tokenizer)
    checkpoints = Checkpoints(folder.work)
    step = _starting_step(folder, checkpoints, scale)
    if step and (before := len(checkpoints.progress(step).streams)) not in (0, processes.count):
        raise InputError(
            f"the run streams its dataset in {before} shares, one for each process, and there are now "
            f"{processes.count}; resume it with {before}"
        )
    with _reporting_out_of_memory():
        model = _untrained_model(folder, compute, device, code)
    held_out = HeldOut(folder, tokenizer, code, processes.count)
    with (
        _planned(plan.settings, model),
        tracking(compute.trackers or (), folder, step) as track,
        _reporting_out_of_memory(),
    ):
        _say_backend(model, compute, device)

        def track_step(step: int, entry: Mapping[str, float], scores: Mapping[str, float]) -> None:
            training = {**entry, "bits_per_byte": entry["loss"] * scale if "loss" in entry else None}
            track(step, _flattened({"training": training, "validation": scores}))

        # A plain copy, which needs no other process, is validated, scored and saved. A base is not copied.
        processes.announce_start(step)
        loop = make_loop(folder, processes, step, compute, code, model if plan.settings.base else None)
        progress = loop.run(Watcher(Validation(model, held_out, plan.settings, device), track_step))
        model.load_state_dict(gather_weights(loop.model))
        del loop  # frees the optimizer
        with _planned(plan.settings, model, scored=2 * len(held_out.tokens)):  # with writes, and without
            metrics = measure(model.to(device).eval(), held_out) | curves(progress, scale)
        final = {name: x for name, x in metrics.items() if name.startswith(("bits_per_byte", "recall"))}
        track(None, _flattened({"held_out": final}))

    logging.disable_progress_bar()
    with saving(folder.path) as draft:
        model.save_pretrained(draft)
        tokenizer.save_pretrained(draft)
        checkpoints.keep(plan.settings.steps, draft / folder.last_step.name)
        if plan.settings.dreams:
            shutil.copyfile(folder.work / _FIRST_WEIGHTS, draft / _KEPT_ORIGIN)
        save(plot_run(metrics), draft / "loss.png")
        if start := plan.settings.first_step:
            folder.keep_finished(start, [file.name for file in draft.iterdir()])
            print(f"The model of step {start} is kept in {escaped(folder.kept_at(start))}.", file=sys.stderr)
    folder.finish(metrics)


def follow(folder: RunFolder, processes: Processes, step: int, compute: Compute, code: Code) -> None:
    """The other processes' work. If training has to stop they end quietly, as the first one says why."""
    plan = folder.read_plan()
    with _reporting_out_of_memory(), suppress(Diverged, NotSaved):
        loop = make_loop(folder, processes, step, compute.after(plan.dtype, plan.trackers), code)
        with _planned(plan.settings, loop.model):
            loop.run()
        gather_weights(loop.model)


def make_loop(
    folder: RunFolder,
    processes: Processes,
    step: int,
    compute: Compute = AUTOMATIC,
    code: Code = NO_CODE,
    model: Trained | None = None,
) -> Loop:
    """The loop of a prepared run, at the checkpoint of `step`, or with new weights if `step` is 0.

    It makes its own model, unless it is given an untrained one.
    """
    settings, tokenizer = folder.read_plan().settings, pretrained_tokenizer(folder.work)
    train, held_out = TokenFile.pair(folder.work, tokenizer)
    text: TextSource = Windows(train, settings.seed)
    if settings.dataset and TEXT in settings.tasks:
        text = DatasetStream(_dataset(settings), tokenizer, held_out, processes.rank, processes.count)
    tasks = training_tasks(settings.recall_tasks, folder.work, own=code.tasks)
    batches = Batches(settings, text, train.separator, Haystack(train.mapped(), tokenizer), tasks, processes)
    set_seed(settings.seed)
    if model is None:
        model = _untrained_model(folder, compute, processes.device, code)
    dtype = training_dtype(compute.dtype, processes.device)
    return Loop(model, settings, batches, Checkpoints(folder.work), processes, step, dtype)


def curves_so_far(folder: RunFolder) -> dict[str, Any]:
    """The `steps` and the curves of an unfinished run, at its newest checkpoint."""
    progress = Checkpoints(folder.work).newest_progress()
    settings = folder.read_plan().settings
    scale = loss_scale(folder, _checked_tokenizer(folder.work, not (settings.base or settings.init_from)))
    return {"steps": progress.global_step, **curves(progress, scale)}


def _flattened(figures: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """Nested figures under names such as "held_out/recall/uuid", without those that are None."""
    flat: dict[str, float] = {}
    for name, value in figures.items():
        if isinstance(value, Mapping):
            flat |= _flattened(value, f"{prefix}{name}/")
        elif value is not None:
            flat[prefix + name] = value
    return flat


def _starting_step(folder: RunFolder, checkpoints: Checkpoints, scale: float) -> int:
    """The latest checkpoint's step. An extension that has none gets one from the finished run."""
    settings = folder.read_plan().settings
    if (step := checkpoints.latest()) >= (start := settings.first_step):
        return step
    checkpoints.reopen(folder, start, lambda: progress_of(folder.read_metrics(), start, scale))
    if not folder.last_step.exists():
        streams = settings.dataset and TEXT in settings.tasks
        anew = "the optimizer starts anew" + (", and so does the dataset" if streams else "")
        warn(f"{folder.path} kept only its weights, so {anew}")
    return start


def _check_same_text(before: Plan, plan: Plan, folder: RunFolder) -> None:
    """On other text, an extension might train on what was held out, and its curves would not join up."""

    def text(plan: Plan) -> dict[str, str]:
        return {
            name: x for name, x in (plan.checksums or {}).items() if name.endswith((".tokens", "_train.txt"))
        }

    sizes = {(each.train_bytes, each.held_out_bytes) for each in (before, plan)}
    if len(sizes) > 1 or (before.checksums and text(before) != text(plan)):
        raise InputError(
            f"the text is not what the run in {folder.path} trained on; give that text to extend it, "
            "or start anew in another --out"
        )


def _dataset(settings: TrainingSettings) -> Dataset:
    assert settings.dataset is not None
    return Dataset(settings.dataset, settings.subset, settings.text_key)


def _starting_point(
    settings: TrainingSettings,
    text: FileSplit | DatasetSplit,
    folder: RunFolder,
    compute: Compute,
    code: Code,
) -> tuple[Config | Trained, PreTrainedTokenizerBase]:
    """What the model of a new run or an extension is made from, and its tokenizer."""
    if settings.extended_at:
        tokenizer = pretrained_tokenizer(folder.path)
        if settings.base:
            return stored_adapter(folder.path, settings, compute, find_device(compute.device))[0], tokenizer
        return _stored_config(folder.path), tokenizer
    if settings.init_from:
        return load_origin(settings, compute)
    if settings.base:
        return new_adapter(settings, compute)
    if settings.bpe_size:
        _make_config(settings, byte_tokenizer(), code)  # refuses a bad setting before the wait
        tokenizer = _learned_tokenizer(text, settings.bpe_size)
    else:
        tokenizer = byte_tokenizer() if settings.tokenizer == BYTES else load_tokenizer(settings.tokenizer)
    return _make_config(settings, tokenizer, code), tokenizer


def _learned_tokenizer(text: FileSplit | DatasetSplit, size: int) -> PreTrainedTokenizerBase:
    """From the training text alone. Its word counts are held in RAM, so a large text is sampled evenly."""
    pieces = (piece.text for is_held_out, piece in text.pieces() if not is_held_out)
    stride = 1 + (text.total_bytes or 0) // _TOKENIZER_BYTES
    tokenizer = train_tokenizer(islice(pieces, 0, None, stride), size)
    if len(tokenizer) < size:
        warn(f"the text repeats too little for {size:,} tokens, so the tokenizer has {len(tokenizer):,}")
    return tokenizer


def _kept_origin(folder: RunFolder) -> Path:
    """An extension's dreams come from the same model as those of the first steps."""
    if not (file := folder.path / _KEPT_ORIGIN).exists():
        raise InputError(f"--dreams needs {file}; restore it, or start a new run with --init-from")
    return file


def _untrained_model(folder: RunFolder, compute: Compute, device: torch.device, code: Code) -> Trained:
    """One of ours is on the CPU, and a base on `device`. Raises if the backend could not run it there."""
    if (settings := folder.read_plan().settings).base:
        return stored_adapter(folder.work, settings, compute, device)[0]
    with UserCode().explained():
        model = build(_stored_config(folder.work), **code.model)
    if settings.dreams or (settings.init_from and not settings.extended_at):
        load_weights(model, folder.work / _FIRST_WEIGHTS)
    use_backend(model, compute.backend, device)
    return model


def _check_model(
    config: Config, settings: TrainingSettings, backend: Backend, device: torch.device, code: Code
) -> None:
    """Raises if `backend` cannot run the model on `device`, or if a write cost has no gate to act on."""
    with torch.device("meta"), UserCode().explained():  # There a model costs nothing.
        model = build(copy.deepcopy(config), **code.model)
    use_backend(model, backend, device)
    if settings.write_cost and not any(block.has_trace for block in model.layers):
        raise InputError("no block of this model has a write gate; leave out --write-cost")


def _planned(settings: TrainingSettings, model: Trained, scored: int = 0) -> AbstractContextManager[None]:
    """A short run may still have much to score. A `scored` token costs a third of a trained one."""
    parameters = sum(parameter.numel() for parameter in model.parameters())
    return workload.planned(
        settings.steps * settings.accumulate, settings.training_tokens + scored / 3, parameters
    )


def _say_backend(model: Trained, compute: Compute, device: torch.device) -> None:
    dtype = torch.float32 if isinstance(model, AdaptedModel) else training_dtype(compute.dtype, device)
    if running := running_backend(model, device, dtype):
        wait = ", whose kernels compile on first use" if running in ("cpu", "triton") else ""
        print(f"The memory runs on the {running} backend{wait}.", file=sys.stderr)


@contextmanager
def _reporting_out_of_memory() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if failure_of(error) != OUT_OF_MEMORY:
            raise
        raise FailedRun(
            "the run does not fit in memory; start anew with a lower --batch-size (--accumulate makes "
            "up for it), a lower --length or a smaller model"
        ) from None


def _stored_config(folder: Path) -> Config:
    return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _make_config(settings: TrainingSettings, tokenizer: PreTrainedTokenizerBase, code: Code) -> Config:
    """The preset with the changes from `--set`. The tokenizer fixes the vocabulary and special tokens."""
    kind, separator = CONFIGS[settings.model], tokenizer.eos_token_id
    fixed: dict[str, Any] = {
        "variant": settings.variant,
        "vocab_size": len(tokenizer),
        "bos_token_id": separator,
        "eos_token_id": separator,
    }
    if "memory_backend" in settings.changes:
        raise InputError("--set cannot change 'memory_backend', which is not saved; use --backend")
    free = [name for name in kind._settings() if name not in (*fixed, *_NOT_SETTABLE)]
    for name in settings.changes:
        if name not in free:
            raise InputError(f"--set cannot change {name!r}; choose from {', '.join(free)}")
    if settings.shipped_memory is not None:
        if settings.shipped_memory not in MEMORIES:
            raise InputError(
                f"--memory is {settings.memory!r}; choose from {', '.join(MEMORIES)}, or give FILE.py:NAME"
            )
        fixed["memory_type"] = settings.shipped_memory
    try:
        with UserCode().explained():
            make = partial(
                preset, settings.preset, model=settings.model, **fixed, **settings.changes, **code.model
            )
            config = make()
            if isinstance(config, HopeConfig) and "continuum_periods" not in settings.changes:
                return make(continuum_periods=periods_within(settings.length, config.chunk_size))
            return config
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{error}; see --model, --preset, --variant and --set") from None


def _check_trainable(
    settings: TrainingSettings,
    start: Config | Trained,
    tokenizer: PreTrainedTokenizerBase,
    compute: Compute,
    code: Code,
) -> None:
    """Refuses a backend or a type that this machine cannot run, and a length that a task does not fit in."""
    device, length = find_device(compute.device), settings.length
    if tokenizer.eos_token_id is None:
        raise InputError("the model's tokenizer has no eos_token to separate documents; give it one")
    start = start.config if isinstance(start, CausalLM) else start
    if isinstance(start, Config):
        _check_model(start, settings, compute.backend, device, code)
    training_dtype(compute.dtype, device)
    check_installed(compute.trackers or ())
    if (longest := max(getattr(start, "continuum_periods", ()), default=0)) >= length:
        warn(
            f"the level of period {longest} cannot learn its rate from samples of {length} tokens; "
            "raise --length, or lower continuum_periods with --set"
        )
    blank = Haystack(np.zeros(1, int), tokenizer)
    for held_out, shortest in ((False, settings.length_at(0)), (True, length)):
        for name, task in training_tasks(settings.recall_tasks, settings.babi, held_out, code.tasks).items():
            blank.check_fits(name, task, shortest * settings.carry)


def _check_corpus(
    settings: TrainingSettings, tokenizer: PreTrainedTokenizerBase, folder: Path, unknown_tokens: int
) -> None:
    """Refuses a corpus that is too short to train on or to score, or that the tokenizer has mangled."""
    train, held_out = TokenFile.pair(folder, tokenizer)
    # Haystacks and datasets wrap around, so only `Windows` needs a file that is longer than a whole sample.
    windows = TEXT in settings.tasks and not settings.dataset
    if len(train) <= (sample := settings.length * (settings.carry if windows else 1)):
        raise InputError(
            f"the text is too short to train on: {len(train)} tokens, and one sample takes "
            f"{sample}; add text or lower --length"
        )
    if len(held_out) < _MIN_HELD_OUT_TOKENS:
        remedy = "give --held-out more text" if settings.held_out else "add text or raise --held-out-share"
        raise InputError(
            f"the held-out text is too short to score: {len(held_out)} tokens, fewer than "
            f"{_MIN_HELD_OUT_TOKENS}; {remedy}"
        )
    if (share := unknown_tokens / (len(train) + len(held_out))) > MAX_UNKNOWN_SHARE:
        raise InputError(
            f"the tokenizer {settings.base or settings.tokenizer} cannot spell this text ({share:.0%} of its "
            f"tokens are {tokenizer.unk_token}); choose another "
            + ("model" if settings.init_from else "--base" if settings.base else "--tokenizer, such as bytes")
        )


def _check_without_checksums(folder: RunFolder, plan: Plan) -> None:
    """For a version 1 run: its files must parse and agree with each other, and its tokens with `run.json`."""
    tokenizer = _checked_tokenizer(folder.work)
    sizes = plan.train_bytes, plan.held_out_bytes
    for tokens, size in zip(TokenFile.pair(folder.work, tokenizer), sizes, strict=True):
        if not tokens.path.is_file() or not len(tokens) or tokens.path.stat().st_size % tokens.dtype.itemsize:
            raise Damaged(tokens.path, RESTORE)
        if plan.settings.tokenizer == BYTES:
            _check_bytes(tokens, size)
        else:
            _check_spelling(tokens, size, tokenizer)


def _checked_tokenizer(work: Path, with_config: bool = True) -> PreTrainedTokenizerBase:
    check_model_files(work, RESTORE, needed=[*["config.json"] * with_config, "tokenizer_config.json"])
    try:
        config = _stored_config(work) if with_config else None
    except Exception:
        raise Damaged(work / "config.json", RESTORE) from None
    try:
        tokenizer = pretrained_tokenizer(work)
    except Exception:  # tokenizers has no error class of its own.
        raise Damaged(work / "tokenizer.json", RESTORE) from None
    if config and (len(tokenizer), tokenizer.eos_token_id) != (config.vocab_size, config.eos_token_id):
        raise InputError(
            f"{work / 'tokenizer.json'}, tokenizer_config.json and config.json do not fit together; {RESTORE}"
        )
    return tokenizer


def _check_bytes(tokens: TokenFile, size: int) -> None:
    """Byte tokens must number exactly `size`, without the separators."""
    found = 0
    for start in range(0, len(tokens), _PIECE_TOKENS):
        ids = tokens.read(start, _PIECE_TOKENS).numpy()
        # After a power cut, what had not reached the disk reads as whole sectors of zeros.
        sectors = np.maximum.reduceat(ids, np.arange(0, max(1, len(ids) - _SECTOR_TOKENS), _SECTOR_TOKENS))
        if sectors.max() > tokens.separator or not sectors.all():
            raise Damaged(tokens.path, RESTORE)
        found += int(np.count_nonzero(ids != tokens.separator))
    if found != size:
        raise Damaged(tokens.path, RESTORE)


def _check_spelling(tokens: TokenFile, size: int, tokenizer: PreTrainedTokenizerBase) -> None:
    """Other tokens must decode to `size` bytes. If the tokenizer normalizes text, a shortfall only warns."""

    def decode(ids: list[int]) -> str:
        return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    found = 0
    for start in range(0, len(tokens), _PIECE_TOKENS):
        ids = tokens.read(start, _PIECE_TOKENS).numpy()
        if ids.max() >= len(tokenizer):
            raise Damaged(tokens.path, RESTORE)
        # A decoder may drop a space at the start.
        found += 1 + len(decode(ids[ids != tokens.separator].tolist()).encode())
    if found < 0.999 * size and decode(encode(tokenizer, _NORMALIZING_PROBE)) == _NORMALIZING_PROBE:
        raise Damaged(tokens.path, RESTORE)
    if found < _LEAST_SHARE_IF_NORMALIZED * size:
        warn(
            f"{tokens.path} spells {found / size:.0%} of its text; unless the tokenizer drops that much, "
            "the file was cut, and bits per byte will be wrong"
        )
