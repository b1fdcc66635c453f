"""A Hugging Face dataset, streamed. Only its first documents are stored, to hold some out."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from fastweights.common.errors import InputError, first_line
from fastweights.data.corpus import TokenFile
from fastweights.data.documents import Piece, read_pieces, record_text
from fastweights.data.finding import find_files
from fastweights.data.split import MAX_AUTOMATIC_HELD_OUT_BYTES
from fastweights.pretrained.loading import encode
from fastweights.training.processes import Processes
from fastweights.training.settings import Settings

_OPENING_BYTES = 20_000_000


@dataclass(frozen=True)
class DatasetOpening:
    """The start of a dataset, in the place of a `Split`. Recall tasks take their haystack from it."""

    settings: Settings
    total_bytes = None

    def pieces(self) -> Iterator[tuple[bool, Piece]]:
        """Each document, after whether it is held out. Those are evenly spaced, or else the files named."""
        settings, sizes = self.settings, [0, 0]
        files = find_files(settings.held_out, settings.glob)
        for piece in read_pieces(files, settings.encoding, settings.text_key):
            yield True, piece
        for number, text in enumerate(_texts(_open(settings), settings)):
            held_out = not files and (number + 1) % max(2, round(1 / settings.held_out_share)) == 0
            yield held_out, Piece(text, True)
            sizes[held_out] += len(text.encode())
            if sizes[False] > _OPENING_BYTES or sizes[True] > MAX_AUTOMATIC_HELD_OUT_BYTES:
                return


class DatasetText:
    """A `TextSource` that packs this process's share of the documents end to end, less those held out."""

    def __init__(
        self,
        settings: Settings,
        tokenizer: PreTrainedTokenizerBase,
        held_out: TokenFile,
        processes: Processes,
    ) -> None:
        self.settings, self.tokenizer, self.processes = settings, tokenizer, processes
        ids = held_out.read(0, len(held_out)).numpy()
        self.held_out = {part.tobytes() for part in np.split(ids, np.flatnonzero(ids == held_out.separator))}
        self.share = _open(settings, processes.rank, processes.count)
        self.documents = self._documents()
        self.unused = np.empty(0, np.int64)
        # A dataset takes up a loaded place only when it is next read, and until then reports its start.
        self.pending_place: dict[str, Any] | None = None

    def __call__(self, number: int, length: int) -> Tensor:
        parts, size = [self.unused], len(self.unused)
        while size < length:
            parts.append(next(self.documents))
            size, self.pending_place = size + len(parts[-1]), None
        ids, self.unused = np.split(np.concatenate(parts), [length])
        return torch.from_numpy(ids)

    def place(self) -> dict[str, Any]:
        """Where the stream stands, as JSON values."""
        return {"dataset": self.pending_place or self.share.state_dict(), "unused": self.unused.tolist()}

    def resume(self, places: list[dict[str, Any]]) -> None:
        """Goes on from this process's entry in `places`."""
        place = places[self.processes.rank]
        self.share.load_state_dict(place["dataset"])
        self.pending_place, self.unused = place["dataset"], np.array(place["unused"], np.int64)

    def _documents(self) -> Iterator[np.ndarray]:
        # The first pass may be the empty rest of a resumed one, so only a second proves the share empty.
        fruitless = 0
        while fruitless < 2:
            fruitless += 1
            for text in _texts(self.share, self.settings):
                ids = np.array([self.tokenizer.eos_token_id, *encode(self.tokenizer, text)], np.int64)
                if ids.tobytes() not in self.held_out:
                    fruitless = 0
                    yield ids
            self.share = _open(self.settings, self.processes.rank, self.processes.count)
        raise InputError(
            f"{self.settings.dataset} has no training text for process {self.processes.rank}; "
            "use a larger dataset or fewer processes"
        )


def _open(settings: Settings, rank: int = 0, count: int = 1) -> Any:
    try:
        from datasets import load_dataset
        from datasets.distributed import split_dataset_by_node
    except ImportError:
        raise InputError("--dataset needs the package datasets; run: pip install datasets") from None
    try:
        dataset = load_dataset(settings.dataset, settings.subset, split="train", streaming=True)
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(
            f"cannot open the dataset {settings.dataset} ({first_line(error)}); check --dataset and --subset"
        ) from None
    return split_dataset_by_node(dataset, rank, count)


def _texts(dataset: Any, settings: Settings) -> Iterator[str]:
    try:
        for record in dataset:
            if text := record_text(record, settings.text_key, f"a record of {settings.dataset}"):
                yield text
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot read {settings.dataset} ({first_line(error)}); check its files and the connection"
        ) from None
