"""`Reader.forget`: what leaves the folder, what stays, and `verify` afterwards."""

import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tiny_models import open_reader, open_slots

from fastweights.cli import main
from fastweights.reader.folder import MemoryFolder

# Only "secret" has digits, so any trace of it can be told from the others.
TEXTS = {
    "first": "The whale saw Zoe at the cafe and swam home",
    "secret": "0123456789" * 5 + "97531",
    "last": "A heron stood in the reeds all day, and ate",
}


def read_all(reader, names=TEXTS):
    for name in names:
        reader.read(TEXTS[name], source=name)


def holds_digits(folder):
    revisions = [load_file(file) for file in folder.glob("revision-*")]
    names = ("tokens", "learned.slots.values", "learned.slots.terms")
    in_tensors = any(
        ((x[name] >= 48) & (x[name] <= 57)).any() for x in revisions for name in names if name in x
    )
    return in_tensors or any(b"0123456789" in file.read_bytes() for file in folder.iterdir())


@pytest.mark.parametrize("order", [["first", "secret", "last"], ["first", "last", "secret"], ["secret"]])
def test_a_forgotten_text_leaves_the_folder_and_the_others_stay(tmp_path, order):
    others = [name for name in order if name != "secret"]
    with open_slots(tmp_path / "memory") as reader, open_slots(tmp_path / "never") as never:
        read_all(reader, order)
        read_all(never, others)
        assert holds_digits(tmp_path / "memory") and reader.forget("secret") == 1
        assert not holds_digits(tmp_path / "memory")
        assert reader.kept == (*range(order.index("secret") + 1), len(order) + 1)
        assert (reader.log()[-1].action, reader.log()[-1].source) == ("forget", "secret")
        # The keys come from hidden states, which could hold a trace that no token shows.
        ours, theirs = (each._model.end_document(each._state()).learned for each in (reader, never))
        assert ours.keys() == theirs.keys()
        assert all(
            torch.equal(ours[n], theirs[n]) for n in ours if n not in ("slots.worth", "slots.positions")
        )
        assert reader.forget("secret") == 0 and reader.log()[-2].action == "read"
    with open_slots(tmp_path / "memory") as reader:
        assert reader.verify([TEXTS[name] for name in others]) == len(others)


@pytest.mark.parametrize("seed", range(4))
def test_any_history_verifies_without_the_texts_that_were_forgotten(tmp_path, seed):
    rng, given = random.Random(seed), []
    with open_slots(tmp_path / "memory", slots=40, keep=3, probe="A") as reader:
        for _ in range(12):
            held = [read.source for read in reader._folder.documents() if read.source]
            if held and (draw := rng.random()) < 0.4:
                reader.forget(rng.choice(held)) if draw < 0.3 else reader.rollback(rng.choice(reader.kept))
            else:
                given.append("".join(rng.choices("abc d.", k=rng.choice([5, 12, 24, 31]))))
                reader.read(given[-1], source=rng.choice(["a", "b", None]))
        assert reader.verify(given) == len(reader._folder.documents())
        with reader.fork(tmp_path / "fork") as fork:
            assert fork.verify(given) == len(list((tmp_path / "fork").glob("text-*")))


def test_verify_finds_a_slot_that_was_altered_in_a_forget(tmp_path):
    with open_slots(tmp_path) as reader:
        read_all(reader)
        reader.forget("secret")
        tensors = reader._state().tensors()
        tensors["learned.slots.values"] = tensors["learned.slots.values"].roll(1)
        reader._folder.record_forget("nothing", tensors)
        with pytest.raises(ValueError, match="revision 5 differs from a replay"):
            reader.verify(TEXTS.values())


@pytest.mark.parametrize("options", [{}, dict(slots=50), dict(model="mag")])
def test_learned_weights_forget_only_after_a_rollback(tmp_path, options):
    with open_reader(tmp_path, **options) as reader:
        read_all(reader)
        with pytest.raises(ValueError, match="cannot unlearn one text; roll back to revision 1,"):
            reader.forget("secret")
        assert reader.kept == (0, 1, 2, 3)
        reader.rollback(1)
        assert reader.forget("secret") == 1 and reader.kept == (0, 1) and not holds_digits(tmp_path)
        assert reader.verify(TEXTS["first"]) == 1


def test_a_forget_that_was_cut_short_is_finished_by_the_next_writer(tmp_path, monkeypatch):
    def refuse(file, **options):
        raise PermissionError

    with open_slots(tmp_path) as reader:
        read_all(reader)
        with monkeypatch.context() as patch, pytest.raises(PermissionError):
            patch.setattr(MemoryFolder, "remove_unkept", refuse)
            reader.forget("secret")
    assert holds_digits(tmp_path)
    open_slots(tmp_path).close()
    assert not holds_digits(tmp_path)


def test_without_passages_no_text_file_is_kept_and_none_of_the_users_is_removed(tmp_path):
    with open_slots(tmp_path, passages=False) as reader:
        (tmp_path / "text-000009.txt").write_text("mine")
        read_all(reader)
    assert [file.name for file in tmp_path.glob("text-*")] == ["text-000009.txt"]


def test_a_damaged_text_is_reported(tmp_path):
    with open_slots(tmp_path) as reader:
        read_all(reader)
        (tmp_path / "text-000001.txt").write_text("The shark")
        with pytest.raises(ValueError, match=r"text-000001.txt is damaged"):
            reader.verify(TEXTS.values())


def test_the_command_needs_no_model_and_forgets_all_or_none(tmp_path, refused, capsys):
    with open_slots(tmp_path / "memory") as reader:
        read_all(reader)
    refused(["forget", "first", "secrets", "--memory", "memory"], "did you mean 'secret'?")
    assert main(["forget", "./secret", "--memory", "memory"]) == 0
    assert capsys.readouterr().out == "secret: forgotten; revision 4\n" and not holds_digits(Path("memory"))
