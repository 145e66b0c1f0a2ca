"""Kernels: modules whose call gives a lazy Gram matrix."""

from torchkme.kernels._bandwidth import RadialKernel
from torchkme.kernels._base import Kernel, Multiple, Product, Sum, View, copied
from torchkme.kernels._deep import Deep
from torchkme.kernels._encoded import encoded_in_batches, has_encoder, without_encoders
from torchkme.kernels._formula import Formula
from torchkme.kernels._joint import TensorProduct
from torchkme.kernels._normal import normal_grams
from torchkme.kernels._radial import Gaussian, InverseMultiquadric, Laplace, Matern, RationalQuadratic, gaussian_gram
from torchkme.kernels._scale_free import Delta, Energy, Linear, Polynomial
from torchkme.kernels._stein import stein_gram

__all__ = [
    "Deep",
    "Delta",
    "Energy",
    "Formula",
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
    "TensorProduct",
    "View",
    "copied",
    "encoded_in_batches",
    "gaussian_gram",
    "has_encoder",
    "normal_grams",
    "stein_gram",
    "without_encoders",
]
