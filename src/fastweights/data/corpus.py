"""Tokens on disk, and the training windows cut from them."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from fastweights.common.errors import InputError
from fastweights.common.terminal import progress_bars
from fastweights.data.documents import Piece
from fastweights.pretrained.loading import encode
from fastweights.training.settings import BYTES, TEXT, Settings

_MIN_HELD_OUT_TOKENS = 16
_MAX_UNKNOWN_SHARE = 0.01
_GOLDEN_RATIO_64 = 0x9E3779B97F4A7C15


@dataclass(frozen=True)
class TokenFile:
    """A flat file of token ids, in which `separator` comes before each document."""

    path: Path
    dtype: np.dtype
    separator: int

    @classmethod
    def pair(cls, folder: Path, tokenizer: PreTrainedTokenizerBase) -> tuple["TokenFile", "TokenFile"]:
        """The training and held-out files in `folder`."""
        dtype = np.dtype("<u2" if len(tokenizer) <= 2**16 else "<u4")
        return (
            cls(folder / "train.tokens", dtype, tokenizer.eos_token_id),
            cls(folder / "held-out.tokens", dtype, tokenizer.eos_token_id),
        )

    def __len__(self) -> int:
        return self.path.stat().st_size // self.dtype.itemsize

    def mapped(self) -> np.ndarray:
        return np.memmap(self.path, self.dtype, "r")

    def read(self, start: int, length: int) -> Tensor:
        """Up to `length` ids."""
        # A map that stayed open would keep every page that it had touched resident.
        return torch.from_numpy(np.array(self.mapped()[start : start + length], np.int64))


class Source(Protocol):
    """A run's text: a `Split` of files, or the opening of a dataset."""

    @property
    def settings(self) -> Settings: ...

    @property
    def total_bytes(self) -> int | None: ...

    def pieces(self) -> Iterator[tuple[bool, Piece]]: ...


def document_positions(ids: Tensor, separator: int) -> Tensor:
    """`position_ids` for `ids` `[time]`, which are 0 where a document starts."""
    steps = torch.arange(len(ids), device=ids.device)
    return steps - torch.where(ids == separator, steps, -1).cummax(0).values


def write_corpus(split: Source, tokenizer: PreTrainedTokenizerBase, folder: Path) -> tuple[int, int]:
    """Tokenizes the text into `TokenFile.pair(folder)`, and returns the bytes of text in each."""
    train, held_out = TokenFile.pair(folder, tokenizer)
    sizes, unknown = [0, 0], 0
    separator = np.array([train.separator], train.dtype).tobytes()
    with (
        train.path.open("wb") as train_file,
        held_out.path.open("wb") as held_out_file,
        progress_bars(transient=True) as bars,
    ):
        task = bars.add_task("Tokenizing", total=split.total_bytes)
        for is_held_out, (text, starts_document) in split.pieces():
            data = text.encode()
            if split.settings.tokenizer == BYTES:
                ids = np.frombuffer(data, np.uint8).astype(train.dtype)
            else:
                ids = np.array(encode(tokenizer, text), train.dtype)
                unknown += int(np.count_nonzero(ids == tokenizer.unk_token_id))
            file = held_out_file if is_held_out else train_file
            file.write(separator * starts_document + ids.tobytes())
            sizes[is_held_out] += len(data)
            bars.advance(task, len(data))

    # A haystack or a dataset is read in a circle, so only windows need a file as long as their samples.
    windows = TEXT in split.settings.tasks and not split.settings.dataset
    if len(train) <= (sample := split.settings.length * (split.settings.carry if windows else 1)):
        raise InputError(
            f"the text is too short to train on: {len(train)} tokens, and one sample takes "
            f"{sample}; add text or lower --length"
        )
    if len(held_out) < _MIN_HELD_OUT_TOKENS:
        remedy = (
            "give --held-out more text" if split.settings.held_out else "add text or raise --held-out-share"
        )
        raise InputError(
            f"the held-out text is too short to score: {len(held_out)} tokens, fewer than "
            f"{_MIN_HELD_OUT_TOKENS}; {remedy}"
        )
    # Text that the tokenizer drops costs no bits, so the score would flatter the model.
    if (share := unknown / (len(train) + len(held_out))) > _MAX_UNKNOWN_SHARE:
        raise InputError(
            f"the tokenizer {split.settings.tokenizer} cannot spell this text ({share:.0%} of its tokens are "
            f"{tokenizer.unk_token}); choose another --tokenizer, such as bytes"
        )
    return sizes[0], sizes[1]


class Windows:
    """A `TextSource` that cuts samples from a file of tokens."""

    def __init__(self, tokens: TokenFile, seed: int) -> None:
        self.tokens, self._phase = tokens, int(np.random.default_rng(seed).integers(2**63))

    def __call__(self, number: int, length: int) -> Tensor:
        # Steps of the golden ratio cover the text evenly, with no shuffled index to hold in memory.
        fraction = (self._phase + number * _GOLDEN_RATIO_64) % 2**64
        return self.tokens.read(fraction * (len(self.tokens) - length + 1) >> 64, length)
