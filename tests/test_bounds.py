import pytest
import torch
from torch.nn.functional import pad

import torchkme as kme
from tests import oracle
from tests.cases import DATA, KERNELS
from torchkme.kernels import Delta, Energy, Gaussian, Laplace, Linear
from torchkme.significance._bounds import _Problem


@pytest.mark.parametrize("name", [name for name in KERNELS if name != "energy"])
@pytest.mark.parametrize("data", DATA)
def test_interval_holds_the_value_at_every_rank(name, data):
    make, twin = KERNELS[name]
    for dimension, bandwidth, shift in [(1, 1.0, 0.0), (1, 30.0, 0.5), (2, 0.2, 3.0), (5, 1.0, 1e-4)]:
        x, y = DATA[data](90, dimension), DATA[data](41, dimension) + shift
        value = oracle.mmd2(lambda a, b, s=bandwidth: twin(a, b, s), x, y).item()
        problem = _Problem(make(bandwidth)(torch.cat([x, y])), len(x), dimension)
        greedy, arbitrary = problem.pivots(128, torch.arange(0)), torch.randint(131, (60,))  # repeats and all
        for bounds in [problem.exact(), *[problem.bounds(pivots)[0] for pivots in (greedy[:3], greedy, arbitrary)]]:
            assert bounds.lower <= max(value, 0) <= bounds.upper


@pytest.mark.parametrize(("dimension", "atol", "most"), [(1, 1e-8, 30), (2, 1e-6, 128), (3, 1e-3, 256)])
def test_smooth_kernels_meet_the_width_at_low_rank(dimension, atol, most, device):
    x, y = torch.randn(9000, dimension, device=device), torch.randn(6000, dimension, device=device) + 0.2
    bounds = kme.mmd2_bounds(pad(x, (0, 3)), pad(y, (0, 3)), Gaussian(1.5), atol)
    assert bounds.lower <= kme.mmd2(x.double(), y.double(), Gaussian(1.5)) <= bounds.upper <= bounds.lower + atol
    assert bounds.rank <= most


@pytest.mark.parametrize("atol", [1e-6, 1e-10])
@pytest.mark.parametrize("name", ["gaussian", "imq", "laplace"])
def test_few_columns_allow_for_the_error_of_any_route(name, atol):
    (make, twin), x, y = KERNELS[name], torch.randn(2000, 1), torch.randn(1500, 1) + 0.2
    bounds = kme.mmd2_bounds(x, y, make(0.7), atol)
    assert bounds.lower <= oracle.mmd2(lambda a, b: twin(a, b, 0.7), x, y) <= bounds.upper <= bounds.lower + atol


def test_slow_progress_ends_the_trials(monkeypatch):
    ranks, pivots = [], _Problem.pivots
    monkeypatch.setattr(_Problem, "pivots", lambda *given: ranks.append(given[1]) or pivots(*given))
    assert kme.mmd2_bounds(torch.randn(10_000, 16), torch.randn(10_000, 16)).rank is None
    assert ranks == [32]


def test_rare_outliers_become_pivots():
    x, y = torch.randn(60_000), torch.randn(60_000)
    x[torch.randint(60_000, (12,))] = 20.0 * torch.arange(1, 13)
    bounds = kme.mmd2_bounds(pad(x[:, None], (0, 3)), pad(y[:, None], (0, 3)), Gaussian(1.0), 1e-8)
    assert bounds.upper - bounds.lower <= 1e-8 and bounds.rank < 64


@pytest.mark.parametrize(
    ("x", "y", "kernel", "value"),
    [
        ([0.0, 1.0], [0.0, 1.0, 2.0], Gaussian(1.0), 0.1179333),
        ([2**40, 1], [2**40 + 1, 1], Gaussian(1.0), 0.1967347),
        (torch.zeros(9000), torch.zeros(9000), Linear(), 0),
        (torch.ones(9000), torch.ones(9000), None, 0),
        (torch.arange(9000) % 2 + 2**60, torch.arange(9000) % 3 + 2**60, Delta(), 1 / 6),
    ],
)
def test_known_values(x, y, kernel, value):
    bounds = kme.mmd2_bounds(x, y, kernel)
    assert bounds.lower == pytest.approx(value, abs=1e-7) == bounds.upper


def test_rough_kernels_fall_back_to_the_exact_sum():
    x, y = torch.randn(4000, 4).double(), torch.randn(4000, 4).double()
    bounds = kme.mmd2_bounds(x, y, Laplace(1.0))
    assert bounds.rank is None and bounds.lower <= kme.mmd2(x, y, Laplace(1.0)) <= bounds.upper < bounds.lower + 1e-10


@pytest.mark.parametrize(
    ("options", "message"),
    [({"kernel": Energy()}, "positive definite"), ({"atol": 0}, "atol"), ({"atol": 1e-17}, "Use at least")],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        kme.mmd2_bounds([0.0, 1.0], [2.0], **options)
