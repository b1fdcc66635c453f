"""A Hugging Face encoder as an embedder.

A sentence-transformers model comes with files that say how to run it: its pooling, dense layers, length and
prompts. `read_recipe` reads them into a `Recipe`, and `Encoder` follows it. The sentence-transformers package
itself is not used: it would add scikit-learn and SciPy to the install, and a store must go on with the recipe
that made its vectors, even where the model's files say otherwise.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors.numpy import load_file

from fastweights.common.errors import InputError
from fastweights.common.terminal import printable
from fastweights.store.encoders.bert import Bert
from fastweights.store.encoders.files import loading, model_file, model_json
from fastweights.store.vectors import unit

if TYPE_CHECKING:
    from fastweights.store.encoders.automodel import AutoEncoder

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
    for module in model_json(name, "modules.json") or ():
        kind, folder = module["type"].rpartition(".")[2], module["path"]
        if kind == "Pooling":
            recipe = _with_pooling(recipe, model_json(name, f"{folder}/config.json"))
        elif kind in ("Dense", "Normalize"):
            recipe = replace(recipe, after=(*recipe.after, (kind, folder)))
        elif kind != "Transformer":
            raise ValueError(f"its step {kind} is not supported")
    text = model_json(name, "sentence_bert_config.json") or {}
    recipe = replace(recipe, longest=text.get("max_seq_length"), lower_case=bool(text.get("do_lower_case")))

    about = model_json(name, "config_sentence_transformers.json") or {}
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


# Running the model


Encode = Callable[[list[str]], np.ndarray]

_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: x.clip(0),
    "GELU": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
}
_OWN_FUNCTION = "give a function as the embedder, such as a SentenceTransformer's encode"


class Encoder:
    """A model, which can follow any recipe. BERT runs on ONNX Runtime, and other architectures on torch."""

    def __init__(self, name: str) -> None:
        self._name = name
        with loading(name):
            if model_file(name, "config.json") is None:
                raise ValueError("it has no config.json")
            self._model: Bert | AutoEncoder = Bert(name) if Bert.supports(name) else _on_torch(name)

    def own_recipe(self) -> Recipe:
        with loading(self._name, _OWN_FUNCTION):
            return read_recipe(self._name)

    def functions(self, recipe: Recipe) -> tuple[Encode, Encode]:
        """For items and for queries: from texts to `[texts, dim]`, whose rows are not yet of unit length."""
        with loading(self._name, _OWN_FUNCTION):
            steps = [self._dense(path) if kind == "Dense" else unit for kind, path in recipe.after]
        encode = partial(self._encode, recipe, steps)
        return partial(encode, recipe.item_prompt), partial(encode, recipe.query_prompt)

    def _encode(self, recipe: Recipe, steps: list[Callable], prompt: str, texts: list[str]) -> np.ndarray:
        texts = [(prompt + text).lower() if recipe.lower_case else prompt + text for text in texts]
        start = self._model.prompt_length(prompt) if prompt and not recipe.pools_prompt else 0
        states = self._model.states(texts, recipe.longest or self._model.most_tokens)
        vectors = np.stack([np.hstack([_pooled(mode, x, start) for mode in recipe.pooling]) for x in states])
        for step in steps:
            vectors = step(vectors)
        return vectors

    def _dense(self, folder: str) -> Callable[[np.ndarray], np.ndarray]:
        config = model_json(self._name, f"{folder}/config.json")
        if not (config and (file := model_file(self._name, f"{folder}/model.safetensors"))):
            raise ValueError(f"its step {folder} has no config.json or no model.safetensors")
        activation = _ACTIVATIONS.get(config["activation_function"].rpartition(".")[2])
        if activation is None or config.get("use_residual"):
            raise ValueError(f"its step {folder} is not supported")
        tensors = load_file(file)
        weight, bias = tensors["linear.weight"], tensors.get("linear.bias", 0)
        return lambda x: activation(x @ weight.T + bias)


def _on_torch(name: str) -> "AutoEncoder":
    if not find_spec("transformers"):
        raise InputError(
            f"the embedder {printable(name)} is not a BERT in safetensors, so it needs torch; "
            "install all of fastweights, or choose another"
        )
    from fastweights.store.encoders.automodel import AutoEncoder

    return AutoEncoder(name)


def _pooled(mode: str, states: np.ndarray, start: int) -> np.ndarray:
    """`[dim]` from the rows of `states` `[tokens, dim]` from `start` on."""
    start = min(start, len(states) - 1)
    kept = states[start:]
    if mode in ("cls", "lasttoken"):
        return kept[0 if mode == "cls" else -1]
    if mode == "max":
        return kept.max(0)
    if mode == "weightedmean":
        return np.average(kept, 0, np.arange(start, len(states)) + 1)
    return kept.sum(0) / len(kept) ** (0.5 if mode == "mean_sqrt_len_tokens" else 1)
