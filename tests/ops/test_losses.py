"""Cross-entropy in blocks equals torch's, and needs less memory."""

import pytest
import torch
import torch.nn.functional as F

from fastweights.bench.measure import peak_bytes_of
from fastweights.ops import losses


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(losses, "_BLOCK_NUMBERS", 100)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(3, 5), (101, 7), (37, 33), (1, 500), (6, 257)])
def test_the_losses_and_their_gradient_equal_torchs(shape, dtype):
    torch.manual_seed(0)
    logits = (20 * torch.randn(shape[::-1])).to(dtype).T.requires_grad_()
    targets, weights = torch.randint(shape[1], shape[:1]), torch.randn(shape[0])
    expected = F.cross_entropy(losses.widened(logits), targets, reduction="none")
    found = losses.cross_entropies(logits, targets)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad((x * weights).sum(), logits) for x in (found, expected)))


def test_only_the_gradient_is_as_large_as_the_logits():
    logits, targets = torch.randn(64, 1000, requires_grad=True), torch.randint(1000, (64,))
    peak = peak_bytes_of(lambda: torch.autograd.grad(losses.cross_entropies(logits, targets).sum(), logits))
    assert peak < 1.5 * logits.nbytes
