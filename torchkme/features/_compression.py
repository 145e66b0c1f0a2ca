"""A few weighted landmarks whose embedding stands in for that of a large sample."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchkme._autograd import without_autocast
from torchkme._inputs import as_floating, to_widest, without_half, working_dtype
from torchkme._progress import Advance, part_of
from torchkme._text import is_text
from torchkme.kernels import Deep, Formula, Kernel

# As a share of k(x, x). Without it, close landmarks get huge weights of opposite signs, which float32 cannot sum.
_SHIFT = 1e-6
_NEGLIGIBLE = 1e-6  # a squared error, as a share of k(x, x), that a descent on float32 sums could not lower
_LLOYD_ROUNDS, _DESCENT_SWEEPS = 10, 20
_DISTANCES_AT_ONCE = 2**22


class Compressed(NamedTuple):
    """The embedding ``mean_j weights[j] k(points[j], .)``, with its squared norm and its product with the sample's."""

    points: Tensor
    weights: Tensor
    squared_norm: Tensor
    inner: Tensor

    @property
    def excess(self) -> Tensor:
        """The squared MMD from the sample, less the sample's own squared norm."""
        return self.squared_norm - 2 * self.inner


def compressed_on(kernel: Kernel, sample: Tensor, points: Tensor) -> Compressed:
    """The sample's embedding projected on these points. The sums are float64, as the error is their difference."""
    gram, values = kernel(points).widened(), kernel(points, sample).widened().mean(1)
    stored = (len(points) * _best_weights(kernel, points, values)).to(working_dtype(sample, points))
    weights = stored.to(values.dtype) / len(points)
    return Compressed(points, stored, gram.bilinear(weights), weights @ values)


def compressed_from(kernel: Kernel, sample: Tensor, start: Tensor, own: Tensor, advance: Advance) -> Compressed:
    """Moves the landmarks ``start`` by k-means, and then down the MMD from the sample, whose squared norm is ``own``.

    Each stage is kept only if it lowers that MMD. Where a mean of rows is meaningless, as for labels, it will not.
    """
    best = compressed_on(kernel, sample, start)
    # A user's function need not be defined, or positive definite, between the rows.
    if is_text(sample) or any(isinstance(part, Deep | Formula) for part in kernel.modules()):
        return best
    rows = without_half(as_floating(sample)).detach()
    rows = rows.clone() if rows.is_inference() else rows  # which autograd could not save
    centre, radius = _centre_and_radius(start.to(rows.dtype))
    if not radius > 0:
        return best

    def better(points: Tensor) -> Compressed:
        other = compressed_on(kernel, sample, points)
        return other if other.excess < best.excess else best

    best = better(_k_means(rows, start.to(rows.dtype), centre, radius, part_of(advance, 0.2)))
    error = (own + best.excess).item()
    if error > _NEGLIGIBLE * _typical_value(kernel, best.points):
        best = better(_descended(kernel, rows, best.points.to(rows.dtype), radius, error, part_of(advance, 0.8)))
    return best


def _typical_value(kernel: Kernel, points: Tensor) -> float:
    return float(kernel(points).widened().diagonal().mean()) or 1.0


def _best_weights(kernel: Kernel, points: Tensor, values: Tensor) -> Tensor:
    weights: Tensor = kernel(points).widened().solve(to_widest(values), shift=_SHIFT * _typical_value(kernel, points))
    return weights


def _centre_and_radius(points: Tensor) -> tuple[Tensor, float]:
    centre = points.median(0).values
    return centre, float(to_widest(points - centre).norm(dim=1).median())


@without_autocast
def _k_means(rows: Tensor, means: Tensor, centre: Tensor, radius: float, advance: Advance) -> Tensor:
    """Lloyd's rounds. Distances are taken about the centre and in radii, so that they keep their digits and range."""
    for _ in range(_LLOYD_ROUNDS):
        sums, counts, near = torch.zeros_like(means), means.new_zeros(len(means)), (means - centre) / radius
        norms = near.square().sum(1)
        for part in rows.split(max(1, _DISTANCES_AT_ONCE // max(means.shape))):
            nearest = torch.addmm(norms, (part - centre) / radius, near.T, alpha=-2).argmin(1)
            sums.index_add_(0, nearest, part)
            counts += nearest.bincount(minlength=len(means))
        moved = sums / counts[:, None]
        means = torch.where(moved.isfinite(), moved, means)  # a mean without rows stays where it is
        advance(1 / _LLOYD_ROUNDS)
    return means


def _descended(kernel: Kernel, rows: Tensor, start: Tensor, radius: float, error: float, advance: Advance) -> Tensor:
    """L-BFGS on the squared MMD. That is stationary in the best weights, so its gradient need not follow them."""
    move = torch.zeros_like(start, requires_grad=True)
    shares = iter([1 / _DESCENT_SWEEPS] * _DESCENT_SWEEPS)  # a line search may take a sweep more
    optimiser = torch.optim.LBFGS(
        [move], max_iter=_DESCENT_SWEEPS, max_eval=_DESCENT_SWEEPS, history_size=5, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        points = start + radius * move
        with torch.no_grad():
            weights = _best_weights(kernel, points, kernel(points, rows).mean(1)).to(rows.dtype)
        excess = kernel(points).weighted(weights).total() - 2 * kernel(points, rows).average(weights)
        value: Tensor = excess.value() / error
        (move.grad,) = torch.autograd.grad(value, move)
        advance(next(shares, 0))
        return value.detach()

    optimiser.step(objective)
    return start + radius * move.detach()
