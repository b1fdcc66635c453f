"""Writing a tenant to a JSON Lines file, and reading such a file. `merge` then takes it into a tenant.

An export has a header line, a line for each item, and a line for each event of the log. An import also takes
plain lines, such as `{"text": "..."}`. Every line is checked first, so that a bad file changes nothing.
"""

import json
from dataclasses import dataclass, field, replace
from datetime import tzinfo
from pathlib import Path
from typing import Any, get_type_hints

from fastweights.common.checks import Size, check, check_fields, check_format
from fastweights.common.errors import InputError
from fastweights.common.files import open_text, write_whole
from fastweights.common.terminal import printable
from fastweights.store.inputs import check_name, check_text
from fastweights.store.items import STORED_FIELDS, WITH_TEXT, Record, StoredCount, TierName
from fastweights.store.labels import LABELS, checked_labels, masked_labels
from fastweights.store.opened import OpenStore
from fastweights.store.sqlite.database import Database
from fastweights.store.sqlite.migration import without_imposed_lifetime
from fastweights.store.texts.credentials import mask_warnings, masked, masked_keys
from fastweights.store.tiers import DEFAULT_TIERS, changed_tiers, stored_limits
from fastweights.store.times import as_datetime, as_zone, given_time, is_placeholder
from fastweights.store.writing.surprise import GateState

_FORMAT_VERSION = 3
_MARK = "fastweights_export"
_TIMES = ("created", "written", "last_used", "valid_from", "valid_until", "time")
_NAMES = ("id", "first_id", "supersedes", "source", "action")
# By key, what a line of each kind holds. Its times are in any form that a caller may give.
_ITEM = {key: x for key, x in get_type_hints(Record, include_extras=True).items() if key in STORED_FIELDS}
_EVENT = {"time": float, "action": str, "id": str, "source": str | None}
# In characters. An item's longest text takes a quarter of this if every character is escaped.
_LONGEST_LINE = 1_000_000


@dataclass
class Export:
    """The content of an export, or of a file of plain lines.

    Attributes:
        header: None for plain lines. Otherwise it has `settings`, `gate`, `refusals` and maybe `zone`.
        anonymous: the random ids that were given to lines without one, each with whether its line had a time.
    """

    header: dict[str, Any] | None = None
    items: list[Record] = field(default_factory=list)
    events: list[dict[str, Any]] = field(default_factory=list)
    anonymous: dict[str, bool] = field(default_factory=dict)

    def mask_secrets(self) -> tuple[str, ...]:
        """Masks them in plain lines, and returns the warnings. A backup is restored as it is."""
        found = list[str]()
        for place, record in enumerate(() if self.header else self.items):
            new = replace(record, text=masked(record.text), **masked_labels(record.labels))
            new.source = masked_keys(new.source)
            if new != record:
                check_text(f"text {place + 1}, with its secrets masked,", new.text)
                self.items[place] = new
                found += mask_warnings(new.text, new.source, new.labels)
        return tuple(dict.fromkeys(found))


def write_export(store: OpenStore, tenant: str, file: Path) -> int:
    """Returns the number of items."""
    database = store.database
    if not _may_replace(file, database):
        raise InputError(f"{printable(str(file))} exists, and is not an export; choose another name")
    with store.records(tenant, write=False) as records:
        if not records.tenant:
            raise InputError(f"{database.name} has no tenant {tenant!r:.40}; check the name")
        items, events = records.all(), records.events()
        header: dict[str, Any] = {_MARK: True, "format_version": _FORMAT_VERSION}
        header |= dict(items=len(items), events=len(events), settings=stored_limits(database))
        header |= dict(gate=vars(GateState.of(records.gate())), refusals=records.refusals())
        header["zone"] = database.setting(f"zone:{tenant}")
    lines = [{k: v for k, v in vars(item).items() if k in _ITEM and (v or k not in LABELS)} for item in items]
    for line in (*lines, *events):
        line |= {k: as_datetime(line[k]).isoformat() for k in _TIMES if line.get(k) is not None}
    text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in (header, *lines, *events))
    write_whole(file, text.encode(), private=True)
    return len(items)


def _may_replace(path: Path, database: Database) -> bool:
    """Whether `path` is absent, empty or an earlier export. Any other file must not be overwritten."""
    if database.owns(path):
        return False
    # This is tested before `is_file`, as another export may create the file between the two calls.
    if not path.exists():
        return True
    return path.is_file() and (not path.stat().st_size or is_export(path))


def is_export(path: Path) -> bool:
    with path.open("rb") as file:
        return f'"{_MARK}":'.encode() in file.read(40)


def read_export(path: Path, encoding: str, now: float, zone: tzinfo | None) -> Export:
    """Reads and checks a whole file. An error names the line. Items without a time get `now`."""
    export, name, number = Export(), printable(str(path)), 0
    try:
        with open_text(path, encoding) as file:
            # An overlong line is refused before it is read whole.
            while line := file.readline(_LONGEST_LINE + 1):
                number += 1
                if len(line) > _LONGEST_LINE:
                    raise InputError(f"over the limit of {_LONGEST_LINE:,} characters; shorten it")
                if line := line.removeprefix("\ufeff").strip():
                    _add(export, _parsed(line), now, zone)
    except InputError as error:
        raise InputError(f"{name}, line {number}: {error}") from None
    except (KeyError, TypeError, AttributeError, OverflowError) as error:  # A value is of the wrong kind.
        fault = printable(str(error)) + " is missing" * isinstance(error, KeyError)
        raise InputError(f"{name}, line {number}: {fault}; fix or remove the line") from None
    except (UnicodeError, LookupError):
        remedy = "name its encoding, such as cp1252"
        raise InputError(f"{name} is not {printable(encoding)} text; {remedy}") from None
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


def _parsed(line: str) -> dict[str, Any]:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        hint = "it has NUL bytes, as UTF-16 does" if "\0" in line else getattr(error, "msg", "too large")
        raise InputError(f"not valid JSON ({hint}); put one whole object on each line") from None
    if not isinstance(value, dict):
        raise InputError('not a JSON object; write each line as {"text": "..."}')
    return value


def _add(export: Export, line: dict[str, Any], now: float, zone: tzinfo | None) -> None:
    """Checks a line as a header, an event or an item, and adds it to `export`."""
    if _MARK in line:
        if export.header or export.items:
            raise InputError("a second export begins here; import each file apart")
        export.header = _header(line)
    elif "action" in line and "text" not in line:
        export.events.append(_checked({key: line[key] for key in _EVENT}, _EVENT, now, zone))
    else:
        if "first_id" not in line:
            # A plain line. Rows from a table have every key, with null or "" for the empty cells.
            line = {k: v for k, v in line.items() if k == "text" or v not in (None, "")}
        line = _checked(line, _ITEM, now, zone)
        line = {k: v for k, v in line.items() if not (k in _TIMES and v and is_placeholder(v))}
        export.items.append(record := _record(dict(line), now))
        if "id" not in line:
            export.anonymous[record.id] = "created" in line


def _header(line: dict[str, Any]) -> dict[str, Any]:
    """It is the one migration of an export too, as the other lines have only gained optional keys."""
    check(Size, format_version=line["format_version"])
    check_format(line["format_version"], _FORMAT_VERSION, "this export")
    limits, gate = line["settings"], GateState.of(line["gate"])
    if line["format_version"] < 3:
        limits["tiers"] = without_imposed_lifetime(limits["tiers"])
    changed_tiers(DEFAULT_TIERS, limits["tiers"])
    check(StoredCount, items=line["items"], events=line["events"])
    check(StoredCount, untrusted_per_hour=limits["untrusted_per_hour"])
    check_fields(gate, "gate.{}".format)
    as_zone("zone", line.get("zone"))
    for refusal in line["refusals"]:
        check(TierName, tier=refusal["tier"])
        check_name("reason", refusal["reason"])
        check(StoredCount, count=refusal["count"])
    return line | {"gate": vars(gate)}


def _checked(line: dict[str, Any], kinds: dict[str, Any], now: float, zone: tzinfo | None) -> dict[str, Any]:
    """`line`, with its times in seconds. `_record` checks a text and its labels."""
    for key, value in line.items():
        if key not in kinds:
            usual = "tier, source, trust, created, session, tags, metadata"
            raise InputError(f"the key {key!r:.40} is unknown; use text, and any of {usual}")
        if key in _TIMES and (value is not None or kinds[key] is float):
            line[key] = given_time(key, value, now, zone)
        elif key in _NAMES and value is not None:
            check_name(key, value)
        elif key not in ("text", *LABELS):
            check(kinds[key], **{key: value})
    return line


def _record(line: dict[str, Any], now: float) -> Record:
    text, labels = line.pop("text"), checked_labels(*(line.pop(name, None) for name in LABELS))
    if line.get("state", "current") in WITH_TEXT:
        check_text("the text", text)
    else:
        text, labels = None, {}
    # A line without a time is a fact, not an event, so recall must not treat nearby lines as its context.
    tier = line.pop("tier", "episodic" if "created" in line else "semantic")
    source, trust = line.pop("source", "import"), line.pop("trust", "trusted")
    created = line.get("created", line.get("written", now))
    # An item ages from its import, or an old note could expire at once.
    line = {"written": now, "last_used": now} | line | labels
    record = Record.new(text, tier, source, trust, created, **line)
    record.strength = float(record.strength)  # JSON's whole numbers may be too large for SQLite.
    if "first_id" not in line:
        if record.supersedes is not None:
            raise InputError("only an export can hold a correction; remove supersedes")
        record.first_id = record.id
    if record.state == "quarantined":
        record.valid_from = None
    return record
