"""Exact embeddings of Gaussians under the Gaussian kernel.

With W = diag(s^2) and M = W + S1 + S2, the embeddings of N(m1, S1) and N(m2, S2) have the inner product
``sqrt(det W / det M) exp(-(m1 - m2)' M^-1 (m1 - m2) / 2)``: a wider Gaussian kernel between their means. Atoms and
evaluation points are the case S = 0.
"""

import copy
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from torchkme._inputs import ArrayLike, as_comparable, as_tensor, widest_dtype, working_dtype
from torchkme._numerics import clamp_rounding
from torchkme.embedding._element import Element
from torchkme.embedding._embedding import Embedding, Herd
from torchkme.embedding.values import as_tensor_like
from torchkme.gram import LazyGram, Total
from torchkme.kernels import Gaussian, gaussian_gram

_Summand = TypeVar("_Summand", Tensor, Total, LazyGram)


class _Group(NamedTuple):
    """k weighted Gaussians that share one covariance. Leading axes, if any, run over several such groups."""

    means: Tensor  # (..., k, d)
    weights: Tensor  # (..., k, 1)
    variances: Tensor | None = None  # (..., d)
    covariance: Tensor | None = None  # (..., d, d)

    @property
    def leading(self) -> torch.Size:
        return self.means.shape[:-2]


class GaussianEmbedding(Element):
    """The exact embedding of a Gaussian or a Gaussian mixture. It has no sampling noise.

    It evaluates, adds, scales and takes inner products as an :class:`Embedding` does, and the two combine.

    Args:
        kernel: A :class:`~torchkme.kernels.Gaussian` whose bandwidth is fixed.
        mean: A number or a (d,) vector; for a mixture (k, d), or (k,) together with ``weights``.
        variance: Of independent coordinates, in any shape that broadcasts to the mean's. The default is 1.
        covariance: Instead of the variance, a (d, d) matrix, or (k, d, d) for one per component.
        weights: (k,), kept as given. By default the components weigh the same.

    Example:
        >>> kernel = Gaussian(1.0)
        >>> (GaussianEmbedding(kernel, 0.0) - GaussianEmbedding(kernel, 1.0)).squared_norm()
        tensor(0.1773)
    """

    kernel: Gaussian

    def __init__(
        self,
        kernel: Gaussian,
        mean: ArrayLike | float,
        variance: ArrayLike | float | None = None,
        *,
        covariance: ArrayLike | None = None,
        weights: ArrayLike | None = None,
    ) -> None:
        if not (isinstance(kernel, Gaussian) and kernel.is_resolved):
            raise ValueError(
                f"kernel must be a Gaussian with a fixed bandwidth, got {kernel}. "
                "Give it a number, or take its median on a sample with kernel.resolve(x)."
            )
        if variance is not None and covariance is not None:
            raise TypeError("Give variance or covariance, not both.")
        mean = as_tensor(mean, "mean")
        mean = mean.to(working_dtype(mean))
        scalars = mean.ndim == 1 and weights is not None
        components = Embedding(kernel, mean[:, None] if scalars else torch.atleast_2d(mean), weights)
        means, column = components.atoms, _single(components).weights[:, None]
        if covariance is None:
            spread = _variances(as_tensor_like(1.0 if variance is None else variance, column), mean, scalars)
        else:
            spread = _covariances(as_tensor_like(covariance, column), means)
        if len(spread) == 1:
            spread = spread[0]
        else:
            means, column = means[:, None], column[:, None]
        self.kernel = kernel
        self._groups = [_Group(means, column, spread) if covariance is None else _Group(means, column, None, spread)]

    def __repr__(self) -> str:
        return f"GaussianEmbedding({self.kernel}, components={sum(group.weights.numel() for group in self._groups)})"

    @property
    def mass(self) -> Tensor:
        """The sum of the weights."""
        return _total([group.weights.sum() for group in self._groups])

    def __call__(self, points: ArrayLike) -> Tensor:
        """The function's (m,) values at (m, d) points."""
        points = self._comparable(points, "points")
        masses = _Group(points, points.new_ones(len(points), 1))
        values = [self._gram(masses, group) @ group.weights for group in self._groups]
        return _total([part[..., 0].sum_to_size(len(points)) for part in values])

    def inner(self, other: Element) -> Tensor:
        """The RKHS inner product with either kind of embedding."""
        self._check_same_space(other)
        if isinstance(other, Embedding):
            return other.expect(self)
        return self._sum_over([(left, right, 1) for left in self._groups for right in self._groups_of(other)])

    def squared_norm(self) -> Tensor:
        """``self.inner(self)``. For ``sample - prior`` it is the squared MMD to the prior itself."""
        groups = self._groups
        pairs = [(groups[i], groups[j], 1 if i == j else 2) for i in range(len(groups)) for j in range(i, len(groups))]
        return self._sum_over(pairs, nonnegative=True)

    def __add__(self, other: Any) -> "GaussianEmbedding":
        if not isinstance(other, Element):
            return NotImplemented
        self._check_same_space(other)
        return self._with_groups(self._groups + self._groups_of(other))

    def __mul__(self, factor: Tensor | float) -> "GaussianEmbedding":
        if not isinstance(factor, int | float) and (factor := as_tensor(factor)).ndim:
            raise ValueError(f"A GaussianEmbedding multiplies by one number, got shape {tuple(factor.shape)}.")
        return self._with_groups([group._replace(weights=group.weights * factor) for group in self._groups])

    def herd(self, count: int, candidates: ArrayLike) -> Herd:
        """See :meth:`Embedding.herd`. A Gaussian has no atoms, so it needs ``candidates``, such as a grid."""
        return Herd.of(self, count, candidates, _total([group.weights.abs().sum() for group in self._groups]))

    def _with_groups(self, groups: list[_Group]) -> "GaussianEmbedding":
        result = copy.copy(self)
        result._groups = groups
        return result

    def _comparable(self, points: ArrayLike, name: str) -> Tensor:
        return as_comparable(
            self.kernel.ordered(points, name, 0), self._groups[0].means.flatten(0, -2), (name, "mean"), 0
        )[0]

    def _groups_of(self, other: Any) -> list[_Group]:
        if isinstance(other, Embedding):
            return [_Group(self._comparable(other.atoms, "atoms"), _single(other).weights[:, None])]
        self._comparable(other._groups[0].means.flatten(0, -2), "other.mean")
        groups: list[_Group] = other._groups
        return groups

    def _sum_over(self, pairs: list[tuple[_Group, _Group, int]], nonnegative: bool = False) -> Tensor:
        """The sum of multiples of inner products. All pairs of one leading shape share a sweep."""
        by_shape: dict[torch.Size, list[Total]] = {}
        for left, right, multiple in pairs:
            if left.leading and right.leading:
                left = _Group(*[None if part is None else part[:, None] for part in left])  # type: ignore[arg-type]
            shape = _leading(left, right)
            gram = self._gram(left, right).weighted(_spread(left.weights, shape), _spread(right.weights, shape))
            by_shape.setdefault(shape, []).append(multiple * gram.total())
        if by_shape.keys() == {()}:
            return _total(by_shape[torch.Size()]).value(nonnegative)
        total = _total([_total(totals).value().sum() for totals in by_shape.values()])
        return clamp_rounding(total) if nonnegative else total

    def _gram(self, left: _Group, right: _Group) -> LazyGram:
        """The inner products of each Gaussian on the left with each on the right."""
        variances = [group.variances for group in (left, right) if group.variances is not None]
        covariances = [group.covariance for group in (left, right) if group.covariance is not None]
        x, y, shape = left.means, right.means, _leading(left, right)
        if not variances and not covariances:
            return self.kernel.forward(x, y)
        metric, parts = self.kernel.metric([x.flatten(0, -2)]), []
        for scale in self.kernel.scales:
            width = metric.reciprocal() if scale == 1 else scale**2 / metric
            diagonal = _total([width.expand(x.shape[-1]), *variances])
            if covariances:
                lower = torch.linalg.cholesky_ex(_total([diagonal.diag_embed(), *covariances])).L
                gain = (width.sqrt() / lower.diagonal(0, -2, -1)).prod(-1)
                origin = y.detach()[..., :1, :].to(lower.dtype)  # so that offset points keep their digits
                white = [torch.linalg.solve_triangular(lower.mT, z - origin, upper=True, left=False) for z in (x, y)]
                points, precision = [z.to(working_dtype(x, y)) for z in white], None
            else:
                gain = (width / diagonal).sqrt().prod(-1)
                points, precision = [_spread(x, shape), _spread(y, shape)], diagonal.reciprocal()
            parts.append(gaussian_gram(points[0], points[1], precision, gain / len(self.kernel.scales)))
        return _total(parts)


def _leading(left: _Group, right: _Group) -> torch.Size:
    return torch.Size((*left.leading[:1], *right.leading))


def _spread(matrices: Tensor, leading: torch.Size) -> Tensor:
    return matrices.expand(*leading, *matrices.shape[-2:]) if leading else matrices


def _total(parts: list[_Summand]) -> _Summand:
    return sum(parts[1:], parts[0])


def _single(embedding: Embedding) -> Embedding:
    if embedding.batch_shape:
        raise ValueError(
            f"A GaussianEmbedding holds one set of weights, got a batch of {len(embedding)}. "
            "Take the members one by one, or use batch.inner(gaussian)."
        )
    return embedding


def _variances(variance: Tensor, mean: Tensor, scalars: bool) -> Tensor:
    """(1, d) if the components share them, else (k, d)."""
    sizes = zip(reversed(variance.shape), reversed(mean.shape), strict=False)
    if variance.ndim > max(mean.ndim, 1) or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(
            f"variance of shape {tuple(variance.shape)} does not broadcast to the mean's shape {tuple(mean.shape)}. "
            "Pass a matrix as covariance=, and one variance per component with shape (k, 1)."
        )
    if not (variance.isfinite() & (variance >= 0)).all():
        raise ValueError(f"variance must be finite and not negative, got {variance.min():.3g} to {variance.max():.3g}.")
    return (
        variance.reshape(-1, 1) if scalars or not mean.ndim else torch.atleast_2d(variance).expand(-1, mean.shape[-1])
    )


def _covariances(covariance: Tensor, means: Tensor) -> Tensor:
    """(1, d, d) if the components share it, else (k, d, d)."""
    k, d = means.shape
    if covariance.shape not in ((d, d), (1, d, d), (k, d, d)):
        raise ValueError(f"covariance must have shape {(d, d)} or {(k, d, d)}, got {tuple(covariance.shape)}.")
    plain = covariance.detach().to(widest_dtype(covariance.device))
    slack = 1e-5 * plain.abs().max()
    if not ((plain - plain.mT).abs() <= slack).all() or torch.linalg.eigvalsh(plain).min() < -d * slack:
        raise ValueError(f"covariance must be finite, symmetric and positive semi-definite, got {covariance}.")
    return covariance.reshape(-1, d, d)
