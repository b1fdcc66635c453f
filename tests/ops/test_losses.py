"""The loss in slices is PyTorch's, and transformers'."""

import pytest
import torch
import torch.nn.functional as F
from transformers.loss.loss_utils import ForCausalLMLoss

from fastweights.lab.timing.measure import peak_bytes_of
from fastweights.ops import losses
from fastweights.ops.losses import cross_entropies, next_token_loss


@pytest.fixture
def short_slices(monkeypatch):
    monkeypatch.setattr(losses, "_LOGITS_IN_CACHE", 100)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_it_has_the_value_and_both_derivatives_of_cross_entropy(short_slices, dtype):
    logits, targets = torch.randn(50, 11, dtype=dtype, requires_grad=True), torch.randint(11, (50,))
    targets[::7] = -100
    weights = torch.rand(50)

    def results(each):
        (first,) = torch.autograd.grad((each * weights).sum(), logits, retain_graph=True)
        (again,) = torch.autograd.grad((each * weights).sum(), logits, create_graph=True)
        return each, first, torch.autograd.grad(again.square().sum(), logits)

    wide = logits.to(torch.promote_types(dtype, torch.float32))
    expected = results(F.cross_entropy(wide, targets, reduction="none"))
    torch.testing.assert_close(results(cross_entropies(logits, targets)), expected)
    with pytest.raises(IndexError, match="out of bounds"):
        cross_entropies(logits, torch.full((50,), 11))


@pytest.mark.parametrize(
    "options",
    [{}, {"num_items_in_batch": 7}, {"ignore_index": 3}, {"shift_labels": torch.arange(60).view(2, 30) % 11}],
)
def test_a_models_loss_is_that_of_transformers(short_slices, options):
    logits, labels = torch.randn(2, 30, 11), torch.randint(11, (2, 30))
    labels[0, :5] = options.get("ignore_index", -100)
    expected = ForCausalLMLoss(logits, labels, 11, **options)
    torch.testing.assert_close(next_token_loss(logits, labels, 11, **options), expected)


def test_it_makes_one_tensor_as_large_as_the_logits():
    logits, targets = torch.randn(1024, 2048, requires_grad=True), torch.randint(2048, (1024,))
    assert peak_bytes_of(lambda: cross_entropies(logits, targets).sum().backward()) < 1.2 * logits.nbytes
