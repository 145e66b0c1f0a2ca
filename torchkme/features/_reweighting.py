"""Weights on fixed atoms that have a given mean and covariance, and random draws from weights.

A regression's weights blur a distribution by the bandwidth. Its mean, and the residuals around it, are not blurred, so
they tell how narrow the weights should be.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchkme._inputs import to_widest
from torchkme.features._function import Regression
from torchkme.gram import LazyGram
from torchkme.solvers import random_columns

_ATOMS_PER_MOMENT = 5  # that keep a share of the weight, however narrow the distribution
_MOST_CORRELATED_COLUMNS = 10  # with more, the weights match as many second moments as there are columns
_JITTER = 1e-12  # of a column's variance
_LEAST_IMPORTANCE, _LEAST_EVIDENCE = 1e-12, 0.01
_CHANCE = 4.0  # in variances, so two standard errors
_GIVE = 1e-9
_NARROWINGS = 12
_SMOOTH_ATOMS = 10  # for each column; draws from fewer are made normal


class Moments(NamedTuple):
    """The (q, p) means and (q, p, p) covariances of q distributions."""

    mean: Tensor
    covariance: Tensor

    @classmethod
    def of(cls, weights: Tensor, points: Tensor) -> "Moments":
        """From (q, n) weights of any positive sum on (n, p) points."""
        weights = to_widest(weights)
        weights = weights / weights.sum(-1, keepdim=True)
        mean = weights @ points
        return cls(mean, _second_moment(weights, points - mean[:, None]))


def _second_moment(weights: Tensor, deviations: Tensor) -> Tensor:
    """(q, p, p), from (q, n) weights and (n, p) or (q, n, p) deviations."""
    return (weights[..., None] * deviations).mT @ deviations


class Standardised:
    """The atoms as float64 points with columns of mean 0 and variance 1, in which all moments here are stated."""

    def __init__(self, atoms: Tensor) -> None:
        wide = to_widest(atoms)
        self.origin, variance = wide.mean(0), wide.var(0, correction=0)
        self.unit = variance.where(variance > 0, 1).sqrt()
        self.points = self(atoms)

    def __call__(self, others: Tensor) -> Tensor:
        return (to_widest(others) - self.origin) / self.unit


def _moment_count(columns: int) -> int:
    return 1 + columns + (columns * (columns + 1) // 2 if columns <= _MOST_CORRELATED_COLUMNS else columns)


def with_moments(weights: Tensor, points: Tensor, moments: Moments) -> Tensor:
    """The (q, n) weights, not negative, changed so that they sum to 1 and have these moments on the (n, p) points.

    A Gaussian factor narrows them as far as enough points remain. A quadratic factor then makes the moments exact,
    and gives negative weights where the points are too sparse for any others.
    """
    weights, (n, p) = weights / weights.sum(-1, keepdim=True), points.shape
    deviations, identity = points - moments.mean[:, None], torch.eye(p, dtype=points.dtype, device=points.device)
    blurred = _second_moment(weights, deviations) + _JITTER * identity
    wanted = moments.covariance + _JITTER * identity
    is_valid = torch.linalg.cholesky_ex(wanted.detach()).info == 0  # signed weights may have no covariance
    whitened = _whitened(deviations, wanted.where(is_valid[:, None, None], blurred))
    squares, is_absent = whitened.square().sum(-1), weights == 0

    farthest = squares.masked_fill(is_absent, torch.inf).kthvalue(min(_ATOMS_PER_MOMENT * _moment_count(p), n)).values
    widening = (farthest.minimum(squares.amax(-1)) / (p + 2)).clamp_min(1)[:, None]
    exponent = (_whitened(deviations, blurred).square().sum(-1) - squares / widening).clamp_max(0) / 2
    weights = weights * exponent.masked_fill(is_absent, -torch.inf).softmax(-1)
    weights = weights / weights.sum(-1, keepdim=True)

    is_correlated = p <= _MOST_CORRELATED_COLUMNS
    rows, columns = (torch.ones_like(identity).triu() if is_correlated else identity).nonzero(as_tuple=True)
    scaled = whitened * widening[..., None].rsqrt()
    terms = torch.cat([torch.ones_like(scaled[..., :1]), scaled, scaled[..., rows] * scaled[..., columns]], -1)
    targets = torch.cat([torch.ones_like(widening), torch.zeros_like(moments.mean), (rows == columns) / widening], -1)
    products = _second_moment(weights, terms)
    # Where moments conflict, as those of a column with two values may, the second ones give way.
    give = torch.cat([identity.new_full((1 + p,), _JITTER / 100), identity.new_full((len(rows),), _GIVE)])
    jittered = products + give.diag() * products.diagonal(0, -2, -1).mean(-1)[:, None, None]
    correction = torch.linalg.solve(jittered, (targets - products[:, 0])[..., None])
    weights = weights * (1 + (terms @ correction)[..., 0])
    return weights / weights.sum(-1, keepdim=True)


class MomentFit:
    """The mean of (n, p) points and their residuals, by a regression that has importances and no intercept.

    The mean is divided by the fit of the constant 1, as the regression's weights are by their sum.
    """

    def __init__(self, regression: Regression, shift: Tensor, importance: Tensor | None, points: Tensor) -> None:
        self.regression, self.points = regression, points
        self.importance = 1 if importance is None else importance.clamp_min(_LEAST_IMPORTANCE)[:, None]
        # Random signs are pure noise, so their residuals show how much of any noise the fit absorbs.
        signs = random_columns(len(points), 1, points).sign()
        targets = torch.cat([points, signs, torch.ones_like(signs)], 1)
        self.coefficients = regression.fit(targets).coefficients
        errors = shift * self.coefficients / self.importance  # as in any ridge regression, and without a product
        residuals = (errors - targets * errors[:, -1:]) / (1 - errors[:, -1:]).clamp_min(_LEAST_EVIDENCE)
        self.residuals, self.kept_noise = residuals[:, :-2], residuals[:, -2:-1].square() + _JITTER

    def at(self, cross: LazyGram | Tensor) -> tuple[Tensor, Tensor]:
        """The (q, p) means and the (q,) sums of the weights, from ``k(queries, training inputs)``."""
        fitted = cross @ self.coefficients
        return fitted[:, :-2] / fitted[:, -1:].clamp_min(_LEAST_EVIDENCE), fitted[:, -1]

    def weights(self, values: Tensor) -> Tensor:
        """(q, n), with those means and the covariance of the nearby residuals, from the kernel's (n, q) values."""
        weights = self.regression.weights(values, values.new_ones(values.shape[1]))
        weights = weights / weights.sum(0)
        # A weight is the importance times a function of the input. Squaring that function removes its side lobes.
        near = (weights.clamp_min(0).square() / self.importance).T
        # The sum of squares is the share of the noise that is left in the mean, as its error.
        covariance = self._covariance(near) * (1 + weights.square().sum(0))[:, None, None]
        if self.regression.kernel.is_bounded:
            near = _narrowed(
                near, values.T, max(len(values) ** 0.6, 2 * _ATOMS_PER_MOMENT * _moment_count(self.points.shape[1]))
            )
        return with_moments(near, self.points, Moments(weights.T @ self.points, covariance))

    def propagated(self, weights: Tensor, means: Tensor, near: Tensor) -> Moments:
        """Under inputs with (m,) weights and (m, p) means, whose weights on the training inputs are ``near``."""
        mean, covariance = Moments.of(weights[None], means)
        return Moments(mean, covariance + self._covariance(near[None]))

    def _covariance(self, near: Tensor) -> Tensor:
        """Of the residuals under (q, n) weights. A variance that only chance parts from the overall one becomes it."""
        near = near / near.sum(-1, keepdim=True)
        local = _second_moment(near, self.residuals) / (near @ self.kept_noise)[..., None]
        overall = (self.importance * self.residuals.square()).sum(0) / (self.importance * self.kept_noise).sum()
        gaps = ((local.diagonal(0, -2, -1) + _JITTER) / (overall + _JITTER)).log()
        by_chance = _CHANCE * 2 * near.square().sum(-1, keepdim=True)  # 2 / count is the variance of such a logarithm
        scales = (-gaps * by_chance / gaps.square().maximum(by_chance) / 2).exp()
        return local * scales[:, None] * scales[..., None]


def _narrowed(weights: Tensor, likeness: Tensor, count: float) -> Tensor:
    """The (q, n) weights times the highest power of the likeness that leaves them worth ``count`` equal ones.

    Moments leave the shape as it is, such as the width of each of two modes. Nearer inputs blur it less.
    """
    likeness = likeness.clamp_min(0) / likeness.amax(-1, keepdim=True)
    for _ in range(_NARROWINGS):
        narrower, likeness = weights * likeness, likeness.square()
        is_enough = narrower.sum(-1, keepdim=True).square() > count * narrower.square().sum(-1, keepdim=True)
        if not is_enough.any():
            break
        weights = narrower.where(is_enough, weights)
    return weights


def _whitened(deviations: Tensor, covariance: Tensor) -> Tensor:
    lower = torch.linalg.cholesky_ex(covariance).L
    whitened: Tensor = torch.linalg.solve_triangular(lower.mT, deviations, upper=True, left=False)
    return whitened


@torch.no_grad()
def draws(weights: Tensor, atoms: Tensor, count: int, generator: torch.Generator | None) -> Tensor:
    """(q, count, p) random points, from (q, n) signed weights on (n, p) atoms.

    Atoms are drawn by their positive weights. If others are negative, the continuous columns then move to the mean and
    covariance of all the weights, within the range of the atoms; where few atoms carry them, noise fills the gaps.
    """
    device = atoms.device if generator is None else generator.device
    weights = to_widest(weights) / weights.sum(-1, keepdim=True)
    chances = weights.clamp_min(0) / weights.clamp_min(0).sum(-1, keepdim=True)
    chosen = torch.multinomial(chances.to(device), count, True, generator=generator).to(atoms.device)
    result, negative = atoms[chosen], -weights.clamp_max(0).sum(-1)[:, None, None]
    if not atoms.is_floating_point() or not negative.any():
        return result
    moves = 2 * (atoms.sort(0).values.diff(dim=0) > 0).sum(0) >= len(atoms)
    if not moves.any():
        return result
    standard = Standardised(atoms[:, moves])
    wanted, drawn = Moments.of(weights, standard.points), Moments.of(chances, standard.points)
    is_valid = torch.linalg.eigvalsh(wanted.covariance)[:, 0] > -_JITTER
    covariance = wanted.covariance.where(is_valid[:, None, None], drawn.covariance)
    whitened = (standard.points[chosen] - drawn.mean[:, None]) @ _power(drawn.covariance, -0.5)
    noise = torch.randn(whitened.shape, generator=generator, device=device).to(whitened)
    share = (_SMOOTH_ATOMS * whitened.shape[-1] * chances.square().sum(-1)).clamp_max(1)[:, None, None]
    points = wanted.mean[:, None] + ((1 - share**2).sqrt() * whitened + share * noise) @ _power(covariance, 0.5)
    points = (points * standard.unit + standard.origin).to(atoms.dtype).clamp(*atoms[:, moves].aminmax(dim=0))
    result[..., moves] = points.where(negative > 0, result[..., moves])
    return result


def _power(covariance: Tensor, exponent: float) -> Tensor:
    """On the directions that vary."""
    values, vectors = torch.linalg.eigh(covariance)
    powers: Tensor = values.pow(exponent).where(values > _JITTER**1.5, 0)
    return vectors * powers[:, None] @ vectors.mT
