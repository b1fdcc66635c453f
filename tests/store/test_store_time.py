"""Time in an agent's memory: wrong clocks, expiry, backups, occurrences, and times as people write them."""

import json
import os
import time
from datetime import UTC, date, datetime

import pytest
from stores import DAY, HOUR, START, everything, open_store, texts, write_lines

from fastweights.store.items import TIERS

PEANUTS = "I am allergic to peanuts"
WRONG_READINGS = [0, 946_684_800, START - 700 * DAY, START + 700 * DAY, 4_102_444_800, 253_402_300_000]


def at(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.fixture
def zone(monkeypatch):
    """Sets the local time zone, by a POSIX rule."""
    if os.name != "posix":
        pytest.skip("it needs tzset")

    def choose(rule):
        monkeypatch.setenv("TZ", rule)
        time.tzset()

    yield choose
    monkeypatch.undo()
    time.tzset()


@pytest.mark.parametrize("reading", WRONG_READINGS)
@pytest.mark.parametrize("call", ["recall", "remember", "repeat", "consolidate", "export", "import", "look"])
def test_a_wrong_clock_loses_nothing(store, tmp_path, clock, reading, call):
    memory, file = store.tenant("a"), tmp_path / "export.jsonl"
    notes = [f"note {tier}" for tier in TIERS]
    for note, tier in zip(notes, TIERS, strict=True):
        memory.remember(note, tier)
    held = memory.remember("spam", trust="untrusted").id
    memory.export_file(file)
    clock.now = reading
    {
        "recall": lambda: memory.recall("note"),
        "remember": lambda: memory.remember("gull"),
        "repeat": lambda: list(map(memory.remember, notes, TIERS)),
        "consolidate": memory.consolidate,
        "export": lambda: memory.export_file(file),
        "import": lambda: memory.import_file(file),
        "look": lambda: everything(memory),
    }[call]()
    clock.now = START + 60
    assert memory.remember("rope").stored
    memory.consolidate()
    expected = {*notes, "rope", *["gull"] * (call == "remember")}
    assert set(texts(memory.recall("note", 20))) == set(texts(memory.items())) == expected
    assert [item.id for item in memory.items("quarantined")] == [held]
    assert store.tenant("b").import_file(file) == 5 and set(texts(store.tenant("b").items())) == set(notes)


@pytest.mark.parametrize("reading", WRONG_READINGS)
def test_a_wrong_clock_locks_no_writer_out(tmp_path, clock, reading):
    with open_store(tmp_path / "store.db", clock, untrusted_per_hour=1) as store:
        web = store.tenant("a", trust="untrusted")
        for clock.now in (reading, START):
            reasons = [web.remember(f"spam {clock.now} {i}").reason for i in range(2)]
            assert reasons == ["quarantined", "rate_limited"]


def test_what_is_written_after_a_clock_was_ahead_still_expires(store, clock):
    memory = store.tenant("a")
    for clock.now, text in ((START + 9000 * DAY, "early"), (START, "scratch")):
        memory.remember(text, "working")
    clock.now += DAY
    assert texts(memory.items("expired")) == ["scratch"]


@pytest.mark.parametrize("tier", [None, "semantic"])
@pytest.mark.parametrize("days", [601, 731, 2_000_000])
def test_age_alone_hides_nothing(store, clock, tier, days):
    memory = store.tenant("a")
    memory.remember(PEANUTS, tier, supersedes=memory.remember("No allergies", tier).id)
    clock.now += days * DAY
    assert memory.consolidate() == {} and texts(memory.items("superseded")) == ["No allergies"]
    assert texts(memory.recall("peanuts")) == texts(memory.items()) == [PEANUTS]


@pytest.mark.parametrize(("tier", "days"), [("episodic", 730), ("working", 2)])
def test_a_chosen_lifetime_hides_an_item_which_can_be_found_and_revived(tmp_path, clock, tier, days):
    state = "expired"
    with open_store(tmp_path / "store.db", clock, tiers={"episodic": {"ttl": 730 * DAY}}) as store:
        memory = store.tenant("a")
        id = memory.remember(PEANUTS, tier).id
        clock.now += days * DAY
        memory.remember("rope")
        assert memory.consolidate() == {state: 1} and memory.consolidate() == {}
        assert texts(memory.recall("peanuts")) == ["rope"]
        hit = memory.recall("peanuts", include_faded=True)[0]
        assert (hit.id, hit.text, hit.state) == (id, PEANUTS, state)
        assert texts(memory.items(state)) == [PEANUTS]
        with pytest.raises(ValueError, match="cannot revive"):
            store.tenant("a", trust="untrusted").revive(id)
        assert memory.revive(id).state == "current" and memory.recall("peanuts")[0].id == id
        assert [event.action for event in memory.log(id)] == ["stored", state, "revived"]


def test_a_hidden_item_is_the_first_to_give_up_its_room_and_a_backup_returns_it(tmp_path, clock):
    file = tmp_path / "backup.jsonl"
    with open_store(tmp_path / "store.db", clock, tiers={"episodic": {"capacity": 2, "ttl": DAY}}) as store:
        memory = store.tenant("a")
        id = memory.remember(PEANUTS).id
        memory.export_file(file)
        clock.now += 601 * DAY
        weak = memory.remember("spam", trust="ordinary").id
        memory.remember("rope")
        assert texts(memory.items()) == ["spam", "rope"] and texts(memory.items("expired")) == [None]
        with pytest.raises(ValueError, match="import a backup"):
            memory.revive(id)
        assert memory.import_file(file) == 0
        memory.forget(weak)
        assert memory.import_file(file) == 1 and memory.recall("peanuts")[0].id == id


@pytest.mark.parametrize("tenant", ["a", "new"])
def test_a_backup_brings_back_what_expired_and_not_what_was_erased_or_corrected(
    store, tmp_path, clock, tenant
):
    memory, file = store.tenant("a"), tmp_path / "backup.jsonl"
    memory.remember(PEANUTS)
    memory.remember("scratch", "working")
    secret, old = (memory.remember(text).id for text in ("secret", "Ada lives in Oslo"))
    memory.remember("spam", source="web")
    memory.export_file(file)
    memory.forget(secret)
    memory.revoke("web")
    memory.remember("Ada lives in Lima", "semantic", supersedes=old)
    if tenant == "new":
        memory.export_file(file)
    clock.now += 800 * DAY
    memory.consolidate()
    target = store.tenant(tenant)
    assert (target.import_file(file), target.import_file(file)) == (1 if tenant == "a" else 6, 0)
    assert texts(target.items()) == [PEANUTS, "scratch", "Ada lives in Lima"]


def test_an_export_changes_nothing_and_holds_what_is_hidden(store, tmp_path, clock):
    memory, copy, file = store.tenant("a"), store.tenant("b"), tmp_path / "export.jsonl"
    id = memory.remember("scratch", "working").id
    clock.now += 9 * DAY
    memory.remember("rope")
    before = everything(memory)
    memory.export_file(file)
    copy.import_file(file)
    assert everything(memory) == before == everything(copy)
    (item,) = copy.items("expired")
    assert (item.valid_until - item.created).total_seconds() == DAY
    assert copy.revive(id).text == "scratch"


def test_each_occurrence_of_an_event_keeps_its_time_and_source(store, clock):
    memory, text = store.tenant("a", budget=0), "Watered the orchids."
    first = store.tenant("a").remember(text, source="Ada")
    clock.now += 14 * DAY
    second = memory.remember(text, source="Bo")
    assert second.stored and not second.conflicts
    (hit,) = memory.recall("orchids", since=clock.now - DAY)
    assert (hit.id, hit.source, hit.created.timestamp()) == (second.id, "Bo", clock.now)
    assert [hit.id for hit in memory.recall("orchids", until=clock.now - DAY)] == [first.id]
    assert memory.revoke("Ada") == 1 and texts(memory.items()) == [text]


@pytest.mark.parametrize(("tier", "gap"), [("semantic", 14 * DAY), ("episodic", 600), ("working", HOUR)])
def test_a_repeat_is_found_by_its_own_time_and_source(store, clock, tier, gap):
    memory = store.tenant("a")
    id = memory.remember("Oslo has trams", tier, "Ada").id
    clock.now += gap
    assert memory.remember("Oslo has trams", tier, "Bo").reason == "repeat"
    for filters in (dict(since=clock.now), dict(source="Bo"), dict(source="Ada", until=clock.now)):
        assert [hit.id for hit in memory.recall("trams", **filters)] == [id]
    assert memory.recall("trams", source="Ada", since=clock.now) == []


def test_a_correction_hides_every_occurrence_and_revoking_it_restores_them(store, tmp_path, clock):
    memory, copy, file = store.tenant("a"), store.tenant("b"), tmp_path / "export.jsonl"
    for _ in range(3):
        id = memory.remember("Ada lives in Oslo").id
        clock.now += DAY
    memory.export_file(file)
    copy.import_file(file)
    memory.remember("Ada lives in Lima", source="web", supersedes=id)
    memory.export_file(file)
    copy.import_file(file)
    for each in (memory, copy):
        assert texts(each.items()) == ["Ada lives in Lima"]
        each.revoke("web")
        assert texts(each.items()) == ["Ada lives in Oslo"] * 3


@pytest.mark.parametrize(
    ("created", "expected"),
    [
        (20250301, "2025-03-01T00:00Z"),
        ("20250301", "2025-03-01T00:00Z"),
        (20250301.0, "2025-03-01T00:00Z"),
        (" 2025-03-01 09:30 ", "2025-03-01T09:30Z"),
        ("2025-03-01t09:30:00.25z", "2025-03-01T09:30:00.25Z"),
        ("2025-03-01 10:30:00 +0100", "2025-03-01T09:30Z"),
        ("2025-03", "2025-03-01T00:00Z"),
        ("2025/3/1", "2025-03-01T00:00Z"),
        ("2025.03.01 09:30:00 UTC", "2025-03-01T09:30Z"),
        (1740821400, "2025-03-01T09:30Z"),
        ("1740821400", "2025-03-01T09:30Z"),
        (1740821400000, "2025-03-01T09:30Z"),
        ("1969-07-20T20:17Z", "1969-07-20T20:17Z"),
    ],
)
def test_an_imported_time_is_understood(store, tmp_path, zone, created, expected):
    zone("UTC0")
    memory, copy, file = store.tenant("a"), store.tenant("b"), tmp_path / "export.jsonl"
    memory.import_file(write_lines(tmp_path / "notes.jsonl", [{"text": "whale", "created": created}]))
    for rule in ("EAST-14", "WEST12"):
        zone(rule)
        memory.export_file(file)
        copy.import_file(file)
        assert [hit.created for hit in copy.recall("whale")] == [datetime.fromisoformat(expected)]


@pytest.mark.parametrize(
    "time",
    [
        "0001-01-01T00:00:00Z",
        "0001-01-01",
        "9999-12-31T23:59:59Z",
        -62135596800,
        -62135596800000,
        253402300799,
    ],
)
def test_an_end_of_the_calendar_counts_as_no_time(store, tmp_path, clock, time):
    memory, file = (
        store.tenant("a"),
        write_lines(tmp_path / "notes.jsonl", [{"text": "whale", "created": time}]),
    )
    assert (memory.import_file(file), memory.import_file(file)) == (1, 0)
    memory.remember("rope", "semantic", time=time)
    assert [(item.tier, item.created.timestamp()) for item in memory.items()] == [("semantic", clock.now)] * 2


@pytest.mark.parametrize(
    "created",
    [
        *(0, -5, 2025, 45717, 250301, 20251301, 2025030109, 202503010930, 20250301093000, 1e300),
        *(True, "01/02/2025", "2025/13/04", [1]),
    ],
)
def test_an_imported_time_that_could_be_misread_is_refused(store, tmp_path, created):
    file = write_lines(tmp_path / "notes.jsonl", [{"text": "whale", "created": created}])
    with pytest.raises(ValueError, match=r"line 1: created is .*; give a time"):
        store.tenant("a").import_file(file)


@pytest.mark.parametrize(
    ("bound", "found"),
    [
        ("2026-03-29", "first noon last"),
        (date(2026, 3, 29), "first noon last"),
        ("20260329", "first noon last"),
        ("2026-03", "before first noon last after"),
        ("2026-03-29T12", "noon"),
        ("2026-03-29 12:30", "noon"),
        ("2026-03-29T10:30:15Z", "noon"),
        ("2026-03-29T12:30:15.123+02:00", "noon"),
        ("2026-03-29T12:30:15.123456+02:00", "noon"),
    ],
)
def test_a_written_bound_covers_its_whole_last_unit(store, clock, zone, bound, found):
    zone("CET-1CEST,M3.5.0,M10.5.0/3")  # In which that day has 23 hours.
    memory = store.tenant("a")
    for text, written in dict(
        before="2026-03-28T23:59:59.999999",
        first="2026-03-29T00:00",
        noon="2026-03-29T12:30:15.123456",
        last="2026-03-29T23:59:59.999999",
        after="2026-03-30T00:00",
    ).items():
        clock.now = at(written)
        memory.remember(text)
    assert set(texts(memory.recall("x", since=bound, until=bound))) == set(found.split())
    assert max(memory.recall("x", as_of=bound), key=lambda hit: hit.created).text == found.split()[-1]


def test_an_items_own_time_finds_it_and_swapped_bounds_are_named(store, clock):
    memory = store.tenant("a")
    clock.now += 0.7654321
    memory.remember("whale")
    created = memory.items()[0].created
    for bound in (created, created.timestamp(), clock.now, created.isoformat()):
        assert texts(memory.recall("whale", since=bound, until=bound, as_of=bound)) == ["whale"]
    assert memory.recall("whale", since=datetime.max, until=datetime.min.replace(tzinfo=UTC)) == []
    with pytest.raises(ValueError, match="swap them"):
        memory.recall("whale", since="2026-04-01", until="2026-03-31")


def test_what_the_first_release_deleted_by_time_returns_from_a_backup(store, tmp_path, clock):
    memory, file = store.tenant("a"), tmp_path / "backup.jsonl"
    memory.remember(PEANUTS)
    memory.export_file(file)
    header, item, event = map(json.loads, file.read_text().splitlines())
    later = write_lines(tmp_path / "later.jsonl", [header, item | {"text": None, "state": "faded"}, event])
    clock.now += 601 * DAY
    copy = store.tenant("b")
    copy.import_file(later)
    assert copy.recall("peanuts", include_faded=True) == []
    assert copy.import_file(file) == 1 and texts(copy.recall("peanuts")) == [PEANUTS]
