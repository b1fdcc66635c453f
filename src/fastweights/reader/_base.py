"""The base model and its tokenizer, which a reader uses and never changes."""

import copy
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike, fspath
from os.path import commonprefix
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from fastweights._errors import InputError
from fastweights.models._pretrained import check_tokenizer, encode, load_pretrained, vocabulary_size
from fastweights.reader._identity import text_digest, weights_digest

Text = str | Sequence[int] | Tensor | np.ndarray
ModelSource = str | PathLike[str] | PreTrainedModel

# A tokenizer needs about a hundred times a text's size, so a long one is cut where tokenizers cut anyway.
_PIECE_CHARACTERS = 1 << 16
_GAPS = re.compile(r"(?<=\w) (?=\w)"), re.compile(r"(?<=\S\n)(?=\S)")


@dataclass(frozen=True)
class Base:
    name: str
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase

    @classmethod
    def load(cls, source: ModelSource, tokenizer: PreTrainedTokenizerBase | None) -> Self:
        if isinstance(source, PreTrainedModel):
            name, model = source.name_or_path or "", source
            if model.get_output_embeddings() is None:
                raise InputError("the model has no language-model head; load it with AutoModelForCausalLM")
            if any(parameter.is_inference() for parameter in model.parameters()):
                raise InputError("the model was made in inference mode, so it cannot learn; load it outside")
            if tokenizer is None and not name:
                raise InputError("this model has no folder or name to find a tokenizer by; give tokenizer=")
            if tokenizer is None:
                tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        elif isinstance(source, nn.Module):
            raise TypeError(f"give the transformers model itself, not a {type(source).__name__} around it")
        else:
            model, tokenizer = load_pretrained(name := fspath(source), tokenizer)
        check_tokenizer(tokenizer, model)
        return cls(str(Path(name).resolve()) if name and Path(name).is_dir() else name, model, tokenizer)

    @cached_property
    def identity(self) -> dict[str, str]:
        return {
            "name": self.name,
            "commit": getattr(self.model.config, "_commit_hash", None) or "",
            "weights": weights_digest(self.model.parameters()),
            "vocabulary": text_digest(ascii(sorted(self.tokenizer.get_vocab().items()))),
        }

    def check_is(self, identity: dict[str, str], folder: Path) -> None:
        own = identity["name"] or "the model that it was made with"
        if identity["commit"]:
            own += f" at commit {identity['commit']}"
        for part in ("weights", "vocabulary"):
            if identity[part] != self.identity[part]:
                raise InputError(
                    f"{folder} belongs to another base model than {self.name or 'this one'} (the hash of the "
                    f"{part} differs); open it with {own}, in no lower precision"
                )

    def view(self) -> Any:
        """Modules of the caller's own on the same tensors, frozen and in evaluation mode."""
        shared: dict[int, Any] = {id(buffer): buffer for buffer in self.model.buffers()}
        for parameter in self.model.parameters():
            shared[id(parameter)] = nn.Parameter(parameter.detach(), requires_grad=False)
        return copy.deepcopy(self.model, shared).eval()

    def start_token(self) -> int:
        """What a stream begins with, so that its first token is predicted too."""
        own = (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id, *encode(self.tokenizer, "\n"), 0)
        return next(token for token in own if token is not None)

    def stop_tokens(self) -> set[int]:
        """The tokens that end a document."""
        configured = getattr(getattr(self.model, "generation_config", None), "eos_token_id", None)
        stops = configured if isinstance(configured, list) else [configured]
        return {token for token in (*stops, self.tokenizer.eos_token_id) if token is not None}

    def continuation(self, prompt: Tensor, made: list[int]) -> str:
        """The text of `made`. Decoded alone, it could lose its first space."""
        before, whole = (
            str(self.tokenizer.decode(ids, skip_special_tokens=True))
            for ids in (prompt.tolist(), prompt.tolist() + made)
        )
        return whole[len(commonprefix([before, whole])) :]  # noqa: RUF071 (these are not paths)

    def ids(self, text: Text) -> Tensor:
        """`[time]`, checked."""
        if isinstance(text, str):
            pieces = [torch.tensor(encode(self.tokenizer, piece), dtype=torch.long) for piece in _cut(text)]
            return torch.cat(pieces)
        ids = np.asarray(text.cpu() if isinstance(text, Tensor) else text)
        ids = ids[0] if ids.ndim == 2 and len(ids) == 1 else ids
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu") or isinstance(text, bytearray):
            raise TypeError(f"give a str or one row of token ids, not {type(text).__name__} {text!r:.40}")
        if ids.size and not 0 <= ids.min() <= ids.max() < vocabulary_size(self.model):
            raise InputError(
                f"token ids must be from 0 to {vocabulary_size(self.model) - 1}; use the model's tokenizer"
            )
        return torch.from_numpy(ids.astype(np.int64))

    def digest(self, text: Text) -> str:
        """What the log knows a text by."""
        if isinstance(text, str):
            return text_digest(text)
        return text_digest("ids:" + ",".join(map(str, self.ids(text).tolist())))


def stored_name(identity: dict[str, str], folder: Path) -> str:
    """What to load the base model of `folder` by."""
    if not (name := identity["name"]):
        raise InputError(f"{folder} was made with a model that has no name; give that model")
    if Path(name).is_absolute() and not Path(name).exists():
        raise InputError(f"the model of {folder} is no longer at {name}; give its place as the model")
    return name


def _cut(text: str) -> Iterator[str]:
    try:
        text.encode()
    except UnicodeError:
        raise InputError(
            "the text is not valid Unicode (it has a lone surrogate); decode it as UTF-8"
        ) from None
    start = 0
    while (latest := start + 2 * _PIECE_CHARACTERS) < len(text):
        gaps = (pattern.search(text, start + _PIECE_CHARACTERS, latest) for pattern in _GAPS)
        end = next((gap.start() for gap in gaps if gap), latest)
        yield text[start:end]
        start = end
    yield text[start:]
