"""Bandwidths and the algebra of kernels."""

import pytest
import torch

import torchkme as kme
from tests import oracle
from torchkme.kernels import Deep, Energy, Gaussian, Laplace, Linear, Matern, RationalQuadratic, TensorProduct


def test_resolve_copies_and_shares_parameters():
    x, y = torch.randn(30, 2), torch.randn(21, 2, dtype=torch.float64)
    kernel = Gaussian(learnable=True)
    resolved = kernel.resolve(x, y)
    assert (kernel.bandwidth, kernel.is_resolved, resolved.is_resolved) == ("median", False, True)
    assert resolved.bandwidth.item() == pytest.approx(oracle.median(x, y), rel=1e-12)
    resolved(x, y).sum().backward()
    assert kernel.log_stretch.grad > 0


def test_losses_take_the_median_per_call_and_without_gradient():
    x, y = torch.randn(30, 2, requires_grad=True), 5 * torch.randn(30, 2)
    pairs = [
        (kme.mmd2(x, y), kme.mmd2(x, y, Gaussian(oracle.median(x, y)))),
        (kme.hsic(x, y), kme.hsic(x, y, Gaussian(oracle.median(x)), Gaussian(oracle.median(y)))),
    ]
    for actual, expected in pairs:
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(torch.autograd.grad(actual, x), torch.autograd.grad(expected, x))


def test_median_per_feature():
    x = torch.randn(40, 70) * torch.logspace(-3, 3, 70)
    expected = torch.tensor([oracle.median(column[:, None]) for column in x.T])
    torch.testing.assert_close(Gaussian("median_per_feature").resolve(x).bandwidth, expected)


@pytest.mark.parametrize("order", ["shuffled", "sorted", "periodic"])
def test_subsampled_median_is_close_and_leaves_the_rng_alone(order):
    x = torch.randn(3072, 1)
    x = {"shuffled": x, "sorted": x.sort(0).values, "periodic": x + torch.arange(3072)[:, None] % 8}[order]
    state = torch.get_rng_state()
    bandwidth = Gaussian().resolve(x).bandwidth
    assert torch.equal(state, torch.get_rng_state())
    assert bandwidth == Gaussian().resolve(x).bandwidth
    assert bandwidth.item() == pytest.approx(oracle.median(x), rel=0.1)


def test_a_learnable_bandwidth_stays_positive():
    kernel = Gaussian(0.7, learnable=True)
    assert kernel.bandwidth.item() == 0.7
    optimiser = torch.optim.SGD(kernel.parameters(), lr=10)
    kernel.bandwidth.backward()
    optimiser.step()
    assert 0 < kernel.bandwidth < 0.01


def test_learnable_mixture_weights():
    x = torch.randn(9, 2, dtype=torch.float64)
    weight = torch.nn.Parameter(torch.tensor(0.4, dtype=torch.float64))
    kernel = sum([weight * Gaussian(1.0), Laplace(1.0)]) * (2 * Linear())
    kernel(x).sum().backward()
    assert list(kernel.parameters()) == [weight]
    torch.testing.assert_close(weight.grad, 2 * (oracle.gaussian(x, x) * oracle.linear(x, x)).sum())


@pytest.mark.parametrize(
    ("kernel", "characteristic", "bounded"),
    [
        (Gaussian(), True, True),
        (Linear(), False, False),
        (Energy(), True, False),
        (Gaussian() + Linear(), True, False),
        (0.5 * Gaussian() * Laplace(), True, True),
    ],
)
def test_properties(kernel, characteristic, bounded):
    assert (kernel.is_characteristic, kernel.is_bounded) == (characteristic, bounded)


@pytest.mark.parametrize(
    "combine",
    [
        lambda first, second: Deep(lambda rows: 100 * rows, first) + second,
        lambda first, second: first * Deep(lambda rows: 100 * rows, second),
        lambda first, second: first + TensorProduct(second, second, 1),
        lambda first, second: TensorProduct(first, second, 1),
    ],
)
def test_a_kernel_used_twice_takes_a_median_in_each_place(combine):
    x, y, shared = torch.randn(40, 2) * torch.tensor([1, 30]), torch.randn(40), Gaussian(learnable=True)
    kernel = combine(shared, shared)
    resolved = kernel.resolve(x)
    torch.testing.assert_close(resolved(x).to_dense(), kernel(x).to_dense())
    assert [id(parameter) for parameter in resolved.parameters()] == [id(shared.log_stretch)]

    fitted, fresh = kme.nn.KernelRidge(kernel).fit(x, y), kme.nn.KernelRidge(kernel)
    fresh.load_state_dict(fitted.state_dict())
    torch.testing.assert_close(fresh(x), fitted(x))


@pytest.mark.parametrize(
    "make", [lambda nu: Matern(1.0, nu), lambda alpha: RationalQuadratic(1.0, alpha), lambda gain: gain * Laplace(1.0)]
)
def test_different_kernels_print_differently(make):
    assert repr(make(1.5)) != repr(make(2.5))


def test_tensor_product_arguments():
    x = torch.randn(9, 2)
    expected = Gaussian()(x[:, 0]) * Laplace()(x[:, 1])
    torch.testing.assert_close(TensorProduct(None, Laplace(), 1)(x).to_dense(), expected.to_dense())
    with pytest.raises(TypeError, match="kernel_y must be a kernel"):
        TensorProduct(None, "gaussian", 1)
    with pytest.raises(ValueError, match="split must be a whole number"):
        TensorProduct(None, None, 1.5)
