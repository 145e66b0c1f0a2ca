"""Losses and operator layers, as ``torch.nn.Module``s."""

from torchkme.nn._losses import CKALoss, HSICLoss, MMDLoss

__all__ = ["CKALoss", "HSICLoss", "MMDLoss"]
