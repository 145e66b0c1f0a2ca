"""Losses and operator layers, as torch modules."""

from torchkme.nn.losses import (
    CKALoss,
    ConditionalIndependenceLoss,
    DHSICLoss,
    GaussianPriorLoss,
    HSICLoss,
    KSDLoss,
    MMDLoss,
)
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
    "GaussianPriorLoss",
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
