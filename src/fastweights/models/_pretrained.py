"""Loading and calling any causal model from transformers, ours included. No pickle or code is loaded."""

import inspect
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    DynamicCache,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from fastweights._errors import InputError, first_line
from fastweights.models._causal_lm import CausalLM

LOADING_ERRORS = (OSError, ValueError, SafetensorError)


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def load_pretrained(
    name: str, tokenizer: PreTrainedTokenizerBase | None = None
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """The model in a folder or on the hub, on the GPU if there is one, and its tokenizer."""
    try:
        model = load_weights(name, AutoConfig.from_pretrained(name, trust_remote_code=False))
        if tokenizer is None:
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        check_tokenizer(tokenizer, model)
        if _sees_ahead(model):
            raise ValueError("it is not causal")
    except LOADING_ERRORS as error:
        raise InputError(
            f"cannot load {name} ({first_line(error)}); give the folder or Hugging Face name of a causal "
            "model with safetensors weights and a tokenizer"
        ) from None
    return model, tokenizer


def load_weights(name: str, config: PreTrainedConfig) -> Any:
    device = default_device()
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        name,
        config=config,
        dtype=torch.float32 if device.type == "cpu" else "auto",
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
    if not len(tokenizer.all_special_ids) < len(tokenizer) <= vocabulary_size(model):
        raise InputError("the tokenizer is missing, or is another model's")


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
