"""What a run starts from: a new config, a frozen base with a memory, or the model of `--init-from`."""

import inspect
import json
from collections.abc import Collection
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedTokenizerBase, set_seed

from fastweights.common.devices import find_device, is_fast_at_bfloat16
from fastweights.common.errors import InputError
from fastweights.common.integrity import check_model_files
from fastweights.common.terminal import warn
from fastweights.data.documents import FileSplit
from fastweights.lab.samples.corpus import Dataset
from fastweights.lab.samples.tokenizer import byte_tokenizer, load_tokenizer, train_tokenizer
from fastweights.lab.training.code import Code
from fastweights.lab.training.processes import Trained
from fastweights.lab.training.settings import BYTES, Compute, TrainingSettings
from fastweights.memories import MEMORIES
from fastweights.models.base import CausalLM
from fastweights.models.config import Config
from fastweights.models.presets import CONFIGS, preset
from fastweights.models.settings import HopeConfig, periods_within
from fastweights.models.user_code import UserCode
from fastweights.pretrained import loading
from fastweights.pretrained.adapter.attach import attach_memory
from fastweights.pretrained.adapter.file import StoredMemory, holds_adapter, holds_whole
from fastweights.pretrained.adapter.model import AdaptedModel
from fastweights.pretrained.adapter.saving import identify_base
from fastweights.pretrained.anatomy import has_recurrent_layers

_NOT_SETTABLE = ("use_cache", "pad_token_id", "format_version", "custom_memory", "custom_mixers")
_DEFAULT_WINDOW = 128  # of a base. Without one, attention would do the memory's work.
_TOKENIZER_BYTES = 100_000_000
_TOKENIZER = "tokenizer_config.json"


def training_dtype(name: str, device: torch.device) -> str:
    """The activations' type, from `--dtype`. A base is loaded in it, and trained weights stay float32."""
    if name == "auto":
        return "bfloat16" if device.type == "cuda" and is_fast_at_bfloat16(device) else "float32"
    if name == "bfloat16" and device.type == "cuda" and not torch.cuda.is_bf16_supported():
        raise InputError("this GPU has no bfloat16; use --dtype float32")
    return name


def starting_point(
    settings: TrainingSettings, text: FileSplit | Dataset, out: Path, compute: Compute, code: Code
) -> tuple[Config | Trained, PreTrainedTokenizerBase]:
    """What the model of a new run or of an extension in `out` is made from, and its tokenizer."""
    device = find_device(compute.device)
    if settings.extended_at:
        start = stored_adapter(out, settings, compute, device)[0] if settings.base else stored_config(out)
        return start, loading.pretrained_tokenizer(out)
    if settings.init_from and settings.base:
        return stored_adapter(Path(settings.init_from), settings, compute, device)
    if settings.init_from:
        return _trained_model(Path(settings.init_from), settings)
    if settings.base:
        return _new_adapter(settings.base, settings, compute, device)
    if settings.bpe_size:
        _new_config(settings, byte_tokenizer(), code)  # refuses a bad setting before the wait
        tokenizer = _learned_tokenizer(text, settings.bpe_size)
    else:
        tokenizer = load_tokenizer(settings.tokenizer)
    return _new_config(settings, tokenizer, code), tokenizer


def stored_config(folder: Path) -> Config:
    return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def stored_adapter(
    folder: Path, settings: TrainingSettings, compute: Compute, device: torch.device
) -> tuple[AdaptedModel, PreTrainedTokenizerBase]:
    """The run's base on `device`, with the memory that is in `folder`, and the base's tokenizer."""
    dtype = training_dtype(compute.dtype, device)
    model, tokenizer = AdaptedModel.load(folder, settings.base, str(device), dtype)
    loading.use_backend(model, compute.backend)
    return model, tokenizer


def settled_by_origin(folder: Path, settings: TrainingSettings, given: Collection[str]) -> dict[str, Any]:
    """The settings of a new run that follow from `--init-from folder`. The user has `given` some."""
    if holds_adapter(folder):
        if not (base := settings.base or StoredMemory.read(folder).base.name):
            raise InputError(f"{folder} does not name its base; give it with --base")
        return {"base": base}
    if holds_whole(folder):
        raise InputError(f"{folder} holds a memory within its base; give a folder from fw.save_memory")
    if not (folder / "config.json").is_file():
        raise InputError(f"{folder} holds no model; give --init-from the folder of a run or a saved model")
    check_model_files(folder, "restore it from a copy")
    fields = json.loads((folder / "config.json").read_bytes())
    model = {config.model_type: name for name, config in CONFIGS.items()}.get(fields.get("model_type", ""))
    if model is None:
        raise InputError(f"{folder} is no Titans or Hope model; to give it a memory, use --base")
    if settings.base:
        raise InputError(f"{folder} is a whole model, and has no base; leave out --base")
    tokenizer = settings.tokenizer
    if (folder / _TOKENIZER).exists():
        if "tokenizer" in given:
            raise InputError(f"the model in {folder} keeps its own tokenizer; leave out --tokenizer")
        # Bytes need no tokenizer to be run, which is far faster.
        is_bytes = loading.load_saved_tokenizer(folder).get_vocab() == byte_tokenizer().get_vocab()
        tokenizer = BYTES if is_bytes else str(folder)
    elif "tokenizer" not in given or settings.bpe_size:
        raise InputError(f"{folder} has no tokenizer; give --tokenizer the one that it was trained with")
    return {"model": model, "variant": fields.get("variant"), "tokenizer": tokenizer}


def _trained_model(folder: Path, settings: TrainingSettings) -> tuple[CausalLM, PreTrainedTokenizerBase]:
    """`settings` must be a new run's, as only those name code that the user has just asked for."""
    code = UserCode(settings.memory, settings.rule, settings.mixers)
    model = loading.load_model(folder, "cpu", "float32", code)
    has_own = (folder / _TOKENIZER).exists()
    tokenizer = loading.load_saved_tokenizer(folder) if has_own else load_tokenizer(settings.tokenizer)
    try:
        loading.check_tokenizer(tokenizer, model)
    except InputError:
        raise InputError(f"the tokenizer does not fit the model in {folder}; give its own") from None
    return model, tokenizer


def _new_adapter(
    name: str, settings: TrainingSettings, compute: Compute, device: torch.device
) -> tuple[AdaptedModel, PreTrainedTokenizerBase]:
    _check_settable(settings, inspect.signature(attach_memory).parameters, "model", "freeze", "slots")
    arguments: dict[str, Any] = {"window": _DEFAULT_WINDOW} | settings.changes
    if arguments["window"] is None:
        raise InputError("a run with --base needs a window; to let attention see all, set it to --length")
    if isinstance(arguments.get("layers"), int):
        arguments["layers"] = [arguments["layers"]]
    if holds_adapter(Path(name)):
        raise InputError(f"{name} is an adapter; give --base its base, or go on with --init-from")

    base, tokenizer = loading.load_named(name, str(device), training_dtype(compute.dtype, device))
    if isinstance(base, CausalLM) or has_recurrent_layers(base):
        raise InputError(f"no window holds the recurrent layers of {name}; give a --base with only attention")
    identity = identify_base(name, base)
    set_seed(settings.seed)
    try:
        attach_memory(base, **arguments)
    except (ValueError, TypeError) as error:
        raise InputError(f"{error}; see --base and --set") from None
    loading.use_backend(model := AdaptedModel(base, identity), compute.backend)
    if settings.length * settings.carry <= arguments["window"]:
        warn("attention sees all of a sample, so the memory learns little; raise --length, or lower window")
    return model, tokenizer


def _new_config(settings: TrainingSettings, tokenizer: PreTrainedTokenizerBase, code: Code) -> Config:
    """The preset with the changes from `--set`. The tokenizer fixes the vocabulary and special tokens."""
    fixed: dict[str, Any] = {"variant": settings.variant, "vocab_size": len(tokenizer)}
    fixed["bos_token_id"] = fixed["eos_token_id"] = tokenizer.eos_token_id
    if "memory_backend" in settings.changes:
        raise InputError("--set cannot change 'memory_backend', which is not saved; use --backend")
    _check_settable(settings, CONFIGS[settings.model]._settings(), *fixed, *_NOT_SETTABLE, "memory_backend")
    if (memory := settings.shipped_memory) is not None:
        if memory not in MEMORIES:
            raise InputError(f"--memory is {memory!r}; choose from {', '.join(MEMORIES)}, or FILE.py:NAME")
        fixed["memory_type"] = memory
    make = partial(preset, settings.preset, model=settings.model, **fixed, **settings.changes, **code.model)
    try:
        with UserCode().explained():
            if isinstance(config := make(), HopeConfig) and "continuum_periods" not in settings.changes:
                return make(continuum_periods=periods_within(settings.length, config.chunk_size))
            return config
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{error}; see --model, --preset, --variant and --set") from None


def _check_settable(settings: TrainingSettings, names: Collection[str], *but: str) -> None:
    free = [name for name in names if name not in but]
    if unknown := [name for name in settings.changes if name not in free]:
        raise InputError(f"--set cannot change {unknown[0]!r}; choose from {', '.join(free)}")


def _learned_tokenizer(text: FileSplit | Dataset, size: int) -> PreTrainedTokenizerBase:
    """From the training text alone. Its word counts are held in RAM, so a large text is sampled evenly."""
    pieces = (piece.text for is_held_out, piece in text.pieces() if not is_held_out)
    stride = 1 + (text.total_bytes or 0) // _TOKENIZER_BYTES
    tokenizer = train_tokenizer(islice(pieces, 0, None, stride), size)
    if len(tokenizer) < size:
        warn(f"the text repeats too little for {size:,} tokens, so the tokenizer has {len(tokenizer):,}")
    return tokenizer
