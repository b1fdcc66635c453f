"""Taking an export, or a file of plain lines, into a tenant that may already have some of its items."""

import math
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from fastweights.common.errors import InputError
from fastweights.store import lifecycle
from fastweights.store.items import ERASED, TIERS, Record
from fastweights.store.labels import label_key
from fastweights.store.lifecycle import Records
from fastweights.store.opened import OpenStore
from fastweights.store.tiers import DEFAULT_LIMITS, changed_tiers, save_limits, stored_limits
from fastweights.store.writing.exports import Export


def import_export(store: OpenStore, tenant: str, export: Export) -> int:
    """It is applied in one transaction. Returns how many items came or came back."""
    # A first plan finds which texts need vectors, so that they are embedded without holding a lock.
    with store.records(tenant, write=False) as records:
        missing = _Merge(records, export).texts()
    vectors: dict[str, np.ndarray] = {}
    while True:
        if missing:
            vectors |= zip(missing, store.embed(missing), strict=True)
        with store.records(tenant, write=True, create=True) as records:
            merge = _Merge(records, export)
            # Another writer may have changed the tenant meanwhile, so that more texts need vectors.
            if not (missing := [text for text in merge.texts() if text not in vectors]):
                count = merge.apply(vectors)
                if export.header and not store.database.setting(key := f"zone:{tenant}"):
                    store.database.save_setting(key, export.header.get("zone"))
                break
    if merge.erased:
        store.database.scrub()
    return count


class _Merge:
    """The plan of an import. Making one only reads, and raises if the file does not fit. `apply` then writes.

    Attributes:
        added: the file's items that the tenant never had.
        returned: items whose text the tenant has lost to a full tier, and the file still holds.
        revived: by id, the tenant's expired items that were still visible when the file was exported.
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
        is_default = stored_limits(records.database) == DEFAULT_LIMITS
        if self._header and is_default and not records.has_other_tenants():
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
        if self._header:
            records.save_gate(self._header["gate"])
            for refusal in self._header["refusals"]:
                records.count_refusal(refusal["tier"], refusal["reason"], refusal["count"])
        if self._limits:
            save_limits(records.database, self._limits["tiers"], self._limits["untrusted_per_hour"])
        for record, id in self.renamed:
            records.rename(record, id)
        reading = records.reading_before_step_back()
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
                if reading is not None:
                    records.add_event(reading, "backdated", record.id)
                records.log("imported", record, record.source)
            records.insert(record, vectors.get(record.text or ""))
        for event in self._export.events:
            if event["id"] in added:
                records.add_event(**event)
        for tier in {each.tier for each in (*self.added, *self.returned) if each.state == "current"}:
            lifecycle.make_room(records, tier, trust=None, places=0)
        return len(self.added) + len(self.returned) + len(self.revived)

    def _erase(self) -> None:
        """Earlier versions go too, as the tenant may hold some that the file never knew."""
        records = self._records
        for reason in ERASED:
            named = [(records.get(own.id), line.source) for own, line in self.erased if line.state == reason]
            found = lifecycle.with_earlier_versions(records, [own for own, _ in named])
            if reason == "revoked":  # What other sources wrote stays, and may become current again.
                ids, sources = {own.id for own, _ in named}, {source for _, source in named}
                found = [each for each in found if each.id in ids or each.source in sources]
            lifecycle.erase(records, found, reason)

    def _take_labels(self) -> None:
        """The side that changed an item's labels last wins, so that an old backup undoes nothing."""
        changes = defaultdict(list)
        for event in self._export.events:
            if event["action"] == "labelled":
                changes[event["id"]].append(event)
        for record in self.relabelled:
            theirs, ours = changes[record.id], self._records.events(record.id, "labelled")
            if _recency(theirs) >= _recency(ours):
                self._records.relabel(replace(self._records.get(record.id), **record.labels))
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
            while (old := version.supersedes) != own.supersedes and old in in_file and old not in seen:
                seen.add((version := in_file[old]).id)
            if version.supersedes == own.supersedes and version.id not in self._own:
                self._own[version.id] = replace(own, id=version.id)
                if own.state not in ERASED:  # What was forgotten here stays gone under both ids.
                    self.renamed.append((self._own.pop(id), version.id))

    def _classify(self) -> None:
        """Sorts the file's items into the lists of the plan, and skips the rest."""
        repeats = _Repeats()
        for record in self._own.values() if self._export.anonymous else ():
            repeats.add(record)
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
                if own.state == "current" and self._records.has_expired(own) and self._was_visible(record):
                    self.revived[own.id] = own
                theirs, ours = label_key(**record.labels), label_key(**own.labels)
                # A plain line without labels says nothing about them.
                if own.text == record.text and theirs != ours and (theirs or self._export.header):
                    self.relabelled.append(record)

    def _with_text(self, record: Record, own: Record) -> Record:
        """The tenant's `own` item with the file's text and labels. It is superseded if it was corrected."""
        later = self._records.later_corrections(own)
        state, until = ("superseded", later[0].created) if later else (record.state, record.valid_until)
        return replace(own, text=record.text, state=state, valid_until=until, **record.labels)

    def _find_corrected(self) -> None:
        """Fills `corrected`: the file may hold corrections of items that an earlier import brought."""
        hidden = defaultdict(list)
        for record in self._export.items:
            if record.state == "superseded":
                hidden[record.first_id, record.valid_until].append(record.id)
        for new in self.added:
            if new.supersedes is not None and new.state not in ("revoked", "quarantined"):
                for id in (new.supersedes, *hidden.pop((new.first_id, new.valid_from), ())):
                    if (old := self._own.get(id)) and old.state == "current" and old.yields_to(new.trust):
                        self.corrected.setdefault(id, (old, new))
                        self.revived.pop(id, None)

    def _check_room(self) -> None:
        """Raises unless all of `added` fit, and cuts `returned` down to the latest that fit beside them.

        Expired items do not count, as `apply` removes them where their room is needed.
        """
        records, mirror = self._records, self._records.mirror()
        held = Counter(TIERS[code] for code in mirror["tier"][mirror.visible(records.now)])
        leaving = {old.id: old for old, _ in (*self.erased, *self.corrected.values())}
        held.subtract(old.tier for old in leaving.values() if records.item(old).state == "current")
        held.update(record.tier for record in self.revived.values())
        held.update(new := Counter(record.tier for record in self.added if record.state == "current"))
        for tier in sorted(new):
            if held[tier] > (capacity := records.tiers[tier].capacity):
                remedy = f"raise its capacity from {capacity:,}"
                raise InputError(f"the {tier} tier would hold {held[tier]:,} items; {remedy}")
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
        """Resets the age of an item that expired after the export, or an old backup would restore nothing."""
        now = self._records.now
        if self._records.has_expired(record) and self._was_visible(record):
            return replace(record, written=max(now, record.written), last_used=now, strength=1.0)
        return record


def _recency(events: list[dict[str, Any]]) -> tuple[float, int]:
    return max((event["time"] for event in events), default=-math.inf), len(events)


class _Repeats(dict[tuple[Any, ...], Record]):
    """Finds the item that a line without an id repeats, so that importing a file twice adds nothing.

    The two must agree in wording, source, trust and labels, and in time if the line has one. The item must
    also be in a tier that lasts at least as long as the line's.
    """

    def add(self, record: Record) -> None:
        said = record.saying, record.source, record.trust
        for key in ((*said, None), (*said, record.created)) if record.text else ():
            if not self.get(key, record).outlasts(record):
                self[key] = record

    def find(self, record: Record, dated: bool) -> Record | None:
        found = self.get((record.saying, record.source, record.trust, record.created if dated else None))
        return found if found and not record.outlasts(found) else None
