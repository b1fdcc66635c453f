"""What an import does to a tenant."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from fastweights.common.errors import InputError
from fastweights.store.erasing import ERASED, erase
from fastweights.store.export_format import Export
from fastweights.store.gate import GateState
from fastweights.store.records import Record, Records
from fastweights.store.repeats import fingerprint, wording
from fastweights.store.shared import Shared
from fastweights.store.tiers import changed_tiers
from fastweights.store.upkeep import earlier_reading, trim
from fastweights.store.values import TIERS
from fastweights.store.writing import may_change


class Merge:
    """Making one only reads, and refuses what does not fit. `apply` writes, in the same transaction.

    Attributes:
        added: the file's items that the tenant never had.
        returned: those whose text it has lost, though nobody asked it to forget them.
        revived: the tenant's items that time has hidden, and that the file holds.
        erased: the tenant's items that the file shows as forgotten or revoked, with that state.
        corrected: by id, the tenant's current items that the file corrects, each with its correction.
    """

    def __init__(self, shared: Shared, records: Records, export: Export) -> None:
        self._shared, self._records, self._export = shared, records, export
        self._header = None if records.has_history() else export.header
        # Limits hold for every tenant, so only a store that nobody has used or set up takes the export's.
        others = records.run("SELECT 1 FROM tenants WHERE tenant != :tenant LIMIT 1")
        self._settings = self._header["settings"] if self._header and not others else None
        if self._settings and shared.has_defaults():
            records.tiers = changed_tiers(records.tiers, self._settings["tiers"])
        else:
            self._settings = None
        self._last_logged = export.events[-1]["time"] if export.events else -math.inf

        self.added: list[Record] = []
        self.returned: list[Record] = []
        self.revived: dict[str, Record] = {}
        self.erased: list[tuple[Record, str]] = []
        self.corrected: dict[str, tuple[Record, Record]] = {}
        self._own = self._concerned()
        self._sort()
        self._find_corrected()
        self._fit()

    def texts(self) -> list[str]:
        """Those that `apply` needs vectors for, each once."""
        return list(dict.fromkeys(each.text for each in (*self.added, *self.returned) if each.text))

    def apply(self, vectors: dict[str, np.ndarray]) -> int:
        """Returns how many items came or came back."""
        records = self._records
        self._take_header()
        reading = earlier_reading(records, self._shared.mirror(records))
        for reason in ERASED:
            erase(records, [record for record, state in self.erased if state == reason], reason)
        for record in self.revived.values():
            records.revive(record)
        for id, (_, correction) in self.corrected.items():
            for old in records.where("id = :id AND state = 'current'", id=id):
                records.update(old, first_id=correction.first_id)
                records.supersede(old, correction)
        for record in self.returned:
            records.refill(self._renewed(record), vectors[record.text or ""])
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
            trim(records, self._shared.mirror(records), tier)
        return len(self.added) + len(self.returned) + len(self.revived)

    def _concerned(self) -> dict[str, Record]:
        """By id, the tenant's items that the file names, or that a line without an id may repeat."""
        export, found = self._export, list[Record]()
        if not self._records.tenant:
            return {}
        named = [each for each in export.items if each.id not in export.anonymous]
        for id in {each.id for each in named} | {each.supersedes for each in named if each.supersedes}:
            found += self._records.where("id = :id", id=id)
        for mark in {fingerprint(each.text or "") for each in export.items if each.id in export.anonymous}:
            found += self._records.where("fingerprint = :mark", mark=mark)
        return {record.id: record for record in found}

    def _sort(self) -> None:
        repeats = _Repeats(self._own.values() if self._export.anonymous else ())
        for record in self._export.items:
            own = self._own.get(record.id)
            if record.id in self._export.anonymous:
                own = repeats.find(record, dated=self._export.anonymous[record.id])
            if own is None:
                self.added.append(record)
                if self._export.anonymous:
                    repeats.add(record)
            elif own.state in ERASED or own.id not in self._own:
                continue
            elif record.state in ERASED:
                self.erased.append((own, record.state))
            elif own.text is None and record.text is not None:
                self.returned.append(self._as_it_stands(record, own))
            elif own.state == "current" and self._records.lapse(own) and self._was_in_sight(record):
                self.revived[own.id] = own

    def _as_it_stands(self, record: Record, own: Record) -> Record:
        """The tenant may have corrected it since the export."""
        later = self._records.where(
            "first_id = :first AND state != 'revoked' AND supersedes IS NOT NULL AND number > "
            "(SELECT number FROM items WHERE tenant = :tenant AND id = :id)",
            first=own.first_id,
            id=own.id,
        )
        state, until = ("superseded", later[0].created) if later else (record.state, record.valid_until)
        return replace(own, text=record.text, state=state, valid_until=until)

    def _find_corrected(self) -> None:
        """A later export may correct items that an earlier one brought."""
        hidden = defaultdict(list)
        for record in self._export.items:
            if record.state == "superseded":
                hidden[record.first_id, record.valid_until].append(record.id)
        for new in self.added:
            if new.supersedes is not None and new.state not in ("revoked", "quarantined"):
                for id in (new.supersedes, *hidden.pop((new.first_id, new.created), ())):
                    if (old := self._own.get(id)) and old.state == "current" and may_change(new.trust, old):
                        self.corrected.setdefault(id, (old, new))
                        self.revived.pop(id, None)

    def _fit(self) -> None:
        """New items must all fit. Lost ones return while there is room. Hidden ones give way to both."""
        records, mirror = self._records, self._shared.mirror(self._records)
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
        self.returned = fitting[::-1]

    def _was_in_sight(self, record: Record) -> bool:
        """Whether recall could see it when the exported tenant last wrote."""
        return record.state == "current" and self._records.ending(record)[0] > self._last_logged

    def _renewed(self, record: Record) -> Record:
        """Time in a backup does not count against an item, or restoring an old one would show nothing."""
        now = self._records.now
        if self._records.lapse(record) and self._was_in_sight(record):
            return replace(record, written=max(now, record.written), last_used=now, strength=1.0)
        return record

    def _take_header(self) -> None:
        if self._header:
            self._records.save_gate(GateState(**self._header["gate"]))
            for refusal in self._header["refusals"]:
                self._records.count_refusal(refusal["tier"], refusal["reason"], refusal["count"])
        if self._settings:
            self._shared.configure(self._settings["tiers"], self._settings["untrusted_per_hour"])


class _Repeats:
    """Finds the item that a line without an id repeats in its text, source, trust and time, if it has one."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._longest_lived: dict[tuple[Any, ...], Record] = {}
        for record in records:
            self.add(record)

    def add(self, record: Record) -> None:
        for key in self._keys(record) if record.text else ():
            other = self._longest_lived.get(key, record)
            self._longest_lived[key] = max(record, other, key=lambda each: TIERS.index(each.tier))

    def find(self, record: Record, dated: bool) -> Record | None:
        found = self._longest_lived.get(self._keys(record)[dated])
        return found if found and TIERS.index(found.tier) >= TIERS.index(record.tier) else None

    def _keys(self, record: Record) -> tuple[tuple[Any, ...], ...]:
        key = (wording(record.text or ""), record.source, record.trust)
        return key, (*key, record.created)
