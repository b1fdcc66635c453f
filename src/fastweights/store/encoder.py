"""A transformers encoder as an embedder, arranged for one short text at a time on a CPU."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

from fastweights.common.errors import InputError, first_line
from fastweights.common.terminal import printable
from fastweights.store.recipe import Recipe, model_file, read_json, read_recipe

Encode = Callable[[list[str]], np.ndarray]

_USUAL_TOKENS = 32
_ACTIVATIONS = {kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.Sigmoid)}
_OWN_FUNCTION = "give a function as the embedder, such as a SentenceTransformer's encode"


class Encoder:
    """A model and its tokenizer, which can follow any recipe."""

    def __init__(self, name: str) -> None:
        self._name = name
        with self._loading("check its name and the network"):
            self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            model = AutoModel.from_pretrained(name, trust_remote_code=False, use_safetensors=True)
        self._model = model.float().eval()
        if torch.backends.mkldnn.is_available():
            for layer in model.modules():
                if type(layer) is nn.Linear:
                    layer.forward = _packed(layer)  # type: ignore[method-assign,assignment]
        self._tokenizer.padding_side = "right"  # Or a text's positions would depend on its batch.

    def own_recipe(self) -> Recipe:
        with self._loading(_OWN_FUNCTION):
            return read_recipe(self._name)

    def functions(self, recipe: Recipe) -> tuple[Encode, Encode]:
        """For items and for queries: from texts to `[texts, dim]`, whose rows are not yet of unit length."""
        with self._loading(_OWN_FUNCTION):
            steps = [
                self._dense(path) if kind == "Dense" else nn.functional.normalize
                for kind, path in recipe.after
            ]
        encode = partial(self._encode, recipe, steps)
        return partial(encode, recipe.item_prompt), partial(encode, recipe.query_prompt)

    @torch.inference_mode()
    def _encode(self, recipe: Recipe, steps: list[Callable], prompt: str, texts: list[str]) -> np.ndarray:
        texts = [(prompt + text).lower() if recipe.lower_case else prompt + text for text in texts]
        longest = min(recipe.longest or math.inf, self._most_tokens())
        batch = self._tokenizer(texts, padding=True, truncation=True, max_length=longest, return_tensors="pt")
        states, mask = self._model(**batch).last_hidden_state, batch.attention_mask.clone()
        if prompt and not recipe.pools_prompt:
            ids = self._tokenizer(prompt).input_ids
            mask[:, : len(ids) - (ids[-1] in self._tokenizer.all_special_ids)] = 0
        vectors = torch.cat([_pooled(mode, states, mask) for mode in recipe.pooling], dim=-1)
        for step in steps:
            vectors = step(vectors)
        return vectors.float().numpy()

    def _most_tokens(self) -> int:
        positions = getattr(self._model.config, "max_position_embeddings", 0)
        # RoBERTa and MPNet count their positions from after the padding's index.
        unused = getattr(getattr(self._model, "embeddings", None), "padding_idx", -1) + 1
        return int(min(self._tokenizer.model_max_length, positions - unused if positions > 0 else 512))

    def _dense(self, folder: str) -> Callable[[Tensor], Tensor]:
        config = read_json(self._name, f"{folder}/config.json")
        if not (config and (file := model_file(self._name, f"{folder}/model.safetensors"))):
            raise ValueError(f"its step {folder} has no config.json or no model.safetensors")
        kind = _ACTIVATIONS.get(config["activation_function"].rpartition(".")[2])
        if kind is None or config.get("use_residual"):
            raise ValueError(f"its step {folder} is not supported")
        tensors, activation = {key: value.float() for key, value in load_file(file).items()}, kind()
        weight, bias = tensors["linear.weight"], tensors.get("linear.bias")
        return lambda x: activation(nn.functional.linear(x, weight, bias))

    @contextmanager
    def _loading(self, remedy: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
            name, cause = printable(self._name), printable(first_line(error))
            raise InputError(f"cannot load the embedder {name} ({cause}); {remedy}") from None


def _pooled(mode: str, states: Tensor, mask: Tensor) -> Tensor:
    """`[texts, dim]` from `states` `[texts, tokens, dim]`, where `mask` `[texts, tokens]` is 1."""
    places = mask * torch.arange(1, mask.shape[1] + 1)
    if mode in ("cls", "lasttoken"):
        return states[torch.arange(len(states)), (mask if mode == "cls" else places).argmax(1)]
    if mode == "max":
        return states.masked_fill(mask[..., None] == 0, -math.inf).amax(1)
    weights = (places if mode == "weightedmean" else mask)[..., None]
    total = weights.sum(1).clamp(min=1)
    return (states * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def _packed(layer: nn.Linear) -> Callable[[Tensor], Tensor]:
    """A plain product rearranges its weight on each call, which for one sentence is half of its time."""
    weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), _USUAL_TOKENS)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, weight, layer.bias, "none", [], "")
