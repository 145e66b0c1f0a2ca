"""Losses and operator layers, as torch modules."""

from torchkme.nn.losses import CKALoss, ConditionalIndependenceLoss, DHSICLoss, HSICLoss, KSDLoss, MMDLoss
from torchkme.nn.operators import (
    ConditionalMeanEmbedding,
    GaussianProcess,
    KernelBayesFilter,
    KernelBayesRule,
    KernelMachine,
    KernelRidge,
    Koopman,
    ProcessValues,
)

__all__ = [
    "CKALoss",
    "ConditionalIndependenceLoss",
    "ConditionalMeanEmbedding",
    "DHSICLoss",
    "GaussianProcess",
    "HSICLoss",
    "KSDLoss",
    "KernelBayesFilter",
    "KernelBayesRule",
    "KernelMachine",
    "KernelRidge",
    "Koopman",
    "MMDLoss",
    "ProcessValues",
]
