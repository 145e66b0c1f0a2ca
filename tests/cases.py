"""The kernels, data and tolerances that the suites share."""

import math
from functools import partial

import torch

from tests import oracle
from torchkme import kernels

SCALES = (0.25, 0.5, 1, 2, 4)


def _mixture(twin):
    return lambda x, y, s: sum(twin(x, y, s * scale) for scale in SCALES) / len(SCALES)


# name: (bandwidth -> kernel, (x, y, bandwidth) -> its dense float64 twin)
KERNELS = {
    "gaussian": (kernels.Gaussian, oracle.gaussian),
    "laplace": (kernels.Laplace, oracle.laplace),
    "matern32": (partial(kernels.Matern, nu=1.5), partial(oracle.matern, nu=1.5)),
    "matern52": (partial(kernels.Matern, nu=2.5), partial(oracle.matern, nu=2.5)),
    "rq": (partial(kernels.RationalQuadratic, alpha=2.0), partial(oracle.rational_quadratic, alpha=2.0)),
    "rq_fractional": (
        partial(kernels.RationalQuadratic, alpha=0.3),
        partial(oracle.rational_quadratic, alpha=0.3),
    ),
    "rq_steep": (
        partial(kernels.RationalQuadratic, alpha=500),
        partial(oracle.rational_quadratic, alpha=500),
    ),
    "imq": (kernels.InverseMultiquadric, oracle.inverse_multiquadric),
    "gaussian_scales": (partial(kernels.Gaussian, scales=SCALES), _mixture(oracle.gaussian)),
    "laplace_scales": (partial(kernels.Laplace, scales=SCALES), _mixture(oracle.laplace)),
    "energy": (lambda s: kernels.Energy(), lambda x, y, s: oracle.energy(x, y)),
    "linear": (lambda s: kernels.Linear(), lambda x, y, s: oracle.linear(x, y)),
    "polynomial": (
        lambda s: kernels.Polynomial(3, 0.1, 1.5),
        lambda x, y, s: oracle.polynomial(x, y, 3, 0.1, 1.5),
    ),
    "sum": (
        lambda s: 0.3 * kernels.Gaussian(s) + kernels.Laplace(2 * s),
        lambda x, y, s: 0.3 * oracle.gaussian(x, y, s) + oracle.laplace(x, y, 2 * s),
    ),
    "product": (
        lambda s: kernels.Gaussian(s) * kernels.Polynomial(2, 0.1),
        lambda x, y, s: oracle.gaussian(x, y, s) * oracle.polynomial(x, y, 2, 0.1),
    ),
}


def _same_every_time(n, d):
    generator = torch.Generator(torch.get_default_device()).manual_seed(0)
    return torch.randn(n, d, generator=generator, dtype=torch.float64)


def _tight_clusters(n, d):
    centres = 300 * _same_every_time(3, d)
    return centres[torch.arange(n) % 3] + torch.randn(n, d) / math.sqrt(d)


def _near_duplicates(n, d):
    base = _same_every_time(n, d)
    return (base[torch.arange(n) // 2] + 1e-4 * torch.randn(n, d)) / math.sqrt(d)


# name: (n, d) -> float64 points on which a bandwidth near 1 is informative
DATA = {
    "plain": lambda n, d: torch.randn(n, d, dtype=torch.float64) / math.sqrt(d),
    "offset": lambda n, d: torch.randn(n, d, dtype=torch.float64) / math.sqrt(d) + 1000,
    "far_clusters": _tight_clusters,
    "near_duplicates": _near_duplicates,
}


def assert_value(actual, expected, magnitude):
    """The accuracy contract for values; `magnitude` is max|k| times the sum of |weights|."""
    assert actual.shape == expected.shape
    absolute, relative = (1e-10, 1e-10) if actual.dtype == torch.float64 else (1e-6, 1e-5)
    excess = (actual.detach() - expected.detach()).abs() - absolute * magnitude - relative * expected.detach().abs()
    assert (excess <= 0).all(), f"beyond the tolerance by {excess.max()}"


def assert_gradient(actual, expected, dtype, magnitude=0.0):
    """The accuracy contract for gradients; `magnitude` is the norm of the summed magnitudes of their terms."""
    assert actual.shape == expected.shape
    absolute, relative = (1e-10, 1e-10) if dtype == torch.float64 else (1e-6, 1e-4)
    relative += torch.finfo(actual.dtype).eps if actual.dtype.itemsize == 2 else 0  # rounding to the input's dtype
    assert (actual - expected).norm() <= relative * expected.norm() + absolute * magnitude


def assert_same_gradients(actual, expected, inputs, twins, dtype):
    """Pulls one random upstream gradient back through both results."""
    upstream = torch.randn_like(actual)
    ours = torch.autograd.grad(actual, inputs, upstream, materialize_grads=True)
    theirs = torch.autograd.grad(expected, twins, upstream.double(), materialize_grads=True)
    for gradient, reference in zip(ours, theirs, strict=True):
        assert_gradient(gradient, reference, dtype)


def leaves(*tensors):
    """The tensors as leaves, and float64 leaves of the same values for the oracle."""
    return [
        [tensor.detach().to(dtype or tensor.dtype).requires_grad_() for tensor in tensors]
        for dtype in (None, torch.float64)
    ]
