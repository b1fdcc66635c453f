"""How far a correction, an erasure or an eviction reaches, and what a backup brings back."""

import shutil
from pathlib import Path

import pytest
from helpers import room_for
from stores import DAY, everything, file_bytes, open_store, texts

FORMATS = Path(__file__).parents[1] / "formats"
LABELS = dict(session="s", tags=("t",), metadata={"n": 1})


def corrected(memory, tier=None):
    """Writes three versions, by a correction and an update, and returns the last one's id."""
    first = memory.remember("zebra one", tier, **LABELS).id
    return memory.update(memory.remember("zebra two", supersedes=first).id, "zebra three").id


def labels(item):
    return {name: getattr(item, name) for name in LABELS}


@pytest.mark.parametrize("other", [dict(session="z"), dict(tags="z"), dict(metadata={"n": True})])
@pytest.mark.parametrize("way", ["update", "supersedes"])
def test_no_change_reaches_an_item_with_other_labels(store, other, way):
    memory = store.tenant("a")
    id = memory.remember("Status: open", **LABELS).id
    others = [memory.get(memory.remember(f"Status: {x}", **LABELS | other).id) for x in ("open", "closed")]
    if way == "update":
        memory.update(id, "Status: closed")
    else:
        id = memory.remember("Status: closed", supersedes=id).id
    assert memory.forget(id) == 2 and memory.items() == others


def test_forgetting_an_item_leaves_a_later_version_with_its_text_and_other_labels(store):
    memory = store.tenant("a")
    new = memory.remember("whale", supersedes=(old := memory.remember("whale", **LABELS).id), session="z").id
    assert memory.forget(old) == 1 and memory.get(new).text == "whale"


def test_a_repeat_goes_by_the_labels_that_an_item_has_now(store):
    memory = store.tenant("a")
    memory.update(id := memory.remember("whale", tags="old").id, tags="new")
    assert memory.remember("whale", tags="new").id == id != memory.remember("whale", tags="old").id


def test_forgetting_takes_the_earlier_versions_and_leaves_a_later_correction(store, tmp_path):
    memory = store.tenant("a")
    id = corrected(memory)
    assert memory.forget(memory.history(id)[1].id) == 2
    assert texts(memory.history(id)) == [None, None, "zebra three"]
    assert (memory.forget(id), memory.forget(id)) == (1, 0) and b"zebra" not in file_bytes(
        tmp_path / "store.db"
    )


@pytest.mark.parametrize("way", ["forget", "revoke"])
def test_an_imported_erasure_takes_versions_that_its_file_never_knew(store, tmp_path, way):
    memory, copy, file = store.tenant("a"), store.tenant("b"), tmp_path / "export.jsonl"
    id = corrected(memory)
    memory.export_file(file)
    copy.import_file(file)
    copy.update(id, "zebra four")
    memory.forget(id) if way == "forget" else memory.revoke("chat")
    memory.export_file(file)
    copy.import_file(file)
    assert set(texts(copy.history(id))) == {None} and b"zebra" not in file_bytes(tmp_path / "store.db")


def test_no_import_brings_an_earlier_version_of_a_forgotten_item(store, tmp_path):
    memory, copy, file = store.tenant("a"), store.tenant("b"), tmp_path / "export.jsonl"
    id = memory.remember("one").id
    memory.export_file(file)
    copy.import_file(file)
    copy.forget(id)
    for text in ("two", "three"):
        memory.update(id, text)
    memory.export_file(file)
    assert copy.import_file(file) == 0


def test_an_eviction_takes_every_version_out_of_the_bytes(tmp_path):
    with open_store(path := tmp_path / "store.db", tiers={"working": {"capacity": 1}}) as store:
        memory = store.tenant("a")
        id = corrected(memory, "working")
        memory.remember("rope", "working")
        assert [(item.text, item.state) for item in memory.history(id)] == [(None, "evicted")] * 3
        assert b"zebra" not in file_bytes(path) and not store.erasure_unfinished


def test_a_backup_returns_an_evicted_item_whole_or_not_at_all(tmp_path):
    with open_store(tmp_path / "store.db", tiers={"working": {"capacity": 1}}) as store:
        memory, file = store.tenant("a"), tmp_path / "export.jsonl"
        before = memory.history(id := corrected(memory, "working"))
        memory.export_file(file)
        other = memory.remember("rope", "working").id
        assert memory.import_file(file) == 0
        memory.forget(other)
        assert memory.import_file(file) == 3 and texts(memory.history(id)) == texts(before)
        assert list(map(labels, memory.history(id))) == [LABELS] * 3
        assert texts(memory.recall("zebra", tags="t")) == ["zebra three"]


@pytest.mark.parametrize("pause", [0, DAY])
def test_a_change_of_labels_is_imported_and_an_older_export_does_not_undo_it(store, tmp_path, clock, pause):
    memory, copy, files = store.tenant("a"), store.tenant("b"), [tmp_path / f"{n}.jsonl" for n in range(3)]
    id = memory.remember("whale", **LABELS).id
    for file, change in zip(files, ({}, dict(tags="new"), dict(tags=[], metadata={})), strict=True):
        clock.now += pause
        item = memory.update(id, "whale", **change)
        memory.export_file(file)
        copy.import_file(file)
        assert labels(copy.get(id)) == labels(item)
    for each in (memory, copy):
        for file in files[:2]:
            each.import_file(file)
        assert labels(each.get(id)) == labels(item)


def test_an_older_store_or_export_loses_the_lifetime_that_nobody_chose(tmp_path, clock):
    stored = FORMATS / "v2" / "store"
    file = shutil.copy(stored / "store.db", tmp_path)
    with open_store(shutil.copy(file, tmp_path / "young.db"), clock) as store:
        young = store.tenant("a").items(tier="episodic")
        (item,) = store.tenant("a").items(tags="code")
        assert store.tenant("a").remember(item.text, item.tier, item.source, **labels(item)).id == item.id
    clock.now += 800 * DAY
    with room_for(0), open_store(file, clock) as store:
        assert young and texts(store.tenant("a").items(tier="episodic")) == texts(young)
        before = everything(store.tenant("a"))
    with open_store(file, clock) as store, open_store(":memory:", clock) as new:
        new.tenant("a").import_file(stored / "export.jsonl")
        assert everything(store.tenant("a")) == before == everything(new.tenant("a"))


def test_a_store_with_a_zone_and_its_export_hold_what_they_held(tmp_path, clock):
    stored = FORMATS / "v3" / "store"
    with (
        open_store(shutil.copy(stored / "store.db", tmp_path), clock) as store,
        open_store(":memory:", clock) as new,
    ):
        memory, copy = store.tenant("a"), new.tenant("a")
        assert copy.import_file(stored / "export.jsonl") == 3 and everything(copy) == everything(memory)
        for each in (memory, copy):
            assert str(each._zone) == "Asia/Tokyo" and each.stats()["episodic"]["ttl"] == 730 * DAY
            assert each.remember("zebra three", **LABELS).reason == "repeat"
