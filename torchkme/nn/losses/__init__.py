"""Losses and regularisers."""

from torchkme.nn.losses._conditional import ConditionalIndependenceLoss
from torchkme.nn.losses._dependence import CKALoss, DHSICLoss, HSICLoss
from torchkme.nn.losses._ksd import KSDLoss
from torchkme.nn.losses._mmd import MMDLoss
from torchkme.nn.losses._prior import GaussianPriorLoss

__all__ = ["CKALoss", "ConditionalIndependenceLoss", "DHSICLoss", "GaussianPriorLoss", "HSICLoss", "KSDLoss", "MMDLoss"]
