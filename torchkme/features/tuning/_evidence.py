"""The marginal likelihood of a Gaussian process on a bounded number of rows, as a search needs it.

The targets have the covariance ``gain (K + shift R)``. R is diagonal, with one over each row's weight, or on a series
the correlation of the noise in time. With P the inverse of ``K + shift R``, less its part along the constant where
there is an intercept, twice the negative logarithm of the likelihood is

    y'P y / gain + observations log(gain) + log det(K + shift R) + log(1'(K + shift R)^-1 1)
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchkme.solvers import cholesky_solve, shifted_cholesky


class Sites(NamedTuple):
    """Observations, merged where they share their input."""

    x: Tensor  # (m, d)
    y: Tensor  # (m, c), the mean at each
    weights: Tensor  # (m,)
    times: Tensor  # (m,), the row at which each first appears
    scatter: Tensor  # (m, c), the weighted squares of the targets about their mean
    repeats: Tensor  # (m,), the observations beyond the first

    def take(self, rows: Tensor) -> "Sites":
        return Sites(*[part[rows] for part in self])


class Memory(NamedTuple):
    """Noise that lasts: a ``share`` of its variance has the correlation ``exp(-lag / time)``."""

    share: Tensor
    time: Tensor


def covariance(gram: Tensor, sites: Sites, shift: Tensor, memory: Memory | None) -> tuple[Tensor, Tensor]:
    """``K + shift R``, as a dense part and a diagonal."""
    if memory is None:
        return gram, shift / sites.weights
    lags = (sites.times[:, None] - sites.times).abs()
    lasting = (lags / -memory.time).clamp_min(-40).exp()  # which spares the factorisation subnormal numbers
    return gram + shift * memory.share * lasting, shift * (1 - memory.share) / sites.weights


def fit_and_volume(dense: Tensor, diagonal: Tensor, y: Tensor, center: bool) -> tuple[Tensor, Tensor]:
    """``y'P y`` for each column, and the two logarithms; infinite if the matrix is singular. Differentiable once."""
    return _FitAndVolume.apply(dense, diagonal, y, center)


def is_white(dense: Tensor, diagonal: Tensor, y: Tensor) -> bool:
    """Whether the errors of predicting each row from those before it look like noise, and not like a missed curve."""
    lower = shifted_cholesky(dense.clone(), diagonal)
    if lower is None:
        return False
    errors = torch.linalg.solve_triangular(lower, y, upper=False)
    sizes = errors.norm(dim=1)
    energy = sizes.square().mean()
    is_spread = sizes.median() > 0.3 * energy.sqrt()
    return bool(is_spread and (errors[1:] * errors[:-1]).sum(1).mean() < 0.3 * energy)


def left_out_errors(dense: Tensor, diagonal: Tensor, y: Tensor, center: bool) -> tuple[Tensor, Tensor]:
    """The (m, c) errors of predicting each row from all others, and their (m, 1) variances at a gain of 1."""
    lower = shifted_cholesky(dense.clone(), diagonal)
    if lower is None:
        return torch.full_like(y, torch.inf), torch.ones_like(y[:, :1])
    inverse = torch.cholesky_inverse(lower)
    inverse.addr_(inverse.sum(0), inverse.sum(0), alpha=-center / float(inverse.sum()))
    variances = 1 / inverse.diagonal()[:, None]
    return inverse @ y * variances, variances


class _FitAndVolume(torch.autograd.Function):
    """Autograd through the factorisation would take four times the operations of this one inverse."""

    @staticmethod
    def forward(ctx: Any, dense: Tensor, diagonal: Tensor, y: Tensor, center: bool) -> tuple[Tensor, Tensor]:
        ctx.lower = lower = shifted_cholesky(dense.clone(), diagonal)
        if lower is None:
            return y.new_ones(y.shape[1]), y.new_full((), torch.inf)
        solved = cholesky_solve(lower, torch.nn.functional.pad(y, (0, 1), value=1))
        coefficients, of_ones, volume = solved[:, :-1], solved[:, -1:], 2 * lower.diagonal().log().sum()
        total = of_ones.sum()
        if center:
            coefficients, volume = coefficients - of_ones * (coefficients.sum(0) / total), volume + total.log()
        ctx.columns = torch.cat([coefficients, of_ones * (center / total.sqrt())], 1)
        return (coefficients * y).sum(0).clamp_min(0), volume

    @staticmethod
    def backward(ctx: Any, in_fit: Tensor, in_volume: Tensor) -> tuple[Tensor | None, ...]:
        factors = torch.cat([in_fit, in_volume[None]])
        gradient = torch.cholesky_inverse(ctx.lower).mT  # symmetric, and so row-major
        gradient.addmm_(ctx.columns * factors, ctx.columns.mT, beta=float(in_volume), alpha=-1)
        return gradient, gradient.diagonal(), None, None
