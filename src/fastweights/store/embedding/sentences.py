"""A Hugging Face encoder as an embedder.

A sentence-transformers model comes with files that say how to run it: its pooling, dense layers, length and
prompts. `read_recipe` reads them into a `Recipe`, and `Encoder` follows it. The sentence-transformers package
itself is not used: it would add scikit-learn and SciPy to the install, and a store must go on with the recipe
that made its vectors, even where the model's files say otherwise.
"""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors.numpy import load_file

from fastweights.common.errors import InputError, missing_package
from fastweights.common.terminal import printable
from fastweights.store.embedding.embedder import unit
from fastweights.store.embedding.exported import ExportedEncoder, find_export
from fastweights.store.embedding.files import ModelFiles, NotDownloaded, loading

if TYPE_CHECKING:
    from fastweights.store.embedding.automodel import AutoEncoder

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
        longest_item, longest_query: texts are cut to this many tokens. None is as many as the model takes.
        pools_prompt: whether the prompt's tokens count in the pooling.
        after: the kind and folder of each step that follows the pooling.
        dimensions: how many of a vector's first numbers are kept at the end. None is all.
    """

    pooling: tuple[str, ...] = ("mean",)
    longest_item: int | None = None
    longest_query: int | None = None
    lower_case: bool = False
    query_prompt: str = ""
    item_prompt: str = ""
    pools_prompt: bool = True
    after: tuple[tuple[str, str], ...] = ()
    dimensions: int | None = None

    def with_e5_prompts(self) -> "Recipe":
        return replace(self, query_prompt="query: ", item_prompt="passage: ")


# Stores from the first release hold vectors that were made in this way, whatever the model declared.
FIRST_RECIPE = Recipe(longest_item=256, longest_query=256)


def read_recipe(files: ModelFiles) -> Recipe:
    """The recipe that a model declares. Raises a ValueError if it has an unsupported step."""
    recipe = Recipe()
    for module in files.json("modules.json") or ():
        kind, folder = module["type"].rpartition(".")[2], module["path"]
        if kind == "Pooling":
            if (config := files.json(f"{folder}/config.json")) is None:
                raise files.lacking(f"{folder}/config.json")
            recipe = _with_pooling(recipe, config)
        elif kind in ("Dense", "Normalize"):
            recipe = replace(recipe, after=(*recipe.after, (kind, folder)))
        elif kind != "Transformer":
            raise ValueError(f"its step {kind} is not supported")
    text = files.json("sentence_bert_config.json") or {}
    about = files.json("config_sentence_transformers.json") or {}
    processing = text.get("processing_kwargs") or {}
    imposed = (processing.get("text", {}) | processing.get("common", {})).get("max_length")
    recipe = replace(
        recipe,
        longest_item=imposed or text.get("document_length") or text.get("max_seq_length"),
        longest_query=imposed or text.get("query_length") or text.get("max_seq_length"),
        lower_case=bool(text.get("do_lower_case")),
        dimensions=about.get("truncate_dim"),
    )
    prompts = {use: prompt for use, prompt in (about.get("prompts") or {}).items() if prompt}
    if not prompts and _E5.search(files.name):
        return recipe.with_e5_prompts()
    default = prompts.get(about.get("default_prompt_name"), "")
    item = next((prompts[use] for use in ("document", "passage", "corpus") if use in prompts), default)
    return replace(recipe, query_prompt=prompts.get("query", default), item_prompt=item)


def _with_pooling(recipe: Recipe, config: dict[str, Any]) -> Recipe:
    flagged = [mode for flag, mode in _POOLINGS.items() if config.get(f"pooling_mode_{flag}")]
    chosen = config.get("pooling_mode") or flagged or "mean"
    modes = (chosen,) if isinstance(chosen, str) else tuple(chosen)
    if unknown := [mode for mode in modes if mode not in _POOLINGS.values()]:
        raise ValueError(f"its pooling {unknown[0]} is not supported")
    return replace(recipe, pooling=modes, pools_prompt=config.get("include_prompt", True))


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
    """A model, which can follow any recipe. It runs from its ONNX file if it has one, and else on torch."""

    def __init__(self, name: str, *, on_torch: bool = False) -> None:
        self._files, self._on_torch = ModelFiles(name), on_torch
        with loading(name):
            if self._files.path("config.json") is None:
                raise self._files.lacking("config.json")

    def own_functions(self) -> tuple[Encode, Encode]:
        """For items and for queries: from texts to `[texts, dim]`, whose rows are not yet of unit length."""
        return self._functions(self._own_recipe())

    def all_functions(self) -> Iterator[tuple[Encode, Encode]]:
        """Each way in which a store's vectors may have been made, the likeliest first."""
        try:
            own = self._own_recipe()
            # E5's prompts are inferred from its name, and its folder may have been renamed since. Earlier
            # releases kept all dimensions.
            for recipe in (own, replace(own, dimensions=None)):
                yield self._functions(recipe)
                yield self._functions(recipe.with_e5_prompts())
        except NotDownloaded:
            raise
        except InputError:
            pass
        yield self._functions(FIRST_RECIPE)
        # An export may be older than the weights beside it.
        if isinstance(self._model, ExportedEncoder) and self._files.local("model.safetensors"):
            with suppress(InputError):
                yield from Encoder(self._files.name, on_torch=True).all_functions()

    def _own_recipe(self) -> Recipe:
        with loading(self._files.name, _OWN_FUNCTION):
            return read_recipe(self._files)

    @cached_property
    def _model(self) -> "ExportedEncoder | AutoEncoder":
        """It is fetched after the recipe, so that a download which was cut short cannot pass for a model."""
        files, has_torch = self._files, find_spec("transformers")
        has_onnx = find_spec("onnxruntime")
        with loading(files.name):
            if not (has_onnx or files.path("model.safetensors")) and find_export(files):
                raise missing_package(f"the embedder {printable(files.name)}", "onnxruntime", "onnx")
            try:
                if has_onnx and not self._on_torch and (export := find_export(files)):
                    return ExportedEncoder(files, export)
            except Exception as error:  # Such as an export for generating, which wants a cache.
                needs_download = isinstance(error, NotDownloaded) and not files.local("model.safetensors")
                if needs_download or not has_torch:
                    raise
            if not has_torch:
                raise InputError(
                    f"the embedder {printable(files.name)} needs torch, as no ONNX file of it was found; "
                    "check the network, install all of fastweights, or choose another"
                )
            from fastweights.store.embedding.automodel import AutoEncoder

            return AutoEncoder(files)

    def _functions(self, recipe: Recipe) -> tuple[Encode, Encode]:
        with loading(self._files.name, _OWN_FUNCTION):
            steps = [self._dense(path) if kind == "Dense" else unit for kind, path in recipe.after]
        model = self._model

        def encode(prompt: str, longest: int | None, texts: list[str]) -> np.ndarray:
            texts = [(prompt + text).lower() if recipe.lower_case else prompt + text for text in texts]
            start = model.prompt_length(prompt) if prompt and not recipe.pools_prompt else 0
            pooled = {
                index: np.hstack([_pooled(mode, states, start) for mode in recipe.pooling])
                for index, states in model.states(texts, longest or model.most_tokens)
            }
            vectors = np.stack([pooled[index] for index in range(len(texts))])
            for step in steps:
                vectors = step(vectors)
            return vectors[:, : recipe.dimensions]

        for_items = partial(encode, recipe.item_prompt, recipe.longest_item)
        return for_items, partial(encode, recipe.query_prompt, recipe.longest_query)

    def _dense(self, folder: str) -> Callable[[np.ndarray], np.ndarray]:
        config = self._files.json(f"{folder}/config.json")
        if not (config and (file := self._files.path(f"{folder}/model.safetensors"))):
            raise self._files.lacking(f"config.json or no model.safetensors in {folder}")
        activation = _ACTIVATIONS.get(config["activation_function"].rpartition(".")[2])
        if activation is None or config.get("use_residual"):
            raise ValueError(f"its step {folder} is not supported")
        tensors = load_file(file)
        weight, bias = tensors["linear.weight"], tensors.get("linear.bias", 0)
        return lambda x: activation(x @ weight.T + bias)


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
