"""Layers that learn from data by one regularised solve."""

from torchkme.nn.operators._conditional import ConditionalMeanEmbedding
from torchkme.nn.operators._ridge import KernelRidge

__all__ = ["ConditionalMeanEmbedding", "KernelRidge"]
