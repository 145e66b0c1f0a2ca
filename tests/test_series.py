"""Tests on rows that depend on each other, and on rows that only seem to."""

import itertools

import pytest
import torch
from sklearn.datasets import load_iris, load_wine

import torchkme as kme
from benchmarks.studies.problems import rejected, series
from tests import oracle
from tests.test_significance import assert_drawn_from, each_size, each_test
from torchkme._out_of_core.rows import Rows
from torchkme.kernels import Gaussian, Linear
from torchkme.significance import dependence_of


@each_test
@pytest.mark.parametrize("options", [{}, {"features": 16}], ids=["exact", "sketched"])
def test_level_holds_on_a_series(test, options):
    def level(runs, block):
        return rejected(lambda: test(*series(300, 0.9, 2).T, permutations=39, block=block, **options).pvalue, runs)

    share, refused = level(100, None)
    assert share <= 0.09 and refused <= 0.02 and level(10, 1)[0] >= 0.5


@each_size
@pytest.mark.parametrize("kernel", [None, Gaussian()])
def test_true_effects_in_a_series_are_found_and_the_null_is_named(features, kernel, device):
    x, y = series(1000, 0.8, 2).to(device).T
    result = kme.two_sample_test(x, y + 1.5, kernel, 99, features=features)
    assert result.pvalue == 0.01 and 30 < result.block < 150 and f"block {result.block}" in repr(result)
    result = kme.independence_test(x, x + y, kernel, kernel, 99, features=features)
    assert result.pvalue == 0.01 and result.method == "circular shifts" and result.block > 15


def test_shifts_of_a_series_keep_hsic_as_the_statistic():
    x, y = series(200, 0.7, 2).split(1, 1)
    result = kme.independence_test(x, y, Gaussian(1.0), Linear())
    assert result.statistic == pytest.approx(oracle.hsic(oracle.gaussian(x, x), (y @ y.T).double()).item(), rel=1e-4)
    assert len(result.null) == 199


def test_sketched_shifts_are_the_covariances_of_rolled_rows():
    x, y = torch.randn(2, 60, 2).double() + 5
    result = kme.independence_test(x, y, Linear(), Linear(), features=8, block=5)
    expected = torch.stack([oracle.hsic(x @ x.T, (rolled := y.roll(t, 0)) @ rolled.T) for t in range(0, 60, 5)])
    assert result.statistic == pytest.approx(expected[0].item())
    torch.testing.assert_close(result.null.sort().values, expected[1:].sort().values)


def test_given_blocks_move_whole():
    pooled, blocks = torch.randn(18, 1), torch.arange(18).view(6, 3)
    result = kme.two_sample_test(pooled[:6], pooled[6:], Gaussian(1.0), 1999, block=3)
    splits = [(list(own), sorted({*range(6)} - {*own})) for own in itertools.combinations(range(6), 2)]
    sides = [[pooled[blocks[side].flatten()] for side in split] for split in splits]
    assert_drawn_from(result, [oracle.mmd2(oracle.gaussian, *pair) for pair in sides])
    x, y = torch.randn(2, 12, 1)
    result = kme.independence_test(x, y, Gaussian(1.0), Gaussian(1.0), 1999, block=3)
    moved = [y[blocks[list(order)].flatten()] for order in itertools.permutations(range(4))]
    assert_drawn_from(result, [oracle.hsic(oracle.gaussian(x, x), oracle.gaussian(v, v)) for v in moved])
    assert result.block == 3


@each_test
def test_given_blocks_hold_the_level_on_repeated_measurements(test):
    def subjects():
        return torch.randn(15).repeat_interleave(4) + 0.3 * torch.randn(60)

    assert rejected(lambda: test(subjects(), subjects(), permutations=39, block=4).pvalue, 100)[0] <= 0.09


def sorted_pairs():
    for load in (load_iris, load_wine):
        table, labels = load(return_X_y=True)
        yield table, labels
        yield table[:, :2], table[:, 2:4]
    yield (values := torch.randn(300).sort().values), values + torch.randn(300)
    for noise in (0.0, 0.05, 0.5):
        yield (t := torch.linspace(0, 10, 300)), t.sin() + noise * torch.randn(300)
    yield t + 0.3 * torch.randn(300), t.square() + torch.randn(300)


def test_sorted_rows_are_tested_as_usual():
    for x, y in sorted_pairs():
        result = kme.independence_test(x, y, permutations=99)
        assert (result.block, result.pvalue) == (1, 0.01)
        assert kme.two_sample_test(x[::2], x[1::2], permutations=9).block == 1


def test_one_variable_of_independent_rows_allows_permutations():
    assert kme.independence_test(torch.randn(300).cumsum(0), torch.randn(300), permutations=9).block == 1
    assert kme.independence_test(series(300, 0.8), torch.arange(300), permutations=9).block > 1


@pytest.mark.parametrize(
    "hidden",
    [
        lambda s: torch.cat([1e-6 * s, torch.randn(len(s), 10)], 1),
        lambda s: torch.cat([torch.arange(len(s))[:, None], s], 1),
        lambda s: s.exp() * torch.randn_like(s),
        lambda s: s > 0,
    ],
    ids=["one small column", "beside a time stamp", "in the spread", "labels"],
)
def test_hidden_dependence_is_noticed(hidden):
    assert dependence_of(Rows(hidden(series(2000, 0.9)), "x")).is_serial


@pytest.mark.parametrize(("n", "correlation"), [(10_000, 0.5), (10_000, 0.9), (2_000_000, 0.999)])
def test_correlation_time_is_that_of_the_process(n, correlation):
    found = dependence_of(Rows(series(n, correlation), "x"))
    assert found.time == pytest.approx((1 + correlation) / (1 - correlation), rel=0.35)


@each_test
@each_size
def test_random_walks_and_bad_blocks_are_refused(test, features):
    x, y = torch.randn(2, 500).cumsum(1)
    with pytest.raises(ValueError, match=r"too long for a valid test.*block=1"):
        test(x, y, features=features)
    assert test(x, y, permutations=9, features=features, block=1).block == 1
    for block in (0, 2.5, 501):
        with pytest.raises(ValueError, match="block"):
            test(x, y, features=features, block=block)
