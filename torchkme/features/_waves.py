"""The projection that every Fourier feature takes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchkme._numerics import precise_matmul


def waves(
    points: Tensor, frequencies: Tensor, turns: Tensor | None = None, out: Sequence[Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """The (n, f) cosines and sines of ``t.x + turn``, for (n, d) points, (f, d) frequencies t and (f,) turns.

    Neither autocast nor a lowered matmul precision rounds the phases. Results written to ``out`` have no gradient.
    """
    cosines, sines = out or (None, None)
    phases = precise_matmul(points, frequencies.T, out=sines)
    if turns is not None:
        phases += turns
    return torch.cos(phases, out=cosines), torch.sin(phases, out=sines)
