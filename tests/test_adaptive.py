"""The default tests: their ladder of bandwidths, and the fast ways to their nulls."""

import itertools
import sys

import numpy as np
import pytest
import torch
from sklearn.datasets import load_wine

import torchkme as kme
from benchmarks.studies.problems import mixture
from tests import oracle
from torchkme import _progress
from torchkme._out_of_core.rows import Rows
from torchkme.kernels import Delta, Energy, Gaussian
from torchkme.significance import _blocks, _independence, _shifts, ladder_for

UNITS = torch.tensor([1.0, 30.0])
each_size = pytest.mark.parametrize("features", [None, 256])


def ignore(share):
    pass


def ladder_and_grams(points, rungs=2):
    ladder = ladder_for([Rows(points, "x")], np.random.default_rng(0), rungs)
    scaled = [points.cpu() / kernel.bandwidth.cpu() for kernel in ladder.kernels]
    return ladder, [oracle.gaussian(part, part) for part in scaled]


@pytest.mark.parametrize(
    ("sizes", "block", "gap"), [((9, 14), 1, 0), ((305, 412), 1, 0), ((5, 800), 1, 0), ((70, 95), 9, 2)]
)
def test_block_draws_are_the_mmd_of_each_split(sizes, block, gap, device):
    pooled, random = torch.randn(sum(sizes), 2, device=device) * UNITS.to(device) + 100, np.random.default_rng(0)
    ladder, grams = ladder_and_grams(pooled)
    sides = _blocks.sides_for(sizes, block, gap, random)
    splits = _blocks.block_splits(sides, 4, random, device)
    samples = [Rows(part, "x") for part in pooled.split(sizes)]
    values, _ = _blocks.block_mmd_draws(ladder, samples, sides, splits, ignore)
    blocks = np.concatenate([sides[0].blocks, sides[1].blocks + sizes[0]])
    for split, found in zip(splits.cpu().numpy(), values.T.cpu(), strict=True):
        xs, ys = np.append(blocks[split], sides[0].rest), np.append(blocks[~split], sides[1].rest + sizes[0])
        weights = torch.zeros(len(pooled), dtype=torch.float64)
        weights[xs], weights[ys] = 1 / len(xs), -1 / len(ys)
        torch.testing.assert_close(found, torch.stack([weights @ K @ weights for K in grams]), rtol=1e-3, atol=0)
    assert gap or sorted([*xs, *ys]) == list(range(len(pooled)))


@pytest.mark.parametrize("n", [12, 261])
@pytest.mark.parametrize("stored", [0, 2**23])
def test_fourier_transforms_give_the_hsic_of_every_shift(n, stored, device, monkeypatch):
    monkeypatch.setattr(_shifts, "_MOST_STORED_ENTRIES", stored)
    x, y = torch.randn(n, 2, device=device) * UNITS.to(device), torch.randn(n, 1, device=device)
    (left, Ks), (right, Ls) = ladder_and_grams(x), ladder_and_grams(y)
    grams, orders = (_shifts.CentredGrams(left, x), _shifts.CentredGrams(right, y)), torch.rand(2, 2, n).argsort()
    found = _shifts._all_shifts(*grams, *orders.to(device), False, ignore).cpu() / n**2
    for ring, shift in [(0, 0), (0, 5), (1, n - 1)]:
        i, j = orders[0, ring], orders[1, ring].roll(-shift)
        expected = [oracle.hsic(K[i][:, i], L[j][:, j]) for K, L in itertools.product(Ks, Ls)]
        torch.testing.assert_close(found[:, ring, shift], torch.stack(expected), rtol=1e-3, atol=0)


@each_size
def test_a_shift_in_any_wine_column_is_found(features):
    wine = torch.from_numpy(load_wine().data)
    for column in range(13) if features is None else [7]:
        x, y = wine[torch.randperm(178)].chunk(2)
        y[:, column] += 3 * wine[:, column].std()
        result = kme.two_sample_test(x, y, permutations=99, features=features)
        assert result.pvalue == 0.01 and result.block == 1
        if column == 7:  # whose units are the smallest
            assert 0.5 < result.bandwidth[7] / wine[:, 7].std() < 15


@each_size
def test_a_fine_difference_is_found_and_its_scale_named(features):
    x, y = mixture(500), mixture(500, 0.4)
    result = kme.two_sample_test(x, y, permutations=199, features=features)
    assert result.pvalue <= 0.01 and 0.2 < result.bandwidth < 3
    assert kme.two_sample_test(x, y, Gaussian(), 199, features=features).pvalue > 0.05


def test_adapting_costs_little_power_on_a_mean_shift():
    draws = [(torch.randn(50, 3), torch.randn(50, 3) + 0.35) for _ in range(100)]
    default, median = [
        np.mean([kme.two_sample_test(x, y, kernel, 99).pvalue <= 0.05 for x, y in draws])
        for kernel in (None, Gaussian())
    ]
    assert default > median - 0.1 > 0.4


@each_size
@pytest.mark.parametrize("kernel_y", [None, Delta()])
def test_dependence_on_a_column_in_small_units_is_found(features, kernel_y):
    x = torch.randn(200, 2) * torch.tensor([1e-3, 1e3])
    labels = (x[:, 0].abs() > 7e-4).long()
    result = kme.independence_test(x, labels, None, kernel_y, 99, features=features)
    assert result.pvalue == 0.01 and result.bandwidth[0][0] < 1e-2
    assert kme.independence_test(x, labels, Gaussian(), Delta(), 99).pvalue > 0.05


def test_one_wild_cell_does_not_hide_its_column():
    x, y = torch.randn(2, 100, 2) * UNITS
    y[:, 0] += 1.5
    x[3, 0] = 1e20
    assert kme.two_sample_test(x, y, permutations=99).pvalue == 0.01


def test_many_rows_are_sketched_unless_a_kernel_has_no_features(monkeypatch):
    monkeypatch.setattr(_independence, "_MOST_EXACT_ENTRIES", 100)
    x = torch.randn(100)
    results = [kme.independence_test(x, x.square(), kernel, permutations=99) for kernel in (None, Energy())]
    assert [(result.name, result.pvalue) for result in results] == [
        ("Fused Sketched HSIC score", 0.01),
        ("Fused HSIC score", 0.01),
    ]


CALLS = {
    "two_sample": lambda x, kernel, **more: kme.two_sample_test(x, x + 1, kernel, 19, **more),
    "sketched": lambda x, kernel, **more: kme.two_sample_test(x, x + 1, kernel, 19, features=16, **more),
    "independence": lambda x, kernel, **more: kme.independence_test(x, x, kernel, kernel, 19, **more),
    "sketched_independence": lambda x, kernel, **more: kme.independence_test(x, x, kernel, features=16, **more),
    "conditional": lambda x, kernel, **more: kme.conditional_independence_test(x, x, x[:, 0], kernel, **more),
    "goodness_of_fit": lambda x, kernel, **more: kme.goodness_of_fit_test(x, -x, kernel, 19, **more),
    "detector": lambda x, kernel, **more: kme.stream.DriftDetector(x, kernel, window=3, mean_time=6, **more),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_blind_kernel_gets_a_warning_with_the_median(name, recwarn):
    x = torch.randn(32, 256)
    CALLS[name](x, Gaussian(10.0))
    assert not recwarn
    with pytest.warns(UserWarning, match=r"sees nothing.*median distance is 2\d\.") as caught:
        CALLS[name](x, Gaussian(1.0))
    assert caught[0].filename == __file__


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("kernel", [None, Gaussian()])
def test_progress_is_shown_on_request_or_on_a_terminal(name, kernel, capsys, monkeypatch):
    def shown(progress):
        CALLS[name](torch.randn(32, 2), kernel, progress=progress)
        return capsys.readouterr().err

    assert "100%" in shown(True)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert not shown(None)  # as the work is short
    monkeypatch.setattr(_progress, "_PATIENCE_SECONDS", 0)
    assert "%" in shown(None) and not shown(False)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: False)
    assert not shown(None)
