"""Kernels: modules whose call gives a lazy Gram matrix."""

from torchkme.kernels._bandwidth import RadialKernel
from torchkme.kernels._base import Kernel, Multiple, Product, Sum
from torchkme.kernels._deep import *  # noqa: F403
from torchkme.kernels._formula import *  # noqa: F403
from torchkme.kernels._joint import *  # noqa: F403
from torchkme.kernels._radial import Gaussian, InverseMultiquadric, Laplace, Matern, RationalQuadratic
from torchkme.kernels._scale_free import Delta, Energy, Linear, Polynomial

__all__ = [
    "Delta",
    "Energy",
    "Gaussian",
    "InverseMultiquadric",
    "Kernel",
    "Laplace",
    "Linear",
    "Matern",
    "Multiple",
    "Polynomial",
    "Product",
    "RadialKernel",
    "RationalQuadratic",
    "Sum",
]
