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
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from fastweights.common.errors import InputError
from fastweights.common.integrity import text_digest
from fastweights.common.terminal import escaped
from fastweights.models.offloading import is_offloaded
from fastweights.models.user_code import NO_CODE, UserCode
from fastweights.pretrained.adapter import has_memory, load_with_any_memory, origin_of
from fastweights.pretrained.adapter.slots import slots_of
from fastweights.pretrained.anatomy import check_loaded, vocabulary_size, weight_sharing_copy
from fastweights.pretrained.identity import at_commit, commit_of, ids_digest, weights_digest
from fastweights.pretrained.loading import (
    check_tokenizer,
    encode,
    pretrained_tokenizer,
    standard_tokenizer,
    start_token,
)
from fastweights.reader.log import Log

Text = str | Sequence[int] | Tensor | np.ndarray | Mapping[str, Any]
ModelSource = str | PathLike[str] | PreTrainedModel

DTYPES = ("float32", "bfloat16", "float16")

# Tokenizing takes about a hundred times a text's size in memory. So a long text is tokenized in pieces, cut
# between two words or else after a line, where tokenizers start a new token anyway.
_PIECE_CHARACTERS = 1 << 16
_GAPS = re.compile(r"(?<=\w) (?=\w)"), re.compile(r"(?<=\S\n)(?=\S)")


@dataclass(frozen=True)
class FrozenModel:
    """`name` is the hub's name or an absolute path. It is "" for a model that was built in memory."""

    name: str
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase

    @classmethod
    def load(
        cls,
        source: ModelSource,
        tokenizer: PreTrainedTokenizerBase | None,
        device: str = "auto",
        dtype: str = "auto",
        commit: str = "",
        code: UserCode = NO_CODE,
    ) -> Self:
        """Takes a loaded model, or loads one by name with this `device`, `dtype`, hub `commit` and `code`."""
        if isinstance(source, PreTrainedModel):
            name, model = source.name_or_path or "", source
            _check_can_learn(model)
            if tokenizer is None and not name:
                raise InputError("this model has no folder or name to find a tokenizer by; give tokenizer=")
            if tokenizer is None:
                tokenizer = pretrained_tokenizer(name)
            if has_memory(model):  # Its base's name would load it without that.
                name = origin_of(model)
        elif isinstance(source, nn.Module):
            remedy = "; merge_and_unload() returns it" if hasattr(source, "peft_config") else ""
            raise TypeError(
                f"give the transformers model itself, not a {type(source).__name__} around it{remedy}"
            )
        else:
            name = fspath(source)
            model, tokenizer = load_with_any_memory(at_commit(name, commit), tokenizer, device, dtype, code)
        check_tokenizer(tokenizer := standard_tokenizer(tokenizer), model)
        return cls(str(Path(name).resolve()) if name and Path(name).is_dir() else name, model, tokenizer)

    @classmethod
    def of_folder(
        cls,
        folder: Path,
        log: Log,
        source: ModelSource | None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        device: str = "auto",
        dtype: str = "auto",
        code: UserCode = NO_CODE,
    ) -> Self:
        """The model that a memory was made with, by the name in its `log` unless a `source` is given."""
        identity = log.header["model"]
        # Weights that were rounded to another type would be another model.
        if dtype == "auto" and (last_dtype := log.last_dtype()) in DTYPES:
            dtype = last_dtype
        source = _stored_name(identity, folder) if source is None else source
        return cls.load(source, tokenizer, device, dtype, identity["commit"], code)

    def identity(self) -> dict[str, str]:
        """What a memory's log records about its model."""
        return {"name": self.name, "commit": commit_of(self.name, self.model), **self._hashes}

    @cached_property
    def _hashes(self) -> dict[str, str]:
        return {
            "weights": weights_digest(self.model.parameters()),
            "vocabulary": text_digest(ascii(sorted(self.tokenizer.get_vocab().items()))),
        }

    def matches(self, identity: dict[str, str]) -> bool:
        return self._hashes.items() <= identity.items()

    def check_is(self, identity: dict[str, str], folder: Path) -> None:
        """Raises unless this model has the weights and the vocabulary that `identity` records."""
        own = identity["name"] or "the model that it was made with"
        if identity["commit"]:
            own += f" at commit {identity['commit']}"
        for part, digest in self._hashes.items():
            if identity[part] != digest:
                raise InputError(
                    f"{escaped(folder)} belongs to another base model than "
                    f"{escaped(self.name or 'this one')} (the hash of the {part} differs); "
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

    def start_token(self) -> int:
        return start_token(self.tokenizer)

    def continuation(self, prompt: Tensor, made: list[int]) -> str:
        """The text that the ids `made` add to `prompt`. Decoded alone, they could lose a leading space."""
        before, whole = (
            str(self.tokenizer.decode(ids, skip_special_tokens=True))
            for ids in (prompt.tolist(), prompt.tolist() + made)
        )
        return whole[len(commonprefix([before, whole])) :]  # noqa: RUF071 (these are not paths)

    def ids(self, text: Text, special_tokens: bool = False) -> Tensor:
        """`text` as checked ids `[time]`. In a str, special tokens count only with `special_tokens`."""
        if isinstance(text, str):
            _check_unicode(text)
            text = self.marked_ids(text) if special_tokens else self._plain_ids(text)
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

    def has_special_tokens(self, text: str) -> bool:
        added = self.tokenizer.added_tokens_decoder.values()
        return any(token.special and token.content in text for token in added)

    def marked_ids(self, text: str) -> list[int]:
        """The ids of `text` with its special tokens. It is not cut, as a cut could fall inside one."""
        return self.tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=False, verbose=False
        )

    def digest(self, text: Text) -> str:
        """The hash under which the log records `text`."""
        return text_digest(text) if isinstance(text, str) else ids_digest(self.ids(text).tolist())

    def plain_text(self, text: Text) -> str:
        """A str as it is, or the text that ids spell, without special tokens."""
        if isinstance(text, str):
            return text
        return str(self.tokenizer.decode(self.ids(text).tolist(), skip_special_tokens=True))

    def _plain_ids(self, text: str) -> Tensor:
        return torch.cat(
            [torch.tensor(encode(self.tokenizer, part), dtype=torch.long) for part in _cut(text)]
        )


def loading_options(model: ModelSource | None, device: object, dtype: object) -> dict[str, Any]:
    """The `device` and `dtype` that a caller has set, checked, as keywords for `FrozenModel.load`."""
    options = {"device": str(device), "dtype": str(dtype).removeprefix("torch.")}
    options = {name: value for name, value in options.items() if value not in ("None", "auto")}
    if options and isinstance(model, nn.Module):
        raise InputError(f"a loaded model has its own {' and '.join(options)}; set that when you load it")
    if options.get("dtype", "float32") not in DTYPES:
        raise InputError(f"dtype is {dtype!r}; choose from {', '.join(DTYPES)}")
    return options


def _stored_name(identity: dict[str, str], folder: Path) -> str:
    """The name or path that `folder` records for its base model, if the model can still be there."""
    if not (name := identity["name"]):
        raise InputError(f"{escaped(folder)} was made with a model that has no name; give that model")
    if Path(name).is_absolute() and not Path(name).exists():
        raise InputError(
            f"the model of {escaped(folder)} is no longer at {escaped(name)}; give its place as the model"
        )
    return name


def _check_can_learn(model: PreTrainedModel) -> None:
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


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeError:
        raise InputError(
            "the text is not valid Unicode (it has a lone surrogate); decode it as UTF-8"
        ) from None


def _cut(text: str) -> Iterator[str]:
    """`text` in pieces of at most twice `_PIECE_CHARACTERS`, each ending at one of `_GAPS` if it can."""
    start = 0
    while (latest := start + 2 * _PIECE_CHARACTERS) < len(text):
        gaps = (pattern.search(text, start + _PIECE_CHARACTERS, latest) for pattern in _GAPS)
        end = next((gap.start() for gap in gaps if gap), latest)
        yield text[start:end]
        start = end
    yield text[start:]
