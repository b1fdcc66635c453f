"""Training text as tokens, and the samples that are cut from it.

`write_corpus` tokenizes a text once, into two flat files: one to train on and one to score on. `Windows` cuts
samples from the first, so RAM does not grow with the corpus. Of a Hugging Face dataset only the start is
stored, and `DatasetStream` tokenizes it as it arrives. Both take a sample's number and length, and give ids.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from fastweights.common.errors import InputError, first_line, require
from fastweights.common.terminal import progress_bars
from fastweights.data.documents import MAX_AUTOMATIC_HELD_OUT_BYTES, FileSplit, Piece, Texts, record_text
from fastweights.pretrained.loading import encode

_GOLDEN_RATIO_64 = 0x9E3779B97F4A7C15  # 0.618... × 2⁶⁴
_STORED_DATASET_BYTES = 20_000_000
# Text that becomes the unknown token costs almost no bits, so more of it would flatter a model's score.
MAX_UNKNOWN_SHARE = 0.01
_BATCH_CHARACTERS, _BATCH_PIECES = 2**20, 4096


@dataclass(frozen=True)
class TokenFile:
    """A flat file of token ids, in which `separator` comes before each document."""

    path: Path
    dtype: np.dtype
    separator: int

    @classmethod
    def pair(cls, folder: Path, tokenizer: PreTrainedTokenizerBase) -> tuple[Self, Self]:
        """The training file and the held-out file in `folder`."""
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
        """`length` ids from `start` on, or fewer at the end of the file."""
        # The file is mapped anew each time. A map that stayed open would keep every page it had read in RAM.
        return torch.from_numpy(np.array(self.mapped()[start : start + length], np.int64))


def document_positions(ids: Tensor, separator: int) -> Tensor:
    """`position_ids` for `ids` `[..., time]`. They are 0 at each separator, and nowhere else."""
    steps = torch.arange(ids.shape[-1], device=ids.device)
    return steps - torch.where(ids == separator, steps, -1).cummax(-1).values


def write_corpus(
    split: "FileSplit | Dataset", tokenizer: PreTrainedTokenizerBase, folder: Path, *, as_bytes: bool
) -> tuple[int, int, int]:
    """Tokenizes `split` into `TokenFile.pair`. Gives each file's bytes of text, and the unknown tokens.

    `as_bytes` says that `tokenizer` is the byte tokenizer, whose ids can be had without running it.
    """
    train, held_out = TokenFile.pair(folder, tokenizer)
    separator = np.array([train.separator], train.dtype).tobytes()
    sizes, unknown, unknown_tokens = [0, 0], tokenizer.unk_token_id, 0
    with train.path.open("wb") as first, held_out.path.open("wb") as second, progress_bars(True) as bars:
        bar = bars.add_task("Tokenizing", total=split.total_bytes)
        for batch in _batches(split.pieces()):
            rows = [None] * len(batch) if as_bytes else encode_all(tokenizer, [x.text for _, x in batch])
            for (is_held_out, (text, starts_document)), row in zip(batch, rows, strict=True):
                data = text.encode()
                ids = np.array(np.frombuffer(data, np.uint8) if row is None else row, train.dtype)
                unknown_tokens += 0 if row is None or unknown is None else row.count(unknown)
                (second if is_held_out else first).write(separator * starts_document + ids.tobytes())
                sizes[is_held_out] += len(data)
            bars.update(bar, completed=sum(sizes))
    return sizes[0], sizes[1], unknown_tokens


def _batches(pieces: Iterator[tuple[bool, Piece]]) -> Iterator[list[tuple[bool, Piece]]]:
    batch, characters = [], 0
    for is_held_out, piece in pieces:
        batch.append((is_held_out, piece))
        characters += len(piece.text)
        if characters >= _BATCH_CHARACTERS or len(batch) == _BATCH_PIECES:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def encode_all(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> list[list[int]]:
    """`encode` for each text. A tokenizer spreads the texts of one call over all cores."""
    return tokenizer(texts, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]


class Windows:
    """Samples cut from a file of tokens.

    Sample n starts at the fraction (phase + 0.618... × n) mod 1 of the file, where the seed sets the phase.
    Steps of the golden ratio cover a text evenly, and need no shuffled index in memory.
    """

    def __init__(self, tokens: TokenFile, seed: int) -> None:
        self.tokens, self._phase = tokens, int(np.random.default_rng(seed).integers(2**63))

    def __call__(self, number: int, length: int) -> Tensor:
        fraction = (self._phase + number * _GOLDEN_RATIO_64) % 2**64  # in units of 2⁻⁶⁴
        return self.tokens.read(fraction * (len(self.tokens) - length + 1) >> 64, length)


@dataclass(frozen=True)
class Dataset:
    """The `train` split of a Hugging Face dataset. Each record holds a document under `text_key`."""

    name: str
    subset: str | None
    text_key: str
    held_out: Texts  # Without any files here, one in every 1 / `held_out_share` documents is held out.
    held_out_share: float
    total_bytes = None  # not known in advance

    def open(self, rank: int = 0, count: int = 1) -> Any:
        """A stream of the records that fall to process `rank` of `count`."""
        require("--dataset", "datasets", extra="datasets")
        from datasets import load_dataset
        from datasets.distributed import split_dataset_by_node

        try:
            records = load_dataset(self.name, self.subset, split="train", streaming=True)
        except (OSError, RuntimeError, ValueError) as error:
            remedy = "check --dataset and --subset"
            raise InputError(f"cannot open the dataset {self.name} ({first_line(error)}); {remedy}") from None
        return split_dataset_by_node(records, rank, count)

    def texts(self, records: Any) -> Iterator[str]:
        """The documents in a stream from `open`, without the empty ones."""
        try:
            for record in records:
                if text := record_text(record, self.text_key, f"a record of {self.name}"):
                    yield text
        except InputError:
            raise
        except (OSError, ValueError) as error:
            remedy = "check its files and the connection"
            raise InputError(f"cannot read {self.name} ({first_line(error)}); {remedy}") from None

    def pieces(self) -> Iterator[tuple[bool, Piece]]:
        """Its start, as a `FileSplit` gives it, until either part is large enough."""
        yield from ((True, piece) for piece in self.held_out.pieces())
        period, sizes = max(2, round(1 / self.held_out_share)), [0, 0]
        for number, text in enumerate(self.texts(self.open()), 1):
            is_held_out = not self.held_out.files and number % period == 0
            yield is_held_out, Piece(text, True)
            sizes[is_held_out] += len(text.encode())
            if sizes[0] > _STORED_DATASET_BYTES or sizes[1] > MAX_AUTOMATIC_HELD_OUT_BYTES:
                return


class DatasetStream:
    """Samples from the share of a dataset that falls to process `rank` of `count`.

    Documents are packed end to end in the dataset's order, starting over at its end. Any document that equals
    one in `held_out` is skipped. A sample's number is not used, so a checkpoint has to store `place()`.
    """

    def __init__(
        self, dataset: Dataset, tokenizer: PreTrainedTokenizerBase, held_out: TokenFile, rank: int, count: int
    ) -> None:
        self.dataset, self.tokenizer, self.rank, self.count = dataset, tokenizer, rank, count
        ids = held_out.read(0, len(held_out)).numpy()
        self._held_out = {part.tobytes() for part in np.split(ids, np.flatnonzero(ids == held_out.separator))}
        self._records = dataset.open(rank, count)
        self._documents = self._read_forever()
        self._unused = np.empty(0, np.int64)  # the rest of the document in which the last sample ended
        # After `load_state_dict`, a dataset's `state_dict` still gives its start until it is next read.
        self._loaded_state: dict[str, Any] | None = None

    def __call__(self, number: int, length: int) -> Tensor:
        parts, size = [self._unused], len(self._unused)
        while size < length:
            parts.append(next(self._documents))
            size, self._loaded_state = size + len(parts[-1]), None
        ids, self._unused = np.split(np.concatenate(parts), [length])
        return torch.from_numpy(ids)

    def place(self) -> dict[str, Any]:
        """Where the stream stands, as JSON values."""
        return {"dataset": self._loaded_state or self._records.state_dict(), "unused": self._unused.tolist()}

    def resume(self, place: dict[str, Any]) -> None:
        """Goes on from an earlier result of `place`."""
        self._records.load_state_dict(place["dataset"])
        self._loaded_state, self._unused = place["dataset"], np.array(place["unused"], np.int64)

    def _read_forever(self) -> Iterator[np.ndarray]:
        # A resumed pass may have nothing left, so it takes two empty passes to prove that the share is empty.
        empty_passes = 0
        while empty_passes < 2:
            empty_passes += 1
            for text in self.dataset.texts(self._records):
                ids = np.array([self.tokenizer.eos_token_id, *encode(self.tokenizer, text)], np.int64)
                if ids.tobytes() not in self._held_out:
                    empty_passes = 0
                    yield ids
            self._records = self.dataset.open(self.rank, self.count)
        raise InputError(f"{self.dataset.name} has no text for process {self.rank}; use fewer, or more text")
