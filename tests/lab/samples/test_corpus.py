"""From files to tokens: nothing is lost, and the way a file was saved does not matter."""

import json
import shutil
import tracemalloc

import pytest
from helpers import FORMATS, TEXT
from hypothesis import given
from hypothesis import strategies as st

from fastweights.data.documents import FileSplit, Texts
from fastweights.lab.samples import corpus
from fastweights.lab.samples.corpus import TokenFile, Windows, document_positions, write_corpus
from fastweights.lab.samples.tokenizer import byte_tokenizer, train_tokenizer
from fastweights.pretrained.loading import encode

TOKENIZER = byte_tokenizer()
SEPARATOR = 256
LINES = TEXT.splitlines()[:60]
JSON_LINES = "".join(json.dumps({"text": line}, ensure_ascii=False) + "\n" for line in LINES)


def write(folder, files, held_out_share=0.05, **options):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    out = folder / "out"
    out.mkdir(exist_ok=True)
    split = FileSplit.plan(Texts([str(folder)], **options), Texts([]), held_out_share, out)
    write_corpus(split, TOKENIZER, out, as_bytes=True)
    return TokenFile.pair(out, TOKENIZER)


def ids(folder, files, **options):
    return [file.read(0, len(file)).tolist() for file in write(folder, files, **options)]


@pytest.mark.parametrize(
    ("name", "text"), [("a.txt", TEXT * 8), ("a.jsonl", JSON_LINES)], ids=["text", "json"]
)
@pytest.mark.parametrize(
    ("newline", "saved_as", "read_as"),
    [
        ("\n", "utf-8-sig", "utf-8"),
        ("\r\n", "utf-8", "utf-8"),
        ("\r", "utf-8", "utf-8"),
        ("\r\n", "utf-16", "utf-16"),
        ("\r\n", "cp1252", "cp1252"),
    ],
)
def test_marks_line_ends_and_encodings_change_nothing(tmp_path, name, text, newline, saved_as, read_as):
    saved = text.replace("\n", newline).encode(saved_as)
    assert ids(tmp_path, {name: saved}, encoding=read_as) == ids(tmp_path, {name: text.encode()})


def test_blank_lines_in_json_lines_change_nothing(tmp_path):
    spaced = "\n" + JSON_LINES.replace("\n", "\n \t\n\n")
    assert ids(tmp_path, {"a.jsonl": spaced.encode()}) == ids(tmp_path, {"a.jsonl": JSON_LINES.encode()})


@given(text=st.text("aé€😀\n", min_size=200, max_size=300), share=st.floats(0.2, 0.8))
def test_the_split_keeps_every_byte_and_cuts_between_characters(tmp_path_factory, text, share):
    text = "a" + text
    train, held_out = ids(tmp_path_factory.mktemp("split"), {"a.txt": text.encode()}, held_out_share=share)
    assert train[0] == held_out[0] == SEPARATOR
    assert bytes(train[1:]).decode() + bytes(held_out[1:]).decode() == text
    assert 0 <= len(held_out) - 1 - round(share * len(text.encode())) <= 3


def test_a_folder_gives_its_visible_files_in_order_as_documents(tmp_path):
    files = {
        "b.md": b"second",
        "a/z.jsonl": b'{"text": "<|endoftext|>"}',
        ".git/x": b"\0",
        "c.py": b"",
        "d.txt": b"x" * 999,
    }
    train, _ = write(tmp_path, files)
    tokens = train.read(0, 23)
    positions = document_positions(tokens, SEPARATOR)
    assert tokens.tolist() == [SEPARATOR, *b"<|endoftext|>", SEPARATOR, *b"second", SEPARATOR, *b"x"]
    assert positions.tolist() == [*range(14), *range(7), *range(2)]
    assert document_positions(tokens[3:7], SEPARATOR).all(), "a window inside a document does not restart it"
    assert set(ids(tmp_path, {}, glob="*.txt")[0]) == {SEPARATOR, *b"x"}


def test_earlier_runs_in_a_folder_are_not_text(tmp_path):
    shutil.copytree(FORMATS / "v1/finished", tmp_path / "runs/a")
    shutil.copytree(FORMATS / "v1/unfinished", tmp_path / "runs/b")
    train, held_out = ids(tmp_path, {"run.json": b'{"text": "mine"}', "z.txt": b"x" * 999})
    assert train + held_out[1:] == [SEPARATOR, *b"mine", SEPARATOR, *b"x" * 999]


@given(st.text())
def test_the_byte_tokenizer_is_utf8(text):
    assert encode(TOKENIZER, text) == list(text.encode())
    assert TOKENIZER.decode(list(text.encode())) == text


def test_windows_cover_the_text_evenly(tmp_path):
    train, _ = write(tmp_path, {"a.txt": b"".join(bytes([letter]) * 100 for letter in range(65, 85))})
    windows = Windows(train, seed=0)
    counts = [[windows(i, 8)[1] for i in range(190)].count(letter) for letter in range(65, 84)]
    assert min(counts) >= 8 and max(counts) <= 12


def test_memory_does_not_grow_with_the_corpus(tmp_path):
    (tmp_path / "one-long-line.txt").write_bytes(b"word " * 4_000_000)
    tracemalloc.start()
    train, _ = write(tmp_path, {})
    Windows(train, seed=0)(10**8, 512)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(train) == 19_000_001
    assert peak < 3_000_000


@pytest.mark.parametrize("limits", [(2**20, 4096), (200, 4096), (2**20, 7)])
def test_texts_that_are_tokenized_together_get_their_own_ids(limits, tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "_BATCH_CHARACTERS", limits[0])
    monkeypatch.setattr(corpus, "_BATCH_PIECES", limits[1])
    (file := tmp_path / "a.jsonl").write_text(JSON_LINES + '{"text": "a <|endoftext|>"}', "utf-8")
    tokenizer, split = (
        train_tokenizer([TEXT], 280),
        FileSplit.plan(Texts([str(file)]), Texts([]), 0.1, tmp_path / "out"),
    )
    write_corpus(split, tokenizer, tmp_path, as_bytes=False)
    expected = [[], []]
    for is_held_out, (text, starts) in split.pieces():
        expected[is_held_out] += [tokenizer.eos_token_id] * starts + encode(tokenizer, text)
    assert [each.read(0, len(each)).tolist() for each in TokenFile.pair(tmp_path, tokenizer)] == expected
