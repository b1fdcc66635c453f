"""What a release stored must open, whole, in every later one. The files in `formats/` never change."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch
from helpers import MovingAverage, room_for
from safetensors.torch import load_file
from stores import DAY, everything, open_store, texts
from tiny_models import IDS, STORY, TOKENIZER
from transformers import AutoModelForCausalLM

import fastweights as fw
from fastweights.cli import main

V1 = Path(__file__).parent / "formats" / "v1"
VECTORS = "SELECT text, vector FROM contents"
PROMPT = torch.tensor([list(b"The whale saw the whale and swam home.")])


@pytest.mark.parametrize("variant", ["mac", "mag", "mal", "lmm", "window", "full"])
def test_a_saved_model_gives_the_logits_that_it_gave(variant):
    model = AutoModelForCausalLM.from_pretrained(V1 / "models" / variant)
    expected = load_file(V1 / "models" / "logits.safetensors")[variant]
    torch.testing.assert_close(model(PROMPT % 32).logits[0, -3:], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["hope", "hope-nested", "hope-attention"])
def test_a_saved_hope_gives_the_logits_that_it_gave(name):
    model = AutoModelForCausalLM.from_pretrained(V1 / "models" / name)
    expected = load_file(V1 / "models" / "hope-logits.safetensors")[name]
    torch.testing.assert_close(model(PROMPT % 32).logits[0, -3:], expected, rtol=1e-4, atol=1e-4)


def test_a_saved_hybrid_gives_the_logits_that_it_gave():
    models = V1.with_name("v2") / "models"
    model = AutoModelForCausalLM.from_pretrained(models / "hybrid", mixers={"mine": MovingAverage})
    expected = load_file(models / "logits.safetensors")["hybrid"]
    torch.testing.assert_close(model(PROMPT % 32).logits[0, -3:], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["mag-errors", "hope-gated"])
def test_a_model_of_format_3_gives_the_logits_that_it_gave(name):
    models = V1.with_name("v3") / "models"
    model = AutoModelForCausalLM.from_pretrained(models / name)
    expected = load_file(models / "logits.safetensors")[name]
    torch.testing.assert_close(model(PROMPT % 32).logits[0, -3:], expected, rtol=1e-4, atol=1e-4)


def test_a_finished_run_reports_and_generates(tmp_path, capsys):
    run = shutil.copytree(V1 / "finished", tmp_path / "run")
    assert main(["train", "--out", str(run), "--resume"]) == 0
    assert "memory writing      0.916" in capsys.readouterr().out
    assert main(["generate", str(run), "The wh", "--tokens", "4", "--temperature", "0"]) == 0
    assert capsys.readouterr().out == "The whale \n"


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_an_unfinished_run_resumes_to_where_it_would_have_ended(tmp_path, version):
    run = shutil.copytree(V1.with_name(version) / "unfinished", tmp_path / "run")
    assert main(["train", "--out", str(run), "--resume"]) == 0
    resumed, whole = (json.loads((folder / "metrics.json").read_bytes()) for folder in (run, V1 / "finished"))
    assert resumed["bits_per_byte"] == pytest.approx(whole["bits_per_byte"], rel=1e-3)
    assert len(resumed["training_bits_per_byte"]) == len(whole["training_bits_per_byte"])


@pytest.mark.parametrize("given_up", [False, True])
def test_a_stopped_extension_resumes_or_begins_again_from_the_last_step(tmp_path, given_up, capsys):
    run, options = shutil.copytree(V1.with_name("v3") / "extending", tmp_path / "run"), []
    if given_up:
        tokens = (run / f"unfinished-run/{part}.tokens" for part in ("train", "held-out"))
        (text := tmp_path / "whale.txt").write_bytes(b"".join(file.read_bytes()[2::2] for file in tokens))
        shutil.rmtree(run / "unfinished-run")
        options = [str(text), "--steps", "20"]
    assert main(["train", "--out", str(run), "--resume", *options]) == 0
    metrics = json.loads((run / "metrics.json").read_bytes())
    assert metrics["bits_per_byte"] == pytest.approx(4.9097, rel=1e-3)
    assert [step for step, _ in metrics["validation_bits_per_byte"]] == [5, 10, 15, 20]
    assert "Warning" not in capsys.readouterr().err


def test_a_run_from_a_later_release_is_refused(tmp_path, capsys):
    plan = shutil.copytree(V1 / "unfinished", tmp_path / "run") / "run.json"
    plan.write_text(json.dumps({**json.loads(plan.read_bytes()), "format_version": 99}))
    assert main(["train", "--out", str(plan.parent), "--resume"]) == 1
    assert "upgrade fastweights" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "base"), [("whitened", "models/llama"), ("mag", "recall")])
def test_a_memory_folder_goes_on_as_it_would_have(tmp_path, name, base):
    folder = shutil.copytree(V1 / "readers" / name, tmp_path / "memory")
    with fw.Reader.open(folder, V1 / base, tokenizer=TOKENIZER) as reader:
        assert [entry.revision for entry in reader.log()] == [1, 2, 1, 3] and reader.log()[
            0
        ].source == "first"
        expected = load_file(V1 / "readers" / "losses.safetensors")[name]
        torch.testing.assert_close(reader.read(IDS[:30]).losses, expected, rtol=0, atol=0.01)
        reader.rollback(2)


@pytest.mark.parametrize("name", ["v1/readers/llama", "v3/readers/levels", "v3/readers/delta-momentum"])
def test_a_folder_with_several_periods_or_delta_momentum_opens_whole(tmp_path, monkeypatch, name):
    monkeypatch.setattr("fastweights.reader.frozen_model.FrozenModel.continuation", lambda *call: call[2])
    folder = shutil.copytree(V1.parent / name, tmp_path / "memory")
    expected = load_file(V1.parent / "v3" / "readers" / "removed-settings.safetensors")
    with fw.Reader.open(folder, V1 / "models" / "llama", tokenizer=TOKENIZER, periods=[8]) as reader:
        for revision in reader.kept[1:]:
            reader.rollback(revision)
            losses, made = (expected[f"{Path(name).name}.{revision}.{part}"] for part in ("losses", "made"))
            torch.testing.assert_close(reader.score(IDS[:30]).losses, losses, rtol=0, atol=0.01)
            assert reader.generate("The", max_new_tokens=10) == made.tolist()
        reader.rollback(1)
        reader.read(IDS[:60], source="more")
        assert reader.log()[-1].change > 0.01
        assert reader.score(IDS[:30]).loss < reader.score(IDS[:30], memory=False).loss
        assert {name for name in reader._state().learned if name[0].isdigit()} == {"0.change", "1.change"}
        if name.startswith("v3"):
            with pytest.raises(ValueError, match="cannot be replayed any more; its files do match"):
                reader.verify([STORY[:43], IDS[:60]])
        reader.rollback(0)
        assert reader.forget("first") == 1 and reader.kept == (0,)
        reader.read(IDS[:30])
        assert reader.verify(IDS[:30]) == 1


def test_a_folder_with_slots_goes_on_as_it_would_have(tmp_path):
    """This also holds the shipped mixer and gate, and the meaning of each of their inputs, as they are."""
    stored = V1.parent / "v2" / "readers"
    folder, expected = (
        shutil.copytree(stored / "slots", tmp_path / "memory"),
        load_file(stored / "next.safetensors"),
    )
    with fw.Reader.open(folder, V1 / "models" / "llama", tokenizer=TOKENIZER) as reader:
        assert [entry.action for entry in reader.log()] == ["read", "read", "read", "forget"]
        assert [reader._folder.text(read)[:9] for read in reader._folder.log.documents()] == [
            "The whale",
            "Zoë rowed",
        ]
        torch.testing.assert_close(reader.read(IDS[:30]).losses, expected["losses"], rtol=0, atol=0.1)
        worth = reader._state().learned["slots.worth"].sort().values
        torch.testing.assert_close(worth, expected["worth"], rtol=0, atol=0.1)
        assert reader.forget("first") == 1 and reader.kept == (0, 6)


def test_a_memory_folder_of_version_4_goes_on_as_it_would_have(tmp_path):
    stored = V1.with_name("v4") / "readers"
    folder = shutil.copytree(stored / "both", tmp_path / "memory")
    with fw.Reader.open(folder, V1 / "models" / "llama", tokenizer=TOKENIZER, kind="both") as reader:
        expected = load_file(stored / "losses.safetensors")["both"]
        torch.testing.assert_close(reader.read(IDS[:30]).losses, expected, rtol=0, atol=0.1)


def test_a_released_memory_folder_stays_in_its_format(tmp_path):
    folder = shutil.copytree(V1 / "readers" / "llama", tmp_path / "memory")
    with fw.Reader.open(folder, V1 / "models" / "llama", tokenizer=TOKENIZER) as reader:
        hashes = [entry.hash for entry in reader.log()]
        reader.read(IDS[:30], source="another")
        assert [entry.hash for entry in reader.log()[:-1]] == hashes
    log = (folder / "log.jsonl").read_text()
    assert '"format_version": 1' in log and "position" not in log and not list(folder.glob("text-*"))


@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
def test_a_saved_adapter_gives_the_logits_that_it_gave(version):
    folder = V1.with_name(version) / "adapter"
    model = fw.load_memory(AutoModelForCausalLM.from_pretrained(V1 / "models" / "llama"), folder)
    expected = load_file(folder / "logits.safetensors")["logits"]
    torch.testing.assert_close(model(torch.tensor([IDS[:30]])).logits[0, -1], expected, rtol=1e-4, atol=1e-4)


def test_a_model_that_was_saved_with_its_memory_gives_the_logits_that_it_gave():
    model = AutoModelForCausalLM.from_pretrained(V1.with_name("v3") / "with-memory", trust_remote_code=True)
    expected = load_file(V1.with_name("v3") / "adapter" / "logits.safetensors")["logits"]
    torch.testing.assert_close(model(torch.tensor([IDS[:30]])).logits[0, -1], expected, rtol=1e-4, atol=1e-4)


def test_a_stopped_conversion_goes_on_to_where_it_would_have_ended(tmp_path):
    out = shutil.copytree(V1 / "conversion", tmp_path / "out")
    TOKENIZER.save_pretrained(base := shutil.copytree(V1 / "models" / "llama", tmp_path / "base"))
    sizes = dict(window=16, length=40, tokens=40, steps=2, joint_steps=2, dtype="float32")
    report = fw.convert(base, [STORY], out, held_out=[STORY[9:]], progress=False, **sizes)
    assert report.scores["The memory"].perplexity == pytest.approx(323.881, rel=1e-4)


def test_a_stopped_run_with_a_base_resumes_to_where_it_would_have_ended(tmp_path):
    run = shutil.copytree(V1.with_name("v4") / "with-base", tmp_path / "run")
    TOKENIZER.save_pretrained(base := shutil.copytree(V1 / "models" / "llama", tmp_path / "base"))
    assert main(["train", "--out", str(run), "--resume", "--base", str(base)]) == 0
    metrics = json.loads((run / "metrics.json").read_bytes())
    assert metrics["bits_per_byte"] == pytest.approx(7.7784, rel=1e-3)


def stored_vectors(file):
    with closing(sqlite3.connect(file)) as raw:
        return raw.execute("PRAGMA user_version").fetchone()[0], raw.execute(VECTORS).fetchall()


def test_a_first_store_is_read_as_it_is_without_room_and_upgraded_with_its_vectors(tmp_path, clock):
    clock.now += DAY + 1
    version, vectors = stored_vectors(file := shutil.copy(V1 / "store" / "store.db", tmp_path))
    with room_for(0), open_store(file, clock) as store:
        memory = store.tenant("a")
        before = everything(memory)
        assert texts(memory.recall("北京", 1)) == ["北京"] and memory.items(tags="x") == []
    assert version == 1 and stored_vectors(file) == (1, vectors)
    with open_store(file, clock) as store:
        assert everything(store.tenant("a")) == before and stored_vectors(file) == (3, vectors)
        assert store.tenant("a").remember("Gulls", tags="x").stored
        assert texts(store.tenant("a").recall("birds", tags="x")) == ["Gulls"]


def test_a_store_with_labels_and_its_export_hold_what_they_held(tmp_path, clock):
    stored = V1.with_name("v2") / "store"
    with (
        open_store(shutil.copy(stored / "store.db", tmp_path), clock) as store,
        open_store(":memory:", clock) as new,
    ):
        memory, copy = store.tenant("a"), new.tenant("a")
        assert copy.import_file(stored / "export.jsonl") == 3 and everything(copy) == everything(memory)
        (hit,) = memory.recall("shipping rate", tags="code", session="s1", where={"n": {"$gt": 1}})
        assert hit.metadata == {"n": 2, "files": ["ä.py"]} and hit.score > 0.1
        assert texts(memory.history(hit.id)) == ["Call getRate", "Call getShippingRate"]


def test_a_store_and_its_export_hold_what_they_held(tmp_path, clock):
    clock.now += DAY + 1
    file = shutil.copy(V1 / "store" / "store.db", tmp_path)
    with open_store(file, clock) as store, open_store(tmp_path / "new.db", clock) as new:
        memory, copy = store.tenant("a"), new.tenant("a")
        assert copy.import_file(V1 / "store" / "export.jsonl") == 7 and everything(copy) == everything(memory)
        assert store.tenants() == ["a", "b"] and len(memory.log()) == 11
        assert memory.stats()["semantic"]["ttl"] == 99 * DAY and texts(memory.items("quarantined")) == [
            "spam"
        ]
        hits = memory.recall("whales in 北京")
        assert texts(hits) == ["北京", "Is it a whale?", "be kind"] and hits[0].score > 0.3
        assert texts(memory.history(hits[0].id)) == ['Zoë said "hi"\u2028🐋\r\n', "北京"]
        assert memory.remember("Be kind.", "procedural").reason == "repeat"
