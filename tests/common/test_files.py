"""The one way in which the library replaces a file or publishes a folder."""

import errno
import os
import stat
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from fastweights.common.files import publishing, replacing, write_whole

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs modes and links")


@pytest.fixture(autouse=True)
def umask():
    before = os.umask(0o027)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("old", [None, 0o600, 0o664])
def test_a_file_keeps_its_mode_and_its_link(tmp_path, old):
    (tmp_path / "elsewhere").mkdir()
    file, link = tmp_path / "elsewhere" / ("n" * 255), tmp_path / "link"
    link.symlink_to(file)
    if old:
        file.touch()
        file.chmod(old)
    with replacing(link) as draft:
        save_file({"x": torch.ones(2)}, draft)
    assert link.is_symlink() and mode(file) == (old or 0o640) and load_file(file)["x"].sum() == 2
    assert list(file.parent.iterdir()) == [file]


def test_a_private_file_is_never_open_to_others(tmp_path):
    with replacing(tmp_path / "a", 0o600) as draft:
        draft.touch()
        assert mode(draft.parent) == 0o700
    write_whole(tmp_path / "b", b"", private=True)
    assert mode(tmp_path / "a") == mode(tmp_path / "b") == 0o600


def test_a_pipe_is_written_to_and_never_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        read = pool.submit(pipe.read_bytes)
        write_whole(pipe, b"new")
    with pytest.raises(OSError, match="Not a regular file"), replacing(pipe) as draft:
        draft.touch()
    assert read.result() == b"new" and pipe.is_fifo()


def test_writers_at_once_all_succeed(tmp_path):
    file = tmp_path / "file"
    with replacing(file) as draft:
        draft.write_bytes(b"slow")
        write_whole(file, b"quick")
    assert file.read_bytes() == b"slow"
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: write_whole(file, bytes([n]) * 5000), range(64)))
    assert len(set(file.read_bytes())) == 1 and list(tmp_path.iterdir()) == [file]


def test_a_killed_writers_draft_is_removed_by_the_next(tmp_path):
    (abandoned := tmp_path / ".fastweights-killed.draft").mkdir()
    (abandoned / "file").write_bytes(b"ha")
    write_whole(file := tmp_path / "file", b"new")
    assert list(tmp_path.iterdir()) == [file]


def test_a_failure_names_the_target_and_leaves_nothing(tmp_path):
    write_whole(file := tmp_path / "file", b"old")
    with pytest.raises(OSError) as raised, replacing(file) as draft:
        draft.write_bytes(b"ha")
        raise OSError(errno.ENOSPC, "No space left on device")
    with pytest.raises(KeyboardInterrupt), publishing(tmp_path / "folder") as draft:
        (draft / "a").touch()
        raise KeyboardInterrupt
    with pytest.raises(FileNotFoundError, match="missing/file'"):
        write_whole(tmp_path / "missing" / "file", b"")
    assert raised.value.filename == str(file)
    assert file.read_bytes() == b"old" and list(tmp_path.iterdir()) == [file]


def test_a_folder_appears_whole_and_an_existing_one_keeps_its_other_files(tmp_path):
    folder = tmp_path / "folder"
    for name in "ab":
        with publishing(folder) as draft:
            (draft / "inner").mkdir()
            save_file({"x": torch.ones(2)}, draft / "inner" / name)
            (draft / "last").write_text(name)
            assert folder.exists() == (name == "b")
    assert (folder / "last").read_text() == "b" and mode(folder) == 0o750
    assert {p.name: mode(p) for p in folder.rglob("*")} == dict(inner=0o750, a=0o640, b=0o640, last=0o640)


def test_macos_gets_a_full_sync_of_the_file_and_then_of_its_folder(tmp_path, monkeypatch):
    import fcntl

    file, calls = tmp_path / "file", []
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        patch.setattr(fcntl, "fcntl", lambda fd, op: calls.append((os.fstat(fd).st_ino, op, file.exists())))
        write_whole(file, b"new")
    assert calls == [(file.stat().st_ino, 51, False), (tmp_path.stat().st_ino, 51, True)]
