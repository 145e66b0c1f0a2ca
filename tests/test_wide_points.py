"""The C++ core's routes for wide points: bfloat16 products, and long blocks."""

import pytest
import torch
from torch.testing import assert_close

from tests import oracle
from tests.cases import DATA, KERNELS, assert_same_gradients, assert_value, leaves
from torchkme.kernels import Gaussian, Laplace


@pytest.fixture
def medium():
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("name", ["laplace", "polynomial"])
@pytest.mark.parametrize("d", [33, 130])
@pytest.mark.parametrize("data", [*DATA, "one outlier", "one float32 cell"])
def test_bfloat16_points_keep_the_accuracy_contract(name, d, data):
    make, twin = KERNELS[name]
    x, y = [DATA.get(data, DATA["plain"])(n, d).bfloat16().float() for n in (67, 101)]
    if data == "one outlier":
        x[2] = 64
    if data == "one float32 cell":
        y[-1, -1] = 1.003
    inputs, twins = leaves(x, y)
    for sides in ((0, 1), (1, 1)):
        actual, expected = make(1.0)(*[inputs[i] for i in sides]).to_dense(), twin(*[twins[i] for i in sides], 1.0)
        assert_value(actual, expected, max(1.0, expected.abs().max().item()))
        assert_same_gradients(actual, expected, inputs, twins, torch.float32)


@pytest.mark.parametrize("data", DATA)
def test_medium_precision_keeps_three_digits(medium, data):
    inputs, twins = leaves(*[DATA[data](n, 65).float() for n in (67, 101)])
    actual, expected = Gaussian(1.0)(*inputs).to_dense(), oracle.gaussian(*twins)
    assert_close(actual, expected.float(), rtol=0, atol=2e-3)
    ours, theirs = [torch.autograd.grad(K.sum(), x)[0] for K, x in ((actual, inputs[0]), (expected, twins[0]))]
    assert (ours - theirs).norm() <= 2e-3 * theirs.norm()


def test_medium_precision_spares_logarithms_float64_and_nan(medium):
    x, y = torch.randn(2, 50, 40)
    assert_close(Laplace(0.05)(x, y).log_sum(1), (oracle.distances(x, y) / -0.05).logsumexp(1).float())
    assert_close(Gaussian(9.0)(x.double(), y).to_dense(), oracle.gaussian(x, y, 9.0))
    x.view(torch.int32)[0, 0] = 2**31 - 1  # the NaN that rounding by addition would carry into -0
    assert KERNELS["polynomial"][0](1.0)(x, y).to_dense()[0].isnan().all()


def test_a_long_sweep_of_very_wide_points():
    x = torch.randn(2200, 1700)
    inputs, twins = leaves(x)
    actual = Gaussian(40.0)(*inputs).sum(1)
    norms = twins[0].square().sum(1)
    expected = ((norms[:, None] + norms - 2 * twins[0] @ twins[0].T) / -3200).exp().sum(1)
    assert_value(actual, expected, 2200)
    assert_same_gradients(actual, expected, inputs, twins, torch.float32)
