"""Loading and calling any causal model from transformers, ours included. No pickle or code is loaded."""

import inspect
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AddedToken,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    DynamicCache,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from fastweights.common.devices import find_device
from fastweights.common.errors import InputError, first_line
from fastweights.common.integrity import check_model_files
from fastweights.models.base import CausalLM


def load_pretrained(
    name: str, tokenizer: PreTrainedTokenizerBase | None = None, device: str = "auto", dtype: str = "auto"
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """The model in a folder or on the hub, and its tokenizer. `device` and `dtype` are as the options."""
    place = find_device(device)
    try:
        model = load_weights(name, AutoConfig.from_pretrained(name, trust_remote_code=False), place, dtype)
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


def load_weights(name: str, config: PreTrainedConfig, device: torch.device, dtype: str) -> Any:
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


def vocabulary_size(model: PreTrainedModel) -> int:
    embeddings: Any = model.get_input_embeddings()
    return len(embeddings.weight)


def encode(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """The ids of `text` alone. Text that spells a special token stays text."""
    return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)


def position_limit(model: PreTrainedModel) -> int | None:
    """The most tokens that `model` is made to see at once. Ours have no limit."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return limit if limit and limit > 0 else None


def cache_name(model: PreTrainedModel) -> str | None:
    """The argument that carries a cache from one piece of a text to the next, if there is one."""
    if isinstance(model, CausalLM):
        return "cache"
    # Some recurrent layers go on by single tokens only, and drop their state in silence when given more.
    if not getattr(model, "_supports_default_dynamic_cache", bool)() or any(
        isinstance(layer, LinearAttentionCacheLayerMixin)
        for layer in DynamicCache(config=model.config).layers
    ):
        return None
    accepted = inspect.signature(model.forward).parameters
    return next((name for name in ("cache", "past_key_values") if name in accepted), None)


@torch.no_grad()
def _sees_ahead(model: PreTrainedModel) -> bool:
    """transformers loads an encoder as a causal model too. It would be shown every answer."""
    first, second = (model(torch.tensor([[1, last]], device=model.device)).logits[0, 0] for last in (2, 3))
    return bool((first - second).abs().max() > 1e-2 * first.float().std())
