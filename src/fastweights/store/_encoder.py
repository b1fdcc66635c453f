"""A transformers encoder as an embedder, arranged for one short text at a time on a CPU."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

from fastweights._errors import InputError, first_line

_USUAL_TOKENS = 32


def mean_pooled(name: str) -> Callable[[list[str]], np.ndarray]:
    """A function from texts to `[texts, dim]`, whose rows are not yet of unit length."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model = AutoModel.from_pretrained(name, trust_remote_code=False, use_safetensors=True).float().eval()
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot load the embedder {name} ({first_line(error)}); check its name and the network"
        ) from None
    if torch.backends.mkldnn.is_available():
        for layer in model.modules():
            if type(layer) is nn.Linear:
                layer.forward = _packed(layer)  # type: ignore[method-assign,assignment]
    tokenizer.padding_side = "right"  # Or a text's positions would depend on its batch.
    # MiniLM was trained on 256 tokens, though its tokenizer allows more.
    longest = min(256, tokenizer.model_max_length)

    @torch.inference_mode()
    def embed(texts: list[str]) -> np.ndarray:
        batch = tokenizer(texts, padding=True, truncation=True, max_length=longest, return_tensors="pt")
        return (model(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1).float().numpy()

    return embed


def _packed(layer: nn.Linear) -> Callable[[Tensor], Tensor]:
    """A plain product rearranges its weight on each call, which for one sentence is half of its time."""
    weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), _USUAL_TOKENS)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, weight, layer.bias, "none", [], "")
