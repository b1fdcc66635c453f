"""Configs, presets, and the initial weights that transformers gives a model."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from helpers import FORMATS, SIZES, VARIANTS, make_model, read_json
from safetensors.torch import load_file, save_file

import fastweights as fw
from fastweights.lab.training.settings import _DEFAULT_VARIANTS
from fastweights.models import preset
from fastweights.models.presets import CONFIGS


def count_parameters(config):
    with torch.device("meta"):
        return fw.TitansForCausalLM(config).num_parameters()


@pytest.mark.parametrize("millions", [170, 340, 400, 760])
def test_the_papers_presets_have_their_nominal_size(millions):
    assert count_parameters(preset(f"{millions}M")) == pytest.approx(millions * 1e6, rel=0.04)


@pytest.mark.parametrize("name", ["tiny", "small", "170m"])
def test_a_preset_gives_every_variant_as_many_parameters(name):
    counts = [count_parameters(preset(name, variant=variant)) for variant in VARIANTS]
    assert max(counts) < 1.01 * min(counts)


@pytest.mark.parametrize(("typed", "meant"), [("depth", "memory_depth"), ("windows_size", "window_size")])
def test_a_misspelt_setting_is_refused(typed, meant):
    with pytest.raises(ValueError, match=f"did you mean '{meant}'"):
        fw.TitansConfig(**{typed: 3})


@pytest.mark.parametrize(
    ("model", "setting"), [("hope", dict(memory_decay=False)), ("titans", dict(continuum_periods=[4]))]
)
def test_a_setting_of_the_other_model_is_refused(model, setting):
    with pytest.raises(ValueError, match="belongs to another model"):
        fw.models.preset("tiny", model=model, **setting)


@pytest.mark.parametrize("variant", ["hope", "attention"])
def test_hope_has_no_window(variant):
    for make in (fw.HopeConfig, partial(preset, "tiny", model="hope")):
        with pytest.raises(ValueError, match="no setting 'window_size'"):
            make(variant=variant, window_size=8)


@pytest.mark.parametrize(
    ("model", "others", "idle"),
    [
        ("titans", dict(variant="full"), dict(window_size=8)),
        ("titans", dict(layer_pattern="lmm,hope-attention"), dict(window_size=8)),
        ("titans", dict(layer_pattern="hope"), dict(persistent_tokens=8)),
        ("titans", dict(layer_pattern="hope"), dict(memory_momentum=False)),
        ("titans", dict(variant="window"), dict(memory_rule="minibatch")),
        ("titans", dict(memory_decay=False), dict(memory_decay_to="zero")),
        ("titans", {}, dict(continuum_gated=True)),
        ("titans", dict(variant="window"), dict(memory_rate=2)),
        ("titans", dict(memory_depth=1), dict(memory_starts_empty=True)),
        ("hope", dict(variant="attention"), dict(memory_depth=3)),
        ("hope", dict(variant="attention"), dict(self_modifying=False)),
        ("hope", dict(self_modifying=False), dict(projection_chunk_size=8)),
        ("hope", dict(continuum_periods=[]), dict(continuum_form="nested")),
    ],
    ids=str,
)
def test_a_setting_that_would_do_nothing_is_refused_unless_it_was_saved(model, others, idle):
    with pytest.raises(ValueError, match=f"{next(iter(idle))}=.* would have no effect"):
        preset("tiny", model=model, **others, **idle)
    CONFIGS[model].from_dict(preset("tiny", model=model, **others).to_dict() | idle)


@pytest.mark.parametrize(
    ("settings", "code"),
    [
        (dict(memory_depth=3), dict(memory=partial(fw.NeuralMemory, depth=1))),
        (dict(variant="window"), dict(memory=fw.NeuralMemory)),
        (dict(memory_writes=False, layer_pattern="mine"), dict(mixers={"mine": fw.NeuralMemory})),
    ],
)
def test_a_setting_and_code_that_overrides_it_are_refused(settings, code):
    with pytest.raises(ValueError, match=r"no effect|no block would use|does not reach"):
        make_model(**settings, **code)


@pytest.mark.parametrize("settings", [dict(variant="hope"), dict(layer_pattern="hope,hope-attention")])
@pytest.mark.parametrize("given", [{}, dict(continuum_gated=False)])
def test_hopes_continuum_is_gated_by_default_and_loads_as_it_was_saved(settings, given, tmp_path):
    (model := make_model(**settings, **given)).save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert model.layers[0].gated == loaded.layers[0].gated == (not given)
    assert read_json(tmp_path / "config.json")["continuum_gated"] == (not given)


@pytest.mark.parametrize(
    ("settings", "empty"),
    [
        (dict(memory_rate=0.5), [True, True]),
        (dict(memory_starts_empty=False), [False, False]),
        (dict(layer_pattern="lmm:gated-deltanet,mag"), [False, True]),
        (dict(memory=partial(fw.NeuralMemory, rule="minibatch")), [False, False]),
    ],
)
def test_titans_own_memory_starts_empty_by_default_and_loads_as_it_was_saved(settings, empty, tmp_path):
    make_model(**settings).save_pretrained(tmp_path)
    loaded = fw.TitansForCausalLM.from_pretrained(tmp_path, memory=settings.get("memory"))
    assert [block.mixer.memory.starts_empty for block in loaded.layers] == empty
    assert loaded.layers[1].mixer.memory.gates.max_lr <= 0.2 * settings.get("memory_rate", 1)


@pytest.mark.parametrize(("name", "logits"), [("hybrid-gated", "logits"), ("empty-rated", "empty-logits")])
def test_a_model_of_format_4_gives_the_logits_that_it_gave(name, logits):
    model = fw.TitansForCausalLM.from_pretrained(folder := FORMATS / "v4" / "models" / name)
    expected = load_file(folder.parent / f"{logits}.safetensors")[name]
    torch.testing.assert_close(model(torch.arange(30)[None]).logits[0, -3:], expected, rtol=1e-4, atol=1e-4)


def test_a_preset_that_cannot_match_the_parameters_says_so():
    with pytest.raises(ValueError, match="set intermediate_size too"):
        preset("tiny", variant="mac", hidden_size=1024)
    assert preset("tiny", variant="mac", hidden_size=1024, intermediate_size=64).intermediate_size == 64


def test_the_config_can_ask_for_hidden_states():
    model, ids = make_model(output_hidden_states=True), torch.arange(5)[None]
    assert torch.equal(model.lm_head(model(ids).hidden_states[-1]), model(ids).logits)
    assert model(ids, output_hidden_states=False).hidden_states is None


def assert_starts_like_the_layer(memory):
    query, key, _ = memory.qkv.weight.chunk(3)
    query_taps, key_taps, _ = memory.convolution.weight.chunk(3, 1)
    assert torch.equal(query, key) and query.any()
    assert torch.equal(query_taps.roll(1, 0), key_taps) and key_taps.any()
    assert (memory.output_gate.bias == 1).all()
    assert (memory.gates.forgetting.bias == -5).all()
    assert memory.initial_weights[0].std().item() == pytest.approx(0.5, rel=0.2)


@pytest.mark.parametrize("variant", ["mac", "mag", "mal", "lmm"])
def test_a_models_memory_starts_like_a_lone_layer(variant):
    assert_starts_like_the_layer(fw.NeuralMemory(16, heads=2))
    model = fw.TitansForCausalLM(fw.TitansConfig(variant=variant, **SIZES))
    assert_starts_like_the_layer(model.layers[0].mixer.memory)


def test_loading_draws_the_missing_weights_and_spares_the_rest(tmp_path):
    make_model().save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    kept = {name: w.clone() for name, w in weights.items() if not name.startswith("layers.1.")}
    save_file(kept, tmp_path / "model.safetensors", metadata={"format": "pt"})

    model = fw.TitansForCausalLM.from_pretrained(tmp_path)
    assert_starts_like_the_layer(model.layers[1].mixer.memory)
    assert all(parameter.abs().max() <= 5 for parameter in model.layers[1].parameters())
    assert all(torch.equal(model.get_parameter(name), w) for name, w in kept.items())


@pytest.mark.slow
def test_a_program_that_never_imports_the_package_loads_a_checkpoint(tmp_path):
    model = make_model()
    model.save_pretrained(tmp_path / "saved")
    program = """
import torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("saved", trust_remote_code=True)
model.save_pretrained("again")
print(model(torch.arange(20)[None]).logits.sum().item())
"""
    result = subprocess.run(
        [sys.executable, "-c", program],
        cwd=tmp_path,
        env={**os.environ, "HF_MODULES_CACHE": str(tmp_path / "modules")},
        capture_output=True,
        text=True,
        check=True,
    )
    assert float(result.stdout) == pytest.approx(model(torch.arange(20)[None]).logits.sum().item(), rel=1e-4)
    saved, again = ({file.name for file in (tmp_path / name).iterdir()} for name in ("saved", "again"))
    assert again == saved


def test_train_has_the_default_variants_of_the_configs():
    assert {name: config().variant for name, config in CONFIGS.items()} == _DEFAULT_VARIANTS


@pytest.mark.parametrize(
    ("settings", "shape"),
    [
        (dict(memory_heads=1), (1, 32, 32)),
        (dict(memory_head_size=48), (2, 48, 48)),
        (dict(memory_heads=3, memory_head_size=16, memory_type="gated-deltanet"), (3, 16, 16)),
    ],
)
@pytest.mark.parametrize("variant", ["mac", "mag"])
@torch.no_grad()
def test_the_memory_has_heads_of_its_own(variant, settings, shape):
    model = make_model(variant=variant, hidden_size=32, num_hidden_layers=1, memory_depth=1, **settings)
    assert model.layers[0].mixer.memory.initial_weights[0].shape == shape
    ids = torch.randint(32, (2, 12))
    decoded = model(ids[:, -1:], cache=model(ids[:, :-1]).cache).logits
    torch.testing.assert_close(decoded, model(ids).logits[:, -1:], rtol=1e-4, atol=1e-4)
