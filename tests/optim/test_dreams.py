"""`Dreams` samples its model's own distribution, and its loss is the divergence from that."""

import pytest
import torch
from helpers import make_model, perturb
from tiny_models import tiny

from fastweights.optim import Dreams


@pytest.fixture(params=["mag", "hope", "gpt2"])
def model(request):
    """In training mode, in which GPT-2 has dropout."""
    model = tiny(request.param).double().train()
    model.config.memory_backend = "chunked"  # Kernels for float64 would take long to compile.
    return model


def test_the_loss_is_the_divergence_from_the_model_as_it_was(model):
    dreams = Dreams(model, length=5, rows=32)
    assert model.training and all(parameter.requires_grad for parameter in model.parameters())
    ids = dreams.ids(3)
    assert ids.shape == (32, 5) and dreams.loss(model.eval(), 3).abs() < 1e-12
    then = model(ids).logits.softmax(-1).detach()
    now = perturb(model)(ids).logits.softmax(-1)
    expected, found = (then * (then / now).log()).sum(-1).mean(), dreams.loss(model, 3)
    gradients = (
        torch.autograd.grad(x, list(model.parameters()), materialize_grads=True) for x in (found, expected)
    )
    torch.testing.assert_close((found, next(gradients)), (expected, next(gradients)))


def test_each_token_is_drawn_from_the_distribution_after_all_those_before(model):
    with torch.no_grad():
        model.get_output_embeddings().weight *= 3
    ids = Dreams(model, length=8, rows=128).ids(0)
    logs = model.eval()(ids).logits[:, :-1].log_softmax(-1)
    # A true sample's surprise is the entropy, on average. Greedy text has less, and a lost context more.
    excess = (logs.exp() * logs).sum(-1) - logs.gather(-1, ids[:, 1:, None])[..., 0]
    assert excess.mean().abs() < 3 * excess.std() / excess.numel() ** 0.5


def test_the_seed_and_the_step_alone_decide_the_dreams():
    model = make_model(variant="window")
    first, again, other = (Dreams(model, length=6, rows=24, seed=seed) for seed in (1, 1, 2))
    random = torch.get_rng_state()
    ids = [first.ids(step) for step in range(5)]
    assert all(torch.equal(again.ids(step), ids[step]) for step in (4, 1, 2))
    assert len(torch.stack([*ids, other.ids(0)]).unique(dim=0)) == 6
    assert torch.equal(torch.get_rng_state(), random)


def test_bad_arguments_are_refused_and_a_diverged_model_has_no_finite_loss():
    model = make_model(variant="window")
    with pytest.raises(TypeError, match="causal language model"):
        Dreams(model.model, length=4)
    with pytest.raises(ValueError, match="rows"):
        Dreams(model, length=4, rows=0)
    assert Dreams(perturb(model, torch.nan), length=4).loss(model, 0).isnan()
