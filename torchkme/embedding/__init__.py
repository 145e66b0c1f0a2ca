"""Distributions as vectors: embeddings, their algebra, covariance operators, spectra, herding and selection."""

from torchkme.embedding._collections import DistributionPCA, distribution_pca, mmd_matrix
from torchkme.embedding._covariance import Covariance, SecondMoment
from torchkme.embedding._embedding import Embedding, Herd, joint
from torchkme.embedding._fourier import characteristic_function, spectral_mmd2
from torchkme.embedding._gaussian import GaussianEmbedding
from torchkme.embedding._selection import (
    Price,
    SelectionKL,
    natural_gradient,
    price,
    price_operator,
    replicator_flow,
    replicator_velocity,
    selection_kl,
)
from torchkme.embedding._spectra import KernelPCA, Mercer, kernel_pca, mercer

__all__ = [
    "Covariance",
    "DistributionPCA",
    "Embedding",
    "GaussianEmbedding",
    "Herd",
    "KernelPCA",
    "Mercer",
    "Price",
    "SecondMoment",
    "SelectionKL",
    "characteristic_function",
    "distribution_pca",
    "joint",
    "kernel_pca",
    "mercer",
    "mmd_matrix",
    "natural_gradient",
    "price",
    "price_operator",
    "replicator_flow",
    "replicator_velocity",
    "selection_kl",
    "spectral_mmd2",
]
