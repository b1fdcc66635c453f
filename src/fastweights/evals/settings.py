"""What an evaluation was asked to do."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Self

from fastweights.common.errors import InputError
from fastweights.common.files import MEMORY_LOCK
from fastweights.data.documents import Piece, find_files, read_pieces

if TYPE_CHECKING:
    from fastweights.ops.backends import Backend


@dataclass(frozen=True)
class ModelChoice:
    name: str
    writes: bool = True
    window: int | None = None
    backend: "Backend" = "auto"
    device: str = "auto"
    dtype: str = "auto"


@dataclass(frozen=True)
class Texts:
    """Users' files and folders, and how to read them."""

    paths: list[str]
    glob: str = "*"
    encoding: str = "utf-8"
    text_key: str = "text"

    @cached_property
    def files(self) -> list[Path]:
        """Found once, so that each pass reads the same files, and a warning is not repeated."""
        return find_files(self.paths, self.glob)

    def pieces(self) -> Iterator[Piece]:
        return read_pieces(self.files, self.encoding, self.text_key)

    def documents(self) -> Iterator[Iterator[str]]:
        """Each document's pieces of text. Taking the next document skips what is left of this one."""
        started = 0

        def document(piece: Piece) -> int:
            nonlocal started
            started += piece.starts_document
            return started

        return ((piece.text for piece in pieces) for _, pieces in groupby(self.pieces(), document))

    def outside(self, memory: Path) -> Self:
        """With a path for each file. A folder may have memories in it, whose files are left out."""
        found = self.files
        memories = {
            memory.resolve(),
            *(f.resolve().parent for f in found if (f.parent / MEMORY_LOCK).exists()),
        }
        files = [str(file) for file in found if memories.isdisjoint(file.resolve().parents)]
        if found and not files:
            raise InputError("every file lies in a memory's own folder; keep the texts and --memory apart")
        return replace(self, paths=files)

    def checked(self) -> Self:
        """Reads every file, so that a bad one is reported before a model is loaded."""
        if self.files and not sum(not piece.text.isspace() for piece in self.pieces()):
            raise InputError(f"{', '.join(self.paths)} is empty but for blank space; give some text")
        return self


@dataclass(frozen=True)
class RecallSettings:
    tasks: list[str]
    lengths: list[int]
    samples: int
    haystack: Texts
    batch_size: int | None
    seed: int
