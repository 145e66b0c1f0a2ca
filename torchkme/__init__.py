"""Kernel mean embeddings for PyTorch, on fused kernels that never store a Gram matrix."""

from torchkme import kernels, nn
from torchkme._backends import use_backend
from torchkme.gram import LazyGram
from torchkme.statistics import cka, hsic, mmd, mmd2

__version__ = "0.1.0"

__all__ = [
    "LazyGram",
    "cka",
    "hsic",
    "kernels",
    "mmd",
    "mmd2",
    "nn",
    "use_backend",
]
