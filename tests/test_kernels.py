"""Bandwidths and the algebra of kernels."""

import pytest
import torch

import torchkme as kme
from tests import cases, oracle
from torchkme.gram import Profile
from torchkme.kernels import (
    Deep,
    Energy,
    Gaussian,
    Laplace,
    Linear,
    Matern,
    RadialKernel,
    RationalQuadratic,
    TensorProduct,
)


def test_resolve_copies_and_shares_parameters():
    x, y = torch.randn(30, 2), torch.randn(21, 2, dtype=torch.float64)
    kernel = Gaussian(learnable=True)
    resolved = kernel.resolve(x, y)
    assert (kernel.bandwidth, kernel.is_resolved, resolved.is_resolved) == ("median", False, True)
    assert resolved.bandwidth.item() == pytest.approx(oracle.median(x, y), rel=1e-12)
    resolved(x, y).sum().backward()
    assert kernel.log_stretch.grad > 0


def own_kernel(shape, **settings):
    return RadialKernel(shape, 1.0, False, settings.get("scales", (1.0,)))


OWN_PROFILES = [
    (Profile("power", -0.3, 2.0), lambda q: (2 + q) ** -0.3),
    (Profile("power", -6.5, 0.5, rates=(0.1,), weights=(0.01,)), lambda q: 0.01 * (0.5 + 0.1 * q) ** -6.5),
    (Profile("exp", weights=(0.7, 0.3), rates=(1.0, 0.05)), lambda q: 0.7 * (-q).exp() + 0.3 * (-0.05 * q).exp()),
    (Profile("matern", 3.5, weights=(1 / 15,)), lambda q: (1 + q**0.5 + 0.4 * q + q**1.5 / 15) * (-(q**0.5)).exp()),
]


@pytest.mark.parametrize(("shape", "twin"), OWN_PROFILES)
def test_own_profiles_on_every_backend(backend, shape, twin):
    (x, y), twins = cases.leaves(torch.randn(9, 2), torch.randn(7, 2))
    squared = oracle.squared_distances(*twins)
    actual, expected = own_kernel(shape, scales=(1, 2))(x, y).sum(1), (twin(squared) + twin(squared / 4)).sum(1) / 2
    cases.assert_value(actual, expected, 7.0)
    cases.assert_same_gradients(actual, expected, (x, y), twins, torch.float32)


@pytest.mark.parametrize(("shape", "twin"), OWN_PROFILES)
def test_own_profiles_in_fourier_features_and_adaptive_tests(shape, twin):
    x = torch.randn(9, 2, dtype=torch.float64)
    features = kme.features.RandomFourierFeatures(own_kernel(shape), 2, 40_000)(x)
    torch.testing.assert_close(features @ features.T, twin(oracle.squared_distances(x, x)), rtol=0, atol=0.025)
    wide = own_kernel(shape, scales=(1, 2)).by_scale()[1]
    torch.testing.assert_close(wide(x).to_dense(), twin(oracle.squared_distances(x, x, 2.0)))


@pytest.mark.parametrize(
    "shape",
    [
        Profile("power", 0.3, 1.0),
        Profile("power", 2.0, 1.0),
        Profile("power", -1.0),
        Profile("matern", 1.0),
        Profile("matern", -0.5),
        Profile("exp", weights=(1.0, -0.5), rates=(1.0, 2.0)),
        Profile("exp", weights=(1.0, 1.0)),
        Profile("exp", rates=(-1.0,)),
        Profile("exp", rates=(float("nan"),)),
        Profile("cosine"),
    ],
)
def test_other_profiles_are_refused(shape):
    with pytest.raises(ValueError, match=r"profile|family"):
        own_kernel(shape)


def test_a_kernel_that_defines_blocks_takes_weights():
    class Halved(Gaussian):
        def blocks(self, *samples):
            return super().blocks(*[sample / 2 for sample in samples])

    x, y, weights = torch.randn(9, 2), torch.randn(9, 2), torch.rand(9)
    expected = kme.mmd2(x, y, Gaussian(2.0) + Laplace(), x_weights=weights)
    torch.testing.assert_close(kme.mmd2(x, y, Halved(1.0) + Laplace(), x_weights=weights), expected)


def test_a_learnable_bandwidth_stays_positive():
    kernel = Gaussian(0.7, learnable=True)
    assert kernel.bandwidth.item() == 0.7
    optimiser = torch.optim.SGD(kernel.parameters(), lr=10)
    kernel.bandwidth.backward()
    optimiser.step()
    assert 0 < kernel.bandwidth < 0.01


def test_learnable_mixture_weights():
    x = torch.randn(9, 2, dtype=torch.float64)
    weight = torch.nn.Parameter(torch.tensor(0.4, dtype=torch.float64))
    kernel = sum([weight * Gaussian(1.0), Laplace(1.0)]) * (2 * Linear())
    kernel(x).sum().backward()
    assert list(kernel.parameters()) == [weight]
    torch.testing.assert_close(weight.grad, 2 * (oracle.gaussian(x, x) * oracle.linear(x, x)).sum())


@pytest.mark.parametrize(
    ("kernel", "characteristic", "bounded"),
    [
        (Gaussian(), True, True),
        (Linear(), False, False),
        (Energy(), True, False),
        (Gaussian() + Linear(), True, False),
        (0.5 * Gaussian() * Laplace(), True, True),
    ],
)
def test_properties(kernel, characteristic, bounded):
    assert (kernel.is_characteristic, kernel.is_bounded) == (characteristic, bounded)


@pytest.mark.parametrize(
    "combine",
    [
        lambda first, second: Deep(lambda rows: 100 * rows, first) + second,
        lambda first, second: first * Deep(lambda rows: 100 * rows, second),
        lambda first, second: first + TensorProduct(second, second, 1),
        lambda first, second: TensorProduct(first, second, 1),
    ],
)
def test_a_kernel_used_twice_takes_a_median_in_each_place(combine):
    x, y, shared = torch.randn(40, 2) * torch.tensor([1, 30]), torch.randn(40), Gaussian(learnable=True)
    kernel = combine(shared, shared)
    resolved = kernel.resolve(x)
    torch.testing.assert_close(resolved(x).to_dense(), kernel(x).to_dense())
    assert [id(parameter) for parameter in resolved.parameters()] == [id(shared.log_stretch)]

    fitted, fresh = kme.nn.KernelRidge(kernel).fit(x, y), kme.nn.KernelRidge(kernel)
    fresh.load_state_dict(fitted.state_dict())
    torch.testing.assert_close(fresh(x), fitted(x))


@pytest.mark.parametrize(
    "make", [lambda nu: Matern(1.0, nu), lambda alpha: RationalQuadratic(1.0, alpha), lambda gain: gain * Laplace(1.0)]
)
def test_different_kernels_print_differently(make):
    assert repr(make(1.5)) != repr(make(2.5))


def test_tensor_product_arguments():
    x = torch.randn(9, 2)
    expected = Gaussian()(x[:, 0]) * Laplace()(x[:, 1])
    torch.testing.assert_close(TensorProduct(None, Laplace(), 1)(x).to_dense(), expected.to_dense())
    with pytest.raises(TypeError, match="kernel_y must be a kernel"):
        TensorProduct(None, "gaussian", 1)
    with pytest.raises(ValueError, match="split must be a whole number"):
        TensorProduct(None, None, 1.5)
