"""`fastweights read`, `generate --memory` and `revisions`."""

import json
import os
from pathlib import Path

import pytest
from tiny_models import STORY, memory_hash, save_tiny

import fastweights as fw
from fastweights.cli import main
from fastweights.reader.folder import MemoryFolder

LINES = "The whale saw Zoë\nat the café.\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(save_tiny(tmp_path_factory.mktemp("model")))


@pytest.fixture
def read(model, tmp_path, monkeypatch):
    """The start of a command that makes the folder `memory`."""
    monkeypatch.chdir(tmp_path)
    for name, text in (("a.txt", STORY[:50]), ("b.txt", LINES), ("probe.txt", STORY[:20])):
        Path(name).write_bytes(text.encode())
    options = "--memory memory --window 24 --kind mlps --periods 8 --probe probe.txt --no-plot"
    return ["read", "--model", model, *options.split()]


@pytest.fixture
def run(capsys):
    def output(*arguments):
        assert main(list(arguments)) == 0
        return capsys.readouterr().out

    return output


def test_read_look_roll_back_fork_and_verify(read, run):
    out = run(*read, "a.txt", "b.txt", "--plot")
    assert os.name != "posix" or not Path("memory/loss.png").stat().st_mode & 0o077
    assert "a.txt: 52 tokens" in out and "without memory); revision 2" in out
    assert Path("memory/loss.png").read_bytes().startswith(b"\x89PNG")
    assert "replayed: 2" in run("revisions", "verify", "b.txt", "a.txt", "--memory", "memory")
    assert "fork is at revision 2" in run("revisions", "fork", "fork", "--memory", "memory")
    assert "at revision 1" in run("revisions", "rollback", "1", "--memory", "memory")
    assert "revision 3" in run("read", "b.txt", "--memory", "memory", "--no-plot")
    *rows, summary, limits, last = run("revisions", "log", "--memory", "memory").splitlines()[1:]
    assert [row.split()[1] for row in rows] == ["read", "read", "rollback", "read"]
    assert "1 > 3" in rows[3] and "b.txt" in rows[3] and summary.startswith("Current revision: 3")
    records = list(map(json.loads, run("revisions", "log", "--memory", "memory", "--json").splitlines()))
    assert records[2]["memory_hash"] == records[4]["memory_hash"] and all("hash" in r for r in records)
    assert limits.endswith("8. Probe margin: 0.1.") and last.endswith(records[4]["hash"])
    assert "match their hashes" in run("revisions", "verify", "--memory", "fork")


def test_generate_prints_what_the_reader_does_even_beside_a_writer(read, run):
    Path("a.txt").write_text("abcde" * 40)
    run(*read, "a.txt", "--rate", "0.05", "--probe-margin", "inf")
    generate = ["generate", "--memory", "memory", "--tokens", "5", "--temperature", "0"]
    with fw.Reader.open("memory") as reader:
        assert run(*generate, "abc") == "abc" + reader.generate("abc", max_new_tokens=5) + "\n"
        assert run(*generate) == reader.generate(max_new_tokens=5) + "\n"


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("windows.txt", b"\xef\xbb\xbf" + LINES.replace("\n", "\r\n").encode(), []),
        ("wide.txt", LINES.encode("utf-16"), ["--encoding", "utf-16"]),
        ("lines.jsonl", json.dumps({"body": LINES}).encode(), ["--text-key", "body"]),
    ],
)
def test_a_file_gives_the_memory_of_its_text(read, run, model, name, content, options):
    Path(name).write_bytes(content)
    Path("probe.txt").write_text("Hello", options[1] if "--encoding" in options else "utf-8")
    run(*read, name, *options, "--probe-margin", "inf")
    with fw.Reader.open("memory") as reader, reader.fork("clean", 0) as clean:
        clean.read(LINES)
        assert memory_hash(clean) == memory_hash(reader) and reader.verify(LINES) == 1


def test_a_memory_inside_the_folder_is_not_read_and_odd_names_stay_in_their_row(read, run):
    Path("b.txt").rename("[red]\x1b\nb.txt")
    run(*read, ".", "--probe-margin", "inf")
    run("revisions", "fork", "fork", "--memory", "memory")
    assert "\x1b" not in run(*read, ".") + run(*read, ".", "--again")
    table = run("revisions", "log", "--memory", "memory")
    assert len(table.splitlines()) == 10 and "\x1b" not in table and "[red]" in table


def test_a_folders_odd_name_stays_text(read, run, refused):
    odd = "[red]\x1b\nmemory"
    refused(["revisions", "log", "--memory", odd], r"[red]\x1b\nmemory holds no")
    out = run(*read, "a.txt", "--memory", odd, "--plot") + run("revisions", "rollback", "0", "--memory", odd)
    out += run("revisions", "fork", odd + "2", "--memory", odd)
    assert "\x1b" not in out and len(out.splitlines()) == 4
    refused(["revisions", "rollback", "7", "--memory", odd], r"\x1b")


def test_reading_again_after_an_interruption_learns_each_file_once(read, run, monkeypatch):
    Path("books").mkdir()
    for name, text in (("1.txt", STORY[:30]), ("2.txt", LINES), ("3.txt", STORY[:30])):
        Path("books", name).write_text(text, "utf-8")
    read = [*read, "--probe-margin", "inf"]
    run(*read, "books", "--memory", "whole")
    real = fw.Reader.read

    def interrupted(reader, *args, **kwargs):
        if reader.revision == 2:
            raise KeyboardInterrupt
        return real(reader, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(fw.Reader, "read", interrupted)
        assert main([*read, "books"]) != 0
    Path("books").rename("moved")
    assert run(*read, "moved").count("skipped") == 2
    assert run(*read, "moved", "--plot").count("skipped") == 3
    with fw.Reader.open("memory") as resumed, fw.Reader.open("whole") as whole:
        assert resumed.revision == 3 and memory_hash(resumed) == memory_hash(whole)
    assert "revision 4" in run(*read, "moved/2.txt", "--again")
    # A file that was taken back, or has changed, is not finished.
    run("revisions", "rollback", "1", "--memory", "memory")
    assert "revision 5" in run(*read, "moved/2.txt")
    Path("moved/2.txt").write_text(LINES + "More.", "utf-8")
    assert "revision 6" in run(*read, "moved/2.txt")


@pytest.mark.parametrize("kind", ["slots", "mlps"])
def test_the_memory_follows_edited_files_however_they_are_named(read, run, tmp_path, monkeypatch, kind):
    memory = tmp_path / "memory"
    run(*read, "a.txt", "b.txt", "--kind", kind, "--probe-margin", "inf")

    def after(*files, **edits):
        for name, text in edits.items():
            Path(f"{name}.txt").write_text(text, "utf-8")
        run("read", *files, "--memory", str(memory), "--no-plot")
        folder = MemoryFolder.open(memory, read_only=True)
        return sorted((read.source, folder.text(read)) for read in folder.log.documents())

    assert after(str(tmp_path / "a.txt"), a="New") == [("a.txt", "New"), ("b.txt", LINES)]
    assert after("a.txt", "b.txt", a=LINES, b="New") == [("a.txt", LINES), ("b.txt", "New")]
    assert after(".", "--glob", "[ab].txt", b="Newer") == [("a.txt", LINES), ("b.txt", "Newer")]
    Path("other").mkdir()
    monkeypatch.chdir("other")
    for text in ("Another file of that name", "Its second version"):
        assert after("a.txt", a=text)[:-1] == [(str(Path("a.txt").resolve()), text), ("a.txt", LINES)]
    assert after("../a.txt", **{"../a": "Last"})[1:-1] == [("a.txt", "Last")]


@pytest.mark.parametrize("family", ["llama", "mag"])
def test_a_memory_goes_on_in_the_dtype_that_it_was_given(run, refused, family):
    for name, text in (("a.txt", STORY[:30]), ("b.txt", LINES)):
        Path(name).write_text(text, "utf-8")
    read = ["read", "--memory", "memory", "--no-plot", "--probe-margin", "inf", "--periods", "8"]
    first = [*read, "a.txt", "--model", str(save_tiny(Path("model"), family))]
    refused([*first, "--device", "tpu"], "--device", "cpu")
    run(*first, "--device", "cpu", "--dtype", "bfloat16")
    run(*read, "b.txt")
    with fw.Reader.open("memory") as reader:
        assert [(entry.device, entry.dtype) for entry in reader.log()] == [("cpu", "bfloat16")] * 2
    verify = ["revisions", "verify", "--memory", "memory"]
    assert "replayed: 2" in run(*verify, "a.txt", "b.txt")
    refused([*verify, "a.txt", "b.txt", "--dtype", "float32"], "the dtype that it was made in")
    refused([*verify, "a.txt", "b.txt", "--device", "tpu"], "--device")
    refused([*verify, "--device", "cpu"], "for a replay")


def test_generate_on_a_chosen_backend_takes_the_folders_dtype(run, refused):
    Path("a.txt").write_text(STORY[:30], "utf-8")
    model = str(save_tiny(Path("model"), "mag"))
    options = "--memory memory --no-plot --probe-margin inf --periods 8 --device cpu --dtype bfloat16"
    run("read", "a.txt", "--model", model, *options.split())
    generate = ["generate", "The", "--memory", "memory", "--tokens", "3", "--temperature", "0"]
    generate += ["--device", "cpu", "--backend", "chunked"]
    assert run(*generate) == run(*generate, "--model", model) == run(*generate, "--dtype", "bfloat16")
    refused([*generate, "--dtype", "float32"], "the dtype that it was made in")


def test_a_text_shorter_than_a_chunk_and_a_model_that_moved_are_explained(read, run, refused):
    Path("short.txt").write_text("Hi")
    assert "when later text fills" in run(*read, "short.txt", "--model", str(save_tiny(Path("old"))))
    Path("old").rename("new")
    refused(["read", "a.txt", "--memory", "memory"], "no longer at")


def test_a_rejected_file_fails_the_command_and_the_rest_are_read(read, capsys):
    Path("junk.txt").write_text("0123456789" * 30)
    assert main([*read, "junk.txt", "probe.txt", "--rate", "0.5", "--probe-margin", "0", "--plot"]) == 1
    out, err = capsys.readouterr()
    assert "rejected: the probe" in out and "revision 1" in out and "rejected 1 of 2 files" in err


def test_bad_input_gets_one_line_and_changes_nothing(read, run, refused, capsys):
    Path("latin.txt").write_bytes(LINES.encode("cp1252"))
    Path("empty.txt").touch()
    refused([*read, "a.txt", "latin.txt"], "latin.txt is not UTF-8")
    refused([*read, "empty.txt"], "is empty")
    refused([*read, "a.txt", "--periods", "8,12"], "periods")
    refused([*read, "a.txt", "--rate", "nan"], "rate")
    refused([*read, "a.txt", "--model", "./absent"], "cannot load")
    refused([*read, "a.txt", "--probe", "absent.txt"], "absent.txt")
    refused(["revisions", "log", "--memory", "memory"], "holds no memory")
    refused(["generate", "--memory", "memory", "Hello"], "holds no memory")
    run(*read, "a.txt")
    refused([*read, "a.txt", "--window", "32"], "made with window 24")
    refused(["generate", "--memory", "memory", "two", "words"], "in quotes")
    refused(["generate", "run", "Hello", "--memory", "mine.py:memory"], "with --model-memory")
    refused(["revisions", "rollback", "7", "--memory", "memory"], "does not exist", "0, 1")
    refused(["revisions", "fork", ".", "--memory", "memory"], "other files")
    refused(["revisions", "verify", "b.txt", "--memory", "memory"], "revision 1 read 'a.txt'")
    with fw.Reader.open("memory"):
        capsys.readouterr()
        refused([*read, "a.txt"], "in use")
        refused(["revisions", "rollback", "0", "--memory", "memory"], "in use")
    Path("memory/revision-000001.safetensors").write_bytes(b"")
    refused(["revisions", "verify", "--memory", "memory"], "revision-000001.safetensors is damaged")


@pytest.mark.parametrize(
    ("flags", "kind", "slots", "texts"),
    [
        ("", "slots", 65536, 1),
        ("--slots 30 --no-passages", "slots", 30, 0),
        ("--rate 0.01", "both", 65536, 1),
        ("--rate 0.01 --kind mlps", "mlps", 0, 1),
        ("--rate 0.01 --slots 30", "both", 30, 1),
        ("--kind both", "both", 65536, 1),
    ],
)
def test_the_flags_choose_the_memory(read, model, run, flags, kind, slots, texts):
    run(
        "read",
        "a.txt",
        "--model",
        model,
        *f"--memory memory --window 24 --probe probe.txt --no-plot {flags}".split(),
    )
    with fw.Reader.open("memory") as reader:
        assert (reader._model.settings.kind, reader._model.settings.slots) == (kind, slots)
    assert len(list(Path("memory").glob("text-*"))) == texts


def test_html_that_was_learned_with_its_markup_is_still_skipped_and_verified(read, run):
    """The first release read such a file as plain text."""
    Path("page.html").write_text(page := "<p>The whale saw the café.</p>", "utf-8")
    run(*read, "a.txt")
    with fw.Reader.open("memory") as reader:
        reader.read(page, source="page.html")
    assert "skipped" in run(*read, "page.html")
    assert "replayed: 2" in run("revisions", "verify", "a.txt", "page.html", "--memory", "memory")
