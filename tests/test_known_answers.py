"""MMD and HSIC against closed forms."""

import math

import numpy as np
import pytest
import torch

import torchkme as kme
from tests import oracle
from torchkme.kernels import Gaussian, Linear


@pytest.mark.parametrize(("bandwidth", "shift"), [(1.0, 1.0), (2.0, 0.5), (0.8, 3.0)])
def test_mmd_of_two_gaussians_by_quadrature(bandwidth, shift):
    nodes, weights = np.polynomial.hermite_e.hermegauss(120)
    spread = bandwidth**2 + 2
    exact = 2 * bandwidth / math.sqrt(spread) * (1 - math.exp(-(shift**2) / (2 * spread)))
    actual = kme.mmd2(nodes, nodes + shift, Gaussian(bandwidth), x_weights=weights, y_weights=weights)
    assert actual.item() == pytest.approx(exact, abs=1e-12)


def test_mmd_of_two_gaussians_by_sampling():
    n = 20_000
    estimate = kme.mmd2(torch.randn(n), torch.randn(n) + 1, Gaussian(1.0), unbiased=True)
    assert estimate.item() == pytest.approx(0.1772676, abs=3 * 0.014 * math.sqrt(1000 / n))


@pytest.mark.parametrize("unbiased", [False, True])
def test_hsic_of_a_bivariate_normal(unbiased):
    n, covariance, identity = 20_000, torch.tensor([[1, 0.6], [0.6, 1]]), torch.eye(2)
    exact = (identity + 2 * covariance).det() ** -0.5 + 1 / 3 - 2 * (2 * identity + covariance).det() ** -0.5
    x, y = torch.linalg.cholesky(covariance) @ torch.randn(2, n)
    estimate = kme.hsic(x, y, Gaussian(1.0), Gaussian(1.0), unbiased=unbiased)
    assert estimate.item() == pytest.approx(exact.item(), abs=3 * 0.0016 * math.sqrt(1000 / n))


@pytest.mark.parametrize(("n", "d"), [(300, 3), (20, 50)])
def test_linear_hsic_is_the_squared_covariance_even_far_from_the_origin(n, d):
    x = torch.randn(n, d) + 1000
    y = x[:, :2] + torch.randn(n, 2)
    covariance = torch.cov(torch.cat([x, y], 1).double().T, correction=0)[:d, d:]
    assert kme.hsic(x, y, Linear(), Linear()).item() == pytest.approx(covariance.square().sum().item(), rel=1e-5)


@pytest.mark.parametrize("unbiased", [False, True])
def test_cka(unbiased):
    x = torch.randn(80, 4, dtype=torch.float64)
    y = x[:, :2].sin()
    expected = oracle.cka(oracle.gaussian(x, x, oracle.median(x)), oracle.gaussian(y, y, oracle.median(y)), unbiased)
    torch.testing.assert_close(kme.nn.CKALoss(unbiased=unbiased)(x, y), expected)
    rotated = 3 * x @ torch.linalg.qr(torch.randn(4, 4, dtype=torch.float64)).Q
    assert kme.cka(x, rotated, unbiased=unbiased).item() == pytest.approx(1)
