"""Finite feature maps, whose inner products approximate a kernel."""

from torchkme.features._cholesky import PivotedCholesky, pivoted_cholesky
from torchkme.features._fourier import RandomFourierFeatures, is_stationary, sample_frequencies
from torchkme.features._nystrom import NystromFeatures

__all__ = [
    "NystromFeatures",
    "PivotedCholesky",
    "RandomFourierFeatures",
    "is_stationary",
    "pivoted_cholesky",
    "sample_frequencies",
]
