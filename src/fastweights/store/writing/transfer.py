"""Exporting a tenant to a JSON Lines file, and importing such a file.

An export has a header line, a line for each item, and a line for each event of the log. An import also takes
plain lines, such as `{"text": "..."}`. It goes in three steps, so that a bad file changes nothing:

1. `read_export` checks every line against the pydantic schemas below.
2. `Merge` compares the file with the tenant, and refuses it if a tier would overflow.
3. The new texts are embedded, and `Merge.apply` writes everything in one transaction.
"""

import json
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from datetime import tzinfo
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NotRequired, Required

import numpy as np
from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    GetPydanticSchema,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    with_config,
)
from pydantic_core.core_schema import custom_error_schema
from typing_extensions import TypedDict  # Before Python 3.12, pydantic refuses the one in `typing`.

from fastweights.common.errors import InputError
from fastweights.common.files import open_text
from fastweights.common.terminal import printable
from fastweights.store.inputs import (
    as_datetime,
    as_zone,
    check_name,
    check_text,
    imported_time,
    is_placeholder,
)
from fastweights.store.items import (
    DEFAULT_TIERS,
    ERASED,
    GONE,
    STATES,
    STORED_FIELDS,
    TIERS,
    TRUSTS,
    Record,
    State,
    TierName,
    Trust,
    changed_tiers,
    may_change,
    without_imposed_lifetime,
)
from fastweights.store.labels import LABELS, checked_labels, label_key, labels_of, masked_labels
from fastweights.store.lifecycle import (
    Records,
    erase,
    has_default_limits,
    reading_before_step_back,
    save_limits,
    trim,
    with_earlier_versions,
)
from fastweights.store.texts.credentials import mask_warnings, masked, masked_keys
from fastweights.store.texts.terms import wording
from fastweights.store.writing.gate import GateState

_FORMAT_VERSION = 3
_MARK = "fastweights_export"
_TIMES = ("created", "written", "last_used", "valid_from", "valid_until", "time")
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

    @classmethod
    def of(cls, records: Records, tenant: str) -> "Export":
        """All that a tenant holds."""
        settings = {name: records.database.setting(name) for name in ("tiers", "untrusted_per_hour")}
        gate = asdict(GateState(**records.gate()))
        header = {"settings": settings, "gate": gate, "refusals": records.refusals()}
        return cls(header | {"zone": records.database.zone(tenant)}, records.all(), records.events())

    def mask_secrets(self) -> tuple[str, ...]:
        """Masks them in plain lines, and returns the warnings. A backup is restored as it is."""
        found = list[str]()
        for place, record in enumerate(() if self.header else self.items):
            new = replace(record, text=masked(record.text), **masked_labels(labels_of(record)))
            new.source = masked_keys(new.source)
            if new != record:
                check_text(f"text {place + 1}, with its secrets masked,", new.text)
                self.items[place] = new
                found += mask_warnings(new.text, new.source, labels_of(new))
        return tuple(dict.fromkeys(found))

    def to_bytes(self) -> bytes:
        counts = {"items": len(self.items), "events": len(self.events)}
        lines = [{_MARK: True, "format_version": _FORMAT_VERSION, **counts, **(self.header or {})}]
        items = (
            {
                name: getattr(record, name)
                for name in STORED_FIELDS
                if name not in LABELS or getattr(record, name)
            }
            for record in self.items
        )
        for line in (*items, *self.events):
            lines.append(
                line | {k: as_datetime(line[k]).isoformat() for k in _TIMES if line.get(k) is not None}
            )
        return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines).encode()


def can_export_to(path: Path, store: Path) -> bool:
    """Whether `path` is absent, empty or an earlier export. Any other file must not be overwritten."""
    # The store's own files are not even opened: closing any handle on them would drop SQLite's locks.
    own = [f"{store}{suffix}" for suffix in ("", "-wal", "-shm", "-journal")]
    if os.path.realpath(path) in own:
        return False
    # This is tested before `is_file`, as another export may create the file between the two calls.
    if not path.exists():
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return not (start := file.read(40)) or _MARK.encode() in start


# The schema of each kind of line


def _remedy(text: str) -> GetPydanticSchema:
    """Replaces pydantic's message for a type, to give errors such as "uses is -1; give a whole number"."""
    return GetPydanticSchema(
        lambda kind, handler: custom_error_schema(handler(kind), "remedy", custom_error_message=text)
    )


def _name(value: Any, info: ValidationInfo) -> Any:
    check_name(str(info.field_name), value)
    return value


def _time(value: Any, info: ValidationInfo) -> float:
    return imported_time(str(info.field_name), value, **(info.context or {}))


def _known_version(version: int) -> int:
    if version > _FORMAT_VERSION:
        raise InputError(f"this export has a newer format than {_FORMAT_VERSION}; upgrade fastweights")
    return version


def _possible_tiers(tiers: dict[str, Any]) -> dict[str, Any]:
    changed_tiers(DEFAULT_TIERS, tiers)
    return tiers


def _zone(name: str | None) -> str | None:
    as_zone("zone", name)
    return name


# Names and times follow the same rules as a caller's arguments.
_Name = Annotated[str, PlainValidator(_name)]
_Time = Annotated[float, PlainValidator(_time)]
_Tier = Annotated[TierName, _remedy(f"choose one of {', '.join(TIERS)}")]
_Trust = Annotated[Trust, _remedy(f"choose one of {', '.join(TRUSTS)}")]
_State = Annotated[State, _remedy(f"choose one of {', '.join(STATES)}")]
_Count = Annotated[int, Field(strict=True, ge=0, lt=2**53), _remedy("give a whole number from 0")]
_PositiveCount = Annotated[int, Field(strict=True, ge=1, lt=2**53), _remedy("give a whole number from 1")]
# Some JSON tools rewrite an empty list in another form.
_BLANK_AS_EMPTY = BeforeValidator(lambda value: [] if value in ("", {}) else value)
# A number may be written as true or false, but not in quotes.
_FLAG_AS_NUMBER = BeforeValidator(lambda value: float(value) if isinstance(value, bool) else value)
_Finite = Annotated[float, Field(strict=True, allow_inf_nan=False)]
_Number = Annotated[_Finite, _remedy("give a finite number"), _FLAG_AS_NUMBER]
_Score = Annotated[_Finite, Field(ge=0), _remedy("give a number from 0"), _FLAG_AS_NUMBER]
_Share = Annotated[_Finite, Field(ge=0, le=1), _remedy("give a number from 0 to 1"), _FLAG_AS_NUMBER]
_Strength = Annotated[_Finite, Field(gt=0), _remedy("give a number above 0"), _FLAG_AS_NUMBER]


class _Limits(TypedDict):
    tiers: Annotated[dict[str, Any], AfterValidator(_possible_tiers)]
    untrusted_per_hour: _Count


@with_config(ConfigDict(extra="forbid"))
class _GateFields(TypedDict, total=False):
    time: _Number
    surprise: _Score
    asked: Annotated[bool, PlainValidator(bool)]
    scores: Annotated[list[_Score], _BLANK_AS_EMPTY]
    excess: _Number


class _Refusal(TypedDict):
    tier: _Tier
    reason: _Name
    count: _PositiveCount


class _HeaderLine(TypedDict):
    # Errors come in the order of the fields, so a newer format is named before whatever it has changed.
    format_version: Annotated[_PositiveCount, AfterValidator(_known_version)]
    items: _Count
    events: _Count
    settings: _Limits
    gate: _GateFields
    refusals: Annotated[list[_Refusal], _BLANK_AS_EMPTY]
    zone: NotRequired[Annotated[str | None, AfterValidator(_zone)]]


@with_config(ConfigDict(extra="forbid"))
class _ItemLine(TypedDict, total=False):
    """The fields of a `Record`. `_record` fills in those that are absent, and checks them as a whole."""

    text: Required[Any]
    id: _Name
    first_id: _Name
    supersedes: _Name | None
    tier: _Tier
    source: _Name
    trust: _Trust
    state: _State
    surprise: _Share
    strength: _Strength
    uses: _Count
    created: _Time
    written: _Time
    last_used: _Time
    valid_from: _Time | None
    valid_until: _Time | None
    session: Any
    tags: Any
    metadata: Any


class _EventLine(TypedDict):
    time: _Time
    action: _Name
    id: _Name
    source: _Name | None


_HEADER, _ITEM, _EVENT = TypeAdapter(_HeaderLine), TypeAdapter(_ItemLine), TypeAdapter(_EventLine)


# Reading a file


def read_export(path: Path, encoding: str, now: float, zone: tzinfo | None) -> Export:
    """Reads and checks a whole file. An error names the line. Items without a time get `now`."""
    export, name = Export(), printable(str(path))
    for number, line in _lines(path, encoding):
        try:
            _add(export, _parsed(line), now, zone)
        except InputError as error:
            raise InputError(f"{name}, line {number}: {error}") from None
        except ValidationError as error:
            raise InputError(f"{name}, line {number}: {_explained(error)}") from None
        except (TypeError, OverflowError) as error:  # pydantic passes these on from our own checks.
            cause = printable(str(error))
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
    """Each line that is not blank, with its number. An overlong one is refused before it is read whole."""
    try:
        with open_text(path, encoding) as file:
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
            f"{printable(str(path))} is not {printable(encoding)} text; name its encoding, such as cp1252"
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


def _add(export: Export, line: dict[str, Any], now: float, zone: tzinfo | None) -> None:
    """Checks a line as a header, an event or an item, and adds it to `export`."""
    context = {"now": now, "zone": zone}
    if _MARK in line:
        if export.header or export.items:
            raise InputError("a second export begins here; import each file apart")
        header = _HEADER.validate_python(line)
        if header["format_version"] < 3:
            header["settings"]["tiers"] = without_imposed_lifetime(header["settings"]["tiers"])
        export.header = dict(header)
    elif "action" in line and "text" not in line:
        export.events.append(dict(_EVENT.validate_python(line, context=context)))
    else:
        if "first_id" not in line:
            # A plain line. Rows from a table have every key, with null or "" for the empty cells.
            line = {k: v for k, v in line.items() if k == "text" or v not in (None, "")}
        checked: dict[str, Any] = dict(_ITEM.validate_python(line, context=context))
        line = {k: v for k, v in checked.items() if not (k in _TIMES and v and is_placeholder(v))}
        export.items.append(record := _record(line, now))
        if "id" not in line:
            export.anonymous[record.id] = "created" in line


def _record(line: dict[str, Any], now: float) -> Record:
    # A line without a time is a fact, not an event, so recall must not treat nearby lines as its context.
    tier: TierName = "episodic" if "created" in line else "semantic"
    created = line.get("created", line.get("written", now))
    record = Record.new(line["text"], tier, "import", line.get("trust", "trusted"), created)
    # An item ages from its import, or an old note could expire at once.
    record.written = record.last_used = now
    labels = checked_labels(line.pop("session", None), line.pop("tags", None), line.pop("metadata", None))
    record = replace(record, **line, **{} if line.get("state") in GONE else labels)
    if "first_id" not in line:
        if record.supersedes is not None:
            raise InputError("only an export can hold a correction; remove supersedes")
        record.first_id = record.id
    if record.state in GONE:
        record.text = None
    else:
        check_text("the text", record.text)
    if record.tier == "procedural" and record.trust != "trusted":
        raise InputError("only a trusted source can write a procedural item; choose another tier")
    if record.state == "quarantined":
        record.valid_from = None
    return record


def _explained(error: ValidationError) -> str:
    """The first of a line's faults, as one sentence with a remedy."""
    # A misspelt key is both unknown and missing, and naming the misspelling helps more.
    fault = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden" or len(each["loc"]) > 1)
    key = ".".join(map(str, fault["loc"]))
    match fault["type"]:
        case "extra_forbidden" if len(fault["loc"]) == 1:
            usual = "tier, source, trust, created, session, tags, metadata"
            return f"the key {key!r:.40} is unknown; use text, and any of {usual}"
        case "missing":
            return f"{key!r} is missing; fix or remove the line"
        case "value_error":
            return str(fault["ctx"]["error"])
        case "remedy":
            return f"{key} is {fault['input']!r:.40}; {fault['msg']}"
        case _:
            return f"{printable(key[:40]) or 'a key'} is not valid ({fault['msg']}); fix or remove the line"


# Merging a file into a tenant


class Merge:
    """The plan of an import. Making one only reads, and raises if the file does not fit. `apply` then writes.

    Attributes:
        added: the file's items that the tenant never had.
        returned: items whose text the tenant has lost to a full tier, and the file still holds.
        revived: by id, the tenant's lapsed items that were still visible when the file was exported.
        erased: the tenant's items that the file shows as forgotten or revoked, each with the file's line.
        relabelled: the file's items that the tenant has with other labels.
        corrected: by id, the tenant's current items that the file corrects, each with its correction.
        renamed: the tenant's items that were updated elsewhere, each with the id that its version has since.
    """

    def __init__(self, records: Records, export: Export) -> None:
        self._records, self._export = records, export
        # The gate's state and the counts of refusals are taken only by a tenant that is new.
        self._header = None if records.has_events() else export.header
        # Limits hold for every tenant, so only a store that nobody has used or set up takes the export's.
        self._limits = None
        if self._header and not records.has_other_tenants() and has_default_limits(records.database):
            self._limits = self._header["settings"]
            records.tiers = changed_tiers(records.tiers, self._limits["tiers"])
        self._last_logged = export.events[-1]["time"] if export.events else -math.inf

        self.added: list[Record] = []
        self.returned: list[Record] = []
        self.revived: dict[str, Record] = {}
        self.erased: list[tuple[Record, Record]] = []
        self.relabelled: list[Record] = []
        self.corrected: dict[str, tuple[Record, Record]] = {}
        self.renamed: list[tuple[Record, str]] = []
        self._own = self._counterparts()
        self._follow_updates()
        self._classify()
        self._find_corrected()
        self._check_room()

    def texts(self) -> list[str]:
        """The texts that `apply` needs vectors for, each once."""
        return list(dict.fromkeys(each.text for each in (*self.added, *self.returned) if each.text))

    def apply(self, vectors: dict[str, np.ndarray]) -> int:
        """Writes the plan, given each text's vector. Returns how many items came or came back."""
        records = self._records
        self._take_header()
        for record, id in self.renamed:
            records.rename(record, id)
        reading = reading_before_step_back(records, records.mirror())
        self._take_labels()
        self._erase()
        for record in self.revived.values():
            records.revive(record)
        for id, (_, correction) in self.corrected.items():
            if (old := records.find(id)) and old.state == "current":
                records.update(old, first_id=correction.first_id)
                records.supersede(old, correction)
        for record in self.returned:
            records.restore_text(self._renewed(record), vectors[record.text or ""])
            records.log("imported", record, record.source)
        added, logged = {each.id for each in self.added}, {event["id"] for event in self._export.events}
        for record in map(self._renewed, self.added):
            if record.id not in logged:
                records.backdate(record, reading)
                records.log("imported", record, record.source)
            records.insert(record, vectors.get(record.text or ""))
        for event in self._export.events:
            if event["id"] in added:
                records.add_event(**event)
        for tier in {each.tier for each in (*self.added, *self.returned) if each.state == "current"}:
            trim(records, records.mirror(), tier)
        return len(self.added) + len(self.returned) + len(self.revived)

    def _erase(self) -> None:
        """Earlier versions go too, as the tenant may hold some that the file never knew."""
        records = self._records
        for reason in ERASED:
            named = [(records.get(own.id), line.source) for own, line in self.erased if line.state == reason]
            found = with_earlier_versions(records, [own for own, _ in named])
            if reason == "revoked":  # What other sources wrote stays, and may become current again.
                ids, sources = {own.id for own, _ in named}, {source for _, source in named}
                found = [each for each in found if each.id in ids or each.source in sources]
            erase(records, found, reason)

    def _take_labels(self) -> None:
        """The side that changed an item's labels last wins, so that an old backup undoes nothing."""
        changes = defaultdict(list)
        for event in self._export.events:
            if event["action"] == "labelled":
                changes[event["id"]].append(event)
        for record in self.relabelled:
            theirs, ours = changes[record.id], self._records.events_of(record.id, "labelled")
            if _recency(theirs) >= _recency(ours):
                self._records.relabel(replace(self._records.get(record.id), **labels_of(record)))
                for event in theirs:
                    if event in ours:
                        ours.remove(event)
                    else:
                        self._records.add_event(**event)

    def _counterparts(self) -> dict[str, Record]:
        """By id, the tenant's items that the file names, or that a line without an id may repeat."""
        export, found = self._export, list[Record]()
        if not self._records.tenant:
            return {}
        named = [each for each in export.items if each.id not in export.anonymous]
        for id in {each.id for each in named} | {each.supersedes for each in named if each.supersedes}:
            if record := self._records.find(id):
                found.append(record)
        if (mirror := self._records.mirror()).size:
            alike = mirror.like(each for each in export.items if each.id in export.anonymous)
            found += map(self._records.at, mirror["number"][alike])
        return {record.id: record for record in found}

    def _follow_updates(self) -> None:
        """An update passes an item's id on to its new text. Finds the tenant's versions from before that."""
        in_file = {record.id: record for record in self._export.items}
        for id in in_file.keys() & self._own.keys():
            own, version, seen = self._own[id], in_file[id], {id}
            while (
                version.supersedes != own.supersedes
                and version.supersedes in in_file
                and version.supersedes not in seen
            ):
                seen.add((version := in_file[version.supersedes or ""]).id)
            if version.supersedes == own.supersedes and version.id not in self._own:
                self._own[version.id] = replace(own, id=version.id)
                if own.state not in ERASED:  # What was forgotten here stays gone under both ids.
                    self.renamed.append((self._own.pop(id), version.id))

    def _classify(self) -> None:
        """Sorts the file's items into the lists of the plan, and skips the rest."""
        repeats = _Repeats(self._own.values() if self._export.anonymous else ())
        # By an item's `first_id`, the place of the last version that is forgotten here, or is about to be.
        forgotten = {
            record.first_id: place
            for place, record in enumerate(self._export.items)
            if record.id in self._own and "forgotten" in (record.state, self._own[record.id].state)
        }
        for place, record in enumerate(self._export.items):
            if record.state == "superseded" and place < forgotten.get(record.first_id, 0):
                continue
            own = self._own.get(record.id)
            if record.id in self._export.anonymous:
                own = repeats.find(record, dated=self._export.anonymous[record.id])
            if own is None:
                self.added.append(record)
                if self._export.anonymous:
                    repeats.add(record)
            elif own.state in ERASED or own.id not in self._own:  # The latter repeats an earlier line.
                continue
            elif record.state in ERASED:
                self.erased.append((own, record))
            elif own.text is None and record.text is not None:
                self.returned.append(self._with_text(record, own))
            elif own.text is not None:
                if own.state == "current" and self._records.lapse(own) and self._was_visible(record):
                    self.revived[own.id] = own
                theirs, ours = (label_key(**labels_of(each)) for each in (record, own))
                # A plain line without labels says nothing about them.
                if own.text == record.text and theirs != ours and (theirs or self._export.header):
                    self.relabelled.append(record)

    def _with_text(self, record: Record, own: Record) -> Record:
        """The tenant's `own` item with the file's text and labels. It is superseded if it was corrected."""
        later = self._records.later_corrections(own)
        state, until = ("superseded", later[0].created) if later else (record.state, record.valid_until)
        return replace(own, text=record.text, state=state, valid_until=until, **labels_of(record))

    def _find_corrected(self) -> None:
        """Fills `corrected`: the file may hold corrections of items that an earlier import brought."""
        hidden = defaultdict(list)
        for record in self._export.items:
            if record.state == "superseded":
                hidden[record.first_id, record.valid_until].append(record.id)
        for new in self.added:
            if new.supersedes is not None and new.state not in ("revoked", "quarantined"):
                for id in (new.supersedes, *hidden.pop((new.first_id, new.valid_from), ())):
                    if (old := self._own.get(id)) and old.state == "current" and may_change(new.trust, old):
                        self.corrected.setdefault(id, (old, new))
                        self.revived.pop(id, None)

    def _check_room(self) -> None:
        """Raises unless all of `added` fit, and cuts `returned` down to the latest that fit beside them.

        Lapsed items do not count, as `apply` removes them where their room is needed.
        """
        records, mirror = self._records, self._records.mirror()
        held = Counter(TIERS[code] for code in mirror["tier"][mirror.visible(records.now)])
        leaving = {old.id: old for old, _ in (*self.erased, *self.corrected.values())}
        held.subtract(
            old.tier for old in leaving.values() if old.state == "current" and not records.lapse(old)
        )
        held.update(record.tier for record in self.revived.values())
        held.update(new := Counter(record.tier for record in self.added if record.state == "current"))
        for tier in sorted(new):
            if held[tier] > (capacity := records.tiers[tier].capacity):
                raise InputError(
                    f"the {tier} tier would hold {held[tier]:,} items; raise its capacity from {capacity:,}"
                )
        fitting = []
        for record in reversed(self.returned):
            held[record.tier] += record.state == "current"
            if record.state != "current" or held[record.tier] <= records.tiers[record.tier].capacity:
                fitting.append(record)
        # Earlier versions do not return without their item.
        left_out = {each.first_id for each in self.returned if each.state == "current"}
        left_out -= {each.first_id for each in fitting if each.state == "current"}
        self.returned = [each for each in reversed(fitting) if each.first_id not in left_out]

    def _was_visible(self, record: Record) -> bool:
        """Whether recall could find the file's `record` at the time of the file's last event."""
        return record.state == "current" and self._records.ending(record) > self._last_logged

    def _renewed(self, record: Record) -> Record:
        """Resets the age of an item that lapsed after the export, or an old backup would restore nothing."""
        now = self._records.now
        if self._records.lapse(record) and self._was_visible(record):
            return replace(record, written=max(now, record.written), last_used=now, strength=1.0)
        return record

    def _take_header(self) -> None:
        if self._header:
            self._records.save_gate(self._header["gate"])
            for refusal in self._header["refusals"]:
                self._records.count_refusal(refusal["tier"], refusal["reason"], refusal["count"])
        if self._limits:
            save_limits(self._records.database, self._limits["tiers"], self._limits["untrusted_per_hour"])


def _recency(events: list[dict[str, Any]]) -> tuple[float, int]:
    return max((event["time"] for event in events), default=-math.inf), len(events)


class _Repeats:
    """Finds the item that a line without an id repeats, so that importing a file twice adds nothing.

    The two must agree in wording, source, trust and labels, and in time if the line has one. The item must
    also be in a tier that lasts at least as long as the line's.
    """

    def __init__(self, records: Iterable[Record]) -> None:
        self._longest_lived: dict[tuple[Any, ...], Record] = {}
        for record in records:
            self.add(record)

    def add(self, record: Record) -> None:
        for key in self._keys(record) if record.text else ():
            other = self._longest_lived.get(key, record)
            self._longest_lived[key] = max(record, other, key=lambda each: TIERS.index(each.tier))

    def find(self, record: Record, dated: bool) -> Record | None:
        without_time, with_time = self._keys(record)
        found = self._longest_lived.get(with_time if dated else without_time)
        return found if found and TIERS.index(found.tier) >= TIERS.index(record.tier) else None

    def _keys(self, record: Record) -> tuple[tuple[Any, ...], ...]:
        key = (wording(record.text or ""), record.source, record.trust, label_key(**labels_of(record)))
        return key, (*key, record.created)
