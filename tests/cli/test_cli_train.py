"""`fastweights train` and `generate`, as a user runs them."""

import json
import math
import subprocess
import sys
import time
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from helpers import SMALL_RUN, TEXT, run_files
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import fastweights as fw
from fastweights.cli import main
from fastweights.lab.training.settings import OPTIMIZERS, TrainingSettings


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    (folder / "book.txt").write_text(TEXT, "utf-8")
    assert (
        main(
            [
                "train",
                str(folder / "book.txt"),
                "--out",
                str(folder / "out"),
                *SMALL_RUN,
                "--steps",
                "60",
                "--learning-rate",
                "0.01",
            ]
        )
        == 0
    )
    return folder / "out"


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def test_a_run_leaves_a_model_a_plot_and_nothing_else(run):
    assert set(run_files(run)) == {
        "config.json", "generation_config.json", "loss.png", "metrics.json", "model.safetensors",
        "modeling_fastweights.py", "run.json", "tokenizer.json", "tokenizer_config.json",
        "last-step", "last-step/checksums.json", "last-step/optimizer.safetensors",
        "last-step/trainer_state.json",
    }  # fmt: skip
    assert (run / "loss.png").read_bytes().startswith(b"\x89PNG")
    curve = metrics(run)["training_bits_per_byte"]
    assert curve[-1][1] < 0.6 * curve[0][1]


def test_reported_bits_per_byte_are_those_of_the_saved_model(run):
    model, reported = AutoModelForCausalLM.from_pretrained(run), metrics(run)
    assert reported["held_out_bytes"] == pytest.approx(0.05 * len(TEXT.encode()), abs=3)
    ids = torch.tensor([[256, *TEXT.encode()[-reported["held_out_bytes"] :]]])

    def bits_per_byte():
        return F.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:]).item() / math.log(2)

    assert bits_per_byte() == pytest.approx(reported["bits_per_byte"], rel=1e-5)
    with fw.writes_disabled(model):
        assert bits_per_byte() == pytest.approx(reported["bits_per_byte_without_writes"], rel=1e-5)


def test_generate_prints_what_the_model_generates(run, capsys):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(run), AutoTokenizer.from_pretrained(run)
    prompt = "[red]Zoë <|endoftext|> "
    assert tokenizer.encode(prompt) == list(prompt.encode())
    ids = model.generate(torch.tensor([[256, *prompt.encode()]]), max_new_tokens=30)
    capsys.readouterr()
    assert main(["generate", str(run), prompt, "--tokens", "30", "--temperature", "0"]) == 0
    assert capsys.readouterr().out == bytes(ids[0, 1:].tolist()).decode(errors="replace") + "\n"


def test_a_seed_repeats_sampling(run, capsys):
    texts = []
    for seed in "112":
        assert main(["generate", str(run), "", "--tokens", "40", "--seed", seed]) == 0
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1] != texts[2]


def test_resuming_a_finished_run_reports_it_and_changes_nothing(run, capsys):
    before = run_files(run)
    assert main(["train", "--out", str(run), "--resume"]) == 0
    assert f"memory writing      {metrics(run)['bits_per_byte']:.4f}" in capsys.readouterr().out
    assert run_files(run) == before


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(tmp_path, capsys):
    (tmp_path / "book.txt").write_text(TEXT, "utf-8")
    command = [
        "train",
        str(tmp_path / "book.txt"),
        *SMALL_RUN,
        "--steps",
        "150",
        "--save-every",
        "10",
        "--out",
    ]
    killed, whole = tmp_path / "killed", tmp_path / "whole"
    program = "import sys, torch; torch.set_num_threads(1); from fastweights.cli import main; main()"
    with subprocess.Popen([sys.executable, "-c", program, *command, str(killed)]) as process:
        while not any(killed.glob("unfinished-run/checkpoint-[2-9]0")) and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    assert not (killed / "metrics.json").exists()
    # A checkpoint that a kill cut short must not be the one that is resumed.
    (killed / "unfinished-run/checkpoint-140").mkdir()

    assert main(["generate", str(killed), "a"]) == 1
    assert "has not finished" in capsys.readouterr().err

    assert main([*command, str(whole)]) == 0
    (tmp_path / "book.txt").unlink()
    assert main([*command, str(killed), "--resume"]) == 0
    torch.testing.assert_close(
        *(load_file(out / "model.safetensors") for out in (killed, whole)), rtol=0, atol=0
    )
    assert metrics(killed) == metrics(whole)


def test_an_interrupted_run_says_how_to_resume(tmp_path, monkeypatch, capsys):
    (tmp_path / "book.txt").write_text(TEXT, "utf-8")
    out = str(tmp_path / "out")
    with monkeypatch.context() as patch:
        patch.setattr("fastweights.lab.training.metrics.Scoring.final", Mock(side_effect=KeyboardInterrupt))
        assert main(["train", str(tmp_path / "book.txt"), "--out", out, *SMALL_RUN]) == 130
    assert capsys.readouterr().err.endswith(f"fastweights train --out {out} --resume\n")

    assert main(["train", "--out", out, "--resume"]) == 0
    assert [step for step, _ in metrics(tmp_path / "out")["training_bits_per_byte"]] == [1, 2, 3]


def test_accumulating_batches_equals_one_large_batch(tmp_path):
    (tmp_path / "book.txt").write_text(TEXT, "utf-8")
    curves = []
    for batch, accumulate in ("41", "22"):
        options = ["--out", str(tmp_path / batch), "--batch-size", batch, "--accumulate", accumulate]
        assert main(["train", str(tmp_path / "book.txt"), *SMALL_RUN, *options]) == 0
        curves.append(torch.tensor(metrics(tmp_path / batch)["training_bits_per_byte"]))
    torch.testing.assert_close(*curves, rtol=1e-4, atol=0)


@pytest.mark.parametrize("variant", ["mac", "mal", "lmm", "window", "full"])
def test_every_variant_trains_on_json_lines(variant, tmp_path):
    lines = [json.dumps({"text": line}) for line in TEXT.splitlines()]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    assert (
        main(["train", str(tmp_path), "--out", str(tmp_path / "out"), "--variant", variant, *SMALL_RUN]) == 0
    )
    result = metrics(tmp_path / "out")
    assert 0 < result["bits_per_byte"] < 8.5
    assert (result["bits_per_byte_without_writes"] is None) == (variant in ("window", "full"))


@pytest.mark.parametrize(
    ("options", "level"),
    [
        *((f"--optimizer {name}", "memory.weights") for name in OPTIMIZERS[1:]),
        ("--model hope --optimizer delta-gd", "MLP of period 4 "),
        ("--model hope --variant attention --set continuum_periods=[4,32]", "MLP of period 32"),
    ],
)
@pytest.mark.slow
def test_every_optimizer_and_hope_train_and_generate(options, level, tmp_path, capsys):
    (tmp_path / "book.txt").write_text(TEXT, "utf-8")
    out = str(tmp_path / "out")
    assert main(["train", str(tmp_path / "book.txt"), "--out", out, *SMALL_RUN, *options.split()]) == 0
    printed = capsys.readouterr()
    assert "memory not writing" in printed.out
    assert ("period 32 cannot learn its rate" in printed.err) == ("[4,32]" in options)
    assert main(["generate", out, "The", "--tokens", "3"]) == 0
    assert main(["levels", out]) == 0
    assert level in capsys.readouterr().out


def test_naming_the_default_variant_is_no_change_on_resuming(run):
    assert main(["train", "--out", str(run), "--resume", "--model", "titans", "--variant", "mag"]) == 0


def test_another_tokenizer_and_a_held_out_file(run, tmp_path, capsys):
    tokenizer = AutoTokenizer.from_pretrained(run).train_new_from_iterator([TEXT], 300, show_progress=False)
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    books = tmp_path / "books"
    books.mkdir()
    (books / "a.txt").write_text(TEXT, "utf-8")
    (books / "b.txt").write_text(TEXT[:500], "utf-8")
    options = ["--held-out", str(books / "b.txt"), "--tokenizer", str(tmp_path / "tokenizer")]
    assert main(["train", str(books), "--out", str(tmp_path / "out"), *options, *SMALL_RUN]) == 0

    model, result = AutoModelForCausalLM.from_pretrained(tmp_path / "out"), metrics(tmp_path / "out")
    ids = torch.tensor([[tokenizer.eos_token_id, *tokenizer.encode(TEXT[:500])]])
    bits = model(ids, labels=ids).loss.item() * (ids.numel() - 1) / math.log(2)
    assert ids.numel() < 400
    assert result["bits_per_byte"] == pytest.approx(bits / len(TEXT[:500].encode()), rel=1e-5)
    assert json.loads((tmp_path / "out/run.json").read_text())["train_bytes"] == len(TEXT.encode())
    capsys.readouterr()
    assert main(["generate", str(tmp_path / "out"), "The whale", "--tokens", "3"]) == 0
    assert capsys.readouterr().out.startswith("The whale")


def test_a_write_cost_closes_the_gates_once_it_applies(tmp_path):
    settings = TrainingSettings(write_cost=2, steps=16, extended_at=[8])
    assert [settings.write_cost_at(step) for step in (0, 2, 3, 4, 15)] == [0, 0, 1, 2, 2]
    (text := tmp_path / "a.txt").write_text(TEXT, "utf-8")
    strengths = []
    for cost in ("0", "1"):
        options = [
            "--steps",
            "20",
            "--learning-rate",
            "0.05",
            "--write-cost",
            cost,
            "--out",
            str(tmp_path / cost),
        ]
        assert main(["train", str(text), *SMALL_RUN, *options]) == 0
        model = AutoModelForCausalLM.from_pretrained(tmp_path / cost)
        (trace, *_) = model(torch.tensor([list(TEXT.encode()[:40])]), output_traces=True).traces
        strengths.append(trace.strength.mean())
    assert strengths[0] > 0.1 and strengths[1] == 0


def test_a_tokenizer_is_learned_from_the_training_text_alone(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text(TEXT, "utf-8")
    (tmp_path / "b.txt").write_text(" Quixotry" * 200, "utf-8")
    command = ["train", "a.txt", "--held-out", "b.txt", *SMALL_RUN, "--set", "error_memory_size=16"]
    assert main([*command, "--tokenizer", "bpe:1000", "--out", "out"]) == 0
    assert "repeats too little for 1,000 tokens" in capsys.readouterr().err
    tokenizer, unseen = AutoTokenizer.from_pretrained("out"), " 鯨 .\r\n<|endoftext|>  e\u0301"
    assert len(tokenizer.encode(" whale")) == 1 < 7 < len(tokenizer.encode(" Quixotry"))
    assert tokenizer.decode(ids := tokenizer.encode(unseen)) == unseen and tokenizer.eos_token_id not in ids
    assert AutoModelForCausalLM.from_pretrained("out").config.vocab_size == len(tokenizer)
    assert main(["train", "--out", "out", "--resume", "--steps", "5"]) == 0
    for size in ("257", "many", ""):
        assert main([*command, "--tokenizer", f"bpe:{size}", "--out", "other"])
        assert "give a size from 258" in capsys.readouterr().err


def test_help_does_not_import_torch():
    program = (
        "import sys; from fastweights.cli import main; main(['--help']); sys.exit('torch' in sys.modules)"
    )
    assert (
        "generate"
        in subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout
    )
