"""`memory_scan`: the reference against autograd, and the other backends against the reference."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from fastweights.ops import MemoryState, memory_read, memory_scan

RULES = ["minibatch", "delta"]
BACKENDS = ["reference", "chunked", "cpu"]
BATCH, HEADS, DIM = 3, 2, 4


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


def make_weights(depth):
    sizes = [DIM, *[6] * (depth - 1), DIM]
    return [0.6 * torch.randn(BATCH, HEADS, *shape, dtype=torch.float64) for shape in pairwise(sizes)]


def make_tokens(time, extreme_gates=False):
    q, k, v = F.normalize(torch.randn(3, BATCH, time, HEADS, DIM, dtype=torch.float64), dim=-1)
    gates = torch.rand(3, BATCH, time, HEADS, dtype=torch.float64)
    if extreme_gates:
        dice = torch.rand_like(gates)
        gates = gates.masked_fill(dice < 0.2, 0).masked_fill(dice > 0.8, 1)
    lr, momentum, retention = gates
    # Keys fall on both sides of the delta rule's max(1, ‖h‖²).
    k = k * (0.5 + torch.rand(BATCH, time, HEADS, 1))
    return dict(q=q, k=k, v=v, lr=0.05 * lr, log_momentum=momentum.log(), log_retention=retention.log())


def tensors(state):
    return [*state.weights, *state.momentum, *state.anchor, *state.initial_weights, state.position]


def cut(tokens, index):
    return {name: x[index] for name, x in tokens.items()}


def network(x, weights):
    y = x @ weights[0]
    for w in weights[1:]:
        y = F.silu(y) @ w
    return y if len(weights) == 1 else x + y


def scan_by_autograd(tokens, initial, rule, decay_to, chunk_size):
    """The equations once more, with every inner gradient taken by autograd."""
    W, S, reads, losses = initial, [0 * w for w in initial], [], []
    for t in range(tokens["q"].shape[1]):
        q, k, v = (tokens[name][:, t, :, None] for name in "qkv")
        theta, log_eta, log_beta = (gate[:, t, :, None, None] for gate in list(tokens.values())[3:])
        if t % chunk_size == 0:
            anchor = [w.detach().requires_grad_() for w in W]
        if rule == "minibatch":
            miss = network(k, anchor) - v
            gradients = torch.autograd.grad(miss.square().sum() / 2, anchor)
        else:
            h = k
            for w in anchor[:-1]:
                h = F.silu(h @ w)
            miss = network(k, [*anchor[:-1], W[-1]]) - v
            error = (miss / h.square().sum(-1, keepdim=True).clamp(min=1)).detach()
            *hidden, last = torch.autograd.grad(network(k, anchor), anchor, error)
            gradients = [*(g / chunk_size for g in hidden), last]
        S = [log_eta.exp() * s - theta * g for s, g in zip(S, gradients, strict=True)]
        R = initial if decay_to == "initial" else [0] * len(W)
        W = [r + log_beta.exp() * (w - r) + s for r, w, s in zip(R, W, S, strict=True)]
        reads.append(network(q, W)[:, :, 0])
        losses.append(miss.detach().square().sum((-1, -2)) / 2)
    return torch.stack(reads, 1), W, S, torch.stack(losses, 1)


@pytest.mark.parametrize("decay_to", ["initial", "zero"])
@pytest.mark.parametrize("depth", [1, 2, 3, 4])
@pytest.mark.parametrize("rule", RULES)
def test_reference_matches_autograd(rule, depth, decay_to):
    tokens, weights = make_tokens(11), make_weights(depth)
    options = dict(rule=rule, decay_to=decay_to, chunk_size=4)
    y, state, surprise = memory_scan(
        **tokens, state=MemoryState.initial(weights), backend="reference", return_surprise=True, **options
    )
    close((y, state.weights, state.momentum, surprise), scan_by_autograd(tokens, weights, **options))


@pytest.mark.parametrize("rule", RULES)
def test_reference_gradients_match_finite_differences(rule):
    tokens = cut(make_tokens(5), slice(1))

    def run(*inputs):
        state = MemoryState.initial(inputs[6:])
        named = dict(zip(tokens, inputs, strict=False))
        return memory_scan(**named, state=state, rule=rule, chunk_size=2, backend="reference")[0]

    inputs = [x.clone().requires_grad_() for x in (*tokens.values(), *(w[:1] for w in make_weights(2)))]
    assert torch.autograd.gradcheck(run, inputs, fast_mode=True)


def assert_backends_agree(time, depth, chunk_size, *, extreme_gates, ragged, **options):
    tokens = make_tokens(time, extreme_gates)
    flags = {}
    state = MemoryState.initial(make_weights(depth))
    if ragged:
        flags = dict(mask=torch.rand(BATCH, time) < 0.7, reset=torch.rand(BATCH, time) < 0.1)
        parts = [tuple(scale * w for w in make_weights(depth)) for scale in (1, 0.05, 1, 1)]
        position = torch.randint(chunk_size, (BATCH,))
        fresh = (position == 0).view(-1, 1, 1, 1)
        parts[2] = tuple(torch.where(fresh, w, a) for w, a in zip(parts[0], parts[2], strict=True))
        state = MemoryState(*parts, position)
    leaves = [x.requires_grad_() for x in (*tokens.values(), *tensors(state)[:-1])]

    results = []
    for backend in BACKENDS if depth <= 2 else BACKENDS[:2]:
        y, end, surprise = memory_scan(
            **tokens,
            state=state,
            chunk_size=chunk_size,
            backend=backend,
            return_surprise=True,
            **flags,
            **options,
        )
        generator = torch.Generator().manual_seed(1)
        loss = sum((x * torch.randn(x.shape, generator=generator)).sum() for x in (y, *tensors(end)[:-1]))
        results.append((y, tensors(end), surprise, torch.autograd.grad(loss, leaves, materialize_grads=True)))
    for result in results[1:]:
        close(result, results[0])


@pytest.mark.parametrize("extreme_gates", [False, True])
@pytest.mark.parametrize("time", [1, 63, 64, 65, 131])
@pytest.mark.parametrize("depth", [1, 2, 3, 4])
@pytest.mark.parametrize("rule", RULES)
def test_backends_equal_reference(rule, depth, time, extreme_gates):
    assert_backends_agree(time, depth, 64, rule=rule, extreme_gates=extreme_gates, ragged=False)


@given(
    seed=st.integers(0, 2**16),
    time=st.integers(1, 70),
    depth=st.integers(1, 4),
    chunk_size=st.sampled_from([1, 2, 3, 8]),
    rule=st.sampled_from(RULES),
    decay_to=st.sampled_from(["initial", "zero"]),
    objective=st.sampled_from(["squared_error", "squared_error", "dot_product"]),
    extreme_gates=st.booleans(),
)
def test_backends_equal_reference_with_masks_resets_and_carried_state(seed, **case):
    torch.manual_seed(seed)
    assert_backends_agree(ragged=True, **case)


@pytest.mark.parametrize("rule", RULES)
def test_every_split_equals_one_pass(rule):
    tokens, start = make_tokens(19), MemoryState.initial(make_weights(2))
    whole, end = memory_scan(**tokens, state=start, rule=rule, chunk_size=4)
    for at in range(20):
        first, state = memory_scan(
            **cut(tokens, (slice(None), slice(at))), state=start, rule=rule, chunk_size=4
        )
        rest, state = memory_scan(
            **cut(tokens, (slice(None), slice(at, None))), state=state, rule=rule, chunk_size=4
        )
        close((torch.cat([first, rest], 1), tensors(state)), (whole, tensors(end)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_padding_is_as_if_absent_even_when_it_holds_nan(backend):
    tokens, start = make_tokens(20), MemoryState.initial(make_weights(2))
    mask = torch.rand(BATCH, 20) < 0.6
    mask[2] = False
    for x in tokens.values():
        x[~mask] = torch.nan
    options = dict(rule="delta", chunk_size=4, backend=backend)
    y, end = memory_scan(**tokens, state=start, mask=mask, reset=~mask, **options)
    assert not y[~mask].any()
    for row in range(BATCH):
        solo, solo_end = memory_scan(
            **cut(tokens, (slice(row, row + 1), mask[row])), state=start.select([row]), **options
        )
        close((y[row, mask[row]], tensors(end.select([row]))), (solo[0], tensors(solo_end)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_reset_meets_a_fresh_memory(backend):
    tokens, start = make_tokens(20), MemoryState.initial(make_weights(2))
    options = dict(state=start, rule="delta", chunk_size=4, backend=backend)
    y, end = memory_scan(**tokens, reset=(torch.arange(20) == 7).expand(BATCH, -1), **options)
    alone, alone_end = memory_scan(**cut(tokens, (slice(None), slice(7, None))), **options)
    close((y[:, 7:], tensors(end)), (alone, tensors(alone_end)))


def test_linear_delta_is_the_papers_token_recurrence_at_any_chunk_size():
    tokens, start = make_tokens(30), MemoryState.initial(make_weights(1))
    tokens["k"] = F.normalize(tokens["k"], dim=-1)
    paper, _ = memory_scan(**tokens, state=start, rule="minibatch", chunk_size=1, decay_to="zero")
    close(memory_scan(**tokens, state=start, rule="delta", chunk_size=16, decay_to="zero")[0], paper)


def test_a_full_step_stores_the_pair_and_reading_changes_nothing():
    k = F.normalize(torch.randn(1, 1, 1, DIM), dim=-1)
    start = MemoryState.initial([torch.zeros(1, 1, DIM, 7)])
    v = torch.randn(1, 1, 1, 7)
    y, state = memory_scan(k, k, v, start, lr=torch.ones(1, 1, 1), rule="delta")
    torch.testing.assert_close((y, memory_read(k, state)), (v, v))
    assert not memory_read(k, start).any()


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_given_state_is_not_changed(backend):
    _, state = memory_scan(**make_tokens(5), state=MemoryState.initial(make_weights(2)), rule="delta")
    before = [x.clone() for x in tensors(state)]
    memory_scan(**make_tokens(9), state=state, rule="delta", backend=backend)
    torch.testing.assert_close(tensors(state), before, rtol=0, atol=0)


def test_state_is_float32_under_half_precision():
    tokens = {name: x.bfloat16() for name, x in make_tokens(9).items()}
    start = MemoryState.initial([w.bfloat16() for w in make_weights(2)])
    with torch.autocast("cpu", torch.bfloat16):
        y, state = memory_scan(**tokens, state=start, rule="delta")
    _, exact = memory_scan(**{name: x.float() for name, x in tokens.items()}, state=start, rule="delta")
    assert y.dtype == torch.bfloat16
    torch.testing.assert_close(tensors(state), tensors(exact), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(rule="adam"), "give one of minibatch, delta, or a Rule"),
        (dict(backend="fast"), "backend is 'fast'; give one of"),
        (dict(chunk_size=0), "chunk_size is 0; give a whole number"),
        (dict(lr=torch.ones(BATCH, 5)), r"lr must have shape \[3, 5, 2\]"),
        (dict(mask=torch.ones(BATCH, 4)), r"mask must be \[batch, time\]"),
        (dict(state=MemoryState.initial([torch.zeros(BATCH, HEADS, 8, 8)])), "the state is for"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = {**make_tokens(5), "state": MemoryState.initial(make_weights(1)), "rule": "delta"}
    with pytest.raises(ValueError, match=message):
        memory_scan(**{**arguments, **change})


@pytest.mark.parametrize("shapes", [[], [(4, 4)], [(1, 1, 4, 6), (1, 1, 5, 4)], [(1, 1, 4, 6), (1, 1, 6, 5)]])
def test_weights_that_make_no_network_are_refused(shapes):
    with pytest.raises(ValueError, match="got"):
        MemoryState.initial([torch.zeros(shape) for shape in shapes])
