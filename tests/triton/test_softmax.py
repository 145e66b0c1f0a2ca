"""Softmaxes and shifts with the real tile shapes, and in float32 however large the exponents are, as on a GPU."""

import pytest
import torch
from torch.testing import assert_close

from tests import oracle
from tests.cases import assert_gradient, leaves
from tests.triton.test_regimes import NEVER, listed
from torchkme._backends import widening
from torchkme.kernels import Gaussian, Laplace

# By differences in registers and in blocks, and on tensor cores with resident and with streamed points.
REGIMES = [(3, NEVER), (12, NEVER), (20, 0), (130, 0)]


@pytest.fixture(autouse=True)
def _never_widen(monkeypatch):
    monkeypatch.setattr(widening, "_is_large", lambda shifts, infinity: False)


@pytest.mark.parametrize(("d", "least_tensor_work"), REGIMES)
def test_each_regime_with_split_columns(configure, launches, d, least_tensor_work):
    configure(least_tensor_work=least_tensor_work, programs=2, few_rows=0)
    x, y = torch.randn(40, d) / d**0.5, torch.randn(1100 if d == 20 else 70, d) / d**0.5
    x[1:] += 3 / d**0.5
    y[60] = x[0] + 1e-4  # the repair's tile holds this row's peak
    (x, vectors), twins = leaves(x, torch.randn(len(y), d))
    logits = -oracle.distances(twins[0], y, 0.02)
    actual, expected = Laplace(0.02)(x, y).normalize(1) @ vectors, logits.softmax(1) @ twins[1]
    assert (actual - expected).norm() < 1e-4 * expected.norm()
    assert (listed(launches) > 0) == (least_tensor_work == 0)
    assert_close(Laplace(0.02)(x, y).log_sum(1), logits.logsumexp(1).float(), rtol=2e-6, atol=1e-5)
    upstream = torch.randn_like(actual)
    ours, theirs = torch.autograd.grad(actual, x, upstream), torch.autograd.grad(expected, twins[0], upstream.double())
    assert_gradient(ours[0], theirs[0], torch.float32, 50 * upstream.norm())


@pytest.mark.parametrize(("d", "least_tensor_work"), REGIMES)
def test_exponents_beyond_float32s_digits_pick_the_nearest_point(configure, d, least_tensor_work):
    configure(least_tensor_work=least_tensor_work, few_rows=0)
    x, y, vectors = torch.randn(33, d), torch.randn(40, d), torch.randn(40, 70)
    squared, nearest = oracle.squared_distances(x, y, 1e-5).min(1)
    assert_close(Gaussian(1e-5)(x, y).normalize(1) @ vectors, vectors[nearest])
    assert_close(Gaussian(1e-5)(x, y).log_sum(1), -squared.float() / 2, rtol=1e-5, atol=0)


def test_a_term_with_a_gain_of_zero_sets_no_peak(configure):
    x, y = torch.zeros(2, 1), torch.full((3000, 1), 30.0)
    K = Gaussian(1.0)(x, y) + Gaussian(100.0)(x, y) * torch.zeros(())
    assert_close(K.log_sum(1), torch.full((2,), 3000.0).log() - 450)
