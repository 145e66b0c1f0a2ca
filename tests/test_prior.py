"""GaussianPriorLoss, against quadrature, samples of the prior and its effect on training."""

import numpy as np
import pytest
import scipy.stats
import torch
from torch.testing import assert_close

import torchkme as kme
from tests import losses, oracle
from torchkme.kernels import Gaussian, Laplace
from torchkme.nn import GaussianPriorLoss


@pytest.mark.parametrize("learnable", [False, True])
@pytest.mark.parametrize("bandwidth", [1.3, [1.3], [0.9, 2.0]])
def test_against_quadrature(bandwidth, learnable, backend):
    nodes, weights = [torch.tensor(part) for part in np.polynomial.hermite_e.hermegauss(30)]
    grid, weights = torch.cartesian_prod(nodes, nodes), weights.outer(weights).flatten() / weights.sum() ** 2
    z, loss = (
        torch.randn(50, 2).add(0.5).requires_grad_(),
        GaussianPriorLoss(Gaussian(bandwidth, learnable=learnable, scales=(1, 2))),
    )

    def gram(a, b):
        return sum(oracle.gaussian(a, b, scale * loss.kernel.bandwidth) for scale in (1, 2)) / 2

    expected = gram(z, z).mean() - 2 * (gram(z, grid) @ weights).mean() + weights @ gram(grid, grid) @ weights
    results = [(value.float(), *torch.autograd.grad(value, [z, *loss.parameters()])) for value in (loss(z), expected)]
    assert_close(*results, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("d", [1, 8, 512])
def test_a_median_is_the_priors(d):
    z, median = 3 * torch.randn(40, d, dtype=torch.float64), (2 * scipy.stats.chi2.median(d)) ** 0.5
    for kernel in (Gaussian(), Gaussian(learnable=True)):
        assert_close(GaussianPriorLoss(kernel)(z), losses.prior_mmd2(z, median), rtol=0.02 / d**2, atol=1e-9)


@pytest.mark.parametrize("d", [8, 512])
def test_float32_keeps_its_accuracy_in_many_dimensions(d, backend):
    z, scales = torch.randn(40, d).mul(1.2).requires_grad_(), (1 / 16, 1 / 4, 1, 4)
    value = GaussianPriorLoss(Gaussian(d**0.5, scales=scales))(z)
    expected = sum(losses.prior_mmd2(z, scale * d**0.5) for scale in scales) / 4
    (ours,), (theirs,) = torch.autograd.grad(value, z), torch.autograd.grad(expected, z)
    assert (value - expected).abs() < 1e-6
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()


def test_a_bandwidth_too_narrow_for_the_dimension_underflows_to_the_diagonal(backend):
    z = torch.randn(8, 4096, requires_grad=True)
    value = GaussianPriorLoss(Gaussian(1.0, scales=(0.5, 1)))(z)
    assert_close((value, *torch.autograd.grad(value, z)), (torch.tensor(1 / 8), torch.zeros_like(z)))


@pytest.mark.parametrize("slices", [None, 8])
def test_the_unbiased_loss_averages_zero_under_the_prior(slices):
    batches = torch.randn(2000, 16, 5)
    values = torch.vmap(GaussianPriorLoss(slices=slices, unbiased=True), randomness="different")(batches)
    assert values.mean().abs() < 3 * values.std() / len(values) ** 0.5 < 1e-3


def test_slices_are_drawn_anew_from_the_global_generator(device):
    z, loss = torch.randn(40, 6, device=device) * torch.arange(6, device=device), GaussianPriorLoss(slices=2000)
    torch.manual_seed(1)
    first, second = loss(z), loss(z)
    torch.manual_seed(1)
    assert first == loss(z) != second
    assert_close(first, second, rtol=0.05, atol=0)
    assert_close(loss(z[:, 1]), GaussianPriorLoss(Gaussian(1.0))(z[:, 1]))
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(compiled(z), first, rtol=0.05, atol=0)


@pytest.mark.parametrize("slices", [None, 32])
@pytest.mark.parametrize("start", [0.05, 10])
@pytest.mark.parametrize("d", [2, 8, 64])
def test_the_default_brings_codes_of_any_scale_to_the_prior(d, start, slices):
    loss, log_scale = GaussianPriorLoss(slices=slices), torch.full((d,), start).log().requires_grad_()
    optimiser = torch.optim.Adam([log_scale], 0.05)
    for _ in range(150):
        optimiser.zero_grad()
        loss(torch.randn(128, d) * log_scale.exp()).backward()
        optimiser.step()
    assert 0.85 < log_scale.exp().square().mean().sqrt() < 1.15


def test_integers_and_half_precision_give_the_clean_value():
    z = torch.randint(3, (20, 4))
    for loss, options in [(GaussianPriorLoss(), {}), (GaussianPriorLoss(slices=3), {"directions": torch.rand(3, 4)})]:
        for dtype in (torch.int64, torch.float16, torch.bfloat16):
            assert_close(loss(z.to(dtype), **options), loss(z.float(), **options))


def test_errors_name_the_remedy():
    z = torch.randn(9, 3)
    for kernel in (Laplace(1.0), Gaussian("running_median"), Gaussian("median_per_feature"), 1.0):
        with pytest.raises(ValueError, match="MMDLoss"):
            GaussianPriorLoss(kernel)
    for call, message in [
        (lambda: GaussianPriorLoss(slices=0), "slices must be"),
        (lambda: GaussianPriorLoss(unbiased=True)(z[:1]), "at least 2 row"),
        (lambda: GaussianPriorLoss(Gaussian([1.0, 2.0]))(z), "bandwidth has 2"),
        (lambda: GaussianPriorLoss(Gaussian([1.0, 2.0, 3.0]), 4)(z), "bandwidth has 3"),
        (lambda: GaussianPriorLoss()(z, directions=z), "slices is None"),
        (lambda: GaussianPriorLoss(slices=4)(z, directions=z), "each of 4 slices"),
        (lambda: GaussianPriorLoss(slices=9)(z, directions=z[:, :2]), "same number of columns"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_it_is_the_distance_between_embeddings():
    z, kernel = torch.randn(30, 4), Gaussian(2.0, scales=(0.5, 1))
    expected = (kme.Embedding(kernel, z) - kme.GaussianEmbedding(kernel, torch.zeros(4))).squared_norm()
    assert_close(GaussianPriorLoss(kernel)(z), expected)
