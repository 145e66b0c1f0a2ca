"""Estimators, as functions of samples."""

from torchkme.statistics._hsic import cka, hsic
from torchkme.statistics._mmd import mmd, mmd2

__all__ = ["cka", "hsic", "mmd", "mmd2"]
