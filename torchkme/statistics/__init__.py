"""Estimators, as functions of samples."""

from torchkme.statistics._dhsic import dhsic
from torchkme.statistics._hsic import cka, hsic
from torchkme.statistics._ksd import ksd2
from torchkme.statistics._mmd import mmd, mmd2
from torchkme.statistics._power import mmd_power

__all__ = ["cka", "dhsic", "hsic", "ksd2", "mmd", "mmd2", "mmd_power"]
