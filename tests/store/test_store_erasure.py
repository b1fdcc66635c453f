"""Erasing in place: nothing of an item stays in the file's bytes, and the rest of the file is left alone."""

import random
import shutil
import sqlite3
from contextlib import closing

import pytest
from helpers import ROOT
from stores import bag_of_words, file_bytes, open_store, texts, write_lines

from fastweights.store.sqlite import database, schema


def statements_of(store):
    store._store.database.connection.set_trace_callback((statements := []).append)
    return statements


def marks(store):
    """Some bytes of each value that the items' texts and labels have put in the file."""
    found = set()
    for pointer, (table, columns) in schema.TABLES.items():
        query = f"SELECT {', '.join(columns)} FROM items JOIN {table} USING ({pointer})"
        for values in store._store.database.execute(query):
            stored = [each.encode() if isinstance(each, str) else each for each in values if each]
            found |= {part for each in stored if len(each) > 7 for part in (each[:16], each[-16:])}
    return found


@pytest.mark.parametrize("seed", range(3))
def test_after_any_history_no_byte_of_what_was_erased_is_left(tmp_path, monkeypatch, seed):
    rng, path = random.Random(seed), tmp_path / "store.db"
    monkeypatch.setattr(database, "_FEW_BYTES", [10**9, 0][seed == 2])

    def unique():
        return f"q{rng.getrandbits(60):x}"

    def text():
        """Mostly many to a page, as SQLite moves those the most."""
        return " ".join(unique() for _ in range(rng.choices([1, 3, 8, 400], [30, 10, 10, 1])[0]))

    def labels():
        return (
            dict(session=unique(), tags=[unique()], metadata={unique(): text()}) if rng.random() < 0.7 else {}
        )

    def embed(batch):
        return bag_of_words([each[:17] for each in batch])[:, :8]

    with open_store(path, embedder=embed, tiers={"working": {"capacity": 4}}) as store:
        statements, erasures = statements_of(store), 0
        for name in "ab":
            lines = [dict(text=text(), source=str(n % 9), **labels()) for n in range(120)]
            store.tenant(name).import_file(write_lines(tmp_path / "notes.jsonl", lines), keep_secrets=True)
        ever = marks(store)
        for step in range(60):
            memory, chance = store.tenant(rng.choice("ab")), rng.random()
            if chance < 0.2 or not (items := memory.items()):
                tier, source = rng.choice(["working", "episodic"]), str(step % 9)
                lines = [dict(text=text(), **labels()) for _ in range(rng.randint(1, 8))]
                memory.remember_many(lines, tier=tier, source=source)
            elif chance < 0.3:
                memory.update(rng.choice(items).id, text(), **labels())
            elif chance < 0.45:
                memory.update(rng.choice(items).id, **labels() or {"tags": []})
            elif chance < 0.96:
                memory.forget(each.id for each in rng.sample(items, min(12, len(items))))
            else:
                memory.revoke(rng.choice(items).source)
            ever |= (held := marks(store))
            if erasures < (erasures := store._store.database.setting("erasures", 0)):
                content = file_bytes(path)
                assert not [mark for mark in ever - held if mark in content]
                assert all(mark in content for mark in sorted(held)[:5])
                ever = held
        assert erasures > 20 and ("VACUUM" in statements) == (seed == 2)


def test_forgetting_writes_no_more_in_a_large_file_than_in_a_small_one(tmp_path):
    def steps_and_pages(count):
        with open_store(path := tmp_path / f"{count}.db") as store:
            lines = [{"id": str(n), "text": f"w{n % 50} w{n % 41}", "tags": [str(n)]} for n in range(count)]
            store.tenant("a").import_file(write_lines(tmp_path / "notes.jsonl", lines))
        before, steps = path.read_bytes(), []
        with open_store(path) as store:
            store._store.database.connection.set_progress_handler(lambda: steps.append(1), 10)
            assert store.tenant("a").forget("7") == 1
        after = path.read_bytes()
        return len(steps), sum(
            before[i : i + 4096] != after[i : i + 4096] for i in range(0, len(after), 4096)
        )

    assert all(large < 2 * small for small, large in zip(*map(steps_and_pages, (10, 2000)), strict=True))


@pytest.mark.parametrize("way", ["evictions", "labels"])
def test_the_room_of_erased_rows_is_taken_back(tmp_path, monkeypatch, way):
    monkeypatch.setattr(database, "_FEW_BYTES", 0)
    with open_store(path := tmp_path / "store.db", tiers={"episodic": {"capacity": 2}}) as store:
        memory = store.tenant("a")
        for number in range(40):
            if way == "labels" and number:
                memory.update(memory.items()[0].id, metadata={"note": f"{number} " * 9000})
            else:
                memory.remember(f"w{number}", metadata={"note": f"{number} " * 9000})
        assert memory.items()[-1].metadata["note"].startswith("39 ")
    assert path.stat().st_size < 300_000


def test_a_file_that_another_program_rebuilt_is_rewritten_once(tmp_path):
    with open_store(path := tmp_path / "store.db") as store:
        results = store.tenant("a").remember_many(f"zyx{number}quorl" for number in range(30))
        with closing(sqlite3.connect(path)) as other:
            other.executescript("PRAGMA secure_delete = OFF; VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")
        assert file_bytes(path).count(b"zyx1quorl") > 1
        statements = statements_of(store)
        for number in (1, 2):
            store.tenant("a").forget(results[number].id)
            assert b"zyx%dquorl" % number not in file_bytes(path) and statements.count("VACUUM") == 1


def test_an_upgraded_file_loses_the_words_of_its_old_index(tmp_path, clock):
    path = shutil.copy(ROOT / "tests/formats/v2/store/store.db", tmp_path)
    assert b"cship" in file_bytes(path)
    with open_store(path, clock) as store:
        memory = store.tenant("a")
        memory.forget(memory.recall("shipping rate")[0].id)
        assert b"hip" not in file_bytes(path)


def test_an_older_file_that_its_writer_holds_is_read_as_it_changes(tmp_path, clock, monkeypatch):
    monkeypatch.setattr(database, "_PATIENCE", 0.01)
    path = shutil.copy(ROOT / "tests/formats/v2/store/store.db", tmp_path)
    with closing(sqlite3.connect(path, isolation_level=None)) as writer:
        writer.execute("BEGIN IMMEDIATE")
        writer.execute("UPDATE items SET source = 'late', change = change + 100")
        with open_store(path, clock) as store:
            memory = store.tenant("a")
            assert memory.recall("shipping", tags="code") and not memory.recall("shipping", source="late")
            writer.execute("COMMIT")
            hits = memory.recall("shipping", 1, source="late", tags="code")
            assert texts(hits) == ["Call getShippingRate"] and memory.get(hits[0].id).uses == hits[0].uses + 1
