"""Maximum mean discrepancy: the distance between two mean embeddings."""

import torch
from torch import Tensor

from torchkme._distributed import Group, reducer_for
from torchkme._inputs import ArrayLike, as_comparable, as_probabilities
from torchkme._numerics import safe_sqrt
from torchkme.gram import Terms, averaged, restricted, rewritten_form, scaled, weighted
from torchkme.kernels import Kernel, RadialKernel
from torchkme.kernels._arguments import kernel_or_default


def mmd2(
    x: ArrayLike,
    y: ArrayLike,
    kernel: Kernel | None = None,
    *,
    unbiased: bool = False,
    x_weights: ArrayLike | None = None,
    y_weights: ArrayLike | None = None,
    distributed: bool = False,
    group: Group = None,
) -> Tensor:
    """The squared MMD, ``mean k(x, x') + mean k(y, y') - 2 mean k(x, y)``.

    Args:
        x: A sample of shape (n, d), or (n,) for scalars.
        y: A sample of shape (m, d).
        kernel: By default a Gaussian whose bandwidth is the median distance in the pooled sample.
        unbiased: Leaves out the pairs of a point with itself. The result can then be negative.
        x_weights: One weight per row, scaled to sum to 1. The median ignores weights.
        y_weights: The same for y.
        distributed: Takes the arguments as this rank's rows of one global batch. Every rank must make the call
            and run its backward pass. Each reduces a share of the pairs and returns the global value.
        group: The process group for that; by default torch's default one.

    Example:
        >>> mmd2([0.0, 1.0], [0.0, 1.0, 2.0], Gaussian(1.0))
        tensor(0.1179)
    """
    reducer = reducer_for(distributed, group)
    if distributed:
        x, x_weights = reducer.gather(x=x, x_weights=x_weights)
        y, y_weights = reducer.gather(y=y, y_weights=y_weights)
    x, y = as_comparable(x, y, min_rows=2 if unbiased else 1)
    kernel = kernel_or_default(kernel)
    block, nonnegative = kernel.blocks(x, y), not unbiased and kernel.is_conditionally_positive
    if x_weights is not None or y_weights is not None:
        p, q = _weights(x_weights, x, "x_weights"), _weights(y_weights, y, "y_weights")
        terms = _self_terms(block(0, 0), p, unbiased) + weighted(block(0, 1), p, -2 * q)
        return reducer.form(terms + _self_terms(block(1, 1), q, unbiased), nonnegative)
    if isinstance(kernel, RadialKernel) and not distributed and not torch.compiler.is_compiling():
        return rewritten_form(_radial_terms, unbiased, block(0, 1), nonnegative)  # a tenth of a small step
    return reducer.form(_mean_terms(block(0, 0), block(0, 1), block(1, 1), unbiased), nonnegative)


def mmd(x: ArrayLike, y: ArrayLike, kernel: Kernel | None = None) -> Tensor:
    """The MMD: the root of the biased :func:`mmd2`, and a distance. At 0 its gradient is 0."""
    x, y = as_comparable(x, y)
    squared = mmd2(x, y, kernel)
    if x.shape == y.shape:  # the root would magnify rounding of 1e-8 to 1e-4
        squared = squared * (x != y).any()
    return safe_sqrt(squared)


def _mean_terms(xx: Terms, xy: Terms, yy: Terms, unbiased: bool) -> Terms:
    return averaged(xx, 1, unbiased) + averaged(xy, -2) + averaged(yy, 1, unbiased)


def _radial_terms(between: Terms, unbiased: bool) -> Terms:
    """A radial kernel treats both sides alike, so the block between the samples gives the other two."""

    def within(side: str) -> Terms:
        return tuple(
            term._replace(factors=tuple(f._replace(x=getattr(f, side), y=getattr(f, side)) for f in term.factors))
            for term in between
        )

    return _mean_terms(within("x"), between, within("y"), unbiased)


def _weights(weights: ArrayLike | None, sample: Tensor, name: str) -> Tensor:
    given = torch.ones(sample.shape[0], device=sample.device) if weights is None else weights
    return as_probabilities(given, sample, name)[:, None]


def _self_terms(terms: Terms, weights: Tensor, unbiased: bool) -> Terms:
    terms = weighted(terms, weights, weights)
    return scaled(restricted(terms, "distinct"), 1 / (1 - weights.square().sum())) if unbiased else terms
