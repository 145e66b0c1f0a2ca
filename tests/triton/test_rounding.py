"""The accuracy contract under a tensor core's rounding, which the interpreter leaves out."""

import numpy as np
import pytest
import torch
import triton
from triton.runtime import interpreter

from tests import oracle
from tests.cases import assert_value
from tests.test_contract import check_product, make
from tests.triton import setups
from tests.triton.test_regimes import check_sum, listed
from torchkme.kernels import Gaussian, Laplace, Linear

pytestmark = pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="a GPU does its own rounding")


def truncated(values, largest, bits):
    grid = np.ldexp(np.float64(1), np.frexp(largest)[1] - bits)
    return np.trunc(values / grid) * grid


def tensor_core_dot(left, right, total):
    """Eight exact products at a time and the total are cut to 25 bits of the largest, added, and cut to float32."""
    total = total.astype(np.float64)
    for start in range(0, left.shape[1], 8):
        products = left[:, start : start + 8].T[:, :, None].astype(np.float64) * right[start : start + 8, None]
        addends = np.concatenate([products, total[None]])
        total = truncated(addends, np.abs(addends).max(0), 25).sum(0)
        total = truncated(total, total, 24)
    return total.astype(np.float32)


@pytest.fixture(autouse=True)
def _truncating_products(configure, monkeypatch):
    def create_dot(left, right, total, *options):
        assert left.data.dtype == right.data.dtype == np.float16
        return interpreter.TensorHandle(tensor_core_dot(left.data, right.data, total.data), total.dtype.scalar)

    monkeypatch.setattr(interpreter.interpreter_builder, "create_dot", create_dot)


@pytest.mark.parametrize("d", [16, 128, 1024])
def test_each_entry_just_short_of_repair(launches, d):
    """Two clusters as tight as tensor cores may take them: all products have one sign, so truncation adds up."""
    sides = (torch.arange(64) % 2 * 2 - 1)[:, None]
    x, y = (sides + (0.8 if d == 16 else 0.36) * torch.randn(2, 64, d)) / d**0.5
    for kernel, gram in [(Gaussian(0.35), oracle.gaussian(x, y, 0.35)), (Laplace(0.5), oracle.laplace(x, y, 0.5))]:
        assert_value(kernel(x, y).to_dense(), gram, 1.0)
    assert listed(launches) == 0


@pytest.mark.parametrize("d", [16, 128])
def test_duplicates_under_the_narrowest_kernel_that_needs_no_repair(launches, d):
    x = torch.nn.functional.normalize(torch.randn(32, d))
    x = torch.cat([x, -x])
    assert_value(Gaussian(0.505)(x, x.clone()) @ torch.eye(64), oracle.gaussian(x, x, 0.505), 1.0)
    check_sum(x, x + 1e-3 * torch.randn(64, d) / d**0.5, bandwidth=0.505)
    assert listed(launches) == 0


def test_long_sums_of_one_sign():
    x, y, vectors = torch.rand(32, 16), torch.rand(2048, 16), 1 + torch.rand(2048, 9)
    assert_value(Linear()(x, y) @ vectors, oracle.linear(x, y) @ vectors.double(), 0.0)


def test_fourier_sums():
    points, origin, frequencies = 5 + torch.randn(64, 128), torch.full((128,), 5.0), torch.randn(32, 128) / 4
    phases = (points.double() - 5) @ frequencies.double().T
    actual = setups.backend_on(points.device).fourier_sums(points, origin, frequencies)
    assert_value(actual.float(), torch.stack([phases.cos().sum(0), phases.sin().sum(0)]), 64)


@pytest.mark.parametrize("name", ["gaussian", "polynomial"])
def test_gradients(name):
    check_product(name, *make(50, 60, 40, torch.float32))
