"""The tests of goodness of fit and of conditional independence."""

import itertools
import math

import pytest
import torch

import torchkme as kme
from benchmarks.studies.problems import metropolis, rejected, series
from tests import oracle
from tests.test_significance import assert_drawn_from, seeded
from torchkme.features.tuning import best_residuals
from torchkme.kernels import Delta, Energy, Gaussian, Laplace


def fits(x, **options):
    return kme.goodness_of_fit_test(x, lambda x: -x, permutations=99, **options)


def conditional(x, y, z, **options):
    return kme.conditional_independence_test(x, y, z, permutations=99, **options)


def test_stein_null_matches_enumeration(device):
    x = torch.randn(6, 1, dtype=torch.float64)
    # The Stein kernel of Gaussian(1.0) under a standard normal, differentiated by hand.
    U = oracle.gaussian(x, x) * (x * x.T + 1 - 2 * (x - x.T).square())
    signs = torch.tensor(list(itertools.product([1.0, -1.0], repeat=6)), dtype=torch.float64)
    result = kme.goodness_of_fit_test(x.to(device), -x.to(device), Gaussian(1.0), 1999)
    assert_drawn_from(result, [s @ U @ s / 36 for s in signs])


def test_fit_ignores_units_and_takes_a_differentiated_score():
    x, units = torch.randn(200, 2) + torch.tensor([0.0, 0.5]), torch.tensor([1e-4, 1e4])

    def score(points):
        return torch.autograd.grad(-(points.requires_grad_() / units).square().sum() / 2, points)[0]

    plain, scaled = fits(x, generator=seeded()), kme.goodness_of_fit_test(x * units, score, None, 99, seeded())
    assert plain.pvalue == scaled.pvalue == 0.01 and scaled.statistic == pytest.approx(plain.statistic, rel=1e-3)


def test_fit_is_valid_on_a_markov_chain_and_finds_a_wrong_one():
    assert rejected(lambda: fits(metropolis(300, 1, 1.5)).pvalue, 100)[0] <= 0.09
    assert rejected(lambda: fits(metropolis(300, 1, 1.5), block=1).pvalue, 20)[0] > 0.3
    result = fits(metropolis(2000, 2, 1.5, mean=0.5))
    assert result.pvalue == 0.01 and result.block > 20


def test_fit_refuses_bad_input():
    x = torch.randn(300, 2)
    for message, arguments in {
        r"score must give.*\(300, 2\) of x, got \(300,\)": (x, x[:, 0]),
        "score holds 600 NaN": (x, x * math.nan),
        "twice differentiable": (x, -x, Laplace()),
        "at least 2": (x[:1], -x[:1]),
        "too long": (x.cumsum(0), -x),
    }.items():
        with pytest.raises(ValueError, match=message):
            kme.goodness_of_fit_test(*arguments)


def test_residuals_are_those_of_refits():
    z = torch.randn(25, 1, dtype=torch.float64)
    y, K = torch.cat([(3 * z).sin(), z + torch.randn_like(z)], 1), oracle.gaussian(z, z)
    refits = torch.zeros(13, 25, 2, dtype=torch.float64)
    for step, row in itertools.product(range(13), range(25)):
        others, system = torch.arange(25) != row, torch.ones(25, 25, dtype=torch.float64)
        system[:24, :24], system[24, 24] = K[others][:, others] + 25 * 10 ** (step / 2 - 6) * torch.eye(24), 0
        solution = torch.linalg.solve(system, torch.cat([y[others], y.new_zeros(1, 2)]))
        refits[step, row] = y[row] - K[row, others] @ solution[:24] - solution[24]
    expected = refits[refits.square().sum(1).argmin(0), :, [0, 1]].T
    torch.testing.assert_close(best_residuals([Gaussian(1.0)(z)], y, 25)[0], expected, rtol=1e-3, atol=1e-4)


def test_conditional_level_under_a_curved_common_cause():
    def pvalue():
        z, (a, b) = torch.randn(400, 5), 0.5 * torch.randn(2, 400)
        return conditional((2 * z[:, 0]).sin() + z[:, 1] + a, z[:, :2].prod(1) + z[:, 1] + b, z).pvalue

    assert rejected(pvalue, 40)[0] <= 0.1


def test_conditional_tells_a_chain_from_a_collider(device):
    a, b, c = torch.randn(3, 400, device=device)
    assert conditional(a, a + b + c, a + b).pvalue > 0.05 and conditional(a, a + b + c, None).pvalue == 0.01
    assert conditional(a, b, a + b + c).pvalue == 0.01 and conditional(a, b, a.new_empty(400, 0)).pvalue > 0.05
    assert conditional(a, a * c.sign() + b, c).pvalue == 0.01  # a link whose sign follows z


def test_conditional_ignores_monotone_maps_and_takes_labels():
    x, y, z = torch.randn(3, 200).double()
    plain, warped = [conditional(*v, generator=seeded()) for v in ((x, y, z), (x.exp(), 1e9 * y + 5, z**3))]
    torch.testing.assert_close(plain.null, warped.null)
    labels = torch.randint(3, (200,))
    for options in ({}, {"kernel_z": Delta()}):
        assert conditional(x + labels, y + labels, labels, **options).pvalue > 0.05
        assert conditional(x + labels, x + y, labels, **options).pvalue == 0.01


def test_conditional_allows_for_serial_residuals():
    x, y, z = series(600, 0.8, 3).T
    assert conditional(x + z, y + z, z).block > 10 and conditional(x + z, torch.randn(600) + z, z).block == 1


def test_conditional_on_constant_determined_and_bad_input():
    x, z = torch.randn(2, 100)
    assert conditional(torch.ones(100), x, z).pvalue == conditional(z > 0, z > 0, z > 0).pvalue == 1
    assert conditional(x, x, torch.ones(100)).pvalue == 0.01
    for message, arguments in {
        "x and z must have the same number of rows": (x, x, z[:5]),
        "z holds 100 NaN": (x, x, z * math.nan),
        "at least 10 rows": (x[:5], x[:5], z[:5]),
        "kernel_x must be positive definite": (x, x, z, Energy()),
    }.items():
        with pytest.raises(ValueError, match=message):
            kme.conditional_independence_test(*arguments)
