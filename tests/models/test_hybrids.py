"""Shipped memories by name, patterns of blocks, and users' mixers. The models' contract has a hybrid too."""

from collections import namedtuple
from functools import partial

import pytest
import torch
from helpers import FORMATS, SIZES, MovingAverage, make_model, perturb, read_json
from tiny_models import tiny
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM

import fastweights as fw
from fastweights.layers import SelfModifyingMemory
from fastweights.memories import MEMORIES
from fastweights.models import matching_width, preset
from fastweights.models.backend import running_backend
from fastweights.models.presets import build, count_parameters

MINE = {"mine": MovingAverage}
IDS = torch.arange(1, 23).view(2, 11)


def normed(size):
    return nn.Sequential(nn.Linear(size, size), nn.LayerNorm(size))


@pytest.fixture(autouse=True)
def two_more_memories(monkeypatch):
    monkeypatch.setitem(MEMORIES, "matrix", partial(fw.NeuralMemory, depth=1, momentum=False))
    monkeypatch.setitem(MEMORIES, "normed", partial(fw.NeuralMemory, structure=normed, rule="minibatch"))


def test_a_pattern_repeats_over_the_blocks():
    model = make_model(layer_pattern="lmm:matrix, full,mag", num_hidden_layers=5, memory_depth=3)
    assert model.config.layer_pattern == ["lmm:matrix", "full", "mag"] and model.config.variant == "hybrid"
    mixers = [block.mixer for block in model.layers]
    assert [type(mixer).__name__ for mixer in mixers[2:]] == ["MemoryAsGate", "MemoryAlone", "AttentionAlone"]
    assert [len(mixers[n].memory.initial_weights) for n in (0, 2, 3)] == [1, 3, 1]
    assert len(model(IDS, output_traces=True).traces) == sum(block.has_trace for block in model.layers) == 3


@pytest.mark.parametrize("variant", ["mac", "lmm", "full", "hope"])
def test_a_pattern_of_one_entry_is_that_variant(variant):
    plain, hybrid = make_model(variant=variant), make_model(layer_pattern=[variant])
    assert torch.equal(hybrid(IDS).logits, plain(IDS).logits)


@pytest.mark.parametrize("settings", [dict(memory_type="normed"), dict(layer_pattern="mal:normed,window")])
def test_a_shipped_memory_loads_without_code(settings, tmp_path):
    (model := make_model(**settings)).save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.layers[0].mixer.memory._parts["structure"] == "Sequential"
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)


@pytest.mark.slow
@pytest.mark.parametrize("name", MEMORIES)
def test_each_shipped_memory_is_sized_and_saved_and_generates(name, tmp_path):
    config = preset("tiny", **SIZES, layer_pattern=f"mac:{name},lmm:{name}")
    (model := build(config).eval()).save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    search = dict(max_new_tokens=3, num_beams=2)
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)
    assert torch.equal(loaded.generate(IDS, **search), model.generate(IDS, use_cache=False, **search))


@pytest.mark.parametrize("name", ["v1/models/mag", "v1/models/hope", "v3/models/mag-errors"])
def test_an_earlier_model_is_saved_in_todays_format_and_stays_the_same(name, tmp_path):
    (model := AutoModelForCausalLM.from_pretrained(FORMATS / name)).save_pretrained(tmp_path)
    saved = read_json(tmp_path / "config.json")
    assert saved["format_version"] == 4 and saved["continuum_gated"] is False
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits, model(IDS).logits)
    with pytest.raises(ValueError, match="newer format than 4; upgrade fastweights"):
        type(model.config)(**saved | {"format_version": 5})


def test_a_saved_note_that_resembles_a_new_setting_still_opens():
    saved = read_json(FORMATS / "v1" / "models" / "mag" / "config.json")
    assert fw.TitansConfig(**saved, type="a note", memory="16 GB").memory == "16 GB"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(memory="matrix"), "use memory_type"),
        (dict(memory_type="other"), "memory_type is 'other'; give one of .*matrix"),
        (dict(memory_type="matrix", variant="window"), "no block would use matrix"),
        (dict(memory_type="matrix", layer_pattern="lmm:normed"), "no block would use matrix"),
        (
            dict(memory_type="matrix", memory_depth=3),
            "memory_depth=3 would have no effect, as matrix would not",
        ),
        (dict(memory_type="matrix", memory_expansion=4), "memory_expansion=4 would have no effect"),
        (dict(layer_pattern="lmm:normed,window", memory_depth=1), "memory_depth=1 would have no effect"),
        (dict(memory_type="gated-deltanet", memory_rule="minibatch"), "no effect, as gated-deltanet"),
        (dict(memory_type="lact", memory_decay_to="zero"), "no effect, as lact"),
        (dict(layer_pattern="lmm,full", variant="mac"), "takes the place of variant 'mac'"),
        (dict(variant="hybrid"), "needs a layer_pattern"),
        (dict(layer_pattern="lmm,lmm,full"), "3 entries, but the model has 2 blocks"),
        (dict(layer_pattern="full:matrix"), "give one of mac, mag, mal, lmm"),
        (dict(layer_pattern="lmm:other"), "the memory after lmm: is 'other'; give one of"),
        (dict(layer_pattern="lmm,mac", window_size=6), "does not divide into chunks"),
        *[
            (dict(layer_pattern=bad), "layer_pattern is .*(list names, as in|give a list)")
            for bad in ([], "", "lmm,", "lmm:", [1], 3, "[a,b]")
        ],
    ],
)
def test_settings_that_cannot_be_followed_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        fw.TitansConfig(**SIZES | settings)


def test_a_setting_that_a_memory_has_or_leaves_open_is_followed():
    model = make_model(memory_type="matrix", memory_depth=1, memory_rule="minibatch")
    assert model.layers[0].mixer.memory._parts["rule"] == "minibatch"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(layer_pattern="mine"), "'mine', which is none of mac, .*; pass it as mixers="),
        (dict(layer_pattern="matrix"), "as in lmm:matrix"),
        (dict(mixers=MINE), "no block would use the mixer mine"),
        (dict(layer_pattern="mag", mixers={"mag": MovingAverage}), "name of a built-in"),
        (dict(layer_pattern="mine", mixers={"mine": lambda dim, heads: None}), "return a torch.nn.Module"),
        (dict(memory="matrix"), "memory_type='matrix'"),
        (dict(memory=fw.NeuralMemory, memory_type="matrix"), "both a memory_type and a memory"),
        (dict(memory=fw.NeuralMemory, layer_pattern="lmm:matrix"), "no block would use your memory"),
        (dict(memory=lambda dim, heads, **_: nn.Identity()), "not a NeuralMemory"),
        (dict(variant="hope", mixers=MINE), "Hope takes no"),
    ],
)
def test_code_that_does_not_fit_the_config_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        make_model(**arguments)


def test_a_checkpoint_asks_for_its_mixer_and_keeps_the_mixers_weights(tmp_path):
    config = fw.TitansConfig(**SIZES, layer_pattern="mine,window")
    assert (fw.TitansForCausalLM(config, mixers=MINE).layers[0].mixer.module.output.bias == 0.5).all()
    assert config.custom_mixers is None

    (model := make_model(mixers=MINE, layer_pattern="mine,window")).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r'mine \(class MovingAverage\); pass it as mixers={"mine": ...}'):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="is a MovingAverage, not a NeuralMemory"):
        AutoModelForCausalLM.from_pretrained(tmp_path, mixers={"mine": fw.NeuralMemory})
    loaded = AutoModel.from_pretrained(tmp_path, mixers=MINE)
    assert torch.equal(loaded(IDS).last_hidden_state, model.model(IDS).last_hidden_state)


def returning(result):
    class Mixer(nn.Module):
        def __init__(self, dim, heads):
            super().__init__()

        def forward(self, x, state, mask, reset):
            return result(x, state)

    return {"mine": Mixer}


def test_a_mixers_state_comes_back_in_its_own_form_with_the_chosen_rows():
    Pair, seen = namedtuple("Pair", "inputs nothing"), []
    mixers = returning(lambda x, state: (seen.append(state) or x, [Pair({"x": x}, None)]))
    model = make_model(mixers=mixers, layer_pattern="mine", num_hidden_layers=1)
    model(IDS[:1], cache=model(IDS).cache.select([1]))
    expected = model.layers[0].mixer_norm(model.embed_tokens(IDS[1:]))
    assert seen[0] is None and torch.equal(seen[1][0].inputs["x"], expected)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda x, _: x, "return y, state"),
        (lambda x, _: (x[:, -1:], None), "keep the shape"),
        (lambda x, _: (x, (x, 11)), "a value of type int"),
        (lambda x, _: (x, x.transpose(0, 1)), r"a tensor of shape \[11, 2, 16\]"),
    ],
)
def test_a_mixer_that_breaks_the_convention_is_told_how(result, message):
    with pytest.raises(ValueError, match=message):
        make_model(mixers=returning(result), layer_pattern="mine")(IDS)


def test_a_tensor_that_loading_would_lose_is_refused():
    def make(dim, heads):
        mixer = MovingAverage(dim, heads)
        mixer.output.table = torch.ones(dim)
        return mixer

    with pytest.raises(ValueError, match="plain tensor, table; use register_buffer"):
        make_model(mixers={"mine": make}, layer_pattern="mine")


def test_one_of_our_layers_is_a_mixer_with_a_trace():
    model = make_model(
        mixers={"mine": partial(SelfModifyingMemory, chunk_size=4)}, layer_pattern="window,mine"
    )
    assert len(model(IDS, output_traces=True).traces) == 1 and model.config._state_is_bounded()


@pytest.mark.parametrize(
    ("pattern", "mixers", "bounded"),
    [
        ("lmm,window", None, True),
        ("lmm,full", None, False),
        ("lmm,hope-attention", None, False),
        ("mine", MINE, True),
        ("mine", returning(None), False),
    ],
)
def test_the_state_is_bounded_only_if_each_blocks_is_known_to_be(pattern, mixers, bounded):
    assert make_model(mixers=mixers, layer_pattern=pattern).config._state_is_bounded() == bounded


def test_the_running_backend_is_that_of_the_slowest_memory():
    def running(pattern):
        return running_backend(make_model(layer_pattern=pattern), torch.device("cpu"), torch.float32)

    assert running("lmm,lmm:normed") == running("lmm:normed") != "cpu"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "frozen"), [("mag", ""), ("lmm:normed", "layers.1"), ("hope", "layers.0.continuum.levels.0")]
)
def test_a_checkpointed_block_repeats_the_writes_of_its_forward_pass(pattern, frozen):
    model = make_model(layer_pattern=pattern, memory_backend="chunked").double().train()

    def gradients():
        model.zero_grad()
        with fw.writes_disabled(model.get_submodule(frozen)):
            loss = model(IDS, labels=IDS).loss
        (loss + model(IDS, labels=IDS).loss).backward()
        return [parameter.grad for parameter in model.parameters()]

    expected = gradients()
    model.activation_checkpointing_enable()
    torch.testing.assert_close(gradients(), expected)


def test_so_does_a_block_of_a_pretrained_model_with_a_memory():
    def gradients(checkpointed):
        model = perturb(fw.attach_memory(tiny(), window=4)).train()
        if checkpointed:
            model.activation_checkpointing_enable()
        with fw.writes_disabled(model):
            loss = model(IDS, labels=IDS).loss
        loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    torch.testing.assert_close(gradients(True), gradients(False))


def test_activation_checkpointing_with_a_shipped_structure_keeps_the_traces_gradients():
    model = make_model(layer_pattern="window,lmm:normed").double().train()

    def loss():
        output = model(IDS, labels=IDS, output_traces=True)
        return output.loss + output.traces[0].strength.sum()

    expected = torch.autograd.grad(loss(), model.parameters())
    model.activation_checkpointing_enable()
    loss().backward()
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], list(expected))


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        (dict(memory_depth=4), {}),
        (dict(memory_depth=3, model="hope"), {}),
        (dict(persistent_tokens=64), {}),
        (dict(memory_type="normed"), {}),
        (dict(layer_pattern="hope,lmm:matrix"), {}),
        (dict(layer_pattern="mine,full"), dict(mixers=MINE)),
        ({}, dict(memory=partial(fw.NeuralMemory, structure=normed))),
    ],
)
def test_a_preset_keeps_its_parameters_when_settings_change(changes, code):
    ours = count_parameters(lambda: build(preset("tiny", **changes, **code), **code))
    plain = fw.TitansConfig(hidden_size=128, num_hidden_layers=2, intermediate_size=256)
    assert ours == pytest.approx(count_parameters(lambda: build(plain)), rel=0.015)


def test_a_change_of_size_moves_a_presets_parameters():
    assert preset("tiny", hidden_size=64, num_hidden_layers=3, vocab_size=99).intermediate_size == 256


def test_a_preset_records_the_code_that_it_was_sized_for():
    with pytest.raises(ValueError, match="pass it as memory="):
        build(preset("tiny", memory=MEMORIES["normed"], intermediate_size=8))
    with pytest.raises(ValueError, match="memory_depth=3 would have no effect, as your memory"):
        preset("tiny", memory=MEMORIES["normed"], memory_depth=3)


@pytest.mark.parametrize(
    "size",
    [lambda w: 5 * w, lambda w: w * w, lambda w: 1 + w // 64 * 700],
    ids=["linear", "square", "stairs"],
)
@pytest.mark.parametrize("parameters", [30, 5003, 5900])
def test_the_matching_width_is_the_best_of_all(size, parameters):
    width = matching_width(lambda width: nn.Linear(size(width), 1, bias=False), parameters, multiple=4)
    assert abs(size(width) - parameters) == min(abs(size(w) - parameters) for w in range(4, 3000, 4))


def test_a_number_of_parameters_out_of_reach_is_refused():
    with pytest.raises(ValueError, match="already has 1,008 parameters"):
        matching_width(lambda width: nn.Linear(1000 + width, 1, bias=False), 500)
    with pytest.raises(ValueError, match="does not reach 500 parameters"):
        matching_width(lambda width: nn.Linear(4, 4), 500)
