"""An export: JSON Lines of a header, then items, then events. Reading checks all of it before any is used."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from fastweights.common.errors import InputError
from fastweights.common.terminal import printable
from fastweights.store.checks import check_choice, check_count, check_name, check_number, check_text
from fastweights.store.gate import GateState
from fastweights.store.records import STORED_FIELDS, Record
from fastweights.store.tiers import DEFAULT_TIERS, changed_tiers
from fastweights.store.times import imported_time, moment
from fastweights.store.values import GONE, STATES, TIERS, TRUSTS, TierName

FORMAT_VERSION = 1
MARK = "fastweights_export"
_TIMES = ("created", "written", "last_used", "valid_from", "valid_until", "time")
# In characters. The longest text, with every character escaped, takes a quarter of it.
_LONGEST_LINE = 1_000_000


@dataclass
class Export:
    """`header` is None for plain lines of text, and otherwise has `settings`, `gate` and `refusals`."""

    header: dict[str, Any] | None = None
    items: list[Record] = field(default_factory=list)
    events: list[dict[str, Any]] = field(default_factory=list)
    # For each line without an id, by the id that it was given: whether it has a time.
    anonymous: dict[str, bool] = field(default_factory=dict)

    def to_bytes(self) -> bytes:
        counts = {"items": len(self.items), "events": len(self.events)}
        lines = [{MARK: True, "format_version": FORMAT_VERSION, **counts, **(self.header or {})}]
        items = ({name: getattr(record, name) for name in STORED_FIELDS} for record in self.items)
        for line in (*items, *self.events):
            lines.append(line | {k: moment(line[k]).isoformat() for k in _TIMES if line.get(k) is not None})
        return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines).encode()


def read_export(path: Path, encoding: str, now: float) -> Export:
    export, name = Export(), printable(str(path))
    for number, line in _lines(path, encoding):
        try:
            _add(export, _parsed(line), now)
        except InputError as error:
            raise InputError(f"{name}, line {number}: {error}") from None
        except (KeyError, TypeError, AttributeError, OverflowError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else printable(str(error))
            raise InputError(f"{name}, line {number}: {cause}; fix or remove the line") from None
    if export.header is None and not export.items:
        raise InputError(f'{name} is empty; give an export, or lines such as {{"text": "..."}}')
    found = (len(export.items), len(export.events))
    if export.header and found != (stated := (export.header["items"], export.header["events"])):
        raise InputError(
            f"{name} has {found[0]} items and {found[1]} events, but its first line says {stated[0]} and "
            f"{stated[1]}; if it was edited and not cut short, correct or remove that line"
        )
    if len({record.id for record in export.items}) < len(export.items):
        raise InputError(f"{name} has two items with one id; give each its own, or leave ids out")
    return export


def _lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    try:
        with path.open(encoding=encoding) as file:
            for number, line in enumerate(iter(partial(file.readline, _LONGEST_LINE + 1), ""), 1):
                if len(line) > _LONGEST_LINE:
                    raise InputError(
                        f"{printable(str(path))}, line {number}: over the limit of {_LONGEST_LINE:,} "
                        "characters; put one item on each line"
                    )
                if line := line.removeprefix("\ufeff").strip():
                    yield number, line
    except (UnicodeError, LookupError):
        raise InputError(
            f"{printable(str(path))} is not {printable(encoding)} text; "
            "name its encoding, such as cp1252 or utf-16"
        ) from None


def _parsed(line: str) -> dict[str, Any]:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        hint = "it has NUL bytes, as UTF-16 does" if "\0" in line else getattr(error, "msg", "too large")
        raise InputError(f"not valid JSON ({hint}); put one whole object on each line") from None
    if not isinstance(value, dict):
        raise InputError('not a JSON object; write each line as {"text": "..."}')
    return value


def _add(export: Export, line: dict[str, Any], now: float) -> None:
    if MARK in line:
        if export.header or export.items:
            raise InputError("a second export begins here; import each file apart")
        export.header = _header(line)
        return
    if "action" not in line and "first_id" not in line:
        # Tables are saved with every key on every line.
        line = {key: value for key, value in line.items() if key == "text" or value not in (None, "")}
    line |= {name: imported_time(name, line[name], now) for name in _TIMES if line.get(name) is not None}
    if "action" in line and "text" not in line:
        for name in ("action", "id") if line["source"] is None else ("action", "id", "source"):
            check_name(name, line[name])
        export.events.append({"time": float(line["time"])} | {k: line[k] for k in ("action", "id", "source")})
    else:
        export.items.append(record := _item(line, now))
        if "id" not in line:
            export.anonymous[record.id] = "created" in line


def _header(line: dict[str, Any]) -> dict[str, Any]:
    check_count("format_version", line["format_version"])
    if line["format_version"] > FORMAT_VERSION:
        raise InputError(f"this export has a newer format than {FORMAT_VERSION}; upgrade fastweights")
    changed_tiers(DEFAULT_TIERS, line["settings"]["tiers"])
    for count in (line["items"], line["events"], line["settings"]["untrusted_per_hour"]):
        check_count("a count", count, least=0)
    gate = GateState(**line["gate"])
    for number in (abs(gate.time), abs(gate.excess), gate.surprise, *gate.scores):
        check_number("a value of the gate", number, math.inf)
    for refusal in line["refusals"]:
        check_choice("tier", refusal["tier"], TIERS)
        check_name("reason", refusal["reason"])
        check_count("count", refusal["count"])
    return line


def _item(line: dict[str, Any], now: float) -> Record:
    if unknown := [key for key in line if key not in STORED_FIELDS]:
        raise InputError(
            f"the key {unknown[0]!r:.40} is unknown; use text, and any of tier, source, trust, created"
        )
    # Without a time it is no event, and the lines beside it are not its context.
    tier: TierName = "episodic" if "created" in line else "semantic"
    defaults = Record.new(
        line["text"], tier, "import", line.get("trust", "trusted"), line.get("created", now)
    )
    # An old note that is imported today has not been idle here.
    defaults.written = defaults.last_used = now
    record = replace(defaults, **line)
    if "first_id" not in line:
        if record.supersedes is not None:
            raise InputError("only an export can hold a correction; remove supersedes")
        record.first_id = record.id
    for name, choices in (("tier", TIERS), ("trust", TRUSTS), ("state", STATES)):
        check_choice(name, getattr(record, name), choices)
    for name in ("id", "first_id", "source"):
        check_name(name, getattr(record, name))
    if record.supersedes is not None:
        check_name("supersedes", record.supersedes)
    if record.state in GONE:
        record.text = None
    else:
        check_text("the text", record.text)
    check_number("surprise", record.surprise)
    check_number("strength", record.strength, math.inf)
    check_count("uses", record.uses, least=0)
    if not record.strength or None in (record.created, record.written, record.last_used):
        raise InputError("a strength is 0 or a time is null; leave that key out")
    if record.tier == "procedural" and record.trust != "trusted":
        raise InputError("only a trusted source can write a procedural item; choose another tier")
    if record.state == "quarantined":
        record.valid_from = None
    return record
