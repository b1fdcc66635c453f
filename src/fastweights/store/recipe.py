"""How an embedding model asks to be used, from the files that sentence-transformers keeps beside it."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

# In the order in which several are joined, by their names in older files.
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
    """The defaults are for a model that declares nothing.

    Attributes:
        longest: in tokens. None is as many as the model takes.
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


# The first release ran every model in this way, and a store must go on as it began.
FIRST_RECIPE = Recipe(longest=256)


def read_recipe(name: str) -> Recipe:
    """Raises a ValueError for a model that cannot be run as it asks."""
    recipe = Recipe()
    for module in read_json(name, "modules.json") or ():
        kind, folder = module["type"].rpartition(".")[2], module["path"]
        if kind == "Pooling":
            recipe = _with_pooling(recipe, read_json(name, f"{folder}/config.json"))
        elif kind in ("Dense", "Normalize"):
            recipe = replace(recipe, after=(*recipe.after, (kind, folder)))
        elif kind != "Transformer":
            raise ValueError(f"its step {kind} is not supported")
    text = read_json(name, "sentence_bert_config.json") or {}
    recipe = replace(recipe, longest=text.get("max_seq_length"), lower_case=bool(text.get("do_lower_case")))

    about = read_json(name, "config_sentence_transformers.json") or {}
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


def model_file(name: str, file: str) -> Path | None:
    """In a model's folder or on the hub, or None if it has no such file."""
    if Path(name).is_dir():
        return path if (path := Path(name, file)).is_file() else None
    try:
        return Path(hf_hub_download(name, file))
    except EntryNotFoundError:
        return None


def read_json(name: str, file: str) -> Any:
    return json.loads(path.read_bytes()) if (path := model_file(name, file)) else None
