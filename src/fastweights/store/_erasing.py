"""Erasing on request. The caller scrubs the file once the transaction has ended."""

from fastweights._errors import InputError
from fastweights.store._gate import GateState
from fastweights.store._records import Records
from fastweights.store._values import Trust
from fastweights.store._writing import check_may_change

_ERASED = ("forgotten", "revoked")


def forget(records: Records, ids: tuple[str, ...], trust: Trust) -> None:
    """An item that has expired can be forgotten too, as only a scrub takes its text out of the bytes."""
    found = [records.get(id) for id in dict.fromkeys(ids)]
    for record in found:
        check_may_change(trust, record, "forget")
        if record.state in _ERASED and not records.database.needs_scrub():
            raise InputError(f"the item {record.id} is already {record.state}; there is nothing to erase")
    for record in found:
        if record.state not in _ERASED:
            records.remove(record, "forgotten")
    _finish(records)


def revoke(records: Records, source: str) -> int:
    """Erases what `source` wrote, and brings back what only its corrections hid."""
    found = [
        record for record in records.where("source = :source", source=source) if record.state != "revoked"
    ]
    for record in found:
        records.remove(record, "revoked")
    for record in {record.first_id: record for record in found}.values():
        others = [version for version in records.versions(record) if version.state != "revoked"]
        if others and (last := others[-1]).state == "superseded" and records.ending(last)[0] > records.now:
            # It could not be used while it was hidden, so that time does not weaken it.
            records.update(last, state="current", valid_until=None, last_used=records.now)
            records.log("restored", last)
    _finish(records)
    return sum(record.text is not None for record in found)


def _finish(records: Records) -> None:
    records.save_gate(GateState())
    records.database.note_erasure()
