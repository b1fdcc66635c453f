"""`save_state` and `load_state`: a stream goes on from its file as it would have in memory."""

import json
import pkgutil
import subprocess
import sys
from importlib import import_module

import numpy as np
import pytest
import torch
from helpers import FORMATS, MovingAverage, make_model, perturb, room_for, state_tensors
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tiny_models import IDS, TOKENIZER, tiny
from transformers import AutoModelForCausalLM

import fastweights as fw
from fastweights import states
from fastweights.memories import MEMORIES
from fastweights.ops.state import State
from fastweights.pretrained.adapter.attach import attach, head_settings, make_branches

ROWS = torch.tensor([IDS[:45], IDS[7:52]])
LAYERS = MEMORIES | {"attention": lambda dim, heads: fw.layers.WindowAttention(dim, heads, window_size=8)}
MODELS = {
    "mac": lambda: make_model(variant="mac", num_hidden_layers=1, error_memory_size=8),
    "full": lambda: make_model(variant="full", num_hidden_layers=1),
    "hope": lambda: make_model(variant="hope", num_hidden_layers=1, continuum_periods=[4, 16]),
    "mixer": lambda: make_model(layer_pattern="mine,mag", mixers={"mine": MovingAverage}),
    "slots": lambda: fw.attach_memory(tiny(), [1], window=16, slots=50, tokenizer=TOKENIZER),
    "kept": lambda: keeping_pairs(tiny()),
    "beside": lambda: fw.attach_memory(tiny("gpt2"), [1], source="block"),
    "segments": lambda: fw.attach_memory(tiny(), [1], source="block", window=8),
    "linear base": lambda: fw.attach_memory(tiny("qwen3_5_text"), [1], source="block"),
}


def keeping_pairs(base):
    settings = head_settings((2, 1, 16), {1: [16, 16]}, 8, {}) | {"capacities": [[4]], "reach": 20}
    return attach(base, settings, make_branches(base, settings), freeze=True)


def stored(folder, **options):
    return AutoModelForCausalLM.from_pretrained(FORMATS / folder, **options)


STORED_MODELS = {
    "mac": lambda: stored("v1/models/mac"),
    "errors": lambda: stored("v3/models/mag-errors"),
    "hybrid": lambda: stored("v2/models/hybrid", mixers={"mine": MovingAverage}),
    "segments": lambda: fw.load_memory(stored("v1/models/llama"), FORMATS / "v2/adapter"),
    "slots": lambda: fw.load_memory(
        stored("v1/models/llama"), FORMATS / "v3/readers/adapter", slots=8, tokenizer=TOKENIZER
    ),
}


@torch.no_grad()
def read(model, ids, cache):
    output = model(ids % model.config.vocab_size, use_cache=True, cache=cache)
    return output.logits, output.cache


@pytest.fixture
def file(tmp_path):
    return tmp_path / "state.safetensors"


def reloaded(state, file, device="cpu"):
    fw.save_state(state, file)
    return fw.load_state(file, device)


@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_a_layer_goes_on_from_its_file(name, file):
    layer, x = perturb(LAYERS[name](16, 2)), torch.randn(2, 30, 16)
    _, state = layer(x[:, :21])
    torch.testing.assert_close(layer(x[:, 21:], reloaded(state, file))[0], layer(x[:, 21:], state)[0])


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_another_copy_of_a_model_goes_on_from_its_file(name, file):
    (first, second), cache = (perturb(MODELS[name](), 0.05) for _ in range(2)), None
    for piece in ROWS[:, :35].split([33, 1, 1], 1):  # Decoded tokens wait in a continuum's state.
        cache = read(first, piece, cache)[1]
    loaded = reloaded(cache, file)
    torch.testing.assert_close(read(second, ROWS[:, 35:], loaded)[0], read(first, ROWS[:, 35:], cache)[0])
    with pytest.raises(ValueError, match="other weights"):
        read(perturb(second), ROWS[:, 35:], fw.load_state(file))


def test_the_states_of_format_1_go_on_as_they_did():
    saved = fw.load_state(FORMATS / "v1" / "states.safetensors")
    for name, make in STORED_MODELS.items():
        cache, expected = saved[name]
        torch.testing.assert_close(
            read(make(), ROWS[:1, 21:24], cache)[0][0, -1], expected, rtol=1e-3, atol=1e-3
        )
    memory, keys = fw.layers.LeastSquaresMemory(3, features=8, width=1.0), torch.eye(3)
    assert memory.read(keys, memory.write(keys[2], 2, saved["least squares"])).argmax(1).tolist() == [1, 0, 2]
    assert saved["kept pairs"].position.tolist() == [[[-1]]]


def test_a_least_squares_file_holds_sums_and_no_pair(file):
    memory, keys = fw.layers.LeastSquaresMemory(4, features=16), torch.randn(6, 4)
    state = memory.erase(keys[5], 2, memory.write(keys, [0, 1, 2] * 2))
    torch.testing.assert_close(memory.read(keys, reloaded(state, file)), memory.read(keys, state))
    assert sorted(x.shape for x in load_file(file).values()) == [(4, 8), (20, 3), (20, 20)]


def test_plain_values_keep_their_types_and_a_shared_tensor_is_stored_once(file):
    x = torch.arange(6.0, requires_grad=True).bfloat16().view(2, 3)
    plain = {1: ["tensor", "0"], "é\ud800": (None, True, -float("inf")), (2, 3): {}}
    loaded, (a, b, view, empty) = reloaded([plain, (x, x, x.T, x[:0])], file)
    assert loaded == plain and a is b and len(load_file(file)) == 3
    torch.testing.assert_close((a, view, empty), (x, x.T, x[:0]))
    assert sys.platform == "win32" or file.stat().st_mode & 0o777 == 0o600


def test_a_cache_loads_onto_a_device_as_it_would_move_there(file):
    cache = reloaded(MODELS["mac"]()(ROWS % 32).cache, file, "meta")
    assert cache.get_seq_length() == 45 and all(x.is_meta for x in state_tensors(cache._content))


def test_a_state_dict_and_numpys_values_are_saved_beside_a_state(file):
    weights, keys = torch.nn.Linear(2, 1).state_dict(), np.arange(6.0).reshape(3, 2)[::-1]
    loaded = reloaded([weights, keys, {np.str_("a"): np.int64(3)}], file)
    torch.testing.assert_close(loaded[0], weights)
    assert isinstance(loaded[1], np.ndarray) and (loaded[1] == keys).all() and loaded[2] == {"a": 3}


def test_a_failed_save_keeps_the_earlier_file(file):
    fw.save_state("earlier", file)
    with pytest.raises(ValueError, match="a Linear cannot be saved"):
        fw.save_state([torch.nn.Linear(1, 1)], file)
    with room_for(1000), pytest.raises(OSError, match=file.name):
        fw.save_state(torch.zeros(1000), file)
    assert fw.load_state(file) == "earlier" and list(file.parent.iterdir()) == [file]


def test_a_damaged_foreign_or_newer_file_is_refused(file):
    fw.save_state((torch.ones(4), 17), file)
    whole, tensors = file.read_bytes(), load_file(file)
    with safe_open(file, "pt") as stored:
        about = json.loads(stored.metadata()["fastweights_state"])
    for content in (b"", whole[:-1], whole[:-1] + b"\0", whole.replace(b", 17]", b", 18]")):
        file.write_bytes(content)
        with pytest.raises(ValueError, match="is damaged"):
            fw.load_state(file)

    unknown = json.dumps(["Linear", {}])
    for changes in ({"format_version": 2}, {"tree": unknown, "checksum": states._checksum(unknown, tensors)}):
        save_file(tensors, file, {"fastweights_state": json.dumps(about | changes)})
        with pytest.raises(ValueError, match="upgrade fastweights"):
            fw.load_state(file)
    with pytest.raises(ValueError, match="holds no state"):
        fw.load_state(FORMATS / "v1" / "models" / "logits.safetensors")
    with pytest.raises(FileNotFoundError):
        fw.load_state(file.with_name("absent"))


def test_every_kind_of_state_can_be_saved():
    for package in ("layers", "memories", "models", "pretrained"):
        path = import_module(name := f"fastweights.{package}").__path__
        for module in pkgutil.walk_packages(path, f"{name}."):
            import_module(module.name)
    ours = {cls for cls in State.__subclasses__() if cls.__module__.startswith("fastweights.")}
    listed = set(map(states._class, states._MODULES))
    assert all(cls.__name__.endswith("Trace") for cls in ours - listed), "name it in states._CLASSES"


@pytest.mark.slow
def test_a_layers_state_needs_no_transformers(file):
    fw.save_state(fw.NeuralMemory(16, 2)(torch.randn(1, 3, 16))[1], file)
    code = (
        "import sys, fastweights as fw; fw.load_state(sys.argv[1]); assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, file], check=True)
