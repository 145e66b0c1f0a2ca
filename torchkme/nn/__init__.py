"""Losses and operator layers, as ``torch.nn.Module``s."""

from torchkme.nn.losses import *  # noqa: F403
from torchkme.nn.operators import *  # noqa: F403
