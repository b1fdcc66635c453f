"""A Hugging Face encoder as an embedder, tuned for one short text at a time on a CPU.

A sentence-transformers model comes with files that say how to run it: its pooling, dense layers, length and
prompts. `read_recipe` reads them into a `Recipe`, and `Encoder` follows it. The sentence-transformers package
itself is not used: it would add scikit-learn and SciPy to the install, and a store must go on with the recipe
that made its vectors, even where the model's files say otherwise.
"""

import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

from fastweights.common.errors import InputError, first_line
from fastweights.common.terminal import printable

# Each pooling mode, by its flag in older config files. Several modes are concatenated in this order.
_POOLINGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
# These models need prompts, and only their model cards say so.
_E5 = re.compile(r"\be5-(small|base|large)(?!-instruct)", re.IGNORECASE)


@dataclass(frozen=True)
class Recipe:
    """How to run an embedding model. The defaults are for a model that declares nothing.

    Attributes:
        longest: texts are cut to this many tokens. None is as many as the model takes.
        pools_prompt: whether the prompt's tokens count in the pooling.
        after: the kind and folder of each step that follows the pooling.
    """

    pooling: tuple[str, ...] = ("mean",)
    longest: int | None = None
    lower_case: bool = False
    query_prompt: str = ""
    item_prompt: str = ""
    pools_prompt: bool = True
    after: tuple[tuple[str, str], ...] = ()

    def with_e5_prompts(self) -> "Recipe":
        return replace(self, query_prompt="query: ", item_prompt="passage: ")


# Stores from the first release hold vectors that were made in this way, whatever the model declared.
FIRST_RECIPE = Recipe(longest=256)


def read_recipe(name: str) -> Recipe:
    """The recipe that the model `name` declares. Raises a ValueError if it has an unsupported step."""
    recipe = Recipe()
    for module in _read_json(name, "modules.json") or ():
        kind, folder = module["type"].rpartition(".")[2], module["path"]
        if kind == "Pooling":
            recipe = _with_pooling(recipe, _read_json(name, f"{folder}/config.json"))
        elif kind in ("Dense", "Normalize"):
            recipe = replace(recipe, after=(*recipe.after, (kind, folder)))
        elif kind != "Transformer":
            raise ValueError(f"its step {kind} is not supported")
    text = _read_json(name, "sentence_bert_config.json") or {}
    recipe = replace(recipe, longest=text.get("max_seq_length"), lower_case=bool(text.get("do_lower_case")))

    about = _read_json(name, "config_sentence_transformers.json") or {}
    prompts = {use: prompt for use, prompt in (about.get("prompts") or {}).items() if prompt}
    if not prompts and _E5.search(name):
        return recipe.with_e5_prompts()
    default = prompts.get(about.get("default_prompt_name"), "")
    item = next((prompts[use] for use in ("document", "passage", "corpus") if use in prompts), default)
    return replace(recipe, query_prompt=prompts.get("query", default), item_prompt=item)


def _with_pooling(recipe: Recipe, config: dict[str, Any] | None) -> Recipe:
    if config is None:
        raise ValueError("its pooling's config.json is missing")
    flagged = [mode for flag, mode in _POOLINGS.items() if config.get(f"pooling_mode_{flag}")]
    chosen = config.get("pooling_mode") or flagged or "mean"
    modes = (chosen,) if isinstance(chosen, str) else tuple(chosen)
    if unknown := [mode for mode in modes if mode not in _POOLINGS.values()]:
        raise ValueError(f"its pooling {unknown[0]} is not supported")
    return replace(recipe, pooling=modes, pools_prompt=config.get("include_prompt", True))


def _model_file(name: str, file: str) -> Path | None:
    """The path of one of a model's files, from its folder or the hub, or None if it has no such file."""
    if Path(name).is_dir():
        return path if (path := Path(name, file)).is_file() else None
    try:
        return Path(hf_hub_download(name, file))
    except EntryNotFoundError:
        return None


def _read_json(name: str, file: str) -> Any:
    return json.loads(path.read_bytes()) if (path := _model_file(name, file)) else None


# Running the model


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
        config = _read_json(self._name, f"{folder}/config.json")
        if not (config and (file := _model_file(self._name, f"{folder}/model.safetensors"))):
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
    """`layer`'s forward pass, with its weight packed once into oneDNN's layout.

    `F.linear` packs the weight on every call, which for one sentence takes half of its time. torch has no
    public function that keeps the packed weight.
    """
    weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), _USUAL_TOKENS)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, weight, layer.bias, "none", [], "")
