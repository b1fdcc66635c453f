"""Bad input gets one line with the cause and the remedy, a non-zero exit, and leaves nothing behind."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from helpers import FORMATS, SMALL_RUN, TEXT, make_model

from fastweights.cli import main

FINISHED_RUN = FORMATS / "v1" / "finished"
UNFINISHED_RUN = FINISHED_RUN.with_name("unfinished")
GOOD = TEXT.encode()
LINE = b'{"text": "a line of text"}\n'


BAD_FILES = {
    "missing": ("a.txt", None, ["a.txt does not exist"]),
    "empty": ("a.txt", b"", ["a.txt is empty"]),
    "blank": ("a.txt", b"\xef\xbb\xbf\r\n \r\n", ["a.txt is empty"]),
    "blank lines": ("a.jsonl", b"\n\n", ["a.jsonl is empty"]),
    "image": ("a.png", b"\x89PNG\r\n\x1a\n\0\0\0", ["a.png", "binary"]),
    "zeros": ("a.bin", bytes(5000), ["a.bin is binary"]),
    "short": ("a.txt", b"Call me Ishmael.", ["too short to train on", "--length"]),
    "short held-out": ("a.txt", GOOD[:80], ["held-out text is too short", "--held-out-share"]),
    "cp1252": ("a.txt", TEXT.encode("cp1252"), ["a.txt is not UTF-8", "--encoding"]),
    "late bad byte": ("a.txt", GOOD * 20 + b"\xe9 ", ["a.txt is not UTF-8", "--encoding"]),
    "utf-16": ("a.txt", TEXT.encode("utf-16-le"), ["a.txt is ", "--encoding"]),
    "bad JSON": ("a.jsonl", LINE + b"\n" + b'{"text": "cut\n', ["a.jsonl, line 3", "not valid JSON"]),
    "JSON list": ("a.json", b'[{"text": "a"}]', ["line 1", "not a JSON object"]),
    "other key": ("a.jsonl", LINE + b'{"body": "a"}', ["line 2", "body", "--text-key"]),
    "null text": ("a.jsonl", b'{"text": null}', ["line 1", "no text under 'text' (it holds null)"]),
    "metadata": ("a.json", b'{\n  "title": "a"\n}', ["a.json, line 1", "--glob"]),
    "surrogate": ("a.jsonl", b'{"text": "\\ud800"}', ["line 1", "surrogate"]),
}


@pytest.mark.parametrize(("name", "content", "phrases"), BAD_FILES.values(), ids=BAD_FILES)
def test_bad_files(refused, name, content, phrases):
    if content is not None:
        Path(name).write_bytes(content)
    refused(["train", name, "--out", "runs/new", *SMALL_RUN], *phrases)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ("--set hidden_size=30", "width 30 does not divide into 4 heads; use a multiple of 4"),
        ("--variant mac --set window_size=12", "window_size 12 does not divide into chunks of 8"),
        ("--set hidden_size=wide", "hidden_size is 'wide'; give a whole number"),
        ("--set memory_decay=no", "memory_decay is 'no'; give True or False"),
        ("--set depth=3", "cannot change 'depth'"),
        ("--set memory_depth", "NAME=VALUE"),
        ("--variant gpt", "variant is 'gpt'; give one of"),
        ("--model gpt", "--model is 'gpt'; give one of titans, hope"),
        ("--model hope --variant mac", "variant is 'mac'; give one of hope, attention"),
        ("--model hope --set window_size=8", "cannot change 'window_size'"),
        ("--model hope --set continuum_periods=[8,4]", "rising whole numbers"),
        ("--model hope --set continuum_periods=4,8", "such as [16, 64]"),
        ("--model hope --set continuum_form=nested --set continuum_periods=[2,5]", "must divide the next"),
        ("--model hope --set memory_depth=1", "depth is 1; give a whole number from 2"),
        ("--optimizer adam", "--optimizer is 'adam'; give one of adamw, sgd"),
        ("--preset huge", "preset is 'huge'; give one of"),
        ("--tokenizer ./nowhere", "cannot load the tokenizer"),
        ("--encoding klingon", "not a text encoding"),
        ("--steps 0", "--steps is 0"),
        ("--steps many", "--steps"),
        ("--learning-rate nan", "--learning-rate is nan"),
        ("--held-out a.txt", "every file is held out"),
        ("--task needle", "--task is 'needle'; choose from text, passkey"),
        ("--task uuid", "32 tokens is too short for uuid; use 1"),
        ("--task qa1", "a public copy of bAbI"),
        ("--babi .", "no task reads --babi"),
        ("--task nowhere.py:task", "no file nowhere.py"),
        ("--memory mamba", "--memory is 'mamba'; choose from ttt-linear"),
        ("--memory lact --set memory_type=atlas", "both --memory and --set"),
        ("--memory lact --rule a.py:b", "both --memory and --rule"),
        ("--memory lact --model hope", "Hope takes no --memory"),
        ("--memory lact --variant window", "no block would use lact"),
        ("--rule delta", "FILE.py:NAME"),
        ("--set layer_pattern=Mine", "--mixer Mine=FILE.py:NAME"),
        ("--task tasks.py", "FILE.py:NAME"),
        ("--weight-decay nan", "--weight-decay is nan"),
        ("--schedule steps", "give one of wsd, cosine"),
        ("--warmup 3", "fewer than --steps 3"),
        ("--validate-every -1", "whole number from 0"),
        ("--validation-tokens 0", "whole number from 1"),
        ("--tracker mlflow", "give one of tensorboard, wandb"),
        ("--guide-all", "--guide-all widens the guide"),
        ("--guide-all --task passkey --guide 0", "--guide-all widens the guide"),
        ("--guide -1", "--guide is -1"),
        ("--model hope --set continuum_gated=3", "continuum_gated is 3; give True or False"),
        ("--write-cost nan", "--write-cost is nan"),
        ("--write-cost 1 --variant window", "no block of this model has a write gate"),
        (
            "--model hope --variant attention --set continuum_gated=true",
            "continuum_gated=True would have no effect",
        ),
        ("--variant full --set window_size=8", "window_size=8 would have no effect"),
        ("--guide 0.1", "--guide acts only on a recall task"),
        ("--held-out a.txt --held-out-share 0.1", "both --held-out and --held-out-share"),
        ("--curriculum 16,64", "rise from 2 to --length 32"),
        ("--carry 4", "too few for its --carry"),
        ("--carry 999 --steps 999", "one sample takes 31968"),
        ("--parallel fsdp --optimizer muon", "muon needs whole tensors"),
        ("--dataset .", "both TEXT and --dataset"),
        ("--recipe a.txt", "a.txt is not TOML"),
        ("--out a.txt", "not an empty folder"),
        ("--out a.txt/run", "a.txt"),
    ],
)
def test_bad_options(refused, options, phrase):
    Path("a.txt").write_bytes(GOOD)
    refused(["train", "a.txt", "--out", "new", *SMALL_RUN, *options.split()], phrase)


@pytest.mark.parametrize(
    ("recipe", "phrase"),
    [
        ("step = 3", "unknown option 'step'"),
        ("seed = 1.5", "--seed"),
        ('dataset = ""', "no text to train on"),
        ('dataset = "a"\nparallel = ""', "--parallel is ''"),
        ('dataset = "empty"', "cannot open the dataset"),
    ],
)
def test_bad_recipes(refused, recipe, phrase):
    Path("a.toml").write_text(recipe)
    Path("empty").mkdir()
    refused(["train", "--recipe", "a.toml", "--out", "new", *SMALL_RUN], phrase)


def test_folders_that_are_taken_or_hold_nothing(refused):
    Path("a.txt").write_bytes(GOOD)
    Path("empty").mkdir()
    shutil.copytree(FINISHED_RUN, "old")
    refused(["train", "a.txt", "--out", "old"], "already holds a run", "--resume")
    refused(["train", "a.txt", "--out", "."], "not an empty folder")
    refused(["train", "empty", "--out", "new"], "holds no text")
    refused(["train", "--out", "new"], "no text to train on")
    refused(["train", "--out", "empty", "--resume"], "no run to resume")
    refused(["train", "--out", "old", "--resume", "--steps", "7"], "--steps", "not 7")
    refused(["generate", "empty", "a"], "holds no model")


def test_a_folder_in_use(refused):
    Path("a.txt").write_bytes(GOOD)
    Path("busy/unfinished-run").mkdir(parents=True)
    with FileLock("busy/unfinished-run/lock"):
        refused(["train", "a.txt", "--out", "busy"], "another process")


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (dict(hidden_size=12), "from another model"),
        (dict(variant="lmm"), "from another model"),
        (dict(format_version=99), "upgrade fastweights"),
        (dict(model_type="gpt2"), "a gpt2 model"),
    ],
)
def test_a_config_that_does_not_fit(refused, change, phrase):
    config = shutil.copytree(FINISHED_RUN, Path("run")) / "config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), **change}))
    refused(["generate", "run", "a"], phrase)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_truncated_model(refused, name):
    file = shutil.copytree(FINISHED_RUN, Path("run")) / name
    file.write_bytes(file.read_bytes()[:200])
    refused(["generate", "run", "a"], "cannot load run", f"{name} is damaged")
    refused(["eval", "needle", "run"], f"{name} is damaged")


@pytest.mark.parametrize(
    ("options", "phrase", "keeps_checkpoints"),
    [
        ("--learning-rate 1e30", "the loss is nan at step 2", False),
        ("--learning-rate 1e30 --save-every 1", "the loss is nan at step 2", True),
        ("--learning-rate 1e30 --steps 1", "the held-out loss is nan", True),
        (f"--set intermediate_size={10**16}", "does not fit in memory", False),
    ],
)
def test_a_run_that_fails_leaves_only_checkpoints(tmp_path, capsys, options, phrase, keeps_checkpoints):
    (tmp_path / "a.txt").write_bytes(GOOD)
    out = tmp_path / "new"
    assert main(["train", str(tmp_path / "a.txt"), "--out", str(out), *SMALL_RUN, *options.split()]) == 1
    message = capsys.readouterr().err.splitlines()[-1]
    assert phrase in message
    assert out.exists() == ("another --out" in message) == keeps_checkpoints
    assert not (out / "model.safetensors").exists()


def test_a_run_without_its_work_folder(refused):
    shutil.rmtree(shutil.copytree(UNFINISHED_RUN, Path("run")) / "unfinished-run")
    refused(["train", "--out", "run", "--resume"], "unfinished-run is missing")


def test_a_tokenizer_that_loses_the_text(refused):
    Path("a.txt").write_text("whale кит " * 500, "utf-8")
    Path("bert").mkdir()
    Path("bert/config.json").write_text('{"model_type": "bert"}')
    command = ["train", "a.txt", "--out", "new", "--tokenizer", "bert", *SMALL_RUN]
    refused(command, "bert has no vocabulary")
    Path("bert/vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nwhale\n")
    refused(command, "50% of its tokens are [UNK]")


def test_a_short_held_out_file(refused):
    Path("a.txt").write_bytes(GOOD)
    Path("b.txt").write_text("Ishmael")
    refused(
        ["train", "a.txt", "--held-out", "b.txt", "--out", "new", *SMALL_RUN], "give --held-out more text"
    )


@pytest.mark.parametrize(
    ("name", "ours"),
    [("past_key_values", "cache"), ("state", "cache"), ("mask", "attention_mask"), ("reset", "position_ids")],
)
def test_a_model_refuses_other_names_for_its_arguments(name, ours):
    model, ids = make_model(), torch.arange(5)[None]
    with pytest.raises(ValueError, match=f"pass {ours}="):
        model(ids, **{name: ids > 1})
    assert torch.equal(model(ids, **{name: None}).logits, model(ids).logits)


@torch.no_grad()
def test_generate_refuses_a_prompt_that_the_cache_has_outrun():
    model, ids = make_model(), torch.arange(12)[None]
    cache = model(ids[:, :9]).cache
    for prompt in (ids[:, 9:], ids[:, :9]):
        with pytest.raises(ValueError, match="no token beyond the 9 that the cache has read"):
            model.generate(prompt, cache=cache, max_new_tokens=4)

    options = dict(max_new_tokens=4, return_dict_in_generate=True, output_logits=True)
    expected = model.generate(ids, **options).logits
    resumed = model.generate(ids[:, 9:], attention_mask=torch.ones_like(ids), cache=cache, **options)
    torch.testing.assert_close(resumed.logits, expected)
    embedded = model.generate(inputs_embeds=model.embed_tokens(ids), **options)
    torch.testing.assert_close(embedded.logits, expected)
