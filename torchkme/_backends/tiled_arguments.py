"""One tile of a factor's argument q in plain torch, and the pull-back of a gradient in q to the operands."""

from collections.abc import Iterator

import torch
from torch import Tensor

from torchkme._backends.terms import Factor

# A squared distance below this share of the squared norms has lost too many bits to cancellation.
CANCELLATION_THRESHOLD = 1 / 16
# Up to this width, explicit differences cost no more than a matrix product and its repairs.
_NARROW = 3
_REPAIR_ELEMENTS = 2**21


class Dot:
    def __init__(self, factor: Factor) -> None:
        self.x, self.y = factor.x, factor.y
        self.q = self.x @ self.y.mT

    def pull(self, role: str, weights: Tensor) -> Tensor:
        return weights @ self.y if role == "x" else weights.mT @ self.x


class Matrix:
    def __init__(self, factor: Factor) -> None:
        self.q = factor.x

    def pull(self, role: str, weights: Tensor) -> Tensor:
        return weights


class Differences:
    """Distances and cross terms from explicit differences, one feature at a time."""

    def __init__(self, factor: Factor) -> None:
        self.factor = factor
        self.metric = _row_metric(factor)
        self.q = self._features()

    def _features(self) -> Tensor:
        q = self.metric.new_zeros(())
        for k in range(self.metric.shape[-1]):
            q = torch.addcmul(q, self._gap(k) * self.metric[..., k, None], self._other_gap(k))
        return q

    def _gap(self, k: int) -> Tensor:
        return self.factor.x[..., :, None, k] - self.factor.y[..., None, :, k]

    def _other_gap(self, k: int) -> Tensor:
        if self.factor.argument == "distance":
            return self._gap(k)
        return self.factor.u[..., :, None, k] - self.factor.v[..., None, :, k]

    def pull(self, role: str, weights: Tensor) -> Tensor:
        features = range(self.metric.shape[-1])
        if role == "metric":
            moments = [(weights * self._gap(k) * self._other_gap(k)).sum((-2, -1)) for k in features]
            if self.factor.metric.ndim == weights.ndim - 2:
                return torch.stack(moments, -1).sum(-1)
            return torch.stack(moments, -1)
        gap = self._other_gap if role in ("x", "y") else self._gap
        axis, sign = (-1, 1) if role in ("x", "u") else (-2, -1)
        sums = torch.stack([(weights * gap(k)).sum(axis) for k in features], -1)
        return sums * self.metric * (2 * sign if self.factor.argument == "distance" else sign)


class Expansion(Differences):
    """Distances as ``|x|^2 + |y|^2 - 2 x.y`` of centred points; close pairs are redone by differences."""

    def _features(self) -> Tensor:
        centre = self.factor.x.mean(-2, keepdim=True)
        self.x, self.y = self.factor.x - centre, self.factor.y - centre
        scaled = self.x * self.metric
        norms = (scaled * self.x).sum(-1)[..., None] + (self.y.square() * self.metric).sum(-1)[..., None, :]
        q = (scaled @ self.y.mT).mul_(-2).add_(norms)
        self.close = (norms.mul_(-CANCELLATION_THRESHOLD).add_(q) >= 0).logical_not_()  # also on overflow
        for pairs, gaps in self._close_gaps():
            q[pairs] = (gaps.square() * self.metric[..., 0, :][pairs[:-2]]).sum(-1)
        return q

    def _close_gaps(self) -> Iterator[tuple[tuple[Tensor, ...], Tensor]]:
        for chunk in self.close.nonzero().split(max(1, _REPAIR_ELEMENTS // self.x.shape[-1])):
            *batch, i, j = pairs = chunk.unbind(-1)
            yield pairs, self.factor.x[(*batch, i)] - self.factor.y[(*batch, j)]

    def pull(self, role: str, weights: Tensor) -> Tensor:
        if role == "metric":
            if self.factor.metric.ndim == weights.ndim - 2:
                finite = self.q.clamp(max=torch.finfo(self.q.dtype).max)  # a far point's weight of 0 must stay 0
                return (weights * finite).sum((-2, -1)) / self.factor.metric
            return super().pull(role, weights)
        far = weights.masked_fill(self.close, 0)
        own, other, far = (self.x, self.y, far) if role == "x" else (self.y, self.x, far.mT)
        sums = own * far.sum(-1, keepdim=True) - far @ other
        for pairs, gaps in self._close_gaps():
            rows, sign = (pairs[-2], 1) if role == "x" else (pairs[-1], -1)
            sums.index_put_((*pairs[:-2], rows), sign * weights[pairs][:, None] * gaps, accumulate=True)
        return 2 * self.metric * sums


def _row_metric(factor: Factor) -> Tensor:
    """The metric with shape (..., 1, d)."""
    batch, width = factor.x.shape[:-2], factor.x.shape[-1]
    metric = factor.x.new_ones(batch) if factor.metric is None else factor.metric
    return metric.reshape(*batch, 1, -1).expand(*batch, 1, width)


def argument_tile(factor: Factor) -> Dot | Matrix | Differences:
    """``factor`` holds the tile's own rows of each operand."""
    if factor.argument == "dot":
        return Dot(factor)
    if factor.argument == "matrix":
        return Matrix(factor)
    if factor.argument == "distance" and factor.x.shape[-1] > _NARROW:
        return Expansion(factor)
    return Differences(factor)
