"""Which text is trained on and which is held out. Planning reads every file, so bad input stops here."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fastweights.common.errors import InputError
from fastweights.data.documents import Piece, read_pieces
from fastweights.data.finding import find_files
from fastweights.training.settings import Settings

# More than this only makes scoring slow.
MAX_AUTOMATIC_HELD_OUT_BYTES = 1_000_000


@dataclass(frozen=True)
class Split:
    """The first `train_bytes` of the text of `files`, as UTF-8, are for training; the rest is held out."""

    settings: Settings
    files: list[Path]
    train_bytes: int
    total_bytes: int

    @classmethod
    def plan(cls, settings: Settings, out: Path) -> "Split":
        """Holds out the files that `settings` names, or else the end of the text. Skips the folder `out`."""
        held_out = find_files(settings.held_out, settings.glob)
        excluded, out = {file.resolve() for file in held_out}, out.resolve()
        files = [
            file
            for file in find_files(settings.texts, settings.glob)
            if file.resolve() not in excluded and not file.resolve().is_relative_to(out)
        ]
        if not files:
            raise InputError("every file is held out or inside --out; give other text to train on")
        size = _count_bytes(files, settings)
        if held_out:
            return cls(settings, files + held_out, size, size + _count_bytes(held_out, settings))
        held_out_bytes = min(round(size * settings.held_out_share), MAX_AUTOMATIC_HELD_OUT_BYTES)
        return cls(settings, files, size - held_out_bytes, size)

    def pieces(self) -> Iterator[tuple[bool, Piece]]:
        """Each piece of text, after whether it is held out. The held-out part starts a document."""
        remaining, holding_out = self.train_bytes, False
        for piece in read_pieces(self.files, self.settings.encoding, self.settings.text_key):
            if holding_out:
                yield True, piece
                continue
            data = piece.text.encode()
            # Ignoring errors moves a cut inside a character back to its start.
            if head := data[:remaining].decode(errors="ignore"):
                yield False, Piece(head, piece.starts_document)
            if holding_out := len(data) > remaining:
                yield True, Piece(piece.text[len(head) :], True)
            remaining -= len(data)


def _count_bytes(files: list[Path], settings: Settings) -> int:
    total, named = 0, {Path(path) for path in settings.texts + settings.held_out}
    for file in files:
        blank = True
        for piece in read_pieces([file], settings.encoding, settings.text_key):
            total += len(piece.text.encode())
            blank = blank and piece.text.isspace()
        if blank and file in named:
            raise InputError(f"{file} is empty but for blank space; give a file with text in it")
    return total
