"""Finite feature maps, whose inner products approximate a kernel, and the estimates that are built on them."""

from torchkme.features._cholesky import pivoted_cholesky
from torchkme.features._compression import Compressed, compressed_from, compressed_on
from torchkme.features._distributions import Atoms, Distribution, conditional_distribution
from torchkme.features._fourier import (
    RandomFourierFeatures,
    check_stationary,
    frequency_blocks,
    frequency_count,
    is_stationary,
    sample_frequencies,
)
from torchkme.features._function import KernelExpansion, Regression, as_query, cross_gram, expanded
from torchkme.features._landmark_regression import LandmarkRegression, fit_chunks
from torchkme.features._low_rank_regression import LowRankRegression, thin_factor
from torchkme.features._nystrom import NystromFeatures
from torchkme.features._reweighting import MomentFit, Moments, Standardised, draws, with_moments
from torchkme.features._transfer import FiniteEstimate, GramEstimate, Transitions, finite_estimate
from torchkme.features._waves import waves
from torchkme.solvers import PivotedCholesky

__all__ = [
    "Atoms",
    "Compressed",
    "Distribution",
    "FiniteEstimate",
    "GramEstimate",
    "KernelExpansion",
    "LandmarkRegression",
    "LowRankRegression",
    "MomentFit",
    "Moments",
    "NystromFeatures",
    "PivotedCholesky",
    "RandomFourierFeatures",
    "Regression",
    "Standardised",
    "Transitions",
    "as_query",
    "check_stationary",
    "compressed_from",
    "compressed_on",
    "conditional_distribution",
    "cross_gram",
    "draws",
    "expanded",
    "finite_estimate",
    "fit_chunks",
    "frequency_blocks",
    "frequency_count",
    "is_stationary",
    "pivoted_cholesky",
    "sample_frequencies",
    "thin_factor",
    "waves",
    "with_moments",
]
