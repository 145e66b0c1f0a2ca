"""Scores of a Koopman operator on held-out stretches of time.

Half of the stretches give the few functions of a state that best predict, and are best predicted one lag later. The
other half gives their canonical correlations s, with the ridge in both covariances, so that its bias counts. The
halves then swap. The score is the sum of ``-log(1 - s^2)``. Unlike VAMP-2's sum of ``s^2`` it changes by the relative
error of each timescale, so the slowest modes are not drowned by the faster ones.

Two terms keep a model from buying its modes with wild values at a few far states. Whatever parts ``s^2`` from the
squared eigenvalue of the fit to all pairs counts against it. And the same measure of the state's own forecast is added.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchkme.solvers import row_products

# Added to each 1 - s^2. The constant would otherwise ask for ever smaller ridges, as would a system without noise.
_GAP, _CONSTANT_GAP = 1e-6, 1e-2
_CHANCE = 0.15  # the share of 1 - s^2 by which a subsample may differ from the whole run


def vamp2(before: Tensor, after: Tensor) -> Tensor:
    """The sum of the squared canonical correlations, uncentred, of real or complex (n, c) values at two times."""
    left, right = [torch.linalg.pinv(values.mH @ values, hermitian=True, rtol=1e-10) for values in (before, after)]
    across = before.mH @ after
    score: Tensor = (left @ across @ right @ across.mH).trace().real
    return score


class LaggedMoments(NamedTuple):
    """The means of ``f(x) f(x)'``, ``f(y) f(y)'`` and ``f(x) f(y)'``, for f that are orthonormal in the RKHS."""

    before: Tensor
    after: Tensor
    across: Tensor
    with_targets: Tensor  # of f(x) times the standardised y
    squared_targets: Tensor

    @classmethod
    def summed(cls, before: Tensor, after: Tensor, targets: Tensor) -> "LaggedMoments":
        """Not yet divided by the number of pairs."""
        products = row_products(before.T), row_products(after.T), before.T @ after
        return cls(*products, before.T @ targets, targets.square().sum(0))

    @classmethod
    def mean(cls, sums: list[tuple["LaggedMoments", float]]) -> "LaggedMoments":
        """Each of the sums is divided by its count."""
        scaled = [[part / count for part in moments] for moments, count in sums]
        return cls(*[torch.stack(parts).sum(0) for parts in zip(*scaled, strict=True)])


def held_out_scores(
    halves: tuple[LaggedMoments, LaggedMoments],
    whole: LaggedMoments,
    ridges: Tensor,
    shortfall: float,
    modes: int,
    has_constant: bool,
) -> Tensor:
    """One score for each ridge, of so many modes. Higher is better.

    The whole run has ``shortfall`` times the pairs of a half. A half needs that much more ridge to tame its noise, but
    it is the bias of the final ridge that counts.
    """
    gaps = ridges.new_full((min(modes, len(whole.before)),), _GAP)
    gaps[0] = _CONSTANT_GAP if has_constant else _GAP
    claimed, scores = _moduli(whole, ridges, len(gaps)).square(), []
    for train, test in (halves, halves[::-1]):
        left, right = [_whitenings(moments, shortfall * ridges) for moments in (train.before, train.after)]
        held = _correlations(train, test, left, right, ridges, len(gaps)).square().clamp_max(1)
        disagreement = ((claimed - held).abs() - _CHANCE * (1 - held)).clamp_min(0)
        scores.append(_forecast_score(train, test, left) - (1 - held + disagreement + gaps).log().sum(-1))
    return torch.stack(scores).mean(0).nan_to_num(-torch.inf)


def _forecast_score(train: LaggedMoments, test: LaggedMoments, whitenings: Tensor) -> Tensor:
    """For each of the whitenings of ``train.before``: minus the log of the error, averaged over the state's columns."""
    forecasts = whitenings @ (whitenings.mT @ train.with_targets)
    errors = test.squared_targets + (forecasts * (test.before @ forecasts - 2 * test.with_targets)).sum(1)
    return -errors.clamp_min(0).add(_GAP).log().sum(-1) / max(errors.shape[-1], 1)


def _correlations(
    train: LaggedMoments, test: LaggedMoments, left: Tensor, right: Tensor, ridges: Tensor, modes: int
) -> Tensor:
    """(ridges, modes), falling. ``left`` and ``right`` whiten the training states and their successors."""
    whitened = left.mT @ train.across @ right
    leading = torch.linalg.eigh(whitened @ whitened.mT).eigenvectors[..., -modes:]
    # Orthonormal in the RKHS, where the ridge is a multiple of the identity.
    left, right = torch.linalg.qr(left @ leading).Q, torch.linalg.qr(right @ (whitened.mT @ leading)).Q
    left = left @ _whitenings(left.mT @ test.before @ left, ridges)
    right = right @ _whitenings(right.mT @ test.after @ right, ridges)
    correlations: Tensor = torch.linalg.svdvals(left.mT @ test.across @ right)
    return correlations


def _moduli(moments: LaggedMoments, ridges: Tensor, modes: int) -> Tensor:
    """(ridges, modes): those of the leading eigenvalues."""
    whitenings = _whitenings(moments.before, ridges)
    moduli: Tensor = torch.linalg.eigvals(whitenings.mT @ moments.across @ whitenings).abs().topk(modes).values
    return moduli


def _whitenings(moments: Tensor, ridges: Tensor) -> Tensor:
    """For each ridge, W with ``W' (moments + ridge I) W = I``."""
    values, vectors = torch.linalg.eigh(moments)
    whitenings: Tensor = vectors * (values.clamp_min(0) + ridges[:, None]).rsqrt()[:, None]
    return whitenings
