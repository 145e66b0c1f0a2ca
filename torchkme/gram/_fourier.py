"""The one reduction that is not of a Gram matrix: the empirical characteristic function."""

import torch
from torch import Tensor

from torchkme._backends import choice, get_backend


@torch.no_grad()
def fourier_sums(points: Tensor, origin: Tensor, frequencies: Tensor, weights: Tensor | None = None) -> Tensor:
    """``sum_i w_i exp(1j t.(x_i - origin))`` for each frequency t, fused and detached. NaN if a point is not finite.

    Shapes (n, d), (d,), (f, d) and (n,) give (f,). Absent weights are 1.
    """
    cosines, sines = get_backend(choice.name, points.device).fourier_sums(points, origin, frequencies, weights)
    return torch.complex(cosines, sines)
