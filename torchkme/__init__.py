"""Kernel mean embeddings for PyTorch, on fused kernels that never store a Gram matrix."""

from importlib import import_module

from torchkme import features, kernels, nn, solvers, stream
from torchkme._backends import use_backend
from torchkme.embedding import (
    Covariance,
    DistributionPCA,
    Embedding,
    GaussianEmbedding,
    Herd,
    KernelPCA,
    Mercer,
    Price,
    SecondMoment,
    SelectionKL,
    characteristic_function,
    distribution_pca,
    joint,
    kernel_pca,
    mercer,
    mmd_matrix,
    natural_gradient,
    price,
    price_operator,
    replicator_flow,
    replicator_velocity,
    selection_kl,
    spectral_mmd2,
)
from torchkme.gram import LazyGram, NormalizedGram
from torchkme.significance import (
    Bounds,
    PermutationResult,
    conditional_independence_test,
    goodness_of_fit_test,
    independence_test,
    mmd2_bounds,
    two_sample_test,
)
from torchkme.statistics import cka, cka_matrix, dhsic, hsic, ksd2, mmd, mmd2, mmd_power

__all__ = [
    "Bounds",
    "Covariance",
    "DistributionPCA",
    "Embedding",
    "GaussianEmbedding",
    "Herd",
    "KernelPCA",
    "LazyGram",
    "Mercer",
    "NormalizedGram",
    "PermutationResult",
    "Price",
    "SecondMoment",
    "SelectionKL",
    "characteristic_function",
    "cka",
    "cka_matrix",
    "conditional_independence_test",
    "dhsic",
    "distribution_pca",
    "features",
    "goodness_of_fit_test",
    "hsic",
    "independence_test",
    "joint",
    "kernel_pca",
    "kernels",
    "ksd2",
    "mercer",
    "mmd",
    "mmd2",
    "mmd2_bounds",
    "mmd_matrix",
    "mmd_power",
    "natural_gradient",
    "nn",
    "price",
    "price_operator",
    "replicator_flow",
    "replicator_velocity",
    "selection_kl",
    "solvers",
    "spectral_mmd2",
    "stream",
    "two_sample_test",
    "use_backend",
]

__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    if name == "plot":  # matplotlib is optional, and slow to load
        return import_module("torchkme.plot")
    raise AttributeError(f"module 'torchkme' has no attribute {name!r}")
