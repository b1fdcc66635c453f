"""Each memory of the family, against a plain loop of its paper's equations."""

import pytest
import torch
import torch.nn.functional as F
from helpers import LONG_TESTS, perturb
from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

import fastweights as fw
from fastweights.memories import MEMORIES
from fastweights.memories.deltanet import GatedDelta
from fastweights.ops import MemoryState, memory_scan
from fastweights.ops.network import Tokens
from fastweights.ops.scan import run_scan

SIZE, CHUNK, TIME = 6, 4, 19
ROOT = SIZE**0.5


def grad(loss, weights):
    weights = [w.detach().requires_grad_() for w in weights]
    return torch.autograd.grad(loss(weights), weights)


def muon(G):
    X = G / G.norm()
    for _ in range(5):
        A = X @ X.T
        X = 3.4445 * X + (-4.7750 * A + 2.0315 * A @ A) @ X
    return X


# Each loop takes the initial parameters by name and one head's tokens, and yields the reads. TTT and MIRAS
# work on vectors whose entries are near 1, as in their papers. That makes the loss SIZE times ours.


def ttt(p, tokens):
    W = [w for name, w in p.items() if name.startswith("f.")]

    def f(x, W):
        z = F.linear(x, W[0], W[1])
        z = z if len(W) == 2 else F.linear(F.gelu(z, approximate="tanh"), W[2], W[3])
        return F.layer_norm(z, [SIZE], p["norm.weight"], p["norm.bias"], 1e-6)

    for t, (q, k, v, lr, _, _, offset) in enumerate(tokens):
        q, k, v = ROOT * q, ROOT * k, ROOT * v
        if t % CHUNK == 0:
            W0, total = W, [0] * len(W)
        g = grad(lambda W, k=k, v=v: (f(k, W) - (v - k)).square().sum() / 2, W0)
        total = [s + lr / SIZE * each for s, each in zip(total, g, strict=True)]
        W = [w - max(0, 1 / (t % CHUNK + 1) + offset) * s for w, s in zip(W0, total, strict=True)]
        yield (q + f(q, W)) / ROOT


def gated_deltanet(p, tokens):
    (S,) = p.values()
    for q, k, v, beta, _, alpha in tokens:
        S = alpha * S
        S = S + beta * torch.outer(k, v - k @ S)
        yield q @ S


def lact(p, tokens):
    W = W0 = list(p.values())
    D = [0, 0, 0]

    def f(x, W):
        return W[2] @ (F.silu(W[0] @ x) * (W[1] @ x))

    for start in range(0, TIME, CHUNK):
        chunk = tokens[start : start + CHUNK]
        yield from (f(token[0], W) for token in chunk)
        g = grad(lambda W, chunk=chunk: sum(lr * v @ f(k, W) for _, k, v, lr, *_ in chunk), W)
        D = [each + sum(token[4] for token in chunk) / CHUNK * d for each, d in zip(g, D, strict=True)]
        W = [w + muon(d) for w, d in zip(W, D, strict=True)]
        W = [w / w.norm(dim=1)[:, None] * w0.norm(dim=1)[:, None] for w, w0 in zip(W, W0, strict=True)]


def atlas(p, tokens):
    a, *W = p.values()
    R, S = W, [0, 0]

    def f(x, W):
        pairs = torch.stack([x[i] * x[j] for i in range(SIZE) for j in range(i, SIZE)])
        return x + W[1] @ F.gelu(W[0] @ torch.cat([a[:1], a[1] * x, a[2] * pairs]))

    for start in range(0, TIME, CHUNK):
        chunk, window = tokens[start : start + CHUNK], tokens[max(0, start - CHUNK) : start + CHUNK]
        yield from (f(token[0], W) for token in chunk)
        g = grad(lambda W, c=window: sum(lr * (f(k, W) - v).square().sum() / 2 for _, k, v, lr, *_ in c), W)
        eta, beta, size = (torch.stack([token[i] for token in chunk]) for i in (4, 5, 6))
        S = [eta.mean() * s + each for s, each in zip(S, g, strict=True)]
        W = [
            r + beta.prod() * (w - r) - size.mean().sigmoid() * muon(s)
            for w, r, s in zip(W, R, S, strict=True)
        ]


def miras(name):
    def loop(p, tokens):
        W = A = R = [p["f.0.weight"], p["f.2.weight"]]

        def f(x, W):
            z = W[1] @ F.gelu(W[0] @ x)
            return x + F.layer_norm(z, [SIZE], p["norm.weight"], p["norm.bias"], 1e-6)

        for t, (q, k, v, lr, _, alpha, *extra) in enumerate(tokens):
            q, k, v = ROOT * q, ROOT * k, ROOT * v
            W0 = W if t % CHUNK == 0 else W0  # noqa: F821
            e = f(k, W0) - v
            if name == "moneta":
                e = 3 * torch.tanh(100 * e) * (e.square() + 1e-6)
            elif name == "yaad" and e.square().mean().sqrt() > (delta := F.softplus(extra[0])):
                e = delta * e.sign()
            g = grad(lambda W, k=k, e=e: f(k, W) @ e, W0)
            W, A = (
                [r + alpha * (x - r) - lr / SIZE * each for x, r, each in zip(X, R, g, strict=True)]
                for X in (W, A)
            )
            yield f(q, W) / ROOT
            if t % CHUNK == CHUNK - 1 and name == "moneta":
                W = [a / (a.norm(4) / r.norm(4)) ** 2 for a, r in zip(A, R, strict=True)]
            if t % CHUNK == CHUNK - 1 and name == "memora":
                W = [0.1 * (a.shape[1] * (a / 0.1).softmax(1) - 1) for a in A]

    return loop


LOOPS = {
    "ttt-linear": ttt,
    "ttt-mlp": ttt,
    "gated-deltanet": gated_deltanet,
    "lact": lact,
    "atlas": atlas,
    **{name: miras(name) for name in ("moneta", "yaad", "memora")},
}


@pytest.mark.parametrize("backend", ["chunked", "reference"])
@pytest.mark.parametrize("name", MEMORIES)
def test_a_memory_follows_its_equations(name, backend):
    layer = perturb(MEMORIES[name](SIZE, heads=1, chunk_size=CHUNK)).double().requires_grad_(False)
    update, rule = layer._update, layer._update.rule
    q, k, v = F.normalize(torch.randn(3, 1, TIME, 1, SIZE, dtype=torch.float64), dim=-1)
    lr, eta, beta = torch.rand(3, 1, TIME, 1, dtype=torch.float64)
    extra = [1 + torch.randn_like(lr) for _ in rule.extra_gates]
    extra += [0.3 * torch.randn_like(lr) for _ in rule.place_gates]
    lr, state = 0.2 * lr, layer._initial_state(1, None).memory
    y = run_scan(Tokens(q, k, v, lr, eta.log(), beta.log()), state, update, None, None, backend, *extra)[0]

    shapes = update.structure.parameters if update.structure else {"W": layer.initial_weights[0][0]}
    values = update.network(state.weights).split(state.weights)
    parameters = {key: w.reshape(like.shape) for (key, like), w in zip(shapes.items(), values, strict=True)}
    tokens = list(zip(*(x[0, :, 0] for x in (q, k, v, lr, eta, beta, *extra)), strict=True))
    torch.testing.assert_close(
        y[0, :, 0], torch.stack(list(LOOPS[name](parameters, tokens))), rtol=1e-7, atol=1e-7
    )


@pytest.mark.parametrize("backend", ["auto", "chunked", "reference"])
def test_gated_deltanet_equals_transformers(backend):
    q, k, v = F.normalize(torch.randn(3, 2, 70, 2, 16), dim=-1)
    lr, log_retention = torch.rand(2, 70, 2), -torch.rand(2, 70, 2)
    log_retention[:, 30] = -50  # forgets everything
    inputs = [x.requires_grad_() for x in (q.clone(), 1.2 * k, v.clone(), log_retention, lr)]
    theirs, last = torch_chunk_gated_delta_rule(*inputs, output_final_state=True)
    ours, state = memory_scan(
        inputs[0] / 4,  # Theirs scales the queries.
        *inputs[1:3],
        MemoryState.initial([torch.zeros(2, 2, 16, 16)]),
        lr=lr,
        log_retention=log_retention,
        rule=GatedDelta(),
        decay_to="zero",
        backend=backend,
    )
    results = [
        (y, W, torch.autograd.grad(y.sin().sum(), inputs))
        for y, W in ((ours, state.weights[0]), (theirs, last))
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("error")  # None may fall back to the token loop.
@pytest.mark.parametrize("name", MEMORIES)
def test_a_memory_keeps_the_contract(name):
    fw.testing.check_memory(MEMORIES[name](16, heads=2, chunk_size=4), long=128)


@pytest.mark.slow
@pytest.mark.parametrize("name", MEMORIES)
def test_a_memory_is_stable_on_long_streams(name):
    fw.testing.check_memory(MEMORIES[name](16, heads=1, chunk_size=16), long=65536 if LONG_TESTS else 2048)
