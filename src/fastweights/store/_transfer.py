"""Moving a tenant out of a store, and into one."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path

from fastweights._errors import InputError
from fastweights._files import write_whole
from fastweights.store._erasing import ERASED, erase
from fastweights.store._export_format import MARK, Export, read_export
from fastweights.store._gate import GateState
from fastweights.store._records import Record, Records
from fastweights.store._repeats import fingerprint
from fastweights.store._shared import Shared
from fastweights.store._upkeep import consolidate
from fastweights.store._values import TIERS
from fastweights.store._writing import may_change


def export_file(shared: Shared, tenant: str, path: Path) -> int:
    if path.exists() and not _can_replace(path, shared.database.path):
        raise InputError(f"{path} exists, and is not an export; choose another name")
    with shared.records(tenant, write=True) as records:
        if not records.tenant:
            raise InputError(f"{shared.database.path} has no tenant {tenant!r:.40}; check the name")
        consolidate(records, shared.mirror(records))
    with shared.records(tenant, write=False) as records:
        settings = {name: records.database.setting(name) for name in ("tiers", "untrusted_per_hour")}
        header = {"settings": settings, "gate": asdict(records.gate()), "refusals": records.refusals()}
        export = Export(header, records.where(), records.events())
    write_whole(path, export.to_bytes())
    return len(export.items)


def _can_replace(path: Path, store: Path) -> bool:
    # Closing any handle on the store's own files would drop SQLite's locks on them.
    own = [store.resolve().with_name(store.resolve().name + suffix) for suffix in ("", "-wal", "-shm")]
    if not path.is_file() or path.resolve() in own:
        return False
    with path.open("rb") as file:
        return not (start := file.read(40)) or MARK.encode() in start


def import_file(shared: Shared, tenant: str, path: Path, encoding: str) -> int:
    export = read_export(path, encoding, shared.now())
    texts = {record.id: record.text for record in export.items if record.text is not None}
    vectors = dict(zip(texts, shared.embed(list(texts.values())), strict=True)) if texts else {}
    with shared.records(tenant, write=True, create=True) as records:
        if export.header and not records.events():
            _take_header(shared, records, export.header)
        consolidate(records, shared.mirror(records))
        known = dict(records.run("SELECT id, state FROM items WHERE tenant = :tenant"))
        for reason in ERASED:
            ids = [r.id for r in export.items if r.state == reason and known.get(r.id, reason) not in ERASED]
            erase(records, list(map(records.get, ids)), reason)
        added, logged = set[str](), {event["id"] for event in export.events}
        for record in export.items:
            if record.id not in known and not _is_held(records, record, export.anonymous.get(record.id)):
                _hide_older(records, record, added)
                records.insert(record, vectors.get(record.id))
                added.add(record.id)
                if record.id not in logged:
                    records.log("imported", record, record.source)
        for event in export.events:
            if event["id"] in added:
                records.add_event(**event)
        _check_room(records, {r.tier for r in export.items if r.id in added and r.state == "current"})
    shared.database.scrub()
    return len(added)


def _take_header(shared: Shared, records: Records, header: dict) -> None:
    records.save_gate(GateState(**header["gate"]))
    for refusal in header["refusals"]:
        records.count_refusal(refusal["tier"], refusal["reason"], refusal["count"])
    # Limits hold for every tenant, so only a store that nobody has used or set up takes the export's.
    if records.database.value("SELECT count(*) FROM tenants") == 1 and shared.has_defaults():
        shared.configure(header["settings"]["tiers"], header["settings"]["untrusted_per_hour"])
        records.tiers = shared.tiers()


def _is_held(records: Records, record: Record, names: tuple[str, ...] | None) -> bool:
    """Whether a line without an id repeats an item, in its text and in the fields `names`."""
    if names is None:
        return False
    return any(
        all(getattr(other, name) == getattr(record, name) for name in names)
        and TIERS.index(other.tier) >= TIERS.index(record.tier)
        for other in records.where("fingerprint = :print", print=fingerprint(record.text or ""))
    )


def _hide_older(records: Records, record: Record, added: set[str]) -> None:
    """A later export may correct an item that an earlier one brought."""
    if record.supersedes is not None and record.state not in ("revoked", "quarantined"):
        for old in records.where("id = :id AND state = 'current'", id=record.supersedes):
            if old.id not in added and may_change(record.trust, old):
                records.supersede(old, record)


def _check_room(records: Records, tiers: set[str]) -> None:
    held = Counter(
        row[0] for row in records.run("SELECT tier FROM items WHERE tenant = :tenant AND state = 'current'")
    )
    for tier in sorted(tiers):
        if held[tier] > (capacity := records.tiers[tier].capacity):
            raise InputError(
                f"the {tier} tier would hold {held[tier]:,} items; raise its capacity from {capacity:,}"
            )
