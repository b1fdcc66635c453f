"""Users' files as documents: a text file is one, and so is each line of a JSON Lines file."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from fastweights.common.errors import InputError

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_PIECE_CHARACTERS = 1 << 16
_LEAVE_OUT = "leave it out (in a folder, choose files with --glob '*.txt')"


class Piece(NamedTuple):
    """Some of a document's text. Files are read in pieces, so their size does not matter."""

    text: str
    starts_document: bool


def read_pieces(files: Iterable[Path], encoding: str, text_key: str) -> Iterator[Piece]:
    """The text of `files`, in order, with "\\n" for every line end and without byte-order marks."""
    for path in files:
        try:
            with path.open(encoding=encoding) as file:
                if path.suffix.lower() in _JSON_SUFFIXES:
                    yield from _json_pieces(path, file, text_key)
                else:
                    yield from _text_pieces(path, file)
        except UnicodeError:
            raise InputError(
                f"{path} is not {encoding.upper()} text; name its encoding with --encoding "
                f"(such as cp1252 or utf-16), or if it is binary, {_LEAVE_OUT}"
            ) from None
        except LookupError:
            raise InputError(
                f"--encoding {encoding} is not a text encoding; try utf-8, cp1252 or utf-16"
            ) from None


def read_text(path: Path, encoding: str = "utf-8") -> str:
    """All the text of one file."""
    return "".join(piece.text for piece in read_pieces([path], encoding, "text"))


def record_text(record: dict[str, Any], key: str, where: str) -> str:
    """The text under `key`. `where` names the record in an error."""
    if not isinstance(text := record.get(key), str):
        found = (
            f"it holds {json.dumps(text, default=str):.40}"
            if key in record
            else f"its keys are {list(record)[:10]}"
        )
        raise InputError(f"{where}: no text under {key!r} ({found}); fix it, or name the key with --text-key")
    try:
        text.encode()
    except UnicodeError:
        raise InputError(f"{where}: the text has half of a \\u surrogate pair; fix or remove it") from None
    return text


def _text_pieces(path: Path, file: TextIO) -> Iterator[Piece]:
    text, first = file.read(1).removeprefix("\ufeff"), True
    # Pieces end at a line's end where they can, so that no word is cut for the tokenizer.
    while text := text + file.read(_PIECE_CHARACTERS) + file.readline(_PIECE_CHARACTERS):
        _refuse_binary(path, text)
        yield Piece(text, first)
        text, first = "", False


def _json_pieces(path: Path, file: TextIO, key: str) -> Iterator[Piece]:
    for number, line in enumerate(file, 1):
        _refuse_binary(path, line)
        # Files joined with `cat` have a byte-order mark at each seam.
        if not (line := line.removeprefix("\ufeff").strip()):
            continue
        where = f"{path}, line {number}"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "too large or too deep")
            # A .json file in a folder of texts is more often metadata than JSON Lines.
            otherwise = f", or {_LEAVE_OUT}" if path.suffix.lower() == ".json" else ""
            raise InputError(
                f"{where}: not valid JSON ({reason}); put one whole object on each line{otherwise}"
            ) from None
        if not isinstance(record, dict):
            raise InputError(f'{where}: not a JSON object; write each line as {{"{key}": "..."}}')
        text = record_text(record, key, where)
        for start in range(0, len(text), _PIECE_CHARACTERS):
            yield Piece(text[start : start + _PIECE_CHARACTERS], start == 0)


def _refuse_binary(path: Path, text: str) -> None:
    if "\0" in text:
        raise InputError(f"{path} is binary (it holds NUL bytes); {_LEAVE_OUT}, or try --encoding utf-16")
