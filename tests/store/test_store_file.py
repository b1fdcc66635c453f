"""An agent memory's file: erasure, other processes, exports and bad input."""

import json
import math
import os
import signal
import sqlite3
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from helpers import ROOT
from stores import DAY, bag_of_words, everything, file_bytes, open_store, texts, write_lines

import fastweights as fw
from fastweights.store.lifecycle import Records
from fastweights.store.sqlite import database

SECRET = "zyxquorl 密码锁 " + "vexmarrow " * 900


def traces(path):
    # In a child, as closing a file drops this process's locks on it.
    script = (
        "import glob, sys; [sys.stdout.buffer.write(open(f, 'rb').read()) for f in glob.glob(sys.argv[1])]"
    )
    content = subprocess.check_output([sys.executable, "-S", "-c", script, f"{path}*"])
    vector = bag_of_words([SECRET])[0].astype("<f4")
    marks = [b"xquorl", b"xmarrow", "密码".encode(), (vector / np.linalg.norm(vector)).tobytes()[:8]]
    return [mark in content for mark in marks]


@pytest.mark.parametrize("way", ["forget", "revoke", "erase_tenant", "expired", "superseded", "quarantined"])
def test_erasure_leaves_nothing_in_the_files_bytes(store, tmp_path, clock, way):
    memory, path = store.tenant("a"), tmp_path / "store.db"
    trust = "untrusted" if way == "quarantined" else "trusted"
    for number in range(20):
        store.tenant("b").remember(f"filler w{number}")
        if number == 10:
            id = memory.remember(SECRET, "working", "leak", trust=trust).id
    with open_store(path, clock) as other:
        other.tenant("a").recall(SECRET)
        assert all(traces(path))
        if way == "expired":
            clock.now += DAY
            memory.consolidate()
        if way == "superseded":
            memory.remember("never mind", supersedes=id)
        calls = {"revoke": lambda: memory.revoke("leak"), "erase_tenant": lambda: store.erase_tenant("a")}
        calls.get(way, lambda: memory.forget(id))()
        assert not any(traces(path))
        assert SECRET not in texts(other.tenant("a").recall(SECRET))
        assert len(other.tenant("b").recall("filler", 50)) == 20


def test_forgetting_a_correction_takes_its_first_copy_too_and_counts(store, tmp_path):
    memory = store.tenant("a")
    old, other = (memory.remember(text).id for text in ("The code is unset", "whale"))
    memory.remember("The code is zyxquorl")
    new = memory.remember("The code is zyxquorl", supersedes=old).id
    assert memory.forget(new) == 3 and texts(memory.history(new)) == [None] * 3
    assert memory.forget([new, other, other]) == 1 and memory.forget([]) == 0
    assert b"xquorl" not in file_bytes(tmp_path / "store.db")


def test_an_erased_tenant_leaves_no_name_and_starts_afresh(tmp_path):
    with open_store(tmp_path / "store.db") as store, open_store(tmp_path / "store.db") as other:
        memory = other.tenant("quillfeather")
        memory.remember("whale", source="inkwell")
        assert store.erase_tenant("quillfeather") == 1 and store.erase_tenant("nobody") == 0
        assert everything(memory) == everything(store.tenant("new")) and store.tenants() == []
        store.tenant("b").remember("rope")
        assert memory.recall("whale") == [] and texts(other.tenant("b").recall("whale")) == ["rope"]
    assert b"quillfeather" not in file_bytes(tmp_path / "store.db")
    assert b"inkwell" not in file_bytes(tmp_path / "store.db")


def test_an_erasure_that_could_not_finish_says_so_and_the_next_opening_finishes_it(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "_PATIENCE", 0.05)
    path = tmp_path / "store.db"
    with open_store(path) as store, closing(sqlite3.connect(path)) as viewer:
        id = store.tenant("a").remember(SECRET).id
        viewer.execute("BEGIN")
        viewer.execute("SELECT * FROM contents").fetchall()
        with pytest.raises(OSError, match="still in the file's bytes"):
            store.tenant("a").forget(id)
        viewer.rollback()
        assert any(traces(path))
        with open_store(path):
            assert not any(traces(path))


WRITERS = """
import os, sys, torch, fastweights.ops, fastweights.store, stores
torch.set_num_threads(1)
for writer in range(8):
    if not os.fork():
        memory = stores.open_store(sys.argv[1]).tenant("ab"[writer % 2])
        for count in range(10**6):
            result = memory.remember(f"w{writer} n{count}")
            os.write(1, f"{writer} {count} {result.id}\\n".encode())
            if count == 3:
                memory.forget(memory.remember(f"scrap {writer}").id)
            if count == 10 and writer < 6:
                os._exit(0)
os.wait()
"""


@pytest.mark.skipif(os.name != "posix", reason="it forks")
@pytest.mark.slow
def test_eight_processes_and_a_kill_lose_no_acknowledged_write(tmp_path):
    command, lines = [sys.executable, "-c", WRITERS, tmp_path / "store.db"], []
    options = dict(cwd=ROOT / "tests", stdout=subprocess.PIPE, text=True, start_new_session=True)
    with subprocess.Popen(command, **options) as writers:
        try:
            for line in writers.stdout:
                lines.append(line.split())
                if sum(count == "10" for _, count, _ in lines) == 8 or len(lines) > 3000:
                    break
        finally:
            os.killpg(writers.pid, signal.SIGKILL)
        lines += map(str.split, writers.stdout)
    assert sum(count == "10" for _, count, _ in lines) == 8
    with open_store(tmp_path / "store.db") as store:
        held = {hit.id: hit.text for name in "ab" for hit in store.tenant(name).recall("w", 10**4)}
    assert all(held[id] == f"w{writer} n{count}" for writer, count, id in lines)
    with closing(sqlite3.connect(tmp_path / "store.db")) as raw:
        assert raw.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_threads_share_a_store_and_a_repeat_is_stored_once(store):
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(store.tenant("a").remember, [f"note w{i // 4}" for i in range(24)]))
    assert sum(result.stored for result in results) == len(store.tenant("a").items()) == 6


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_a_write_that_fails_leaves_no_trace(tmp_path, monkeypatch, error):
    def fail(*arguments):
        raise error

    with open_store(tmp_path / "store.db", tiers={"episodic": {"capacity": 1}}) as store:
        memory = store.tenant("a")
        memory.remember("whale")
        before = everything(memory)
        with monkeypatch.context() as patch, pytest.raises(error):
            patch.setattr(Records, "save_gate", fail)
            memory.remember("rope")
        assert everything(memory) == before and texts(memory.recall("rope")) == ["whale"]


def test_a_full_disk_is_named_and_loses_nothing(store):
    memory = store.tenant("a")
    memory.remember("whale")
    store._store.database.execute("PRAGMA max_page_count = 1")
    with pytest.raises(OSError, match="free some disk space"):
        memory.remember(SECRET)
    assert texts(memory.recall("whale")) == ["whale"]


def fill(memory, clock):
    old = memory.remember('Zoë said "hi"\u2028🐋\r\n', "semantic", "Zoë").id
    clock.now += 0.25
    memory.remember("北京", supersedes=old)
    memory.remember("spam", trust="untrusted")
    memory.remember("be kind", "procedural")
    memory.remember("be kind", "procedural")
    memory.forget(memory.remember("secret").id)
    memory.remember("scratch", "working")
    clock.now += DAY
    memory.remember("Is it a whale?")
    memory.recall("whale")


def test_export_then_import_keeps_everything(tmp_path, clock):
    with (
        open_store(tmp_path / "a.db", clock, tiers={"semantic": {"ttl": 99 * DAY}}) as one,
        open_store(tmp_path / "b.db", clock) as two,
    ):
        source, copy = one.tenant("a", budget=1), two.tenant("b", budget=1)
        fill(source, clock)
        one.tenant("other").remember("private")
        assert source.export_file(tmp_path / "a.jsonl") == copy.import_file(tmp_path / "a.jsonl") == 7
        assert copy.import_file(tmp_path / "a.jsonl") == 0
        copy.export_file(tmp_path / "b.jsonl")
        assert (content := (tmp_path / "a.jsonl").read_bytes()) == (tmp_path / "b.jsonl").read_bytes()
        assert b"secret" not in content and b"private" not in content
        assert everything(source) == everything(copy) and source.recall("kind") == copy.recall("kind")
        assert source.remember("yes").surprise == copy.remember("yes").surprise


def test_an_old_export_brings_nothing_forgotten_back_and_a_later_one_corrects(store, tmp_path):
    memory, copy, file = store.tenant("a"), store.tenant("b"), tmp_path / "export.jsonl"
    secret, old = (memory.remember(text).id for text in ("secret", "Ada lives in Oslo"))
    memory.export_file(file)
    copy.import_file(file)
    memory.forget(secret)
    assert memory.import_file(file) == 0 and texts(copy.items()) == ["secret", "Ada lives in Oslo"]
    memory.remember("Ada lives in Lima", supersedes=old)
    memory.export_file(file)
    assert copy.import_file(file) == 1 and texts(copy.items()) == ["Ada lives in Lima"]
    assert b"secret" not in file_bytes(tmp_path / "store.db")
    memory.remember("Ada lives in Rome", source="web", supersedes=memory.items()[0].id)
    for place in ("Rome", "Lima"):
        memory.export_file(file)
        copy.import_file(file)
        assert texts(copy.recall("Ada")) == [f"Ada lives in {place}"]
        memory.revoke("web")


def test_an_export_needs_a_tenant(store, tmp_path):
    with pytest.raises(ValueError, match="no tenant"):
        store.tenant("a").export_file(tmp_path / "export.jsonl")


def test_an_imports_work_grows_with_its_lines_even_if_their_texts_are_the_same(store, tmp_path):
    steps = []
    store._store.database.connection.set_progress_handler(lambda: steps.append(1), 100)

    def work(count):
        lines = [{"text": "Took the pill", "created": 1e9 + DAY * day} for day in range(count)]
        file, memory = write_lines(tmp_path / "notes.jsonl", lines), store.tenant(str(count))
        steps.clear()
        assert (memory.import_file(file), memory.import_file(file)) == (count, 0)
        return len(steps)

    assert 6 * work(100) > work(400)


def test_forgetting_many_occurrences_of_a_corrected_event_is_not_quadratic(store, tmp_path):
    steps = []
    store._store.database.connection.set_progress_handler(lambda: steps.append(1), 100)

    def work(count):
        lines = [{"text": "Took the pill", "created": 1e9 + DAY * day} for day in range(count)]
        memory = store.tenant(str(count))
        memory.import_file(write_lines(tmp_path / "notes.jsonl", lines))
        ids = [item.id for item in memory.items()]
        memory.remember("Skipped the pill", supersedes=ids[0])
        steps.clear()
        assert memory.forget(ids) == count and texts(memory.items()) == ["Skipped the pill"]
        return len(steps)

    assert 6 * work(50) > work(200)


@pytest.mark.parametrize("blank", [None, ""])
def test_a_blank_key_of_a_plain_line_counts_as_absent(store, tmp_path, blank):
    line = {"text": "whale"} | dict.fromkeys(("id", "tier", "source", "trust", "created"), blank)
    memory, file = store.tenant("a"), write_lines(tmp_path / "notes.jsonl", [line])
    assert (memory.import_file(file), memory.import_file(file)) == (1, 0)
    assert [(item.tier, item.source) for item in memory.items()] == [("semantic", "import")]


def test_a_long_line_is_refused_before_it_is_read_whole(store, tmp_path):
    (file := tmp_path / "notes.jsonl").write_text(json.dumps({"text": "x" * 30_000_000}))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="line 1: over the limit of 1,000,000"):
            store.tenant("a").import_file(file)
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


def test_an_import_embeds_only_what_it_adds(tmp_path):
    def embed(batch):
        embedded.extend(text for text in batch if text.startswith("note"))
        return bag_of_words(batch)

    def notes(*numbers):
        return write_lines(tmp_path / "notes.jsonl", [{"text": f"note {number}"} for number in numbers])

    embedded = []
    with open_store(tmp_path / "store.db", embedder=embed, tiers={"semantic": {"capacity": 3}}) as store:
        memory = store.tenant("a")
        assert memory.import_file(notes(1, 2, 2)) == 2
        with pytest.raises(ValueError, match="would hold 4 items; raise its capacity from 3"):
            memory.import_file(notes(3, 4))
        assert memory.import_file(notes(1, 2, 5)) == 1
    assert sorted(embedded) == ["note 1", "note 2", "note 5"]


def test_like_lines_are_events_if_their_times_differ_and_facts_if_they_have_none(store, tmp_path):
    lines = [{"text": "Took the pill"} | time for time in ({"created": 1e9}, {"created": 1.1e9}, {}, {})]
    (file := tmp_path / "notes.jsonl").write_text("\n".join(map(json.dumps, lines)))
    memory = store.tenant("a")
    assert (memory.import_file(file), memory.import_file(file)) == (3, 0)
    assert [item.tier for item in memory.items()] == ["episodic", "episodic", "semantic"]


def test_plain_lines_import_once_under_the_rules_of_trust(store, tmp_path):
    lines = [{"text": "Zoë", "created": "2001-02-03T04:05Z"}, {"text": "spam", "trust": "untrusted"}]
    (file := tmp_path / "notes.jsonl").write_bytes(
        ("\ufeff" + "\r\n\r\n".join(map(json.dumps, lines))).encode()
    )
    memory = store.tenant("a")
    assert (memory.import_file(file), memory.import_file(file)) == (2, 0)
    assert [(hit.text, hit.created.year) for hit in memory.recall("spam")] == [("Zoë", 2001)]


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        (b"{", "line 2: not valid JSON"),
        (b"[]", "line 2: not a JSON object"),
        (b"{}", "line 2: 'text' is missing"),
        (b'{"text": ""}', "is empty"),
        (b'{"text": 5}', "must be a str"),
        (b'{"text": "\\ud800"}', "surrogate"),
        (b'{"text": "\xe9"}', "not utf-8"),
        (b'{"text": "x", "colour": 1}', "'colour' is unknown"),
        (b'{"text": "x", "tier": "deep"}', "give one of"),
        (b'{"text": "x", "created": "soon"}', "give a time"),
        (b'{"txet": "x"}', "'txet' is unknown"),
        (b'{"text": "x", "strength": NaN}', "strength"),
        (b'{"text": "x", "strength": 0}', "line 2: strength is 0; give a number above 0"),
        (b'{"text": "x", "surprise": "0.5"}', "line 2: surprise is '0.5'; give a number from 0 to 1"),
        (b'{"text": "x", "uses": 1.5}', "line 2: uses is 1.5; give a whole number from 0"),
        (b'{"text": "x", "source": 7}', "line 2: source must be a str"),
        (b'{"text": "x", "first_id": "a", "created": null}', "line 2: created is None, which is not a time"),
        (b'{"action": "stored", "id": "one", "source": null}', "line 2: 'time' is missing"),
        (b'{"text": "x", "tier": "procedural", "trust": "ordinary"}', "only a trusted"),
        (b'{"text": "x", "id": "one"}', "two items with one id"),
        (b'{"text": "x"}\n{"text": "y"}', "raise its capacity"),
    ],
)
def test_a_bad_line_is_named_and_nothing_is_imported(tmp_path, line, phrase):
    (file := tmp_path / "notes.jsonl").write_bytes(b'{"text": "good", "id": "one"}\n' + line)
    with open_store(tmp_path / "store.db", tiers={"semantic": {"capacity": 2}}) as store:
        with pytest.raises(ValueError, match=phrase):
            store.tenant("a").import_file(file)
        assert store.tenants() == []


def test_a_cut_or_newer_export_is_refused_and_an_export_replaces_only_an_export(store, tmp_path):
    memory, file = store.tenant("a"), tmp_path / "export.jsonl"
    memory.remember("whale")
    memory.export_file(file)
    whole = file.read_text()
    for content, phrase in (
        (whole.rsplit("\n", 2)[0], "cut short"),
        (whole.replace('"format_version": 3', '"format_version": 4'), "upgrade"),
        (whole.replace('"format_version": 3', '"format_version": "1"'), "format_version is '1'"),
        (whole.replace('"format_version": 3, "items"', '"format_version": 4, "rows"'), "upgrade"),
        (
            whole.replace('"scores": []', '"scores": [-1]'),
            r"line 1: gate\.scores is \[-1\]; give a list",
        ),
        (whole.replace('"scores"', '"marks"'), r"line 1: .*'marks'"),
        (whole.replace('"capacity": 200}', '"capacity": 0}'), "line 1: capacity is 0"),
        ("\n", "is empty"),
    ):
        file.write_text(content)
        with pytest.raises(ValueError, match=phrase):
            store.tenant("b").import_file(file)
    for path in (file, tmp_path / "store.db", tmp_path / "store.db-wal"):
        with pytest.raises(ValueError, match="not an export"):
            memory.export_file(path)


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda m: m.remember(" \n"), "is empty"),
        (lambda m: m.remember("x" * 20_001), "limit of 20,000"),
        (lambda m: m.remember(b"bytes"), "must be a str"),
        (lambda m: m.remember("\ud800"), "surrogate"),
        (lambda m: m.remember("x", "deep"), "give one of"),
        (lambda m: m.remember("x", source=""), "source is empty"),
        (lambda m: m.remember("x", supersedes="absent"), "no item"),
        (lambda m: m.recall(""), "is empty"),
        (lambda m: m.recall("x", -1), "k is -1"),
        (lambda m: m.recall("x", tier="deep"), "give one of"),
        (lambda m: m.recall("x", as_of="yesterday"), "give a time"),
        (lambda m: m.forget(m.items()[0].id, "absent"), "no item"),
        (lambda m: m.history("absent"), "no item"),
        (lambda m: m.approve(m.items()[0].id), "not quarantined"),
    ],
)
def test_bad_input_is_explained_and_changes_nothing(store, call, phrase):
    memory = store.tenant("a")
    memory.remember("whale")
    before = everything(memory)
    with pytest.raises((ValueError, TypeError), match=phrase):
        call(memory)
    assert everything(memory) == before


@pytest.mark.parametrize(
    "options",
    [
        dict(tiers={"deep": {}}),
        dict(tiers={"working": {"size": 5}}),
        dict(tiers={"working": {"capacity": 0}}),
        dict(tiers={"working": {"half_life": 0}}),
        dict(tiers={"procedural": {"ttl": 5}}),
        dict(untrusted_per_hour=-1),
        dict(embedder=lambda texts: [1.0, 2.0]),
        dict(embedder=lambda texts: [[math.nan]]),
        dict(embedder="./absent"),
    ],
)
def test_a_bad_setting_makes_no_file(tmp_path, options):
    with pytest.raises(ValueError, match="; "):
        open_store(tmp_path / "store.db", **options)
    assert not list(tmp_path.iterdir())


def test_another_embedder_is_refused_even_under_the_same_name(tmp_path):
    def other(texts):
        return bag_of_words(texts)[:, ::-1]

    other.__name__, path = "bag_of_words", tmp_path / "store.db"
    with open_store(path) as store:
        id = store.tenant("a").remember("whale").id
    before = file_bytes(path)
    with pytest.raises(ValueError, match="another embedder"):
        open_store(path, embedder=other, tiers={"episodic": {"ttl": 1}})
    with open_store(path, embedder=None) as store:
        assert texts(store.tenant("a").history(id)) == ["whale"]
        with pytest.raises(ValueError, match="embedder= that function"):
            store.tenant("a").recall("whale")
    assert file_bytes(path) == before
    with pytest.raises(ValueError, match="closed"):
        store.tenants()


@pytest.mark.parametrize(
    ("kind", "phrase"),
    [
        ("text", "not a fastweights store"),
        ("byte", "not a fastweights store"),
        ("foreign", "not a fastweights store"),
        ("newer", "upgrade"),
        ("cut", "damaged"),
    ],
)
def test_a_file_that_is_not_a_store_of_ours_is_refused_and_left_alone(tmp_path, kind, phrase):
    path = tmp_path / "store.db"
    if kind in ("newer", "cut"):
        open_store(path).close()
    if kind in ("foreign", "newer"):
        with closing(sqlite3.connect(path)) as raw:
            raw.execute("CREATE TABLE mine (x)" if kind == "foreign" else "PRAGMA user_version = 4")
    else:
        path.write_bytes(path.read_bytes()[:9000] if kind == "cut" else b"x" * (1 if kind == "byte" else 300))
    before = file_bytes(path)
    with pytest.raises(ValueError, match=phrase):
        fw.AgentMemory(path)
    assert file_bytes(path) == before


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_an_import_is_read_by_its_byte_order_mark(tmp_path, encoding):
    (file := tmp_path / "notes.jsonl").write_text('{"text": "Åse has a boat."}\r\n', encoding, newline="")
    with fw.AgentMemory(tmp_path / "memory.db", embedder=bag_of_words) as store:
        store.tenant("a").import_file(file)
        assert texts(store.tenant("a").items()) == ["Åse has a boat."]
