"""Losses and regularisers."""

from torchkme.nn.losses._losses import CKALoss, HSICLoss, MMDLoss

__all__ = ["CKALoss", "HSICLoss", "MMDLoss"]
