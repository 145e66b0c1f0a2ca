"""Losses and regularisers."""

from torchkme.nn.losses._conditional import ConditionalIndependenceLoss
from torchkme.nn.losses._dependence import CKALoss, DHSICLoss, HSICLoss
from torchkme.nn.losses._ksd import KSDLoss
from torchkme.nn.losses._mmd import MMDLoss

__all__ = ["CKALoss", "ConditionalIndependenceLoss", "DHSICLoss", "HSICLoss", "KSDLoss", "MMDLoss"]
