"""Each optimizer equals a literal loop of its equations."""

import copy
import gc
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fastweights.optim import M3, DeepMomentum, DeltaGD, DeltaMomentum

# Each shape of parameter, and the stack of matrices that it stands for.
SHAPES = {
    (3, 5): (1, 3, 5),
    (5, 3): (1, 5, 3),
    (4,): (1, 1, 4),
    (): (1, 1, 1),
    (2, 3, 4): (2, 3, 4),
    (3, 2, 2, 2): (1, 3, 8),
}
every_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)
STEPS = 11
RATES = [0.1 / (1 + step) for step in range(STEPS)]


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def run(kind, gradients, **options):
    """The weights after `gradients`, from zero, with a scheduler setting `RATES`."""
    weight = nn.Parameter(torch.zeros_like(gradients[0]))
    optimizer = kind([weight], lr=RATES[0], **options)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    for gradient in gradients:
        weight.grad = gradient.clone()
        optimizer.step()
        schedule.step()
        assert torch.equal(weight.grad, gradient)
    return weight.detach()


def assert_follows(loop, kind, shape, scale=1.0, **options):
    """`loop` takes the gradients of one matrix, and returns its weights."""
    gradients = scale * randn(STEPS, *shape)
    expected = torch.stack([loop(one) for one in gradients.view(STEPS, *SHAPES[shape]).unbind(1)])
    assert_close(run(kind, gradients, **options), expected.view(shape), rtol=1e-9, atol=1e-12)


def newton_schulz(x, steps=5):
    """By singular values, which the iteration maps one by one."""
    left, s, right = torch.linalg.svd(x / x.norm() if x.any() else x, full_matrices=False)
    for _ in range(steps):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    return left * s @ right


@every_shape
def test_delta_momentum_is_equation_49(shape):
    def loop(gradients):
        w = m = torch.zeros_like(gradients[0])
        for lr, g in zip(RATES, gradients, strict=True):
            assert g.norm() < 1
            m = m @ (0.8 * torch.eye(g.shape[1], dtype=g.dtype) - g.T @ g) - lr * g
            w = w + m
        return w

    assert_follows(loop, DeltaMomentum, shape, scale=0.1, momentum=0.8)


@every_shape
@pytest.mark.parametrize("erasure", [0.0, 0.3], ids=["equation 47", "bounded"])
def test_delta_momentum_with_a_preconditioner(shape, erasure):
    def loop(gradients):
        w = m = v = torch.zeros_like(gradients[0])
        for t, (lr, g) in enumerate(zip(RATES, gradients, strict=True), 1):
            v = 0.7 * v + 0.3 * g**2
            p = 1 / ((v / (1 - 0.7**t)).sqrt() + 0.01)
            m = 0.9 * m - erasure * m @ g.T @ g / max(1, erasure * g.norm() ** 2) - lr * p * g
            w = w + m
        return w

    assert_follows(loop, DeltaMomentum, shape, erasure=erasure, precondition=True, square_decay=0.7, eps=0.01)


@every_shape
@pytest.mark.parametrize("iterations", [0, 3], ids=["equation 50", "equation 52"])
def test_deep_momentum_is_gradient_descent_on_its_objective(shape, iterations):
    def memory(u, m, a, b):
        h = F.silu(u / u.square().sum(1).mean().sqrt() @ a)
        return m + h / h.norm() @ b

    def loop(gradients):
        w = m = torch.zeros_like(gradients[0])
        a = start = torch.randn(w.shape[1], 6, generator=torch.Generator().manual_seed(0)).double()
        b = w.new_zeros(6, w.shape[1])
        for lr, u in zip(RATES, gradients, strict=True):
            dm, da, db = torch.func.grad(lambda u, *x: (memory(u, *x) * u).sum(), (1, 2, 3))(u, m, a, b)
            a = start + 0.8 * (a - start) - (da / (u.norm() * b.norm()) if b.any() else 0)
            m, b = 0.8 * m - dm, 0.8 * b - db
            w = w + lr * (newton_schulz(memory(u, m, a, b), iterations) if iterations else memory(u, m, a, b))
        return w

    assert_follows(loop, DeepMomentum, shape, momentum=0.8, hidden=6, newton_schulz_steps=iterations)


def test_a_linear_memory_gives_sgd_and_muon():
    gradients = torch.randn(STEPS, 4, 12)
    plain = run(DeepMomentum, gradients, hidden=0, newton_schulz_steps=0)
    assert_close(plain, run(torch.optim.SGD, gradients, momentum=0.9))
    ours = run(DeepMomentum, gradients, hidden=0)
    muon = run(torch.optim.Muon, gradients, momentum=0.9, nesterov=False, weight_decay=0)
    assert (ours - muon).norm() < 0.03 * muon.norm()  # torch iterates in bfloat16.


@every_shape
@pytest.mark.parametrize("averages", [False, True], ids=["as printed", "averages"])
def test_m3_is_algorithm_1(shape, averages):
    betas = (0.9, 0.8, 0.7)
    keep, gain = (betas, [1 - beta for beta in betas]) if averages else ((1, 1, 1), betas)

    def loop(gradients):
        w = m1 = m2 = v = torch.zeros_like(gradients[0])
        for start in range(0, STEPS, 3):
            m2 = keep[2] * m2 + gain[2] * gradients[max(0, start - 3) : start].sum(0)
            o2 = newton_schulz(m2)
            for t, g in enumerate(gradients[start : start + 3], start):
                m1 = keep[0] * m1 + gain[0] * g
                v = keep[1] * v + gain[1] * g**2
                corrected = v / (1 - betas[1] ** (t + 1)) if averages else v
                w = w - RATES[t] * (newton_schulz(m1) + 0.4 * o2) / (corrected.sqrt() + 0.01)
        return w

    assert_follows(loop, M3, shape, betas=betas, slow_weight=0.4, period=3, eps=0.01, averages=averages)


@pytest.mark.parametrize(
    ("kind", "name", "default", "papers"),
    [(DeltaGD, "erasure", 0.01, 1), (DeepMomentum, "newton_schulz_steps", 5, 0)],
)
def test_the_default_is_what_trains_well_and_a_saved_state_keeps_its_own(kind, name, default, papers):
    layer = nn.Linear(2, 2)
    new, old = (kind(layer if kind is DeltaGD else layer.parameters(), **x) for x in ({}, {name: papers}))
    assert new.param_groups[0][name] == default
    new.load_state_dict(old.state_dict())
    assert new.param_groups[0][name] == papers


def test_delta_gd_solves_the_proximal_problem():
    """Equation 57 is the minimum of equation 56."""
    layer = nn.Linear(4, 3, bias=False).double()
    before, x, u = layer.weight.detach().clone(), F.normalize(randn(4), dim=0), randn(3)
    optimizer = DeltaGD(layer, lr=0.7, erasure=1)
    (layer(x) @ -u).backward()
    optimizer.step()
    w = layer.weight.detach().requires_grad_()
    objective = (w @ x - u).square().sum() / 2 + (w - before).square().sum() / (2 * 0.7)
    assert torch.autograd.grad(objective, w)[0].abs().max() < 1e-12


class Twice(nn.Module):
    """Tied embeddings, a bias, a layer that runs twice, and a change in place to its output."""

    def __init__(self):
        super().__init__()
        self.embed, self.layer, self.head = nn.Embedding(7, 4), nn.Linear(4, 4), nn.Linear(4, 7, bias=False)
        self.head.weight = self.embed.weight
        self.double()

    def forward(self, ids, call=lambda block, x: block(x)):
        first = self.embed(ids)
        second = call(self.block, first)
        last = call(self.block, second)
        # The first position is padding.
        return self.head(last)[:, 1:].sin().mean(), [x[:, 1:].detach() for x in (first, second, last)]

    def block(self, x):
        return self.layer(input=x).tanh_()


@pytest.mark.parametrize("reentrant", [None, False, True], ids=["plain", "checkpointed", "reentrant"])
def test_delta_gd_is_equation_57_over_accumulated_batches(reentrant):
    def call(block, x):
        return block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)

    def erase(weight, inputs):
        rows = [x / x.norm() for batch in inputs for x in batch.flatten(0, 1)]
        weight -= 0.2 * 0.6 * weight @ sum(torch.outer(x, x) for x in rows) / len(rows)

    model = Twice()
    reference, optimizer = copy.deepcopy(model), DeltaGD(model, lr=0.25, erasure=0.6)
    model(torch.randint(7, (2, 3)))[0].backward()
    optimizer.zero_grad()  # That batch must leave no trace.
    for _ in range(3):
        seen = []
        for ids in (torch.randint(7, (2, 3)), torch.randint(7, (1, 5))):
            model(ids, call)[0].backward()
            model(6 - ids)  # Nor must one that is only evaluated.
            loss, inputs = reference(ids)
            loss.backward()
            seen.append(inputs)
        optimizer.step()
        with torch.no_grad():
            erase(reference.layer.weight, [x for inputs in seen for x in inputs[:2]])
            erase(reference.head.weight, [inputs[2] for inputs in seen])
            for parameter in reference.parameters():
                parameter -= 0.2 * parameter.grad
        model.zero_grad()
        reference.zero_grad()
    assert_close(model.state_dict(), reference.state_dict(), rtol=1e-10, atol=1e-12)


def test_delta_gd_watches_only_its_own_weights():
    layer, x = nn.Linear(3, 2), torch.randn(5, 3)
    optimizer = DeltaGD(layer)
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        other(x).sum().backward()
    torch.func.grad(lambda w: torch.func.functional_call(layer, {"weight": w}, x).sum())(torch.ones(2, 3))
    before, layer.weight.grad = layer.weight.detach().clone(), torch.zeros(2, 3)
    optimizer.step()
    assert torch.equal(layer.weight, before)
    del optimizer
    gc.collect(1)
    assert not layer._forward_hooks


def build(kind, model, groups=None, **options):
    return (
        kind(model, groups, **options) if kind is DeltaGD else kind(groups or model.parameters(), **options)
    )


every_kind = pytest.mark.parametrize("kind", [DeltaGD, DeltaMomentum, DeepMomentum, M3])


@every_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_groups_closures_and_weight_decay(kind, dtype):
    model = nn.ModuleList(nn.Linear(3, 3) for _ in range(4)).to(dtype)
    trained, stopped, decayed, unused = (layer.weight for layer in model)
    before = [layer.weight.detach().clone() for layer in model]
    groups = [{"params": [trained, unused]}, {"params": [stopped], "lr": 0.0}]
    optimizer = build(kind, model, groups, lr=0.25)
    optimizer.add_param_group({"params": [decayed], "weight_decay": 2.0})

    def closure():
        x = torch.randn(4, 3, dtype=dtype)
        (model[0](x) + model[1](x) + 0 * model[2](x)).sum().backward()
        return 7

    assert optimizer.step(closure) == 7
    assert trained.isfinite().all() and not torch.equal(trained, before[0])
    assert_close([stopped, decayed, unused], [before[1], before[2] / 2, before[3]], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (DeltaGD, "lr", -1.0),
        (DeltaGD, "erasure", 1.5),
        (DeltaGD, "weight_decay", float("inf")),
        (DeltaMomentum, "lr", float("nan")),
        (DeltaMomentum, "momentum", 1.0),
        (DeltaMomentum, "erasure", -1.0),
        (DeltaMomentum, "precondition", "adam"),
        (DeltaMomentum, "square_decay", 1.0),
        (DeltaMomentum, "eps", 0.0),
        (DeepMomentum, "momentum", "0.9"),
        (DeepMomentum, "hidden", 2.5),
        (DeepMomentum, "newton_schulz_steps", -1),
        (M3, "betas", (0.9, 0.99)),
        (M3, "betas", (0.9, 0.99, 1.0)),
        (M3, "period", 0),
        (M3, "slow_weight", -0.1),
        (M3, "eps", 0.0),
    ],
)
def test_invalid_hyperparameters_are_refused(kind, name, value):
    model = nn.Linear(2, 2)
    with pytest.raises(ValueError, match=name):
        build(kind, model, **{name: value})
    with pytest.raises(ValueError, match=name):
        build(kind, model, [{"params": model.parameters(), name: value}])


def test_delta_gd_asks_for_the_model():
    with pytest.raises(TypeError, match="give it the model"):
        DeltaGD(nn.Linear(2, 2).parameters())


@every_kind
def test_sparse_gradients_are_refused(kind):
    model = nn.Embedding(3, 2, sparse=True)
    optimizer = build(kind, model)
    model(torch.tensor([1])).sum().backward()
    with pytest.raises(ValueError, match="dense"):
        optimizer.step()


@pytest.mark.parametrize(
    ("kind", "options"), [(DeltaMomentum, dict(precondition=True)), (M3, dict(eps=1e-8))], ids=["delta", "m3"]
)
def test_squared_gradients_survive_float16_and_a_reload(kind, options):
    """Here a square is 10⁻⁸, which is zero in float16."""
    gradients = (1e-4 * torch.randn(4, 3, 5).sign()).half()
    lr = 1e-6 if kind is M3 else 1e-2  # M3 divides a unit direction by the gradient's size.

    def weights(dtype):
        weight, saved = nn.Parameter(torch.zeros(3, 5, dtype=dtype)), None
        for gradient in gradients:
            optimizer = kind([weight], lr=lr, **options)
            if saved:
                optimizer.load_state_dict(saved)
            weight.grad = gradient.to(dtype)
            optimizer.step()
            saved = optimizer.state_dict()
        return weight.detach().double()

    exact = weights(torch.float64)
    assert (weights(torch.float16) - exact).norm() < 0.02 * exact.norm()
