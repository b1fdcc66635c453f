"""A model's files, from its folder or from the Hugging Face hub. One that is cached needs no network."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

from fastweights.common.errors import InputError, first_line
from fastweights.common.terminal import printable


class NotDownloaded(InputError):
    """The hub did not give a file that the model needs."""


class ModelFiles:
    """The files of the model `name`. While the hub cannot be reached, they are those in the cache."""

    def __init__(self, name: str) -> None:
        self.name, self.is_folder = name, Path(name).is_dir()

    def local(self, file: str) -> Path | None:
        """The path of one of the model's files, if it is on this machine."""
        found = Path(self.name, file) if self.is_folder else try_to_load_from_cache(self.name, file)
        return Path(found) if isinstance(found, str | Path) and Path(found).is_file() else None

    def path(self, file: str) -> Path | None:
        """The path of one of the model's files, or None if it has no such file."""
        # The cache also knows of some files that the hub lacks.
        if self.is_folder or try_to_load_from_cache(self.name, file) is not None:
            return self.local(file)
        if self.hub_failure:
            return None
        try:
            return Path(hf_hub_download(self.name, file))
        except Exception as error:  # Each release of the hub's client has other classes for these.
            # A mirror's 404 lacks the hub's headers, so it arrives as the cause of another error.
            if 404 in (_status(error), _status(error.__cause__)):
                return None
            raise self.not_downloaded(error) from None

    def json(self, file: str) -> Any:
        return json.loads(path.read_bytes()) if (path := self.path(file)) else None

    def lacking(self, what: str) -> ValueError:
        """The error for a file that `path` did not find."""
        if not self.is_folder and self.hub_failure:
            return self.not_downloaded(self.hub_failure)
        return ValueError(f"it has no {what}")

    def not_downloaded(self, error: Exception) -> NotDownloaded:
        return NotDownloaded(_message(self.name, error, "check its name and the network"))

    @cached_property
    def hub_failure(self) -> Exception | None:
        """Why the hub does not answer, if so. This asks once, where each download would retry for long."""
        try:
            get_hf_file_metadata(hf_hub_url(self.name, "config.json"))
        except Exception as error:
            return error
        return None


@contextmanager
def loading(name: str, remedy: str = "check its name and its files") -> Iterator[None]:
    """Turns a library's error into one that names the model."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # tokenizers and ONNX Runtime have no base class of their own.
        raise InputError(_message(name, error, remedy)) from error


def _message(name: str, error: Exception, remedy: str) -> str:
    return f"cannot load the embedder {printable(name)} ({printable(first_line(error))}); {remedy}"


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
