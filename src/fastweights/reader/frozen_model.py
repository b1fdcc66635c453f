"""The base model and its tokenizer, which a reader uses and never changes.

`FrozenModel` loads and checks the pair, tells it from any other by its hashes, and turns a caller's text into
token ids. Several readers can share one model's weights, as each works on a `view` of its own.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike, fspath
from os.path import commonprefix
from pathlib import Path
from typing import Any, Self, get_args

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from fastweights.common.checks import check
from fastweights.common.errors import InputError
from fastweights.common.integrity import text_digest
from fastweights.common.options import DtypeName
from fastweights.common.terminal import escaped
from fastweights.models.offloading import is_offloaded
from fastweights.models.user_code import NO_CODE, UserCode
from fastweights.pretrained.adapter.attach import has_memory, origin_of
from fastweights.pretrained.adapter.model import load_with_any_memory
from fastweights.pretrained.adapter.slots import slots_of
from fastweights.pretrained.anatomy import check_loaded, vocabulary_size, weight_sharing_copy
from fastweights.pretrained.identity import at_commit, commit_of, ids_digest, weights_digest
from fastweights.pretrained.loading import encode, tokenizer_for
from fastweights.reader.folder import MemoryFolder

Text = str | Sequence[int] | Tensor | np.ndarray | Mapping[str, Any]
ModelSource = str | PathLike[str] | PreTrainedModel

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"

# Tokenizing takes about a hundred times a text's size in memory. So a long text is tokenized in pieces, cut
# between two words or else after a line, where tokenizers start a new token anyway.
_PIECE_CHARACTERS = 1 << 16
_GAPS = re.compile(r"(?<=\w) (?=\w)"), re.compile(r"(?<=\S\n)(?=\S)")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


@dataclass(frozen=True)
class FrozenModel:
    """`name` is the hub's name or an absolute path. It is "" for a model that was built in memory."""

    name: str
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase

    @classmethod
    def load(
        cls,
        folder: MemoryFolder | None,
        source: ModelSource | None,
        tokenizer: PreTrainedTokenizerBase | None,
        device: str,
        dtype: str,
        code: UserCode = NO_CODE,
    ) -> Self:
        """Takes a loaded model, or loads one by name, by default that of `folder`. A new folder is None."""
        check(DtypeName, dtype=dtype)
        if isinstance(source, nn.Module):
            _check_loaded_model(source, device, dtype)
            # The name of a converted model's base would load it without its memory.
            name = origin_of(source) if has_memory(source) else source.name_or_path
            return cls(_absolute(name or ""), source, tokenizer_for(source, tokenizer))
        name, commit = DEFAULT_MODEL if source is None else fspath(source), ""
        if folder is not None:
            name = _stored_name(folder) if source is None else name
            commit = folder.log.header["model"]["commit"]
            # Weights that were rounded to another type would be another model.
            used = [entry.dtype for entry in folder.log.entries if entry.dtype]
            dtype = used[-1] if dtype == "auto" and used and used[-1] in get_args(DtypeName) else dtype
        model, tokenizer = load_with_any_memory(at_commit(name, commit), tokenizer, device, dtype, code)
        return cls(_absolute(name), model, tokenizer)

    def identity(self) -> dict[str, str]:
        """What a memory's log records about its model."""
        return {"name": self.name, "commit": commit_of(self.name, self.model), **self._hashes}

    @cached_property
    def _hashes(self) -> dict[str, str]:
        return {
            "weights": weights_digest(self.model.parameters()),
            "vocabulary": text_digest(ascii(sorted(self.tokenizer.get_vocab().items()))),
        }

    def is_model_of(self, folder: MemoryFolder) -> bool:
        return self._hashes.items() <= folder.log.header["model"].items()

    def check_is_model_of(self, folder: MemoryFolder) -> None:
        identity = folder.log.header["model"]
        if differing := [part for part, digest in self._hashes.items() if identity[part] != digest]:
            own = identity["name"] or "the model that it was made with"
            own += f" at commit {identity['commit']}" if identity["commit"] else ""
            raise InputError(
                f"{escaped(folder.path)} belongs to another base model than "
                f"{escaped(self.name or 'this one')} (the hash of the {differing[0]} differs); "
                f"open it with {escaped(own)}, in the dtype that it was made in (any model can "
                "answer from its passages, with read_only=True)"
            )

    def arithmetic(self) -> dict[str, str]:
        """The device, type and torch version, on which a result's last bits depend, as `LogEntry` fields."""
        dtype = str(self.model.dtype).removeprefix("torch.")
        return {"device": self.model.device.type, "dtype": dtype, "torch": str(torch.__version__)}

    def view(self, frozen: bool) -> Any:
        """A `weight_sharing_copy` without the model's slots, as a reader keeps its own."""
        return weight_sharing_copy(self.model, frozen, without=slots_of(self.model))

    def continuation(self, prompt: Tensor, made: list[int]) -> str:
        """The text that the ids `made` add to `prompt`. Decoded alone, they could lose a leading space."""
        before, whole = (
            str(self.tokenizer.decode(ids, skip_special_tokens=True))
            for ids in (prompt.tolist(), prompt.tolist() + made)
        )
        return whole[len(commonprefix([before, whole])) :]  # noqa: RUF071 (these are not paths)

    def ids(self, text: Text, special_tokens: bool = False) -> Tensor:
        """`text` as checked ids `[time]`. In a str, special tokens count only with `special_tokens`."""
        text = self.marked(text) if special_tokens else text
        if isinstance(text, str):
            parts = (encode(self.tokenizer, part) for part in _cut(_valid(text)))
            text = np.concatenate([np.array(part, np.int64) for part in parts])
        elif isinstance(text, Mapping) and "input_ids" in text:
            if not torch.as_tensor(text.get("attention_mask", 1)).all():
                raise InputError("these token ids hold padding; tokenize one text, without it")
            text = text["input_ids"]
        ids = np.asarray(text.cpu() if isinstance(text, Tensor) else text)
        ids = ids[0] if ids.ndim == 2 and len(ids) == 1 else ids
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu") or isinstance(text, bytearray):
            raise TypeError(f"give a str or one row of token ids, not {type(text).__name__} {text!r:.40}")
        if ids.size and not 0 <= ids.min() <= ids.max() < vocabulary_size(self.model):
            raise InputError(
                f"token ids must be from 0 to {vocabulary_size(self.model) - 1}; use the model's tokenizer, "
                "and no token that the model has no embedding for"
            )
        return torch.from_numpy(ids.astype(np.int64))

    def marked(self, text: Any) -> Any:
        """The ids of a str that spells special tokens, with those as tokens. Any other text is returned."""
        special = (token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special)
        if not (isinstance(text, str) and any(token in text for token in special)):
            return text
        # It is not cut into pieces, as a cut could fall inside a token.
        return self.tokenizer.encode(
            _valid(text), add_special_tokens=False, split_special_tokens=False, verbose=False
        )

    def digest(self, text: Text) -> str:
        """The hash under which the log records `text`."""
        return text_digest(text) if isinstance(text, str) else ids_digest(self.ids(text).tolist())

    def plain_text(self, text: Text) -> str:
        """A str as it is, or the text that ids spell, without special tokens."""
        if isinstance(text, str):
            return text
        return str(self.tokenizer.decode(self.ids(text).tolist(), skip_special_tokens=True))


def _absolute(name: str) -> str:
    return str(Path(name).resolve()) if name and Path(name).is_dir() else name


def _stored_name(folder: MemoryFolder) -> str:
    """The name or path that `folder` records for its base model, if the model can still be there."""
    if not (name := folder.log.header["model"]["name"]):
        raise InputError(f"{escaped(folder.path)} was made with a model that has no name; give that model")
    if Path(name).is_absolute() and not Path(name).exists():
        raise InputError(
            f"the model of {escaped(folder.path)} is no longer at {escaped(name)}; give its place as model"
        )
    return name


def _check_loaded_model(model: nn.Module, device: str, dtype: str) -> None:
    if not isinstance(model, PreTrainedModel):
        remedy = "; merge_and_unload() returns it" if hasattr(model, "peft_config") else ""
        raise TypeError(f"give the transformers model itself, not a {type(model).__name__} around it{remedy}")
    if (device, dtype) != ("auto", "auto"):
        raise InputError("a loaded model has its own device and dtype; set them when you load it")
    if any(map(is_offloaded, model.modules())):
        raise InputError(
            "a reader cannot use an offloaded model, as it needs all the weights at hand; "
            "load it with a device_map that offloads nothing to the disk or the CPU"
        )
    check_loaded(model.parameters())
    if model.get_output_embeddings() is None:
        raise InputError("the model has no language-model head; load it with AutoModelForCausalLM")
    if any(parameter.is_inference() for parameter in model.parameters()):
        raise InputError("the model was made in inference mode, so it cannot learn; load it outside")


def _valid(text: str) -> str:
    if _SURROGATE.search(text):
        raise InputError("the text is not valid Unicode (it has a lone surrogate); decode it as UTF-8")
    return text


def _cut(text: str) -> Iterator[str]:
    """`text` in pieces of at most twice `_PIECE_CHARACTERS`, each ending at one of `_GAPS` if it can."""
    start = 0
    while (latest := start + 2 * _PIECE_CHARACTERS) < len(text):
        gaps = (pattern.search(text, start + _PIECE_CHARACTERS, latest) for pattern in _GAPS)
        end = next((gap.start() for gap in gaps if gap), latest)
        yield text[start:end]
        start = end
    yield text[start:]
