"""Loading and calling any causal model from transformers, ours included. No pickle or code is loaded."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AddedToken,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import logging

from fastweights.common.devices import find_device
from fastweights.common.errors import InputError, first_line
from fastweights.common.integrity import check_finished, check_model_files
from fastweights.models.backend import running_backend, set_backend
from fastweights.models.base import CausalLM
from fastweights.models.config import Config
from fastweights.ops.backends import Backend
from fastweights.pretrained.anatomy import vocabulary_size


def load_pretrained(
    name: str, tokenizer: PreTrainedTokenizerBase | None = None, device: str = "auto", dtype: str = "auto"
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """The model in a folder or on the hub, and its tokenizer. `device` and `dtype` are as the options."""
    place = find_device(device)
    try:
        model = _load_checkpoint(
            name, AutoConfig.from_pretrained(name, trust_remote_code=False), place, dtype
        )
        if tokenizer is None:
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            _spell_out_unembedded(tokenizer, model)
        check_tokenizer(tokenizer, model)
        if _sees_ahead(model):
            raise ValueError("it is not causal")
    except Exception as error:  # A damaged file raises anything, and tokenizers has no class of its own.
        check_model_files(Path(name), f"fastweights cannot load {name} until it is restored")
        raise InputError(
            f"cannot load {name} ({first_line(error)}); give the folder or Hugging Face name of a causal "
            "model with safetensors weights and a tokenizer"
        ) from None
    return model, tokenizer


def _load_checkpoint(name: str, config: PreTrainedConfig, device: torch.device, dtype: str) -> Any:
    # A CPU is slow in half precision, and Apple's GPUs lack float64.
    if dtype == "auto" and (device.type == "cpu" or config.dtype == torch.float64):
        dtype = "float32"
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        name,
        config=config,
        dtype=dtype,
        trust_remote_code=False,
        use_safetensors=True,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    model, report = loaded
    # Others' checkpoints often carry weights that a language model does not use. Ours never do.
    unused = isinstance(model, CausalLM) and report["unexpected_keys"]
    if unused or report["missing_keys"] or report["mismatched_keys"]:
        raise ValueError("its weights are from another model than its config.json")
    return model.to(device)


def check_tokenizer(tokenizer: PreTrainedTokenizerBase, model: PreTrainedModel) -> None:
    """Every id that a text can give needs an embedding. Gemma 3's token for images has none."""
    size = vocabulary_size(model)
    unembedded = {token for token in tokenizer.get_vocab().values() if token >= size}
    special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    never_given = special - {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id}
    if len(tokenizer) <= len(tokenizer.all_special_ids) or unembedded - never_given:
        raise InputError("the tokenizer is missing, or is another model's")


def _spell_out_unembedded(tokenizer: PreTrainedTokenizerBase, model: PreTrainedModel) -> None:
    """Makes special the added tokens that the model lacks, so that `encode` leaves them as text."""
    size, added = vocabulary_size(model), tokenizer.added_tokens_decoder
    if lacking := [added[token].content for token in added if token >= size and not added[token].special]:
        tokenizer.add_tokens([AddedToken(text, special=True) for text in lacking], special_tokens=True)


def encode(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """The ids of `text` alone. Text that spells a special token stays text."""
    return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)


@torch.no_grad()
def _sees_ahead(model: PreTrainedModel) -> bool:
    """transformers loads an encoder as a causal model too. It would be shown every answer."""
    first, second = (model(torch.tensor([[1, last]], device=model.device)).logits[0, 0] for last in (2, 3))
    return bool((first - second).abs().max() > 1e-2 * first.float().std())


# MERGED: Opening a saved model's folder. No pickle or code is loaded.


def load_model(folder: Path, device: str = "auto", dtype: str = "auto") -> CausalLM:
    """The folder's model. `device` and `dtype` are as the options of those names."""
    place = find_device(device)
    with _reporting_damage(folder, "config.json"):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if not isinstance(config, Config):
            raise ValueError(f"it is a {config.model_type} model")
        return _load_checkpoint(str(folder), config, place, dtype)


def load_named(
    name: str, device: str = "auto", dtype: str = "auto"
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Any causal model and its tokenizer, for a command."""
    check_finished(Path(name))
    quiet_loading()
    return load_pretrained(name, device=device, dtype=dtype)


def quiet_loading() -> None:
    logging.disable_progress_bar()
    logging.set_verbosity_error()


def load_saved_tokenizer(folder: Path) -> PreTrainedTokenizerBase:
    with _reporting_damage(folder, "tokenizer_config.json"):
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


@contextmanager
def _reporting_damage(folder: Path, needed: str) -> Iterator[None]:
    check_finished(folder)
    if not (folder / needed).is_file():
        raise InputError(
            f"{folder} holds no model ({needed} is missing); give the --out of fastweights train"
        )
    quiet_loading()
    try:
        yield
    except Exception as error:  # A damaged file raises anything, and tokenizers has no class of its own.
        check_model_files(folder, f"fastweights cannot load {folder} until it is restored")
        raise InputError(
            f"cannot load {folder} ({first_line(error)}); give a whole folder from fastweights train"
        ) from None


# MERGED: `--backend`. It is checked before any work starts, and a refusal is worded for the command line.


def use_backend(model: PreTrainedModel, backend: Backend, device: torch.device | None = None) -> None:
    """Puts `model`, which may be anyone's, on `backend`. It will run on `device`, or else where it is."""
    if backend == "auto":
        return
    try:
        if isinstance(model, CausalLM):
            model.memory_backend = backend
        else:
            set_backend(model, backend)
        running_backend(model, device or model.device, model.dtype)
    except ValueError as error:
        raise InputError(re.sub(r"use backend=.*", "leave out --backend", str(error))) from None
