"""Tasks, the curriculum, carried state, streamed datasets and recipes in `fastweights train`."""

import json
import shutil
from itertools import islice
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from helpers import BABI, ROOT, SMALL_RUN, TEXT, read_json, write_babi
from safetensors.torch import load_file

from fastweights.cli import main
from fastweights.lab.samples.haystack import Role
from fastweights.lab.training.checkpoints import Checkpoints
from fastweights.lab.training.folder import RunFolder
from fastweights.lab.training.loop import Loop
from fastweights.lab.training.prepared import Prepared, prepare
from fastweights.lab.training.processes import Processes
from fastweights.lab.training.settings import TrainingSettings
from fastweights.models.presets import _count_parameters, preset

SIZES = dict(hidden_size=16, num_hidden_layers=1, chunk_size=8, intermediate_size=16)
RECIPES = ROOT / "recipes"
DOCUMENTS = [f"Document {number} tells of the whale." for number in range(120)]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    Path("book.txt").write_text(TEXT, "utf-8")
    Path("dataset").mkdir()
    for shard in range(2):
        lines = (json.dumps({"text": text}) for text in DOCUMENTS[60 * shard : 60 * (shard + 1)])
        Path(f"dataset/train-{shard}.jsonl").write_text("\n".join(lines))


def prepared(**options):
    settings, folder = TrainingSettings(changes=SIZES, **options), RunFolder(Path("run"))
    with folder.claim():
        prepare(settings, settings.split_texts(folder.path) if settings.texts else None, folder)
    return folder


def test_carried_batches_give_the_loss_of_one_pass_and_cut_its_gradient():
    folder = prepared(texts=["book.txt"], length=20, carry=3, accumulate=3)
    ids = torch.cat([batch.ids for batch in islice(Loop(Prepared(folder, Processes()), 0).batches, 3)], 1)
    loop = Loop(Prepared(folder, Processes()), 0)
    loss, weight = loop.accumulate_gradients()[0]
    assert loop.cache is None and bytes(ids[1].tolist()) in TEXT.encode()
    assert loss / weight == pytest.approx(loop.model(ids, labels=ids).loss.item(), rel=1e-5)

    cache, total = None, 0
    for start in range(0, 60, 20):
        output, targets = loop.model(ids[:, start : start + 20], cache=cache), ids[:, start + 1 : start + 21]
        total += F.cross_entropy(output.logits[:, : targets.shape[1]].mT, targets, reduction="sum")
        cache = output.cache.detach()
    parameters = list(loop.model.parameters())
    expected = torch.autograd.grad(total / ids[:, 1:].numel(), parameters)
    torch.testing.assert_close([p.grad for p in parameters], list(expected))


def test_the_curriculum_and_the_tasks_take_their_turns():
    folder = prepared(
        texts=["book.txt"], tasks=["text", "number"], steps=12, curriculum=[64, 80], length=96, carry=2
    )
    batches = list(islice(Loop(Prepared(folder, Processes()), 0).batches, 12))
    assert [batch.ids.shape[1] for batch in batches] == [64] * 4 + [80] * 4 + [96] * 4
    assert sum(batch.ids.numel() for batch in batches) == folder.read_plan().settings.training_tokens
    first, second = batches[:2]
    assert (first.roles == Role.TEXT).all(1).tolist() == [True, False, True, False]
    assert torch.equal(first.targets[:, -1], second.ids[:, 0])
    # A recall sample is scored on its answer alone, which is in its last batch.
    assert not first.weights[1].any() and second.weights[1].nonzero().flatten().tolist() == [*range(55, 63)]


@pytest.mark.parametrize(
    "options",
    [
        "book.txt --task text --task qa1 --babi babi --curriculum 28 --carry 3 --accumulate 2",
        "--dataset dataset --carry 2 --length 80",
        "--dataset long --held-out book.txt --carry 2",  # One document outlasts several checkpoints.
    ],
)
@pytest.mark.slow
def test_a_stopped_run_resumes_bit_for_bit(options, monkeypatch, capsys):
    write_babi(Path("babi"))
    Path("long").mkdir()
    Path("long/train.jsonl").write_text("\n".join(json.dumps({"text": text * 50}) for text in DOCUMENTS[:4]))
    command = ["train", *SMALL_RUN, *options.split(), "--steps", "21", "--save-every", "5", "--out"]
    assert main([*command, "whole"]) == 0
    save = Checkpoints.save

    def save_and_stop(*arguments, **named):
        save(*arguments, **named)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "save", save_and_stop)
        assert main([*command, "stopped"]) == 130
        assert [path.name for path in Path("stopped/unfinished-run").glob("check*")] == ["checkpoint-6"]
        assert main(["train", "--out", "stopped", "--resume"]) == 130
    shutil.rmtree("babi")
    assert main(["train", "--out", "stopped", "--resume"]) == 0
    weights = (load_file(f"{run}/model.safetensors") for run in ("stopped", "whole"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert read_json(Path("stopped/metrics.json")) == read_json(Path("whole/metrics.json"))
    assert ("Exact answers to qa1" in capsys.readouterr().out) == ("qa1" in options)


def test_a_length_that_no_held_out_question_fits_is_refused_before_training(refused):
    write_babi(Path("babi"), BABI + 20 * "3 Cy ran to the shed.\n" + "4 Where is Cy?\tshed")
    command = "train book.txt --out new --task qa1 --babi babi --length 200"
    refused(command.split(), "200 tokens is too short for qa1")


@pytest.mark.parametrize("count", [1, 2, 3])
def test_processes_share_a_dataset_out_and_never_train_on_what_is_held_out(count):
    folder, shares = prepared(dataset="dataset", length=32), []
    for rank in range(count):
        processes = Processes()
        processes.rank, processes.count = rank, count
        ids = Loop(Prepared(folder, processes), 0).dataset(0, 9000)
        shares.append(set(bytes(ids.remainder(256).tolist()).decode().split("\0")[1:-1]))
    assert sum(map(len, shares)) == 114
    assert set.union(*shares) == set(DOCUMENTS) - set(DOCUMENTS[19::20])


@pytest.fixture
def chosen(monkeypatch):
    """The settings that a command line asks for."""

    def settings(*arguments):
        monkeypatch.setattr("fastweights.lab.training.run.train", train := Mock(return_value=None))
        assert main(["train", "--out", "new", *map(str, arguments)]) == 0
        return TrainingSettings(**train.call_args.args[1])

    return settings


@pytest.mark.parametrize("saved", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_a_recipe_is_its_options_typed_and_yields_to_those_that_are(chosen, saved):
    recipe = 'steps = 7\nbatch_size = 2\ntask = "uuid"\ncurriculum = [200, 300]\n'
    recipe += "[set]\nmemory_decay = false\nchunk_size = 4"
    Path("a.toml").write_bytes(saved(recipe))
    typed = "--batch-size 2 --task uuid --curriculum 200,300 "
    typed += "--set memory_decay=false --set chunk_size=4 --steps 7"
    assert chosen("--recipe", "a.toml") == chosen(*typed.split())
    changed = ["--steps", "9", "--set", "chunk_size=8"]
    assert chosen(*changed, "--recipe", "a.toml") == chosen(*typed.split(), *changed)


def test_the_manuals_recipe(chosen):
    manual = (ROOT / "docs/training.md").read_text("utf-8")
    Path("a.toml").write_text(manual.split("```toml")[1].split("```")[0])
    typed = "--preset small --batch-size 16 --task text --task passkey-text --set convolution_size=10"
    assert chosen("--recipe", "a.toml") == chosen(*typed.split())


@pytest.mark.parametrize(("name", "billions"), [("170m", 15), ("340m", 15), ("400m", 15), ("760m", 30)])
def test_the_recipes_have_the_papers_sizes_and_budgets(chosen, name, billions):
    settings = chosen("--recipe", RECIPES / f"{name}.toml")
    assert _count_parameters(preset(settings.preset)) == pytest.approx(int(name[:-1]) * 1e6, rel=0.05)
    assert settings.batch_size * settings.accumulate * settings.length == 2**19
    assert settings.training_tokens == pytest.approx(billions * 1e9, rel=1e-3)


def test_a_recipe_runs_on_other_data_at_another_size():
    small = "book.txt --tokenizer bytes --preset tiny --batch-size 2"
    assert (
        main(["train", "--recipe", str(RECIPES / "760m.toml"), "--out", "new", *small.split(), *SMALL_RUN])
        == 0
    )
    assert read_json(Path("new/metrics.json"))["training_tokens"] == 3 * 2 * 8 * 32
