"""An agent's memory where the disk is full or read-only, and its exports as files."""

import os
import shutil
import sqlite3
import stat
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from helpers import room_for
from stores import file_bytes, open_store, texts, write_lines

from fastweights.cli import main

resource = pytest.importorskip("resource", reason="it needs POSIX's limits and modes")
NOBODY = 65534


@contextmanager
def bound_by_modes():
    """Root is not."""
    if is_root := os.getuid() == 0:
        os.setresuid(NOBODY, NOBODY, 0)
    try:
        yield
    finally:
        if is_root:
            os.setresuid(0, 0, 0)


@pytest.fixture
def folder():
    """Unlike `tmp_path`, any user can get to it."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


@pytest.mark.parametrize("way", ["forget", "revoke", "erase_tenant"])
def test_an_erasure_without_room_leaves_the_store_readable_and_says_so(tmp_path, capsys, way):
    path = tmp_path / "store.db"
    with open_store(path) as store:
        lines = [{"text": f"filler w{number} " * 50} for number in range(600)]
        store.tenant("b").import_file(write_lines(tmp_path / "filler.jsonl", lines))
        id = store.tenant("a").remember("zyxquorl", source="leak").id
    with room_for(path.stat().st_size // 2):
        with open_store(path) as store, pytest.raises(OSError, match="an erasure is unfinished"):
            memory = store.tenant("a")
            calls = {"revoke": lambda: memory.revoke("leak"), "erase_tenant": lambda: store.erase_tenant("a")}
            calls.get(way, lambda: memory.forget(id))()
        with pytest.warns(RuntimeWarning, match="an erasure is unfinished"), open_store(path) as store:
            assert store.erasure_unfinished and store.tenant("a").recall("zyxquorl") == []
            assert "w77 " in store.tenant("b").recall("w77")[0].text
        assert main(["memory", "stats", "--store", str(path), "--tenant", "b"]) == 0
        out, err = capsys.readouterr()
        assert "600" in out and err.startswith("Warning: an erasure is unfinished") and err.count("\n") == 1
    with open_store(path) as store:
        assert not store.erasure_unfinished and len(store.tenant("b").items()) == 600
    assert b"xquorl" not in file_bytes(path)


def test_a_store_can_be_read_where_no_byte_can_be_written(tmp_path):
    with open_store(path := tmp_path / "store.db") as store:
        store.tenant("a").remember("whale")
    with room_for(0):
        store = open_store(path)
        found = texts(store.tenant("a").recall("whale"))
        with pytest.raises(OSError, match="free space"):
            store.tenant("a").remember("rope")
    with store:
        assert found == ["whale"] and store.tenant("a").remember("rope").stored


@pytest.mark.parametrize("journal", [False, True])
@pytest.mark.parametrize(("file_mode", "folder_mode"), [(0o444, 0o777), (0o444, 0o555), (0o666, 0o555)])
def test_a_read_only_store_is_searched_and_left_as_it_is(tmp_path, folder, file_mode, folder_mode, journal):
    with open_store(tmp_path / "store.db") as store:
        id = store.tenant("a").remember("whale").id
        if journal:  # As after a crash, when the latest writes are only there.
            shutil.copy(tmp_path / "store.db-wal", folder)
            shutil.copy(tmp_path / "store.db", folder)
    if not journal:
        shutil.copy(tmp_path / "store.db", folder)
    for file in folder.iterdir():
        file.chmod(file_mode)
    folder.chmod(folder_mode)
    before = {file: file.read_bytes() for file in folder.iterdir()}
    with bound_by_modes(), open_store(folder / "store.db") as store:
        memory = store.tenant("a")
        assert texts(memory.recall("whale")) == texts(memory.history(id)) == ["whale"]
        for call in (lambda: memory.remember("rope"), lambda: memory.forget(id)):
            with pytest.raises(ValueError, match="is read-only"):
                call()
        assert texts(memory.recall("whale")) == ["whale"]
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_an_export_keeps_a_files_mode_and_writes_through_a_link(store, tmp_path):
    memory, file, link = store.tenant("a"), tmp_path / "private.jsonl", tmp_path / "link.jsonl"
    file.touch(0o600)
    link.symlink_to(file)
    for count, path in enumerate((file, link), 1):
        memory.remember(f"note {count}")
        assert memory.export_file(path) == count and f"note {count}" in file.read_text()
        assert stat.S_IMODE(file.stat().st_mode) == 0o600 and link.is_symlink()
    (trap := tmp_path / "trap.jsonl").symlink_to(tmp_path / "store.db")
    with pytest.raises(ValueError, match="not an export"):
        memory.export_file(trap)


def test_a_new_store_its_journals_and_an_export_are_their_owners_alone(tmp_path):
    umask = os.umask(0)
    try:
        with open_store(tmp_path / "store.db") as store:
            store.tenant("a").remember("whale")
            store.tenant("a").export_file(tmp_path / "export.jsonl")
            store._store.database.copy_to(tmp_path / "index.db")
            assert [stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()] == [0o600] * 5
    finally:
        os.umask(umask)
    (tmp_path / "store.db").chmod(0o660)
    open_store(tmp_path / "store.db").close()
    assert stat.S_IMODE((tmp_path / "store.db").stat().st_mode) == 0o660


def test_exports_at_once_all_succeed(store, tmp_path):
    memory, file = store.tenant("a"), tmp_path / "export.jsonl"
    memory.remember("whale")
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(memory.export_file, [file] * 24)) == [1] * 24
    assert store.tenant("b").import_file(file) == 1


def test_a_write_asks_for_a_full_sync(store):
    pragmas = ("synchronous", "fullfsync", "checkpoint_fullfsync")
    assert [store._store.database.value(f"PRAGMA {name}") for name in pragmas] == [2, 1, 1]


def test_too_old_an_sqlite_is_named_and_makes_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 22, 0))
    with pytest.raises(ValueError, match=r"needs SQLite 3\.\d+ or later"):
        open_store(tmp_path / "store.db")
    assert not list(tmp_path.iterdir())


def test_a_first_write_needs_no_returning_which_came_with_sqlite_3_35(store):
    statements = []
    store._store.database.connection.set_trace_callback(statements.append)
    store.tenant("a").remember("whale")
    assert statements and not any("RETURNING" in statement.upper() for statement in statements)
