import itertools
import math

import numpy as np
import pytest
import torch

import torchkme as kme
from tests import oracle
from tests.cases import KERNELS, SCALES
from torchkme.kernels import Delta, Energy, Gaussian, Laplace, Linear
from torchkme.significance import _alignment
from torchkme.significance._shuffles import random_splits

UNITS = torch.tensor([1.0, 100.0])
TESTS = [kme.two_sample_test, kme.independence_test]
each_test = pytest.mark.parametrize("test", TESTS)
each_size = pytest.mark.parametrize("features", [None, 32])


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def assert_drawn_from(result, values):
    """The null draws are uniform over ``values``, the statistic under every permutation, the identity first."""
    values = torch.stack(values)
    assert result.statistic == pytest.approx(values[0].item(), rel=1e-4)
    assert (result.null[:, None] - values).abs().amin(1).max() < 1e-5 * values.abs().max()
    assert result.pvalue == pytest.approx((values >= values[0] - 1e-12).double().mean().item(), abs=0.04)


@pytest.mark.parametrize("name", ["gaussian", "energy", "polynomial", "sum", "product"])
@pytest.mark.parametrize("tied", [False, True])
def test_two_sample_null_matches_enumeration(name, tied, device):
    kernel, twin = KERNELS[name][0](1.0), lambda a, b: KERNELS[name][1](a, b, 1.0)
    pooled = torch.tensor([0.0, 1, 1, 0, 0, 2, 0, 1])[:, None] if tied else torch.randn(8, 2)
    splits = [(list(rows), sorted({*range(8)} - {*rows})) for rows in itertools.combinations(range(8), 3)]
    result = kme.two_sample_test(pooled[:3].to(device), pooled[3:].to(device), kernel, 1999)
    assert_drawn_from(result, [oracle.mmd2(twin, pooled[left], pooled[right]) for left, right in splits])


@pytest.mark.parametrize("name", ["gaussian", "energy", "linear", "sum", "product"])
def test_independence_null_matches_enumeration(name, device):
    x, labels = torch.randn(5, 2), torch.tensor([[0], [0], [1], [1], [2]])
    K, L = KERNELS[name][1](x, x, 1.0), oracle.delta(labels, labels)
    result = kme.independence_test(x.to(device), labels.to(device), KERNELS[name][0](1.0), Delta(), 1999)
    assert_drawn_from(result, [oracle.hsic(K, L[order, :][:, order]) for order in itertools.permutations(range(5))])


@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float32, 1e-4), (torch.float64, 1e-9)])
@pytest.mark.parametrize("name", ["gaussian", "linear"])
def test_every_way_to_permute_hsic_agrees(name, dtype, rtol, device):
    x, y = torch.randn(2, 300, 1, dtype=dtype, device=device) + 10
    make, twin = KERNELS[name]
    left, right = make(3.0)(x), Gaussian(1.0)(y)
    high, low = _alignment._centred_factor(left, dtype), _alignment._centred_factor(right, dtype)
    orders = torch.rand(3, 300, device=device).argsort(1)
    K, L = twin(x, x, 3.0), oracle.gaussian(y, y)
    expected = torch.stack([oracle.hsic(K, L[order][:, order]) for order in orders]) * 300**2
    for way in (
        _alignment._fused(left, right),
        _alignment._stored(left, right, dtype),
        _alignment._one_factor(left, low),
        _alignment._two_factors(high, low),
    ):
        torch.testing.assert_close(way.compute(orders).double(), expected, rtol=rtol, atol=0)


@pytest.mark.parametrize("columns", [(1, 1), (1, 20), (20, 1), (5, 5), (150, 150)])
def test_independence_statistic_is_hsic(columns):
    x, y = torch.randn(300, columns[0]), torch.randn(300, columns[1])
    result = kme.independence_test(x, y, Gaussian(), Gaussian(), 9)
    assert result.bandwidth == pytest.approx((oracle.median(x), oracle.median(y)))
    K, L = oracle.gaussian(x, x, oracle.median(x)), oracle.gaussian(y, y, oracle.median(y))
    assert result.statistic == pytest.approx(oracle.hsic(K, L).item(), rel=1e-4)


@pytest.mark.parametrize(
    "run",
    [
        lambda: kme.two_sample_test(torch.randn(10, 2), torch.randn(35, 2), Gaussian(scales=(0.5, 2)), 19),
        lambda: kme.two_sample_test(torch.randn(270), torch.randn(601), Gaussian(1.0), 19, features=16),
        lambda: kme.independence_test(torch.randn(99), torch.randn(99), Laplace(1.0), Laplace(1.0), 19, features=16),
        lambda: kme.two_sample_test(torch.randn(10, 2) * UNITS, torch.randn(25, 2) * UNITS, permutations=19),
        lambda: kme.independence_test(torch.randn(12, 2) * UNITS, torch.randn(12), permutations=19),
        lambda: kme.goodness_of_fit_test(x := torch.randn(60), -x, Gaussian(1.0), 19),
    ],
    ids=["adaptive", "sketched_mmd", "sketched_hsic", "default_mmd", "default_hsic", "stein"],
)
def test_null_pvalues_are_uniform(run):
    pvalues = torch.tensor([run().pvalue for _ in range(300)], dtype=torch.float64)
    for level in (0.05, 0.25, 0.5):
        assert abs((pvalues <= level).double().mean() - level) < 3 * math.sqrt(level * (1 - level) / 300)


@each_test
@each_size
def test_clear_differences_get_the_smallest_pvalue(test, features, device):
    x = torch.randn(40, device=device)
    y = x + 100
    result = test(x, y, permutations=99, features=features)
    assert result.pvalue == 0.01 and result.null.shape == (99,) and "p = 0.01 (99 permutations" in repr(result)


@each_test
@each_size
@pytest.mark.parametrize("kernel", [None, Linear(), Gaussian(scales=SCALES)])
def test_constant_input_gives_one(test, features, kernel):
    constant = torch.full((300, 2), 0.3)
    other = constant[:37] if test is kme.two_sample_test else torch.randn(300)
    result = test(constant, other, kernel, permutations=49, features=features)
    assert result.pvalue == 1 and result.statistic == pytest.approx(0, abs=1e-12)


@each_test
@each_size
def test_generator_reproduces_and_spares_the_global_state(test, features):
    x, y = torch.randn(500, 2), torch.randn(500, 2)
    state = torch.get_rng_state()
    first = test(x, y, permutations=19, generator=seeded(), features=features)
    with torch.autocast("cpu", torch.bfloat16):
        second = test(x.numpy(), y.numpy(), permutations=19, generator=seeded(), features=features)
    assert torch.equal(first.null, second.null) and torch.equal(state, torch.get_rng_state())
    assert not torch.equal(first.null, test(x, y, permutations=19, generator=seeded(1), features=features).null)


def test_bandwidth_ignores_labels_and_order():
    pooled = torch.randn(1000, 3)
    results = [kme.two_sample_test(*rows.split([300, 700]), Gaussian(), 1) for rows in (pooled, pooled.flip(0))]
    assert results[0].bandwidth == results[1].bandwidth == pytest.approx(oracle.median(pooled), rel=0.05)
    assert len(set(kme.independence_test(pooled, pooled.flip(0), Gaussian(), Gaussian(), 1).bandwidth)) == 1


@pytest.mark.parametrize(("kernel", "offset"), [(Linear(), 1000), (Gaussian(1000.0), 0)])
def test_rounding_does_not_hide_a_difference(kernel, offset):
    x, y = torch.randn(200) + offset, torch.randn(200) + offset + 1
    result = kme.two_sample_test(x, y, kernel, 99)
    assert result.pvalue == 0.01
    assert result.statistic == pytest.approx(kme.mmd2(x.double(), y.double(), kernel).item(), rel=1e-6)


@pytest.mark.parametrize("features", [None, 256])
def test_several_bandwidths_find_a_fine_difference(features):
    x = torch.randn(300)
    y = x.mul(2).round() / 2
    assert kme.two_sample_test(x, y, Gaussian(), 99, features=features).pvalue > 0.05
    result = kme.two_sample_test(x, y, Gaussian(1.0, scales=(0.05, 1, 4)), 99, features=features)
    assert result.pvalue == 0.01 and result.bandwidth == 0.05


def test_sketched_statistics_use_all_rows_in_any_order():
    x = torch.randn(20_011).sort().values
    y, labels = torch.randn(700) + 1, (x + torch.randn(20_011) > 0).long()
    kernel = Gaussian(1.0)
    sketched = kme.two_sample_test(x, y, Linear(), 9, features=4).statistic
    assert sketched == pytest.approx((x.mean() - y.mean()).item() ** 2, rel=1e-5)
    sketched = kme.two_sample_test(x, x + 1, kernel, 9, features=4096).statistic
    assert sketched == pytest.approx(0.1772676, rel=0.1)
    sketched = kme.independence_test(x, labels, kernel, Delta(), 9, features=512).statistic
    assert sketched == pytest.approx(kme.hsic(x, labels, kernel, Delta()).item(), rel=0.15)


def test_splits_with_tied_keys_are_redrawn():
    class Coarse:
        """A generator whose keys often tie."""

        source = np.random.default_rng(0)
        bit_generator = property(lambda self: self)

        def random_raw(self, count):
            return self.source.integers(8, size=2 * count, dtype=np.uint32).view(np.uint64)

    splits = random_splits(2000, 5, 2, Coarse(), torch.device("cpu"))
    assert (splits.sum(1) == 2).all() and (splits.float().mean(0) - 0.4).abs().max() < 0.04


@each_test
@each_size
@pytest.mark.parametrize("row", [0, 20])
def test_bad_input(test, features, row):
    x, y = torch.randn(21, 3), torch.randn(21, 3)
    with pytest.raises(ValueError, match="permutations"):
        test(x, y, permutations=0, features=features)
    with pytest.raises(ValueError, match=r"\(21, 3\) and \(5, 1\)"):
        test(x, y[:5, :1], features=features)
    y[row, 0] = math.nan if row else math.inf
    for kernel in (None, Linear()):
        with pytest.raises(ValueError, match="y holds 1 NaN"):
            test(x, y, *[kernel] * (1 + TESTS.index(test)), features=features)
    with pytest.raises(ValueError, match="positive definite"):
        test(x, x, Energy(), features=8)
