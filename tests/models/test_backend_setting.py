"""`memory_backend` and `--backend` are honoured or refused, and are never stored."""

from functools import partial
from unittest.mock import Mock

import pytest
import torch
from helpers import SMALL_RUN, TEXT, make_model, run_files
from tiny_models import STORY, open_reader, save_tiny
from transformers import AutoModelForCausalLM

import fastweights as fw
from fastweights.cli import main
from fastweights.layers.base import FastWeightLayer
from fastweights.models.presets import build, preset
from fastweights.ops import backends
from fastweights.ops import continuum as continuum_reference

IDS = torch.arange(11)[None]


@pytest.fixture
def ran(monkeypatch):
    """The backends that have taken a call to `memory_scan`."""
    names, resolve = set(), backends.resolve

    def recording(*arguments):
        names.add(name := resolve(*arguments))
        return name

    monkeypatch.setattr(backends, "resolve", recording)
    return names


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    (folder / "book.txt").write_text(TEXT[:2000], "utf-8")
    for family, options in (("mag", dict(memory_backend="reference")), ("llama", {})):
        save_tiny(folder / family, family)
        model = AutoModelForCausalLM.from_pretrained(folder / family, **options)
        with open_reader(folder / f"{family}-memory", model) as reader:
            reader.read(STORY[:20])
    return folder


def layer_backends(model):
    return [module.backend for module in model.modules() if isinstance(module, FastWeightLayer)]


@pytest.mark.parametrize("variant", ["mac", "mag", "mal", "lmm"])
@torch.no_grad()
def test_a_stream_goes_on_under_another_backend(variant, ran):
    model = make_model(variant=variant, memory_backend="reference")
    whole, cache = model(IDS).logits, model(IDS[:, :5]).cache
    assert ran == {"reference"}
    ran.clear()
    model.memory_backend = "chunked"
    torch.testing.assert_close(model(IDS[:, 5:], cache=cache).logits, whole[:, 5:], rtol=1e-4, atol=1e-4)
    assert ran == {"chunked"}


def test_a_change_to_a_built_models_config_is_followed(ran):
    model = make_model()
    model.config.memory_backend = "reference"
    model(IDS)
    assert ran == {"reference"}
    model.config.memory_backend = "fast"
    with pytest.raises(ValueError, match="memory_backend is 'fast'; give one of"):
        model(IDS)


def test_both_of_hopes_layers_get_the_backend(monkeypatch):
    monkeypatch.setattr(
        "fastweights.layers.continuum.reference_scan", scan := Mock(wraps=continuum_reference.reference_scan)
    )
    model = make_model(variant="hope", num_hidden_layers=1, memory_backend="reference")
    model(IDS)
    assert layer_backends(model) == ["reference", "reference"] and scan.called
    model.memory_backend = "cpu"
    assert layer_backends(model) == ["cpu", "auto"]


@pytest.mark.parametrize("family", ["titans", "hope"])
def test_the_backend_is_given_on_loading_and_never_saved(family, tmp_path):
    build(preset("tiny", model=family, memory_backend="reference")).save_pretrained(tmp_path)
    assert not any(b"memory_backend" in content for content in run_files(tmp_path).values())
    assert set(layer_backends(AutoModelForCausalLM.from_pretrained(tmp_path))) == {"auto"}
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, memory_backend="chunked")
    assert set(layer_backends(loaded)) == {loaded.memory_backend} == {"chunked"}


@pytest.mark.parametrize(
    ("settings", "backend", "reason"),
    [
        (dict(variant="mag"), "fast", "give one of auto, chunked"),
        (dict(variant="window"), "chunked", "this model has none"),
        (dict(variant="attention", continuum_periods=[]), "reference", "this model has none"),
        (dict(variant="attention"), "cpu", "no kernels for a continuum"),
        (dict(variant="hope"), "triton", "no kernels for a self-modifying memory"),
        (dict(memory=partial(fw.NeuralMemory, structure=lambda n: torch.nn.Linear(n, n))), "cpu", "built-in"),
    ],
)
def test_a_backend_that_the_model_lacks_is_refused(settings, backend, reason):
    with pytest.raises(ValueError, match=reason):
        make_model(**settings, memory_backend=backend)
    model = make_model(**settings)
    with pytest.raises(ValueError, match=reason):
        model.memory_backend = backend
    assert {model.memory_backend, *layer_backends(model)} == {"auto"}


def test_a_memorys_own_backend_stands_until_the_model_is_given_one():
    memory = partial(fw.NeuralMemory, backend="reference")
    assert set(layer_backends(make_model(memory))) == {"reference"}
    assert set(layer_backends(make_model(memory, memory_backend="chunked"))) == {"chunked"}


def test_a_run_names_its_backend_and_resumes_under_another(saved, tmp_path, monkeypatch, capsys, ran):
    command = ["train", str(saved / "book.txt"), "--out", str(tmp_path), *SMALL_RUN]
    with monkeypatch.context() as patch:
        patch.setattr("fastweights.lab.training.metrics.Scoring.final", Mock(side_effect=KeyboardInterrupt))
        assert main([*command, "--backend", "reference"]) == 130
    assert capsys.readouterr().err.startswith("The memory runs on the reference backend.\n")
    assert ran == {"reference"}
    ran.clear()

    assert main([*command, "--resume", "--backend", "triton"]) == 1
    assert main([*command, "--resume", "--backend", "chunked"]) == 0
    assert capsys.readouterr().err.count("The memory runs on the chunked backend.") == 1
    assert ran == {"chunked"}
    assert b'backend"' not in (tmp_path / "run.json").read_bytes() + (tmp_path / "config.json").read_bytes()


@pytest.mark.parametrize(("option", "expected"), [("memory_depth=2", "cpu"), ("memory_depth=3", "chunked")])
def test_a_run_names_what_auto_takes(option, expected, saved, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    monkeypatch.setattr("fastweights.lab.training.fit.Loop", Mock(side_effect=KeyboardInterrupt))
    main(["train", str(saved / "book.txt"), "--out", str(tmp_path), *SMALL_RUN, "--set", option])
    assert capsys.readouterr().err.startswith(f"The memory runs on the {expected} backend")


@pytest.mark.parametrize(
    "command",
    [
        "generate {0}/mag whale --tokens 2",
        "generate whale --memory {0}/mag-memory --tokens 2",
        "eval perplexity {0}/mag {0}/book.txt --max-tokens 40 --out {1}",
        "eval surprise {0}/mag {0}/book.txt --max-tokens 40 --out {1}",
        "eval needle {0}/mag --task passkey --lengths 200 --samples 1 --out {1}",
    ],
)
def test_a_command_runs_on_the_backend(command, saved, tmp_path, monkeypatch, ran):
    monkeypatch.setattr("fastweights.pretrained.loading._sees_ahead", lambda model: False)  # It runs first.
    assert main([*(word.format(saved, tmp_path) for word in command.split()), "--backend", "chunked"]) == 0
    assert ran == {"chunked"}


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("train {0}/book.txt --out new --backend fast", "--backend is 'fast'; give one of"),
        ("train {0}/book.txt --out new --set memory_backend=cpu", "use --backend"),
        ("train {0}/book.txt --out new --backend cpu --variant window", "has none; leave out --backend"),
        ("train {0}/book.txt --out new --backend triton --set memory_rule=minibatch", "only the rule"),
        ("generate {0}/mag whale --backend triton", "leave out --backend"),
        ("generate whale --memory {0}/llama-memory --backend cpu", "this model has none"),
        ("eval perplexity {0}/llama {0}/book.txt --backend reference", "this model has none"),
    ],
)
def test_a_command_refuses_a_backend_before_any_work(command, reason, saved, refused):
    refused([word.format(saved) for word in command.split()], reason)
