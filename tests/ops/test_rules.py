"""Users' rules, structures and objectives: which path each takes, and that it equals the token loop."""

import copy
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import perturb, state_tensors
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fastweights as fw
from fastweights.memories import MEMORIES
from fastweights.ops import BlockRule, Delta, MemoryState, Minibatch, Rule, backends, memory_scan
from fastweights.ops.structure import ModuleStructure

DIM = 8


class Module(nn.Module):
    """A structure from a function of x and the module, which has parameters of every kind."""

    def __init__(self, function, size):
        super().__init__()
        self.function = function
        self.linear, self.norm, self.rms = nn.Linear(size, size), nn.LayerNorm(size), nn.RMSNorm(size)
        self.W = nn.Parameter(torch.randn(size, size) / size)
        self.b, self.a = nn.Parameter(torch.randn(size)), nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return self.function(x, self)


CHUNKED = {
    "norms": lambda x, m: m.rms(x + m.norm(m.linear(x))),
    "a tied matrix": lambda x, m: F.silu(x @ m.W) @ m.W.T + F.linear(x, m.W.t(), bias=m.b),
    "a layer used twice": lambda x, m: m.linear(torch.tanh(m.linear(x))),
    "pointwise parameters": lambda x, m: m.a * x * (1 + m.b.sigmoid()) - m.b,
    "a softmax": lambda x, m: torch.matmul(m.linear(x).softmax(-1), m.W),
    "a change in place": lambda x, m: m.linear(x).relu_() @ m.W,
    "a mask": lambda x, m: m.linear(x) + (x * (m.linear(x) > 0)) @ m.W,
}


class Sum(nn.Module):
    """Two layers on fixed features, one of them learned slowly. `finish` gets the sum of their outputs."""

    slow_weights = ("features.weight", "features.bias")

    def __init__(self, finish, size):
        super().__init__()
        self.finish, self.features, self.linear = finish, nn.Linear(size, 6), nn.Linear(6, size)
        self.W = nn.Parameter(torch.randn(size, size) / size)

    def forward(self, x):
        return self.finish(x, self.linear(self.features(x).tanh()) + x @ self.W)


LOOPED = {
    "a normalised matrix": lambda x, m: x @ F.normalize(m.W),
    "an einsum": lambda x, m: torch.einsum("...i,ij->...j", x, m.W),
    "a sum over a bias": lambda x, m: m.linear(x) * m.b.sum(),
    "a mean over everything": lambda x, m: m.linear(x) - x.mean(),
}


def huber(prediction, value):
    return F.huber_loss(prediction, value, reduction="none", delta=0.3).sum(-1)


def cosine(prediction, value):
    """It has no gradient at zero, which an empty slot must not reach."""
    return -(prediction * value).sum(-1) / (prediction.square().sum(-1) * value.square().sum(-1)).sqrt()


class TwoMomenta(Rule):
    extra_gates = {"mix": 0.0}  # noqa: RUF012
    place_gates = ("boost",)

    def start(self, initial):
        return (0.1 * initial,)

    def step(self, w, gradient, gates):
        fast = w.momentum * gates.momentum - gradient * gates.lr * (1 + gates.extra["boost"])
        slow = torch.where(gates.place > 1, w.state[0] / 2, -w.state[0]) + 0.1 * fast
        change = torch.lerp(fast, slow, gates.extra["mix"].sigmoid())
        return w.replace(value=w.decayed(gates.retention) + change, momentum=fast, state=(slow,))

    def end_chunk(self, w):
        return w.replace(value=w.value.tanh())


class Stepping(Rule):
    def __init__(self, change):
        self.change = change

    def step(self, w, gradient, gates):
        return w.replace(value=w.decayed(gates.retention) - gates.lr * self.change(gradient, w))


class Adam(BlockRule):
    def start(self, initial):
        return (torch.zeros_like(initial), initial.new_zeros(*initial.shape[:-2], 1, 1))

    def step(self, w, gradient, gates):
        squares, count = 0.9 * w.state[0] + 0.1 * gradient.square(), w.state[1] + 1
        S = gates.momentum * w.momentum + gradient
        value = w.decayed(gates.retention) - 0.01 * S / (squares / (1 - 0.9**count) + 1e-4).sqrt()
        return w.replace(value=value, momentum=S, state=(squares, count))


def make(chunk_size=4, **options):
    return perturb(fw.NeuralMemory(DIM, heads=2, chunk_size=chunk_size, **options), 0.05).double()


def results(layer, backend, x, cut, mask=None, reset=None):
    layer.backend, state, outputs = backend, None, []
    for piece in slice(cut), slice(cut, None):
        flags = (None if flag is None else flag[:, piece] for flag in (mask, reset))
        y, state, trace = layer(x[:, piece], state, *flags, return_trace=True)
        outputs += [y, trace.surprise]
    outputs += state_tensors(state)
    loss = sum(each.sin().sum() for each in outputs if each.requires_grad)
    return outputs, torch.autograd.grad(loss, [x, *layer.parameters()], materialize_grads=True)


def assert_chunked_equals_reference(layer, time=13, cut=6, padded=True):
    x = torch.randn(2, time, DIM, dtype=torch.float64, requires_grad=True)
    flags = (torch.rand(2, time) < 0.8, torch.rand(2, time) < 1.5 / time) if padded else ()
    both = (results(layer, backend, x, cut, *flags) for backend in ("chunked", "reference"))
    torch.testing.assert_close(*both, rtol=1e-8, atol=1e-8)


@pytest.fixture
def said():
    backends._say_slow.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught


@pytest.mark.parametrize("rule", ["minibatch", "delta"])
@pytest.mark.parametrize("name", CHUNKED)
def test_a_structure_of_linear_layers_runs_chunked(name, rule):
    assert_chunked_equals_reference(
        make(structure=partial(Module, CHUNKED[name]), objective=huber, rule=rule)
    )


class Ahead(Minibatch):
    def gradient_at(self, w, gates):
        return w.value + gates.momentum * w.momentum


class Bounded(Delta):
    def error(self, error, gates):
        return error.tanh() * gates.retention


class Anchored(Delta):
    def gradient_at(self, w, gates):
        return w.anchor


@pytest.mark.parametrize(
    ("objective", "rule"),
    [("squared_error", "delta"), ("squared_error", Bounded()), ("dot_product", Ahead()), (huber, "delta")],
)
def test_an_affine_structure_runs_once_a_piece(objective, rule):
    calls = []
    structure = partial(Sum, lambda x, y: calls.append(1) or x + y)
    layer = make(structure=structure, objective=objective, rule=rule)
    calls.clear()
    layer(torch.randn(1, 8, DIM, dtype=torch.float64))
    assert len(calls) == 3  # two pieces' keys, and all the queries
    assert_chunked_equals_reference(layer)


@pytest.mark.parametrize(
    "finish", [lambda x, y: y.clamp(-50, 50), lambda x, y: 1.001 * y, lambda x, y: x * y]
)
def test_a_structure_that_is_nearly_affine_is_not_taken_for_it(finish):
    assert not ModuleStructure(partial(Sum, finish), 4).affine


@pytest.mark.parametrize("rule", ["delta", TwoMomenta(), Adam()])
def test_every_way_of_taking_the_inner_gradient_agrees(rule):
    """`torch.func` takes it in inference mode and in a frozen layer, and plain autograd otherwise."""
    structure = partial(Module, CHUNKED["a change in place"])
    layer = make(structure=structure, objective=huber, rule=rule)
    x = torch.randn(2, 6, DIM, dtype=torch.float64)
    y, state = layer(x)
    layer.backend = "reference"
    after = layer(x[:, :1], state)[0]
    layer.requires_grad_(False).backend = "auto"
    for mode in torch.no_grad, torch.inference_mode, torch.enable_grad:
        with mode():
            ours, state = layer(x)
            torch.testing.assert_close((ours, layer(x[:, :1], state)[0]), (y, after))
        assert not any(each.requires_grad for each in (ours, *state_tensors(state)))


@pytest.mark.parametrize("name", LOOPED)
def test_any_module_runs_chunked_under_a_block_rule_that_has_state(name):
    if name == "a mean over everything":  # It mixes tokens, and only the contract's check can say so.
        with pytest.raises(AssertionError, match="check of causality"):
            fw.testing.check_memory(make(structure=partial(Module, LOOPED[name]), rule=Adam()))
    else:
        assert_chunked_equals_reference(make(structure=partial(Module, LOOPED[name]), rule=Adam()))


@settings(max_examples=20)
@given(
    rule=st.sampled_from([TwoMomenta(), Minibatch(), Adam(), Delta(), Ahead(), Bounded(), Anchored()]),
    options=st.fixed_dictionaries(
        dict(
            depth=st.integers(1, 3),
            chunk_size=st.integers(1, 5),
            decay_to=st.sampled_from(["initial", "zero"]),
            momentum=st.booleans(),
        )
    ),
    time=st.integers(2, 12),
    cut=st.integers(0, 12),
    padded=st.booleans(),
)
def test_a_rule_equals_its_token_loop(rule, options, time, cut, padded):
    torch.manual_seed(time)
    assert_chunked_equals_reference(make(rule=rule, objective=huber, **options), time, cut, padded)


def test_a_large_chunk_goes_in_pieces(monkeypatch):
    monkeypatch.setattr("fastweights.ops.chunked.layerwise._PIECE", 3)
    for padded in False, True:
        assert_chunked_equals_reference(make(chunk_size=9, rule=TwoMomenta()), time=25, cut=7, padded=padded)


@pytest.mark.parametrize("rule", ["minibatch", "delta", Adam()])
def test_an_empty_slot_gives_an_objective_no_zero(rule):
    assert_chunked_equals_reference(make(rule=rule, objective=cosine), padded=False)


class Normalised(Minibatch):
    def gradient_at(self, w, gates):
        return w.value.tanh()


SLOW = {
    "uses .clamp": dict(rule=Stepping(lambda g, w: g.clamp(-1e9, 1e9))),
    "uses sign": dict(rule=Stepping(lambda g, w: torch.sign(g))),
    "by another": dict(rule=Stepping(lambda g, w: g * w.value)),
    "adds a constant": dict(rule=Stepping(lambda g, w: g + 0.01)),
    "more than add and scale": dict(rule=Stepping(lambda g, w: g**3)),
    "uses .tanh": dict(rule=Normalised()),
    "uses a matrix": dict(rule="minibatch", structure=partial(Module, LOOPED["an einsum"])),
    "sums over a bias": dict(rule="minibatch", structure=partial(Module, LOOPED["a sum over a bias"])),
    "mixes tokens": dict(rule="minibatch", structure=partial(Module, LOOPED["a mean over everything"])),
}


@pytest.mark.parametrize("reason", SLOW)
def test_a_call_that_takes_the_token_loop_says_why_once(reason, said):
    layer, x = make(**SLOW[reason]), torch.randn(1, 5, DIM, dtype=torch.float64)
    layer(x[:, :1])
    assert not said  # A single token has no faster way.
    y = [layer(x)[0], copy.deepcopy(layer)(x)[0]]
    assert len(said) == 1 and reason in str(said[0].message)
    layer.backend = "reference"
    torch.testing.assert_close(layer(x)[0], y[0])
    with pytest.raises(ValueError, match=reason):
        make(**SLOW[reason], backend="chunked")


def test_a_subclass_does_not_inherit_a_fast_path_for_other_equations():
    class Halved(type(MEMORIES["gated-deltanet"].keywords["rule"])):
        def error(self, error, gates):
            return error / 2

    with pytest.raises(ValueError, match="does not fit the rule Halved"):
        MEMORIES["gated-deltanet"](DIM, heads=2, rule=Halved(), backend="cpu")


@pytest.mark.parametrize("name", ["lact", "ttt-linear", "memora"])
def test_writes_disabled_leaves_the_state_and_honours_a_reset(name):
    layer, x = MEMORIES[name](DIM, heads=2, chunk_size=4), torch.randn(2, 10, DIM)
    state, reset = layer(x)[1], torch.zeros(2, 10, dtype=torch.bool)
    reset[1, 3] = True
    with fw.writes_disabled(layer):
        y, after = layer(x, state, None, reset)
        alone, fresh = layer(x[1:, 3:])
    torch.testing.assert_close(y[1:, 3:], alone)
    for row, expected in (0, state.select([0])), (1, fresh):
        torch.testing.assert_close(state_tensors(after.select([row]).memory), state_tensors(expected.memory))


@pytest.mark.parametrize("name", ["ttt-mlp", "atlas", "gated-deltanet"])
def test_a_memory_runs_in_inference_mode_and_in_bfloat16(name):
    layer, x = MEMORIES[name](32, heads=2, chunk_size=4), torch.randn(1, 10, 32)
    expected = layer(x)[0]
    with torch.inference_mode():
        torch.testing.assert_close(layer(x)[0], expected, rtol=1e-4, atol=1e-4)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = layer(x)[0]
    half, state = layer.bfloat16()(x.bfloat16())
    assert state.memory.weights[0].dtype == torch.float32
    for y in mixed, half:
        y.sum().backward()
        assert (y - expected).norm() < 0.1 * expected.norm()


def test_the_operation_takes_a_rule_with_its_gates():
    x, lr = F.normalize(torch.randn(1, 9, 1, 4), dim=-1), torch.rand(1, 9, 1)
    scan = partial(memory_scan, x, x, x, MemoryState.initial([torch.randn(1, 1, 4, 4)]), lr=lr, chunk_size=4)
    assert torch.equal(scan(rule=Minibatch())[0], scan(rule="minibatch")[0])
    both = (
        scan(rule=TwoMomenta(), extra_gates=dict(boost=lr, mix=-lr), backend=b)[0]
        for b in ("auto", "reference")
    )
    torch.testing.assert_close(*both)
    with pytest.raises(ValueError, match=r"needs the extra_gates \['mix', 'boost'\]"):
        scan(rule=TwoMomenta())
    with pytest.raises(ValueError, match="mix must have shape"):
        scan(rule=TwoMomenta(), extra_gates=dict(boost=lr, mix=x))


@pytest.mark.parametrize("rule", ["delta", Ahead(), Adam()])
def test_the_operation_takes_a_users_parts_under_torch_func(rule):
    state = MemoryState.initial(list(0.3 * torch.randn(2, 1, 1, 4, 4)))

    def loss(x):
        return memory_scan(x, x, x, state, lr=0.1 * x[..., 0], rule=rule, objective=huber, chunk_size=3)[
            0
        ].sum()

    x = torch.rand(1, 7, 1, 4, requires_grad=True)
    torch.testing.assert_close(torch.func.grad(loss)(x), torch.autograd.grad(loss(x), x)[0])


def in_place(self, w, gradient, gates):
    w.value.sub_(gradient)
    return w


MISTAKES = {
    "holds tensors": dict(scale=nn.Parameter(torch.ones(1))),
    "a dict as its extra_gates": dict(extra_gates=("gamma",)),
    "a tuple as its place_gates": dict(place_gates="offset"),
    "a value as its max_lr": dict(max_lr=0.1),
    "a value as its window": dict(window=8),
    "has a gradient_at": dict(gradient_at=lambda self, w, gates: w.value),
    "a tuple of tensors from start": dict(start=lambda self, initial: initial),
    "leading dimensions": dict(start=lambda self, initial: (torch.zeros(()),)),
    "from step": dict(step=lambda self, w, gradient, gates: w.value - gradient),
    "from end_chunk": dict(end_chunk=lambda self, w: None),
    "in place": dict(step=in_place),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_in_a_rule_is_refused_before_it_runs(message):
    rule = type("Mine", (BlockRule,), {"step": lambda self, w, gradient, gates: w} | MISTAKES[message])()
    with pytest.raises(ValueError, match=f"the rule Mine .*{message}"):
        make(rule=rule)
    x, state = torch.ones(1, 2, 1, 4), MemoryState.initial([torch.zeros(1, 1, 4, 4)])
    with pytest.raises(ValueError, match=message if "_gates" not in message else "extra_gates"):
        memory_scan(x, x, x, state, lr=x[..., 0], rule=rule)


def test_linear_operations_may_be_spelt_as_methods_and_functions():
    def change(g, w):
        return torch.sub(g.mul(2), torch.zeros_like(g)).lerp(torch.neg(w.value).div(9), 0.5).add(g)

    assert_chunked_equals_reference(make(rule=Stepping(change)))


def test_a_rules_name_has_its_numbers():
    class Mine(Minibatch):
        uses_decay, floor = False, 0.5

    rule = Mine()
    rule.power = 3
    assert rule.name == "Mine(floor=0.5, power=3)"


def test_building_a_layer_draws_only_its_own_weights():
    """Trying a structure out must not move the random stream, or seeds would give other weights."""
    make_module = partial(Module, CHUNKED["norms"])
    make_module(4)
    expected = torch.rand(1)
    torch.manual_seed(0)
    ModuleStructure(make_module, 4)
    assert torch.rand(1) == expected


@pytest.mark.slow
@pytest.mark.parametrize("whole", [False, True])
def test_a_users_parts_compile_and_only_a_whole_graph_takes_the_token_loop(whole, said):
    torch.compiler.reset()
    layer = make(structure=partial(Module, CHUNKED["norms"]), objective=huber, rule="minibatch")
    x = torch.randn(1, 3, DIM, dtype=torch.float64)
    torch.testing.assert_close(torch.compile(layer, fullgraph=whole, backend="eager")(x)[0], layer(x)[0])
    assert any("a token at a time" in str(warning.message) for warning in said) == whole
