"""A model's files, from its folder or from the Hugging Face hub. One that is cached needs no network."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import RemoteEntryNotFoundError
from safetensors import SafetensorError

from fastweights.common.errors import InputError, first_line
from fastweights.common.terminal import printable


def model_file(name: str, file: str) -> Path | None:
    """The path of one of the model's files, or None if it has no such file."""
    if Path(name).is_dir():
        return path if (path := Path(name, file)).is_file() else None
    # The cache also knows which files the hub lacks.
    if (cached := try_to_load_from_cache(name, file)) is not None:
        return Path(cached) if isinstance(cached, str) else None
    try:
        return Path(hf_hub_download(name, file))
    except RemoteEntryNotFoundError:
        return None


def model_json(name: str, file: str) -> Any:
    return json.loads(path.read_bytes()) if (path := model_file(name, file)) else None


@contextmanager
def loading(name: str, remedy: str = "check its name and the network") -> Iterator[None]:
    """Turns a library's error into one that names the model."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
        cause = printable(first_line(error))
        raise InputError(f"cannot load the embedder {printable(name)} ({cause}); {remedy}") from None
