"""`Reader.forget`: what leaves the folder, what stays, and `verify` afterwards."""

import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tiny_models import open_reader, open_slots

from fastweights.cli import main
from fastweights.pretrained.identity import tensors_digest
from fastweights.reader import RejectedRead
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


def held(reader):
    return [reader._folder.text(read) for read in reader._folder.log.documents()]


def has_digits(tensors):
    names = tensors.keys() & {"tokens", "learned.slots.values", "learned.slots.terms"}
    return any(((tensors[name] >= 48) & (tensors[name] <= 57)).any() for name in names)


def holds_digits(folder):
    in_tensors = any(has_digits(load_file(file)) for file in folder.glob("revision-*"))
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
            names = [read.source for read in reader._folder.log.documents()]
            if names and (draw := rng.random()) < 0.4:
                reader.forget(rng.choice(names)) if draw < 0.3 else reader.rollback(rng.choice(reader.kept))
            else:
                given.append("".join(rng.choices("abc d.", k=rng.choice([5, 12, 24, 31]))))
                source = rng.choice(["a", "b", None])
                reader.read(given[-1], source=source, replace=bool(source) and rng.random() < 0.5)
        assert reader.verify(given) == len(reader._folder.log.documents())
        with reader.fork(tmp_path / "fork") as fork:
            assert fork.verify(given) == len(list((tmp_path / "fork").glob("text-*")))


def test_verify_finds_a_slot_that_was_altered_in_a_forget(tmp_path):
    with open_slots(tmp_path) as reader:
        read_all(reader)
        reader.forget("secret")
        tensors = reader._state().tensors()
        tensors["learned.slots.values"] = tensors["learned.slots.values"].roll(1)
        log = reader._folder.log.then("forget", source="nothing", memory_hash=tensors_digest(tensors))
        reader._folder.commit(log, tensors)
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


@pytest.mark.parametrize("by", ["text", "ids", "None", "command"])
def test_a_text_without_a_source_can_be_forgotten(tmp_path, by):
    secret = list(TEXTS["secret"].encode()) if by == "ids" else TEXTS["secret"]
    with open_slots(tmp_path) as reader:
        read_all(reader, ["first"])
        reader.read(secret)
        reader.read(TEXTS["last"])  # It goes on from the secret, so its slots hold some of that.
        if by != "command":
            assert reader.forget(None if by == "None" else secret) == (2 if by == "None" else 1)
            assert reader.forget(secret) == 0
    assert by != "command" or main(["forget", "(unnamed)", "--memory", str(tmp_path)]) == 0
    stay = [TEXTS["first"], TEXTS["last"]][: 2 if by in ("text", "ids") else 1]
    with open_slots(tmp_path) as reader:
        assert not holds_digits(tmp_path) and held(reader) == stay and reader.verify(stay) == len(stay)


def test_without_copies_one_unnamed_text_is_not_parted_from_the_others(tmp_path):
    with open_slots(tmp_path, passages=False) as reader:
        for text in TEXTS.values():
            reader.read(text)
        with pytest.raises(ValueError, match=r"no exact copy; .* forget\(None\)"):
            reader.forget(TEXTS["secret"])
        assert reader.revision == 3 and reader.forget(None) == 3 and not holds_digits(tmp_path)


@pytest.mark.parametrize("options", [dict(periods=None), {}, dict(slots=50, keep=2), dict(model="mag")])
@pytest.mark.parametrize("order", [["first", "secret", "last"], ["first", "last", "secret"]])
def test_a_new_version_replaces_the_old_one_in_any_memory(tmp_path, options, order):
    final = [TEXTS["first"], TEXTS["last"], "No code is needed any more"]
    with open_reader(tmp_path, **options) as reader:
        read_all(reader, order)
        reader.read(final[2], source="secret", replace=True)
        assert held(reader) == final and reader.verify(final) == 3
        assert not has_digits(reader._state().tensors())
        reader.rollback(3)
        assert held(reader) == [TEXTS[name] for name in order]


def test_a_whole_file_replaces_its_earlier_text_and_a_part_of_one_does_not(tmp_path):
    file = tmp_path / "notes.txt"
    with open_slots(tmp_path / "memory") as reader:
        file.write_text("One. Two.")
        for part in ("One.", " Two."):
            reader.read(part, source=file)
        assert held(reader) == ["One.", " Two."]
        file.write_text("One. Three.")
        reader.read("One. Three.", source=str(file))
        assert held(reader) == ["One. Three."]
        file.write_text("Four.")
        reader.read("Four.", source=file, replace=False)
        assert held(reader) == ["One. Three.", "Four."]
        with pytest.raises(ValueError, match="give source="):
            reader.read("Five.", replace=True)


def test_a_file_keeps_its_source_however_its_path_is_spelled(tmp_path, monkeypatch):
    def read(text, path):
        Path(path).write_text(text)
        reader.read(text, source=path)

    monkeypatch.chdir(tmp_path)
    Path("sub").mkdir()
    with open_slots(tmp_path / "memory") as reader:
        read("One.", "notes.txt")
        read("Two.", tmp_path / "notes.txt")
        monkeypatch.chdir("sub")
        read("Another file.", "notes.txt")
        read("Three.", "../notes.txt")
        read("Another, edited.", "./notes.txt")
        read("Four.", "../notes.txt")
        assert held(reader) == ["Another, edited.", "Four."] and reader.log()[-1].source == "notes.txt"
        reader.forget("../notes.txt")
        assert held(reader) == ["Another, edited."]


def test_a_new_version_that_is_rejected_leaves_the_old_one(tmp_path):
    with open_slots(tmp_path) as reader:
        read_all(reader)
        head = reader._model.memory._inner.model.lm_head
        with head.register_forward_hook(lambda *call: call[2] * torch.nan), pytest.raises(RejectedRead):
            reader.read("Another text", source="last", replace=True)
        assert held(reader) == list(TEXTS.values()) and reader.verify(TEXTS.values()) == 3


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
