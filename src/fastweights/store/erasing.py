"""Erasing on request. The caller scrubs the file once the transaction has ended."""

from collections.abc import Iterable

from fastweights.common.errors import InputError
from fastweights.common.terminal import printable
from fastweights.store.gate import GateState
from fastweights.store.records import Record, Records
from fastweights.store.repeats import wording
from fastweights.store.values import State, Trust
from fastweights.store.writing import check_may_change, may_change

ERASED: tuple[State, ...] = ("forgotten", "revoked")


def forget(records: Records, ids: Iterable[str], trust: Trust) -> int:
    """An item that was evicted can be forgotten too, as only a scrub takes its text out of the bytes."""
    named = list(map(records.get, ids))
    for record in named:
        check_may_change(trust, record, "forget")
    found = {record.id: record for record in named if record.state not in ERASED}
    if named and not found and not records.database.needs_scrub():
        raise InputError(
            f"the item {printable(named[0].id)} is already {named[0].state}; there is nothing to erase"
        )
    # Versions that say what a named item says go with it.
    said = {(record.first_id, wording(record.text)) for record in named if record.text}
    for record in {record.first_id: record for record in named}.values():
        for version in records.versions(record):
            if (version.first_id, wording(version.text or "")) in said and may_change(trust, version):
                found[version.id] = version
    return erase(records, list(found.values()), "forgotten")


def revoke(records: Records, source: str) -> int:
    found = records.where("source = :source AND state != 'revoked'", source=source)
    return erase(records, found, "revoked")


def erase(records: Records, found: list[Record], reason: State) -> int:
    """Returns how many of `found` still had a text."""
    for record in found:
        records.remove(record, reason)
    if reason == "revoked":
        for record in {record.first_id: record for record in found}.values():
            _restore(records, record)
    if found:
        records.save_gate(GateState())
        records.database.note_erasure()
    return sum(record.text is not None for record in found)


def _restore(records: Records, revoked: Record) -> None:
    """Brings back the version that only revoked corrections hid, and the occurrences hidden with it."""
    others = [version for version in records.versions(revoked) if version.state != "revoked"]
    if not others or (last := others[-1]).state != "superseded":
        return
    for twin in others:
        hidden_with_it = (twin.state, twin.valid_until) == ("superseded", last.valid_until)
        if hidden_with_it and wording(twin.text or "") == wording(last.text or ""):
            # It could not be used while it was hidden, so that time does not weaken it.
            records.move(twin, "current", valid_until=None, last_used=records.now)
            records.log("restored", twin)
