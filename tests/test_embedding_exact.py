"""Gaussian embeddings, covariance operators and the Fourier picture, against quadrature and closed forms."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import torchkme as kme
from tests import oracle
from torchkme import Covariance, Embedding, GaussianEmbedding, SecondMoment
from torchkme.embedding import _fourier
from torchkme.kernels import Energy, Gaussian, Laplace, Linear, Matern

UNIT = Gaussian(1.0)


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def quadrature(mean, covariance, order=40):
    """Gauss-Hermite nodes and weights for a Gaussian in one or two dimensions."""
    nodes, weights = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(order))
    grid = torch.cartesian_prod(*[nodes] * len(mean)).reshape(-1, len(mean))
    weights = torch.cartesian_prod(*[weights] * len(mean)).reshape(len(grid), -1).prod(1)
    return mean + grid @ torch.linalg.cholesky(covariance).T, weights / weights.sum()


def mixtures(kernel, device):
    """Each way to give a mixture, beside its quadrature."""
    means, weights, variances, roots = randn(3, 2), randn(3), 0.1 + torch.rand(3, 2).double() / 3, randn(3, 2, 2) / 4
    full = roots @ roots.mT
    for name, spread, covariances in [
        ("variance", variances[0, 0], variances[0, 0] * torch.eye(2).double().expand(3, 2, 2)),
        ("variance", variances[:, :1], variances[:, :1, None] * torch.eye(2)),
        ("variance", variances, variances.diag_embed()),
        ("covariance", full[0], full[0].expand(3, 2, 2)),
        ("covariance", full, full),
    ]:
        nodes, masses = zip(*[quadrature(*pair, 20) for pair in zip(means, covariances, strict=True)], strict=True)
        twin = Embedding(kernel, torch.cat(nodes), (weights[:, None] * torch.stack(masses)).flatten()).to(device)
        yield GaussianEmbedding(kernel, means.to(device), weights=weights.to(device), **{name: spread.to(device)}), twin


@pytest.mark.parametrize("kernel", [Gaussian(1.5), Gaussian([1.5, 2.0], scales=(1, 2))], ids=["plain", "scales"])
def test_gaussian_mixtures_match_quadrature(kernel, device):
    z, batch = randn(4, 2).to(device), Embedding(kernel, randn(5, 2), randn(2, 5)).to(device)
    pairs = list(mixtures(kernel, device))
    for exact, twin in pairs:
        assert_close(exact(z), twin(z), atol=1e-13, rtol=0)
        assert_close((exact.inner(batch), batch.inner(exact)), (twin.inner(batch),) * 2, atol=1e-13, rtol=0)
        assert_close((batch[0] - 2 * exact).norm(), (batch[0] - 2 * twin).norm(), atol=1e-13, rtol=0)
        assert_close(exact.witness(batch[0])(z), twin.witness(batch[0])(z), atol=1e-13, rtol=0)
        for other, other_twin in pairs[2:4]:
            with kme.use_backend("torch"):  # which adds up the quadrature's many pairs with no error but rounding
                expected = twin.inner(other_twin)
            assert_close(exact.inner(other), expected, atol=1e-13, rtol=0)


@pytest.mark.parametrize(("bandwidth", "shift"), [(1.0, 1.0), (0.3, 2.0), (4.0, 50.0)])
def test_mmd_between_shifted_gaussians(bandwidth, shift):
    kernel, spread = Gaussian(bandwidth), bandwidth**2 + 2
    expected = 2 * bandwidth / math.sqrt(spread) * (1 - math.exp(-(shift**2) / (2 * spread)))
    gap = GaussianEmbedding(kernel, 0.0) - GaussianEmbedding(kernel, shift)
    assert gap.squared_norm().item() == pytest.approx(expected, rel=1e-6)
    assert bandwidth != 1 or expected == pytest.approx(0.1772676, abs=1e-7)


def test_sampling_error_is_as_theory_says():
    prior = GaussianEmbedding(UNIT, 0.0)
    errors = torch.vmap(lambda x: (Embedding(UNIT, x) - prior).squared_norm())(torch.randn(2000, 20))
    assert errors.mean().item() == pytest.approx((1 - 3**-0.5) / 20, rel=0.08)
    estimates = torch.vmap(lambda x, y: kme.mmd2(x, y + 1, UNIT, unbiased=True))(*torch.randn(2, 100, 1000))
    assert abs(estimates.mean() - 0.1772676) < 0.005 and 0.011 < estimates.std() < 0.019


def test_scalar_mixtures_and_offset_means():
    mixture = GaussianEmbedding(UNIT, [-1.0, 2.0], [0.5, 3.0], weights=[0.25, 0.75])
    parts = 0.25 * GaussianEmbedding(UNIT, -1.0, 0.5) + 0.75 * GaussianEmbedding(UNIT, 2.0, 3.0)
    assert_close(mixture([0.0, 1.0]), parts([0.0, 1.0]))
    for spread in ({"variance": 2.0}, {"covariance": [[2.0]]}):
        value = GaussianEmbedding(UNIT, 1e6, **spread)([1e6 + 1])
        assert_close(value, torch.tensor([math.exp(-1 / 6) / math.sqrt(3)]))


def test_gaussian_derivatives():
    def losses(x, means, roots, bandwidth):
        kernel = Gaussian(bandwidth)
        full = GaussianEmbedding(kernel, means, covariance=roots @ roots.mT)
        diagonal = GaussianEmbedding(kernel, means[0], roots[0, 0].square())
        return (Embedding(kernel, x) - diagonal).squared_norm(), (full - diagonal).norm(), full(x)

    inputs = [t.requires_grad_() for t in (randn(4, 2), randn(2, 2), randn(2, 2, 2), torch.tensor(1.2).double())]
    assert torch.autograd.gradcheck(losses, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(losses, inputs, fast_mode=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GaussianEmbedding(Gaussian(), 0.0), "resolve"),
        (lambda: GaussianEmbedding(Laplace(1.0), 0.0), "must be a Gaussian"),
        (lambda: GaussianEmbedding(UNIT, 0.0, -1.0), "variance must be.*-1"),
        (lambda: GaussianEmbedding(UNIT, torch.zeros(2), torch.eye(2)), "covariance="),
        (lambda: GaussianEmbedding(UNIT, torch.zeros(2), covariance=[[1.0, 2.0], [2.0, 1.0]]), "semi-definite"),
        (lambda: GaussianEmbedding(UNIT, torch.zeros(2)) - Embedding(UNIT, randn(4, 3)), "columns"),
        (lambda: GaussianEmbedding(UNIT, 0.0) - Embedding(UNIT, randn(4), randn(2, 4)), "batch of 2"),
        (lambda: Embedding(Gaussian(2.0), randn(4)) - GaussianEmbedding(UNIT, 0.0), "same kernel"),
        (lambda: Covariance(randn(4), None, UNIT)(Embedding(Gaussian(2.0), randn(4))), "same kernel"),
        (lambda: Covariance(randn(4), randn(5)), "same number of rows"),
        (lambda: SecondMoment(randn(4), None, Energy()).hs_norm(), "positive definite"),
        (lambda: kme.spectral_mmd2(*[Embedding(Linear(), randn(4))] * 2), "radial"),
        (lambda: kme.spectral_mmd2(*[kme.joint(randn(4), randn(4))] * 2), "radial"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("kind", [Covariance, SecondMoment])
def test_operators_give_moments_of_functions(kind, weighted, device):
    x, y, counts = randn(15, 2).to(device), randn(15, 1).to(device), torch.randint(1, 4, (15,), device=device)
    operator = kind(x, y, UNIT, Laplace(2.0), weights=counts if weighted else None)
    if weighted:
        x, y = x.repeat_interleave(counts, 0), y.repeat_interleave(counts, 0)
    f = Embedding(UNIT, randn(4, 2), randn(3, 4)).to(device)
    g = Embedding(Laplace(2.0), randn(5, 1), randn(5)).to(device)
    K, L, centred = oracle.gaussian(x, x), oracle.laplace(y, y, 2.0), kind is Covariance
    expected = (f(x) * g(y)).mean(1) - centred * f(x).mean(1) * g(y).mean()
    assert_close(g.inner(operator(f)), expected)
    assert_close(operator.adjoint()(g).inner(f), expected)
    assert_close(operator(lambda points: f[0](points)).inner(g), expected[0])
    assert_close(operator.hs_norm().square(), oracle.hsic(K, L) if centred else (K * L).mean())


def test_hs_norm_of_a_bivariate_normal():
    covariance = torch.tensor([[1.0, 0.6], [0.6, 1.0]], dtype=torch.float64)
    nodes, weights = quadrature(torch.zeros(2), covariance, 30)
    operator = Covariance(nodes[:, 0], nodes[:, 1], UNIT, UNIT, weights=weights)
    assert operator.squared_hs_norm().item() == pytest.approx(0.016616, abs=1e-6)


def test_covariance_of_one_variable_has_the_pca_components_for_eigenfunctions():
    x = randn(40, 2)
    operator, pca = Covariance(x), kme.kernel_pca(None, x, 3)
    assert_close(operator(pca.components)(x), (pca.eigenvalues * pca.components)(x))


def test_weighted_hs_norm_keeps_its_digits_when_tiny():
    x, y, wide = torch.randn(300, 1), torch.randn(300, 1), Gaussian(10.0)
    expected = oracle.hsic(oracle.gaussian(x, x, 10.0), oracle.gaussian(y, y, 10.0)).item()
    assert Covariance(x, y, wide, wide, weights=torch.ones(300)).squared_hs_norm().item() == pytest.approx(
        expected, 1e-4, 0
    )


@pytest.mark.parametrize("entries", [16, 2**17])
def test_characteristic_function_and_its_derivatives(entries, monkeypatch, device):
    monkeypatch.setitem(_fourier._TILE_ENTRIES, device.type, entries)
    inputs = [t.to(device).requires_grad_() for t in (randn(9, 2), randn(2, 9), randn(7, 2))]

    def function(x, weights, t):
        return kme.characteristic_function(Embedding(UNIT, x, weights), t)

    assert_close(function(*inputs), (inputs[1] + 0j) @ (1j * (inputs[0] @ inputs[2].T)).exp())
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_characteristic_function_of_offset_float32_atoms():
    x, t = torch.randn(50, 2) + 1e4, torch.randn(6, 2)
    expected = (1j * (x.double() @ t.double().T)).exp().mean(0).to(torch.complex64)
    assert_close(kme.characteristic_function(Embedding(UNIT, x), t), expected)


def test_mmd_and_the_embedding_are_spectral_integrals():
    kernel, z = Gaussian(2.0), randn(5, 1)
    mu, nu = Embedding(kernel, randn(20, 1)), Embedding(kernel, randn(30, 1) + 1)
    t, weights = quadrature(torch.zeros(1), torch.tensor([[0.25]]).double(), 80)
    gaps = kme.characteristic_function(mu - nu, t)
    assert_close(gaps.abs().square() @ weights, (mu - nu).squared_norm(), atol=1e-14, rtol=0)
    values = ((1j * (z @ t.T)).exp() * kme.characteristic_function(mu, t).conj()).real @ weights
    assert_close(values, mu(z), atol=1e-14, rtol=0)


@pytest.mark.parametrize("kernel", [UNIT, Laplace(1.0), Matern(1.0, 2.5), 3 * UNIT + Laplace(2.0)], ids=repr)
def test_spectral_mmd_estimates_the_mmd(kernel, device):
    mu, nu = Embedding(kernel, torch.randn(40, 3)).to(device), Embedding(kernel, torch.randn(30, 3) + 1).to(device)
    estimates = [kme.spectral_mmd2(mu, nu, 40_000, torch.Generator().manual_seed(1)) for _ in range(2)]
    assert estimates[0] == estimates[1]
    assert_close(estimates[0], (mu - nu).squared_norm(), rtol=0.03, atol=0)
