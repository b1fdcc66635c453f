"""`fastweights convert` and `fw.convert`."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tiny_models import IDS, TOKENIZER, save_tiny, tiny

import fastweights as fw
from fastweights.cli import main
from fastweights.pretrained.adapter.attach import head_settings
from fastweights.pretrained.adapter.attention import HeadBranch, slide
from fastweights.pretrained.adapter.file import StoredMemory
from fastweights.pretrained.conversion import fitting, report, run
from fastweights.pretrained.conversion.blocks import Blocks
from fastweights.pretrained.conversion.choosing import choose_sizes, measure_needs
from fastweights.pretrained.conversion.samples import draw_samples
from fastweights.pretrained.conversion.settings import ConversionSettings

FILE = "memory_adapter.safetensors"
SMALL = dict(window=8, length=48, tokens=300, steps=3, joint_steps=2, dtype="float32")
OPTIONS = [x for name, value in SMALL.items() for x in (f"--{name.replace('_', '-')}", str(value))]


def text(seed, length=1500):
    """Each stretch has letters of its own, so what left the window says something of what comes."""
    generator = torch.Generator().manual_seed(seed)
    letters = torch.randint(97, 123, (length // 250, 4), generator=generator)
    return bytes(
        letters.gather(1, torch.randint(4, (len(letters), 250), generator=generator)).flatten()
    ).decode()


TEXTS = [text(seed) for seed in range(10)]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tiny("base")
    Path("texts").mkdir()
    for number, each in enumerate(TEXTS):
        Path(f"texts/{number}.txt").write_text(each)
    Path("texts/short.txt").write_text("Too short.")


def divergence(model, base, ids):
    with torch.no_grad():
        ours, theirs = (each(ids).logits[0, 8:].log_softmax(1) for each in (model, base))
    return (theirs.exp() * (theirs - ours)).sum(1).mean().item()


@pytest.mark.parametrize("family", ["llama", "qwen3", "mistral", "gemma3_text", "gemma3"])
def test_blocks_one_at_a_time_equal_the_model(family):
    base, ids = tiny(family), torch.tensor(IDS[:40])
    blocks, windowed = Blocks(base, 40, torch.device("cpu")), tiny(family)
    slide(windowed, 8)
    full, near = (blocks.run_from(0, blocks.embed(ids), window, {}) for window in (40, 8))
    torch.testing.assert_close(
        base.get_decoder().norm(full), base.base_model(ids[None])[0], rtol=0, atol=1e-4
    )
    assert blocks.pull_toward(near, full, 8) == pytest.approx(divergence(windowed, base, ids[None]), rel=1e-3)
    assert all(p.requires_grad for p in base.parameters())


def test_a_head_that_nothing_listens_to_gets_no_memory_and_the_best_gets_the_largest():
    base = tiny()
    base.model.layers[1].self_attn.o_proj.weight.data[:, :16] = 0
    worth = measure_needs(Blocks(base, 40, torch.device("cpu")), torch.tensor(IDS[:40]), 8).worth
    assert worth[1, 0] == 0 and worth.count_nonzero() == 5
    sizes, _ = choose_sizes(worth, 1000, (2, 2, 16), may_grow=False, keeps_pairs=False)
    assert sizes == {0: [16, 16], 1: [0, 16], 2: [16, 16]}
    worth = torch.tensor([[0.001, -1.0], [0.1, 0.01]])
    assert choose_sizes(worth, 80, (2, 2, 16), True, keeps_pairs=False) == ({0: [0, 256], 1: [64, 0]}, {})
    assert choose_sizes(worth, 80, (2, 2, 16), True, True) == ({0: [0, 64], 1: [64, 0]}, {0: [0, 320]})


def test_the_gate_learns_which_pairs_the_worthy_head_attends_to():
    branch = HeadBranch(0, head_settings((2, 1, 4), {0: []}, 8, {}) | dict(capacities=[[5]], reach=9))
    lessons, pairs = fitting.Lessons(8), 3 + torch.randn(4000, 8) * torch.arange(1, 9)
    lessons.far_use.append((pairs, (pairs[:, [1, 6]] / torch.tensor([2, 7])).exp(), torch.ones(4000)))
    fitting.fit_gates(branch, lessons, torch.tensor([0.0, -1.0]), seed=0)
    assert torch.corrcoef(torch.stack([pairs @ branch.kept[0].gate[:, 0], pairs[:, 6]]))[0, 1] > 0.98


def test_held_out_samples_share_no_text_with_training_and_no_text_crowds_out_the_rest():
    texts = [letter * size for letter, size in zip("abcdefgh", [100_000] + [1000] * 7, strict=True)]
    plan = partial(ConversionSettings, window=8, length=48)
    samples, unseen = draw_samples(TOKENIZER, texts, ["z" * 20, "short"], plan(tokens=48 * 17))
    assert [ids[-1].item() for ids in unseen] == [ord("z")]
    assert 8 <= sum(ids[-1] == ord("a") for ids in samples) <= 12 and len(samples) == 17
    samples, unseen = draw_samples(TOKENIZER, texts[1:], [], plan(tokens=48 * 9))
    assert {ids[-1].item() for ids in samples}.isdisjoint(ids[-1].item() for ids in unseen)


def test_the_memory_comes_nearer_the_base_than_its_controls_and_every_command_takes_it(capsys, monkeypatch):
    monkeypatch.setattr(run, "choose_sizes", lambda *_: ({n: [16, 16] for n in range(3)}, {1: [12]}))
    arguments = ["convert", "base", "texts", "--out", "out", "--held-out", "texts/0.txt", *OPTIONS]
    assert main([*arguments, "--steps", "40", "--tokens", "2000", "--joint-steps", "5"]) == 0
    table, stored = capsys.readouterr().out, json.loads(Path("out/conversion.json").read_bytes())
    assert all(f"{score['perplexity']:.2f}" in table for score in stored["scores"].values())
    sizes = {name: score["cache_bytes"] for name, score in stored["scores"].items()}
    assert sizes[report.WINDOW] < sizes[report.MEMORY] <= sizes[report.WIDER] < sizes[report.FULL]
    makers = report.variants(
        tiny(), TOKENIZER, *map(StoredMemory.read, (Path("out"), Path("out", run.CONTROL)))
    )
    when_full = report.losses(makers[report.PAIRS](), torch.tensor(IDS * 3))[1]
    assert when_full == pytest.approx(sizes[report.MEMORY], rel=0.02)
    assert len(sizes) == 8 and not Path("out", "unfinished-conversion").exists()

    ids, window = torch.tensor([list(TEXTS[0][:48].encode())]), tiny()
    slide(window, 8)
    memory, control = (fw.load_memory(tiny(), folder) for folder in ("out", "out/without-writes"))
    assert divergence(memory, tiny(), ids) < divergence(control, tiny(), ids)
    assert {type(m).__name__ for m in control.modules() if getattr(m, "writes", False)} == {"KeptPairs"}
    assert divergence(memory, tiny(), ids) < 0.9 * divergence(window, tiny(), ids)
    assert main(["generate", "out", TEXTS[0][:200], "--tokens", "3"]) == 0
    assert main(["eval", "perplexity", "out", "texts/0.txt", "--max-tokens", "300"]) == 0
    assert main(["eval", "surprise", "out", "texts/0.txt", "--max-tokens", "50"]) == 0
    assert main(["levels", "out"]) == 0


@pytest.mark.parametrize(("stage", "calls"), [("fit_block", 3), ("pull_together", 2), ("pull_together", 4)])
def test_a_stopped_conversion_goes_on_to_the_same_memory(stage, calls, monkeypatch):
    monkeypatch.setattr(run, "_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(run, "choose_sizes", lambda *_: ({0: [16, 0], 1: [16, 64]}, {1: [4], 2: [8]}))
    monkeypatch.setattr(run, "compare", lambda *_: report.Report({}, 0))
    real, count = getattr(fitting, stage), [0]

    def stopping(*arguments):
        count[0] += 1
        if count[0] == calls:
            raise KeyboardInterrupt
        return real(*arguments)

    fw.convert("base", TEXTS, "whole", **SMALL)
    monkeypatch.setattr(fitting, stage, stopping)
    with pytest.raises(KeyboardInterrupt):
        fw.convert("base", TEXTS, "out", **SMALL)
    with pytest.raises(ValueError, match="differs in its steps"):
        fw.convert("base", TEXTS, "out", **SMALL | dict(steps=4))
    with pytest.raises(ValueError, match="has not finished; repeat"):
        fw.load_memory(tiny(), "out")
    fw.convert("base", TEXTS, "out", **SMALL)
    assert count[0] == {"fit_block": 6, "pull_together": 4}[stage] + 1  # Nothing that was done is done again.
    for file in (FILE, f"without-writes/{FILE}"):
        torch.testing.assert_close(load_file(f"out/{file}"), load_file(f"whole/{file}"), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "rule"), [("qwen3", "ttt-linear"), ("mistral", "minibatch"), ("gemma3_text", "delta")]
)
def test_other_families_and_rules(family, rule):
    save_tiny("other", family)
    keep_pairs = family != "qwen3"
    result = fw.convert("other", TEXTS, "out", rule=rule, keep_pairs=keep_pairs, progress=False, **SMALL)
    assert len({score.perplexity for score in result.scores.values()}) == 7 + keep_pairs
    assert fw.load_memory(tiny(family), "out")._memory_settings["memory"]["rule"] == rule


@pytest.mark.slow
def test_two_processes_share_the_blocks_and_give_the_memory_of_one():
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = ["convert", "base", "texts", *OPTIONS, "--window", "16", "--tokens", "40"]
    command += ["--held-out", "texts/0.txt", "--out"]
    result = subprocess.run([*launch, "-m", "fastweights", *command, "two"], capture_output=True, text=True)
    assert result.stdout.count("Gap closed") == 1, result.stderr
    # With one sample, both processes have the same gradient in the last stage, and Adam ignores its scale.
    assert main([*command, "one"]) == 0
    torch.testing.assert_close(load_file(f"two/{FILE}"), load_file(f"one/{FILE}"), rtol=0.01, atol=1e-4)


@pytest.mark.parametrize(
    ("base", "options", "phrase"),
    [
        ("gpt2", "", "cannot slide"),
        ("mistral", "--window 12", "no further than 12"),
        ("llama", "--window 48", "must exceed the window"),
        ("llama", "--length 200", "128 positions"),
        ("llama", "--glob 0.txt --held-out texts/0.txt", "every text is held out"),
        ("llama", "--glob short.txt", "too short"),
        ("llama", "--rule hebb", "rule is 'hebb'; give one of"),
        ("llama", "--out texts", "not an empty folder"),
    ],
)
def test_what_cannot_be_converted_is_refused_and_nothing_is_written(refused, capsys, base, options, phrase):
    save_tiny("other", base)
    capsys.readouterr()
    refused(["convert", "other", "texts", "--out", "out", *OPTIONS, *options.split()], phrase)


def test_a_path_in_place_of_the_texts_is_explained():
    with pytest.raises(TypeError, match="list of the documents' texts"):
        fw.convert("base", "texts", "out")
    with pytest.raises(ValueError, match="the model's name or folder"):
        fw.convert(torch.nn.Linear(1, 1), TEXTS, "out")
    with pytest.raises(ValueError, match="names of files"):
        fw.convert("base", ["texts/0.txt"], "out")
