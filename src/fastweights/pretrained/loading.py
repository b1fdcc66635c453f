"""Loading a causal language model and its tokenizer, from a folder or from the Hugging Face hub.

    load_pretrained   any model, ours or not, with its tokenizer; checks that the two fit
    load_named        the same for a command: quiet, and refuses a training run that has not finished
    load_model        only a Titans or Hope model, from the folder that `fastweights train` wrote

Weights come only from safetensors files, and no code from a model's repository runs. A model with parts of
its author's making gets them from `code`. Whatever goes wrong becomes an `InputError`, which names the
damaged file if there is one.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import (
    AddedToken,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import logging

from fastweights.common.devices import find_device
from fastweights.common.errors import InputError, first_line
from fastweights.common.integrity import check_finished, check_model_files
from fastweights.layers.base import Writer, has_writes
from fastweights.models.backend import running_backend, set_backend
from fastweights.models.base import CausalLM
from fastweights.models.config import Config
from fastweights.models.user_code import NO_CODE, UserCode
from fastweights.models.user_parts import CodeError
from fastweights.ops.backends import Backend
from fastweights.pretrained.anatomy import vocabulary_size

_RUN_REMEDY = "give a whole folder from fastweights train"


def load_pretrained(
    name: str,
    tokenizer: PreTrainedTokenizerBase | None = None,
    device: str = "auto",
    dtype: str = "auto",
    code: UserCode = NO_CODE,
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """The model in a folder or on the hub, and its own tokenizer unless one is given.

    `device` and `dtype` take the values of `--device` and `--dtype`.
    """
    remedy = "give the folder or Hugging Face name of a causal model with safetensors weights and a tokenizer"
    model = _load(name, device, dtype, code, remedy)
    with _failure_explained(name, remedy):
        if tokenizer is None:
            tokenizer = pretrained_tokenizer(name)
            _keep_unembedded_tokens_as_text(tokenizer, model)
        tokenizer = tokenizer_for(model, tokenizer)
        if _sees_ahead(model):
            raise ValueError("it is not causal")
    return model, tokenizer


def load_named(
    name: str, device: str = "auto", dtype: str = "auto", code: UserCode = NO_CODE
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """`load_pretrained` for a name on the command line."""
    check_finished(Path(name))
    quiet_loading()
    with code.explained():
        return load_pretrained(name, device=device, dtype=dtype, code=code)


def load_model(folder: Path, device: str = "auto", dtype: str = "auto", code: UserCode = NO_CODE) -> CausalLM:
    """The Titans or Hope model in `folder`, which needs no tokenizer."""
    _open_run(folder, "config.json")
    with code.explained():
        return _load(str(folder), device, dtype, code, _RUN_REMEDY, only_ours=True)


def load_saved_tokenizer(folder: Path) -> PreTrainedTokenizerBase:
    """The tokenizer that `fastweights train` saved in `folder`."""
    _open_run(folder, "tokenizer_config.json")
    with _failure_explained(folder, _RUN_REMEDY):
        return pretrained_tokenizer(folder)


def safe_model(name: str, **more: Any) -> Any:
    """`AutoModelForCausalLM.from_pretrained`, which runs neither a repository's code nor a pickle."""
    return AutoModelForCausalLM.from_pretrained(name, trust_remote_code=False, use_safetensors=True, **more)


def quiet_loading() -> None:
    """Turns off transformers' progress bars and warnings for the process, so only commands call it."""
    logging.disable_progress_bar()
    logging.set_verbosity_error()


def use_backend(model: Any, backend: Backend, device: torch.device | None = None) -> None:
    """Applies `--backend` to the memories in `model`, and refuses now if they could not run on it.

    `device` is where the model will run, if it is not there yet.
    """
    if backend == "auto":
        return
    try:
        if isinstance(model, CausalLM):
            model.memory_backend = backend
        else:
            set_backend(model, backend)
        running_backend(model, device or model.device, model.dtype)
    except ValueError as error:
        # The library's remedy names a Python argument.
        raise InputError(re.sub(r"use backend=.*", "leave out --backend", str(error))) from None


def stop_writes(model: torch.nn.Module, name: str) -> None:
    """Applies `--no-writes` to the model that the user calls `name`."""
    if not has_writes(model):
        raise InputError(f"{name} has no memory that writes; leave out --no-writes")
    for module in model.modules():
        if isinstance(module, Writer):
            module.writes = False


def _load(name: str, device: str, dtype: str, code: UserCode, remedy: str, only_ours: bool = False) -> Any:
    place = find_device(device)
    with _failure_explained(name, remedy):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        if only_ours and not isinstance(config, Config):
            raise ValueError(f"it is a {config.model_type} model")
    arguments = code.arguments_for(config)
    # A CPU is slow in half precision, and Apple's GPUs lack float64.
    if dtype == "auto" and (place.type == "cpu" or config.dtype == torch.float64):
        dtype = "float32"
    with _failure_explained(name, remedy):
        # Weights of the wrong size are reported below, in one line.
        options = dict(config=config, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True)
        model, report = safe_model(name, **options, **arguments)
        # Others' checkpoints often carry weights that a language model does not use. Ours never do.
        unused = isinstance(model, CausalLM) and report["unexpected_keys"]
        if unused or report["missing_keys"] or report["mismatched_keys"]:
            if arguments:
                raise CodeError(f"the weights of {name} do not fit this code", "give the code that made them")
            raise ValueError("its weights are from another model than its config.json")
        return model.to(place)


@torch.no_grad()
def _sees_ahead(model: PreTrainedModel) -> bool:
    """Whether the first position's logits depend on the second token.

    transformers also loads an encoder such as BERT as a causal model. It would see every token that it is
    asked to predict.
    """
    first, second = (model(torch.tensor([[1, last]], device=model.device)).logits[0, 0] for last in (2, 3))
    return bool((first - second).abs().max() > 1e-2 * first.float().std())


def _open_run(folder: Path, needed: str) -> None:
    check_finished(folder)
    if not (folder / needed).is_file():
        cause = f"{folder} holds no model ({needed} is missing)"
        raise InputError(f"{cause}; give the --out of fastweights train")
    quiet_loading()


@contextmanager
def _failure_explained(name: str | Path, remedy: str) -> Iterator[None]:
    """Turns any error into one that names a damaged file of the model, or else ends with `remedy`."""
    try:
        yield
    except CodeError:
        raise
    except Exception as error:  # A damaged file raises anything, and tokenizers has no class of its own.
        check_model_files(Path(name), f"fastweights cannot load {name} until it is restored")
        raise InputError(f"cannot load {name} ({first_line(error)}); {remedy}") from None


# The tokenizer.


def pretrained_tokenizer(name: str | Path, **options: Any) -> PreTrainedTokenizerBase:
    """`AutoTokenizer.from_pretrained`, with the same result whether or not mistral-common is installed."""
    return AutoTokenizer.from_pretrained(name, trust_remote_code=False, mistral_format=False, **options)


def tokenizer_for(
    model: PreTrainedModel, given: PreTrainedTokenizerBase | None, **download: Any
) -> PreTrainedTokenizerBase:
    """The `given` tokenizer, or else the one that was saved with `model`. Raises unless it fits the model."""
    if given is None:
        if not (name := str(model.name_or_path or "")):
            raise InputError("this model has no folder or name to find a tokenizer by; give tokenizer=")
        try:
            return tokenizer_for(model, pretrained_tokenizer(name, config=model.config, **download))
        except (OSError, ValueError) as error:
            cause = f"cannot use the tokenizer of {name} ({first_line(error)})"
            raise InputError(f"{cause}; give tokenizer=") from None
    if type(given).__name__ == "MistralCommonBackend":  # It lacks half of the interface, so it is converted.
        with TemporaryDirectory() as folder:
            given.save_pretrained(folder)
            given = pretrained_tokenizer(folder, config=AutoConfig.for_model("mistral"))
    check_tokenizer(given, model)
    return given


def encode(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """The ids of `text`, with no start or end token. Text that spells a special token stays plain text."""
    return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)


def start_token(tokenizer: PreTrainedTokenizerBase) -> int:
    """The token that a stream begins with, so that its first token is predicted too."""
    own = (tokenizer.bos_token_id, tokenizer.eos_token_id, *encode(tokenizer, "\n"), 0)
    return next(token for token in own if token is not None)


def end_tokens(tokenizer: PreTrainedTokenizerBase, model: PreTrainedModel) -> set[int]:
    """The tokens that end a document or a reply."""
    configured = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    ends = configured if isinstance(configured, list) else [configured]
    return {token for token in (*ends, tokenizer.eos_token_id) if token is not None}


def check_tokenizer(tokenizer: PreTrainedTokenizerBase, model: PreTrainedModel) -> None:
    """Raises unless `model` has an embedding for every id that we could feed it.

    `encode` never gives a special token, so one may lack an embedding, as Gemma 3's token for images does.
    The start, end and unknown tokens are fed all the same.
    """
    size = vocabulary_size(model)
    unembedded = {token for token in tokenizer.get_vocab().values() if token >= size}
    special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    never_fed = special - {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id}
    # From a folder without tokenizer files, transformers makes a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.all_special_ids) or unembedded - never_fed:
        raise InputError("the tokenizer is missing, or is another model's")


def _keep_unembedded_tokens_as_text(tokenizer: PreTrainedTokenizerBase, model: PreTrainedModel) -> None:
    """Marks as special the added tokens that have no embedding, so that `encode` spells them out."""
    size, added = vocabulary_size(model), tokenizer.added_tokens_decoder
    if lacking := [added[token].content for token in added if token >= size and not added[token].special]:
        tokenizer.add_tokens([AddedToken(text, special=True) for text in lacking], special_tokens=True)
