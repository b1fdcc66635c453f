"""Memories from parts: the general path equals the built-in one, and takes what that one cannot."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import make_model, perturb
from torch import nn
from transformers import AutoModelForCausalLM

import fastweights as fw
from fastweights.layers.norm import normalize
from fastweights.ops import MemoryState, memory_scan

DIM = 8
pytestmark = pytest.mark.filterwarnings("error:this memory runs a token at a time")


class Residual(nn.Module):
    """The built-in structure of depth 2."""

    def __init__(self, size):
        super().__init__()
        self.up, self.down = (nn.Parameter(torch.randn(s)) for s in ((size, 2 * size), (2 * size, size)))

    def forward(self, x):
        return x + F.silu(x @ self.up) @ self.down


class Matrix(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(size, size))

    def forward(self, x):
        return x @ self.weight


def normed(size):
    return nn.Sequential(nn.Linear(size, size), nn.LayerNorm(size), nn.Tanh())


def huber(prediction, value):
    return F.huber_loss(prediction, value, reduction="none", delta=0.1).sum(-1)


BY_HAND = {
    "squared_error": lambda y, v: (y - v).square().sum(-1) / 2,
    "dot_product": lambda y, v: -(y * v).sum(-1),
}


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


def results(layer, x, **flags):
    y, _, trace = layer(x, return_trace=True, **flags)
    return y, trace.surprise, torch.autograd.grad(y.square().sum(), [x, layer.qkv.weight])


@pytest.mark.parametrize("objective", BY_HAND)
@pytest.mark.parametrize(
    ("structure", "depth", "rule"),
    [(Matrix, 1, "delta"), (Matrix, 1, "minibatch"), (Residual, 2, "minibatch")],
)
def test_the_built_in_parts_written_by_a_user_give_the_built_in_result(structure, depth, rule, objective):
    make = partial(fw.NeuralMemory, DIM, heads=2, chunk_size=4, rule=rule)
    ours = perturb(make(depth=depth, objective=objective)).double()
    theirs = make(structure=structure, objective=BY_HAND[objective]).double()
    flat = torch.cat([w.flatten(1) for w in ours.initial_weights], 1)[:, None]
    theirs.load_state_dict({**ours.state_dict(), "initial_weights.0": flat}, strict=False)

    x = torch.randn(2, 14, DIM, dtype=torch.float64, requires_grad=True)
    flags = dict(mask=torch.rand(2, 14) < 0.8, reset=torch.rand(2, 14) < 0.1)
    close(results(theirs, x, **flags), results(ours, x, **flags))


@pytest.mark.parametrize("objective", BY_HAND)
@pytest.mark.parametrize("rule", ["delta", "minibatch"])
def test_a_named_objective_equals_its_function_in_a_deep_memory(objective, rule):
    layers = [
        fw.NeuralMemory(DIM, heads=2, depth=3, chunk_size=4, rule=rule, objective=each).double()
        for each in (objective, BY_HAND[objective])
    ]
    layers[1].load_state_dict(layers[0].state_dict())
    x = torch.randn(2, 11, DIM, dtype=torch.float64, requires_grad=True)
    close(*(results(layer, x) for layer in layers))


def test_a_module_takes_the_steps_that_sgd_with_momentum_would():
    layer = fw.NeuralMemory(4, heads=1, structure=normed, objective=huber, decay=False).double()
    layer.gates.register_forward_hook(
        lambda _, __, out: (
            out[0]._replace(lr=0 * out[0].lr + 0.1, log_momentum=0 * out[0].lr - 0.5),
            out[1],
        )
    )
    pairs = []
    layer.convolution.register_forward_hook(lambda _, __, out: pairs.append(out[0].detach()))
    _, state = layer(torch.randn(1, 9, 4, dtype=torch.float64))

    module = normed(4).double()
    nn.utils.vector_to_parameters(layer.initial_weights[0].detach().flatten().clone(), module.parameters())
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1, momentum=torch.e**-0.5)
    for _, k, v in normalize(F.silu(pairs[0][0]).unflatten(-1, (3, 4))):
        optimizer.zero_grad()
        huber(module(k), v).backward()
        optimizer.step()
    expected = nn.utils.parameters_to_vector(module.parameters())
    close(state.memory.weights[0].flatten(), expected)


MEMORY = partial(fw.NeuralMemory, structure=normed, objective=huber)


@pytest.mark.parametrize("variant", ["mac", "mag", "mal", "lmm"])
def test_a_model_with_a_users_memory_trains_streams_and_generates(variant):
    model, ids = make_model(MEMORY, variant=variant).double(), torch.randint(32, (2, 13))
    whole = model(ids, labels=ids)
    whole.loss.backward()
    assert all(parameter.grad.abs().max() > 0 for parameter in model.parameters())
    with torch.inference_mode():
        close(model(ids[:, 6:], cache=model(ids[:, :6]).cache).logits, whole.logits[:, 6:])
        cached, uncached = (model.generate(ids, max_new_tokens=3, use_cache=use) for use in (True, False))
    assert torch.equal(cached, uncached)


def test_a_checkpoint_with_a_users_memory_asks_for_it(tmp_path):
    model, ids = make_model(MEMORY), torch.randint(32, (1, 9))
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="pass it as memory="):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    loaded = fw.TitansForCausalLM.from_pretrained(tmp_path, memory=MEMORY)
    assert torch.equal(loaded(ids).logits, model(ids).logits)

    slower = partial(MEMORY, rate=0.5)
    with pytest.raises(ValueError, match=r"has rate 1\.0, not 0\.5"):
        fw.TitansForCausalLM.from_pretrained(tmp_path, memory=slower)
    changed = fw.TitansForCausalLM.from_pretrained(tmp_path, memory=slower, custom_memory=None)
    assert changed.config.custom_memory["rate"] == 0.5


def test_activation_checkpointing_with_a_users_memory():
    model, ids = make_model(MEMORY).double().train(), torch.randint(32, (1, 9))
    expected = torch.autograd.grad(model(ids, labels=ids).loss, model.parameters())
    model.activation_checkpointing_enable()
    model(ids, labels=ids).loss.backward()
    close([parameter.grad for parameter in model.parameters()], expected)


def with_a_plain_tensor(size):
    module = Matrix(size)
    module.scale = torch.randn(size)
    return module


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(structure=nn.Linear(4, 4)), "pass its class or a function"),
        (dict(structure=lambda size: nn.Linear(size, 1)), "must keep the shape"),
        (dict(structure=lambda size: nn.Tanh()), "must have parameters"),
        (dict(structure=nn.BatchNorm1d), "no buffers"),
        (dict(structure=with_a_plain_tensor), "other tensors"),
        (dict(structure=lambda size: Matrix(size).requires_grad_(False)), "frozen parameters"),
        (dict(objective=nn.Bilinear(4, 4, 1)), "must have no parameters"),
        (dict(structure=Matrix, rule="minibatch", backend="cpu"), "only the built-in parts"),
        (dict(rule=fw.ops.Delta), r"pass Delta\(\)"),
        (dict(objective="cosine"), "squared_error, dot_product"),
        (dict(rate=0), "rate is 0; give a number above 0"),
    ],
)
def test_parts_that_cannot_work_are_refused_when_the_layer_is_built(options, message):
    with pytest.raises(ValueError, match=message):
        fw.NeuralMemory(DIM, heads=2, **options)


def test_an_objective_that_averages_over_pairs_is_refused():
    x, state = torch.randn(2, 3, 1, 4), MemoryState.initial([torch.zeros(2, 1, 4, 4)])
    with pytest.raises(ValueError, match="one loss for each pair"):
        memory_scan(x, x, x, state, lr=torch.ones(2, 3, 1), rule="delta", objective=F.mse_loss)
