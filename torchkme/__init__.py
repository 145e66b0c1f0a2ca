"""Kernel mean embeddings for PyTorch, on fused kernels that never store a Gram matrix."""

from importlib import import_module

from torchkme import features, kernels, nn, solvers, stream  # noqa: F401
from torchkme._backends import use_backend  # noqa: F401
from torchkme.embedding import *  # noqa: F403
from torchkme.gram import LazyGram  # noqa: F401
from torchkme.significance import *  # noqa: F403
from torchkme.statistics import *  # noqa: F403

__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    if name == "plot":  # matplotlib is optional, and slow to load
        return import_module("torchkme.plot")
    raise AttributeError(f"module 'torchkme' has no attribute {name!r}")
