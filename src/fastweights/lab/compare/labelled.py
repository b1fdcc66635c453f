"""Texts with labels, from a CSV file or from JSON as CLINC150 has it, in three parts."""

import csv
import hashlib
import io
import json
from collections import Counter, defaultdict
from pathlib import Path
from unicodedata import normalize

from fastweights.common.errors import InputError
from fastweights.common.files import open_text
from fastweights.lab.compare.settings import PARTS, Part

Examples = list[tuple[str, str]]  # texts and their labels

_JSON_KEYS: dict[str, Part] = {"val": "validation", **{part: part for part in PARTS}}
_LABEL_KEYS = ("label", "category", "intent", "class")
_HELD_OUT_SHARE = 0.1


def read_labelled(
    files: str | None = None,
    validation: str | None = None,
    test: str | None = None,
    encoding: str = "utf-8",
    text_key: str = "text",
    label_key: str | None = None,
) -> tuple[dict[Part, Examples], bool]:
    """Each part's examples, and whether those for validation were taken from the training examples."""
    if files is None:
        raise InputError("it has no examples; name a CSV or JSON file with files=PATH")
    parts: dict[Part, Examples] = {}
    paths = {part: Path(name) for part, name in zip(PARTS, (files, validation, test), strict=True) if name}
    for number, (part, path) in enumerate(paths.items()):
        if not path.is_file():
            raise InputError(f"{path} is not a file; give a CSV or JSON file")
        if any(map(path.samefile, list(paths.values())[:number])):
            raise InputError(f"{path} is given for two parts; keep them apart, or leave {part}= out")
        try:
            with open_text(path, encoding) as file:
                text = file.read().replace("\ufeff", "")
        except (UnicodeError, LookupError):
            raise InputError(f"{path} is not {encoding} text; name its own, as in encoding=cp1252") from None
        if path.suffix.lower() != ".json":
            parts[part] = _from_csv(path, text, text_key, label_key)
        else:
            found = _from_json(path, text, part)
            parts |= found if part == "train" else {part: found[part]}
    borrowed, least = "validation" not in parts, 1 + len(PARTS) - len(parts)
    counts = Counter(label for _, label in set(parts["train"]))
    if rare := sorted(label for label, count in counts.items() if count < least):
        raise InputError(
            f"each label needs {least} different texts, as some are held out, and {len(rare)} of "
            f"{len(counts)} have fewer: {str(rare)[1:-1]:.200}; add texts, or remove those labels"
        )
    for part in PARTS[:0:-1]:
        if part not in parts:
            parts["train"], parts[part] = _hold_out(parts["train"])
    labels = {label for _, label in parts["train"]}
    for part, examples in parts.items():
        if unknown := sorted({label for _, label in examples} - labels):
            raise InputError(f"the {part} label {unknown[0]!r:.60} is not a training label; check it")
        if lacking := sorted(labels - {label for _, label in examples}):
            raise InputError(f"the label {lacking[0]!r:.60} has no {part} example; add some, or remove it")
    return {part: parts[part] for part in PARTS}, borrowed


def _example(text: str, label: str) -> tuple[str, str]:
    return normalize("NFC", text.strip()), normalize("NFC", " ".join(label.split()))


def _hold_out(examples: Examples) -> tuple[Examples, Examples]:
    """Holds out a tenth of each label's texts. They are chosen by hash, so copies of a text go one way."""
    texts, held = defaultdict(set), set()
    for text, label in examples:
        texts[label].add(text)
    for own in texts.values():
        count = min(max(1, round(_HELD_OUT_SHARE * len(own))), len(own) - 1)
        held.update(sorted(own, key=lambda text: hashlib.sha256(text.encode()).digest())[:count])
    return [x for x in examples if x[0] not in held], [x for x in examples if x[0] in held]


def _from_csv(path: Path, text: str, text_key: str, label_key: str | None) -> Examples:
    """The header is the first row that names the texts' column, between commas, semicolons or tabs."""
    lines, text_key = io.StringIO(text).readlines(), text_key.lower()
    headers = (
        (number, delimiter, [cell.strip().lower() for cell in next(csv.reader([line], delimiter=delimiter))])
        for number, line in enumerate(x[:10_000] for x in lines[:20])
        for delimiter in ",;\t|"
    )
    start, delimiter, header = next((x for x in headers if text_key in x[2] and x[2][1:]), (0, "", []))
    if not header:
        raise InputError(f"{path} has no header with {text_key!r} and a label; add one, or give text_key=")
    others = [name for name in header if name and name != text_key]
    wanted = [label_key.lower()] if label_key else others if len(others) == 1 else _LABEL_KEYS
    if len(keys := [name for name in others if name in wanted]) != 1 or header.count(text_key) > 1:
        raise InputError(f"{path} has the columns {', '.join(header)}; name the labels' with label_key=")
    rows = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
    examples, columns = [], (header.index(text_key), header.index(keys[0]))
    try:
        for row in rows:
            cells = [cell.strip() for cell in row] + [""] * len(header)
            if not any(cells) or [cell.lower() for cell in cells[: len(header)]] == header:
                continue
            if any(cells[len(header) :]) or not all(example := _example(*(cells[x] for x in columns))):
                raise csv.Error("it lacks a text or a label, or has more cells than the header")
            examples.append(example)
    except csv.Error as error:
        line = start + 1 + rows.line_num
        raise InputError(f"{path}, line {line}: {error}; check its cells and quotes") from None
    if not examples:
        raise InputError(f"{path} has only a header; add examples")
    return examples


def _from_json(path: Path, text: str, needed: Part) -> dict[Part, Examples]:
    try:
        parts = {_JSON_KEYS[key]: rows for key, rows in json.loads(text).items() if key in _JSON_KEYS}
        if not parts[needed] or not all(isinstance(row, list) for rows in parts.values() for row in rows):
            raise TypeError
        return {part: [_example(x, str(label)) for x, label in rows] for part, rows in parts.items()}
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}); fix it") from None
    except (ValueError, TypeError, AttributeError, KeyError, RecursionError):
        example = f'{{"{needed}": [["a text", "its label"], ...]}}'
        raise InputError(f"{path} is not JSON like {example}; give that or CSV") from None
