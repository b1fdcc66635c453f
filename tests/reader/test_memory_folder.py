"""A memory's folder: revisions, the log, and what kills, full disks and damage do to it."""

import errno
import hashlib
import json
import math
import os
import shutil
import signal
import stat
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from itertools import count

import pytest
import torch
from helpers import run_files
from huggingface_hub import constants
from stores import bag_of_words
from tiny_models import IDS, STORY, TOKENIZER, memory_hash, open_reader, save_tiny, shared, tiny
from transformers import AutoModelForCausalLM

import fastweights as fw
from fastweights.lab.samples.tokenizer import byte_tokenizer
from fastweights.reader.folder import MemoryFolder

TEXTS = [STORY[:19], STORY[19:30], STORY[30:50]]


@pytest.fixture
def memory(tmp_path):
    with open_reader(tmp_path / "memory") as reader:
        for number, text in enumerate(TEXTS, 1):
            reader.read(text, source=f"part {number}")
    return tmp_path / "memory"


def revisions(folder):
    return sorted(int(file.name[9:15]) for file in folder.glob("revision-*"))


def test_the_log_describes_each_read(tmp_path):
    with open_reader(tmp_path, probe_margin=5) as reader:
        reading = reader.read(STORY, source="Zoë's\nnotes")
    with open_reader(tmp_path) as reader:
        (entry,) = reader.log()
    assert (entry.action, entry.parent, entry.revision, entry.verdict) == ("read", 0, 1, "accepted")
    assert (entry.source, entry.tokens, entry.surprise) == ("Zoë's\nnotes", len(IDS), reading.loss)
    assert entry.text_hash == hashlib.sha256(STORY.encode()).hexdigest()
    assert 0.0016 < entry.change < 0.0016 * len(IDS) / 8 and entry.probe < 5
    assert abs((datetime.now(UTC) - datetime.fromisoformat(entry.time)).total_seconds()) < 600


def test_old_revisions_go_and_the_log_stays(tmp_path):
    with open_reader(tmp_path / "default") as reader:
        for _ in range(10):
            reader.read("a")
        assert revisions(tmp_path / "default") == list(range(3, 11)) and len(reader.log()) == 10
        with pytest.raises(ValueError, match="revision 2 is no longer kept"):
            reader.rollback(2)
        with pytest.raises(ValueError, match="revision 11 does not exist"):
            reader.rollback(11)
        assert reader.verify("a") == 10
    with open_reader(tmp_path / "default", keep=2) as reader:
        reader.rollback(3)
        reader.read("b")
        assert revisions(tmp_path / "default") == [3, 11]  # The last read can still be taken back.
    with open_reader(tmp_path / "all", keep=math.inf) as reader:
        for _ in range(10):
            reader.read("a")
        assert len(revisions(tmp_path / "all")) == 10


def test_a_fork_goes_its_own_way(memory, tmp_path):
    before = run_files(memory)
    with open_reader(memory) as reader, reader.fork(tmp_path / "fork", 1) as fork:
        assert fork.revision == 1 and fork.log()[:3] == reader.log() and fork.log()[3].action == "fork"
        fork.read(TEXTS[1])
        assert memory_hash(fork) == reader.log()[1].memory_hash
        with pytest.raises(ValueError, match="already holds a memory"):
            reader.fork(tmp_path / "fork")
    assert run_files(memory) == before
    shutil.rmtree(memory)
    with open_reader(tmp_path / "fork") as fork:
        assert fork.verify(TEXTS[:2]) == 2


def test_verify_replays_what_the_current_revision_is_made_of(memory):
    with open_reader(memory) as reader:
        assert reader.verify(reversed(TEXTS)) == 3
        with pytest.raises(ValueError, match="revision 2 read 'part 2'"):
            reader.verify([TEXTS[0], TEXTS[1] + " ", TEXTS[2]])
        reader.rollback(1)
        reader.read(IDS[:9])
        assert reader.verify([TEXTS[0], IDS[:9]]) == 2


def test_verify_finds_a_log_that_was_rewritten_with_valid_hashes(memory):
    log = MemoryFolder.open(memory, read_only=True).log
    claimed = replace(log.entries[1], text_hash=hashlib.sha256(b"Harmless.").hexdigest())
    (memory / "log.jsonl").write_bytes(replace(log, entries=(log.entries[0], claimed), kept=(2,)).to_bytes())
    with open_reader(memory) as reader, pytest.raises(ValueError, match="revision 2 differs from a replay"):
        reader.verify([TEXTS[0], "Harmless."])


def test_a_second_writer_is_told_and_a_viewer_is_not(memory):
    with open_reader(memory) as writer:
        with pytest.raises(ValueError, match="in use by another writer"):
            open_reader(memory)
        with open_reader(memory, read_only=True) as viewer:
            assert torch.equal(viewer.score("The").losses, writer.score("The").losses)
            for change in (lambda: viewer.read("The"), lambda: viewer.rollback(1)):
                with pytest.raises(ValueError, match="read-only"):
                    change()
    with pytest.raises(ValueError, match="closed"):
        writer.read("More.")
    open_reader(memory).close()


def test_a_viewer_leaves_the_files_of_a_writer_at_work(memory):
    with open_reader(memory):
        (memory / "text-000004.txt").write_text("The log will list this next.")
        MemoryFolder.open(memory, read_only=True)
        assert (memory / "text-000004.txt").exists()


def fail_at(step, failure, monkeypatch):
    """Calls `failure` before the `step`th call that syncs, renames or removes a file."""
    calls = count()

    def failing(real, *args, **kwargs):
        if next(calls) == step:
            failure(args[0])
        return real(*args, **kwargs)

    for name in ("fsync", "replace", "unlink"):
        monkeypatch.setattr(os, name, partial(failing, getattr(os, name)))


def check_whole(folder):
    """The folder is at the old revision or the new one, goes on from there, and then holds no litter."""
    with open_reader(folder) as reader:
        found = reader.revision
        assert reader.verify([*TEXTS, "The end."]) == found
        assert reader.read("More.").accepted
    assert {file.suffix for file in folder.iterdir()} <= {".txt", ".jsonl", ".safetensors", ".lock"}
    return found


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.slow
def test_a_kill_at_any_moment_leaves_a_whole_revision(memory, tmp_path, monkeypatch):
    def die(file):
        if isinstance(file, int) and stat.S_ISREG(os.fstat(file).st_mode):
            os.ftruncate(file, os.fstat(file).st_size // 2)  # As if in the middle of writing it.
        os.kill(os.getpid(), signal.SIGKILL)

    found = []
    for step in count():
        folder = shutil.copytree(memory, tmp_path / str(step))
        if not (child := os.fork()):
            try:
                reader = open_reader(folder, keep=1)
                fail_at(step, die, monkeypatch)
                reader.read("The end.")
            finally:
                os._exit(0)
        killed = os.waitpid(child, 0)[1]
        for read_only in (False, True):
            copy = shutil.copytree(folder, tmp_path / f"{step}-{read_only}")
            (opened := MemoryFolder.open(copy, read_only=read_only)).close()
            left = {file.name for file in copy.iterdir() if not file.name.endswith((".jsonl", ".lock"))}
            texts = {f"text-{n:06}.txt" for n in range(1, opened.log.revision + 1)}
            assert left == texts | {f"revision-{n:06}.safetensors" for n in opened.log.kept}
        found.append(check_whole(folder))
        if not killed:
            break
    assert found == sorted(found) and found.count(3) > 3 and found.count(4) > 3


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_full_disk_or_an_interrupt_leaves_the_reader_and_its_folder_alike(memory, tmp_path, error):
    def fail(file):
        failed.append(file)
        raise error

    found, failed = set(), []
    for step in range(12):
        folder = shutil.copytree(memory, tmp_path / str(step))
        with open_reader(folder) as reader:
            with pytest.MonkeyPatch.context() as patch, suppress(type(error)):
                fail_at(step, fail, patch)
                reader.read("The end.")
                # Only a draft that cannot be cleared away goes unreported. The next write removes it.
                assert isinstance(error, OSError) and failed[step].endswith(".draft")
            revision, losses = reader.revision, reader.score("Then").losses
        with open_reader(folder) as reader:
            assert torch.equal(reader.score("Then").losses, losses)
        assert check_whole(folder) == revision
        found.add(revision)
    assert found == {3, 4}


def test_a_disk_that_fills_during_a_revision_is_explained_and_the_read_can_be_repeated(memory):
    resource = pytest.importorskip("resource")
    before, limits = run_files(memory), resource.getrlimit(resource.RLIMIT_FSIZE)
    with open_reader(memory) as reader:
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
        try:
            with pytest.raises(OSError, match=r"^cannot write to .*memory .*; free some space") as failure:
                reader.read("The end.")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert failure.value.errno == errno.EFBIG and run_files(memory) == before
        reader.read("The end.")
    assert check_whole(memory) == 4


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
def test_a_new_folder_is_its_owners_alone_until_its_log_is_shared(tmp_path):
    def modes(folder):
        return {file.name: stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()}

    before, folder = os.umask(0o002), tmp_path / "memory"
    try:
        with open_reader(folder, window=128, embedder=bag_of_words) as reader:
            reader.read("One whale")
            reader.chat("Which whale?", name="ada", max_new_tokens=1)
            reader.fork(tmp_path / "fork").close()
            assert {"index.db", "chat-ada.json"} < modes(folder).keys()
            assert {*modes(folder).values(), *modes(tmp_path / "fork").values()} == {0o600}
            assert set(modes(tmp_path).values()) == {0o700}
            (folder / "log.jsonl").chmod(0o640)
            reader.read("Two")
    finally:
        os.umask(before)
    assert modes(folder)["log.jsonl"] == modes(folder)["text-000002.txt"] == 0o640


def test_the_hubs_commit_is_recorded_and_is_still_used_when_main_moves_on(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository, old, new = tmp_path / "models--some--model", "a" * 40, "b" * 40
    (repository / "refs").mkdir(parents=True)

    def publish(commit, seed):
        save_tiny(repository / "snapshots" / commit, seed=seed)
        (repository / "refs" / "main").write_text(commit)

    def recorded(folder, model):
        fw.Reader.open(tmp_path / folder, model, window=16).close()
        about = MemoryFolder.open(tmp_path / folder, read_only=True).log.header["model"]
        assert about["name"] == "some/model"
        return about["commit"]

    publish(old, 0)
    assert recorded("first", "some/model") == old
    publish("0" * 40, 1)
    publish(new, 1)
    assert recorded("second", "some/model") == new
    assert recorded("third", AutoModelForCausalLM.from_pretrained("some/model", revision=old)) == old
    assert recorded("first", None) == recorded("first", "some/model") == old
    shutil.rmtree(repository / "snapshots" / old)
    with pytest.raises(ValueError, match=f"some/model at commit {old}"):
        fw.Reader.open(tmp_path / "first")


def test_a_replay_in_another_dtype_says_so(tmp_path):
    with open_reader(tmp_path, tiny().bfloat16()) as reader:
        reader.read(IDS[:16])
    with (
        open_reader(tmp_path, tiny().bfloat16().float()) as reader,
        pytest.raises(ValueError, match=r"read on cpu in bfloat16 .* replayed on cpu in float32"),
    ):
        reader.verify(IDS[:16])


def flip_last_byte(data):
    return data[:-1] + bytes([data[-1] ^ 1])


@pytest.mark.parametrize("damage", [flip_last_byte, lambda data: data[:-9], lambda data: b"", None])
def test_a_damaged_revision_is_refused_by_name_and_another_can_be_chosen(memory, damage):
    file = memory / "revision-000003.safetensors"
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    with pytest.raises(ValueError, match=r"revision-000003.safetensors is (damaged|missing)"):
        open_reader(memory)
    folder = MemoryFolder.open(memory, read_only=False)
    folder.rollback(2)
    folder.close()
    with open_reader(memory) as reader:
        assert reader.revision == 2


@pytest.mark.parametrize(
    "edit",
    [
        lambda lines: [line.replace("part 2", "part 9") for line in lines],
        lambda lines: [line.replace('"window": 24', '"window": 32') for line in lines],
        lambda lines: lines[:2] + lines[3:],
        lambda lines: [lines[0], lines[2], lines[1], *lines[3:]],
        lambda lines: lines[:-1],
        lambda lines: lines[:1],
        lambda lines: [*lines, lines[-1]],
        lambda lines: ["[]"],
        lambda lines: [],
    ],
)
def test_an_edited_log_is_refused(memory, edit):
    log = memory / "log.jsonl"
    log.write_text("\n".join(edit(log.read_text().splitlines())))
    before = run_files(memory)
    with pytest.raises(ValueError, match=r"log.jsonl was edited or damaged"):
        open_reader(memory)
    assert run_files(memory) == before


def test_a_log_that_an_editor_saved_unchanged_opens(memory):
    log = memory / "log.jsonl"
    log.write_bytes(b"\xef\xbb\xbf" + log.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    with open_reader(memory) as reader:
        assert reader.revision == 3


def test_a_newer_format_is_refused(memory):
    (memory / "log.jsonl").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(ValueError, match=r"newer format.*upgrade"):
        open_reader(memory)


def test_another_model_tokenizer_or_setting_is_refused(memory):
    with pytest.raises(ValueError, match=r"another base model.*weights"):
        open_reader(memory, tiny(seed=1))
    other = byte_tokenizer()
    other.backend_tokenizer.model = type(other.backend_tokenizer.model)({"a": 0, "b": 1}, [])
    with pytest.raises(ValueError, match=r"another base model.*vocabulary"):
        fw.Reader.open(memory, shared(), tokenizer=other)
    with pytest.raises(ValueError, match="made with window 24"):
        open_reader(memory, window=32)
    with pytest.raises(ValueError, match="has no name"):
        fw.Reader.open(memory)
    fw.Reader.open(memory, tiny().double(), tokenizer=TOKENIZER).close()


def test_a_folder_finds_its_model_from_anywhere_and_can_be_told_where_it_moved(tmp_path, monkeypatch):
    monkeypatch.chdir(save_tiny(tmp_path / "model").parent)
    with fw.Reader.open("memory", "model", window=16) as reader:
        monkeypatch.chdir("model")
        reader.read("Hello")
    with fw.Reader.open("../memory") as reader:
        assert reader.revision == 1
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").rename("moved")
    with pytest.raises(ValueError, match="no longer at"):
        fw.Reader.open("memory")
    fw.Reader.open("memory", "moved").close()


def test_a_folder_of_other_files_or_without_its_log_is_left_alone(memory, tmp_path):
    (memory / "log.jsonl").unlink()
    before = run_files(tmp_path)
    for folder, phrase in ((memory, "log.jsonl is missing"), (tmp_path, "holds other files")):
        with pytest.raises(ValueError, match=phrase):
            open_reader(folder)
    assert run_files(tmp_path) == before


def test_keep_stays_with_the_folder_and_a_later_margin_with_its_reader(tmp_path):
    open_reader(tmp_path, probe_margin=50).close()
    with open_reader(tmp_path, keep=2, probe_margin=70) as reader:
        pass
    with open_reader(tmp_path, probe_margin=60) as reader:
        reader.read(IDS[:9])
        (first,) = reader.log()
    with open_reader(tmp_path, probe_margin=None) as reader:
        reader.read(IDS[:9])
        reader.read(IDS[:9])
    assert [entry.probe_margin for entry in reader.log()] == [60, 50, 50] and reader.kept == (0, 2, 3)
    assert reader.log()[0] == first and first.hash in (tmp_path / "log.jsonl").read_text()


def test_a_revision_that_a_writer_drops_is_no_damage_to_a_reader_beside_it(tmp_path):
    with open_reader(tmp_path, keep=1) as writer:
        writer.read(IDS[:9])
        with open_reader(tmp_path, read_only=True) as reader:
            writer.read(IDS[9:20])
            assert reader.verify([IDS[:9]]) == reader.revision == 1
