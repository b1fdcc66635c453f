"""`product` is `@`, whichever library computes it."""

import pytest
import torch

from fastweights.ops import matrices
from fastweights.ops.matrices import newton_schulz, product


@pytest.fixture(autouse=True)
def onednn_at_any_size(monkeypatch):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    monkeypatch.setattr(matrices, "_ONEDNN_IS_FASTER", True)
    monkeypatch.setattr(matrices, "_FEWEST_MULTIPLICATIONS", 0)


LAYOUTS = {
    "plain": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "sliced": lambda x: torch.cat([x, x], -1)[..., 3 : 3 + x.shape[-1]],
    "expanded": lambda x: x[..., :1].expand_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize(
    "shapes", [((40, 17), (17, 33)), ((2, 20, 33), (33, 17)), ((2, 3, 20, 17), (2, 3, 17, 19))]
)
def test_it_has_the_value_and_both_derivatives_of_torchs_product(shapes, layout):
    leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
    assert matrices.suits_onednn(*leaves)

    def results(multiply):
        y = multiply(*map(layout, leaves)).mul_(0.1)
        first = torch.autograd.grad(y.square().mean(), leaves, create_graph=True)
        return y, first, torch.autograd.grad(sum(d.square().sum() for d in first), leaves)

    torch.testing.assert_close(results(product), results(torch.matmul), atol=1e-5, rtol=1e-4)


def test_it_keeps_no_input_of_a_frozen_matrix():
    x, frozen, kept = torch.randn(20, 17, requires_grad=True), torch.randn(17, 33), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape) or t, lambda t: t):
        product(x, frozen).sum().backward()
    assert kept == [frozen.shape]
    torch.testing.assert_close(x.grad, frozen.sum(1).expand_as(x))


def test_it_follows_autocast_vmap_and_torchs_errors():
    a, b = torch.randn(3, 20, 17), torch.randn(17, 33)
    with torch.autocast("cpu"):
        assert product(a, b).dtype == torch.bfloat16
    torch.testing.assert_close(torch.vmap(product, (0, None))(a, b), a @ b)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        product(a, b.T)


def test_newton_schulz_is_the_same_on_both_libraries():
    x = torch.randn(2, 20, 40)
    torch.testing.assert_close(newton_schulz(x), newton_schulz(x.double()).float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("steps", [1, 5, 8])
@pytest.mark.parametrize("shape", [(2, 5, 7), (2, 4, 30), (30, 4)])
def test_newton_schulz_has_the_value_and_both_derivatives_of_its_plain_steps(shape, steps):
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)

    def plain(y, steps):
        y = y / y.norm(dim=(-2, -1), keepdim=True)
        for _ in range(steps):
            gram = y @ y.mT
            y = 3.4445 * y + (-4.7750 * gram + 2.0315 * gram @ gram) @ y
        return y

    def results(function):
        y = function(x, steps)
        (first,) = torch.autograd.grad(y.sin().sum(), x, retain_graph=True)
        (again,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        return y, first, torch.autograd.grad(again.square().sum(), x)

    torch.testing.assert_close(results(newton_schulz), results(plain))


def test_newton_schulz_keeps_its_precision_on_a_wide_matrix_of_nearly_low_rank():
    x = torch.linalg.qr(torch.randn(32, 32))[0] * torch.logspace(0, -6, 32) @ torch.randn(32, 400)
    exact = newton_schulz(x.double())
    assert (newton_schulz(x) - exact).norm() < 5e-5 * exact.norm()
