"""Maximum mean discrepancy: the distance between two mean embeddings."""

import torch
from torch import Tensor

from torchkme._inputs import ArrayLike, as_comparable, as_weights
from torchkme._numerics import safe_sqrt
from torchkme.gram import Group, LazyGram, Total, for_differences, fused, reducer_for
from torchkme.kernels import Kernel
from torchkme.kernels.arguments import kernel_or_default
from torchkme.statistics._groups import grouped_mmd2


@fused
def _mmd2(Kxx: LazyGram, Kxy: LazyGram, Kyy: LazyGram, p: Tensor | None, q: Tensor | None, unbiased: bool) -> Total:
    if p is None or not unbiased:  # distinct pairs of unequal weight do depend on offsets
        Kxx, Kxy, Kyy = for_differences(Kxx, Kxy, Kyy, weights=p)
    return Kxx.average(p, p, distinct=unbiased) - 2 * Kxy.average(p, q) + Kyy.average(q, q, distinct=unbiased)


def mmd2(
    x: ArrayLike,
    y: ArrayLike,
    kernel: Kernel | None = None,
    *,
    unbiased: bool = False,
    x_weights: ArrayLike | None = None,
    y_weights: ArrayLike | None = None,
    x_groups: ArrayLike | None = None,
    y_groups: ArrayLike | None = None,
    distributed: bool = False,
    group: Group = None,
) -> Tensor:
    """The squared MMD, ``mean k(x, x') + mean k(y, y') - 2 mean k(x, y)``.

    Args:
        x: A sample of shape (n, d), or (n,) for scalars.
        y: A sample of shape (m, d).
        kernel: By default a Gaussian whose bandwidth is the median distance in the pooled sample.
        unbiased: Leaves out the pairs of a point with itself. The result can then be negative.
        x_weights: One weight per row, scaled to sum to 1. Rows of weight 0 are left out, of the median too. A negative
            weight gives NaN, as do weights that leave too few rows.
        y_weights: The same for y.
        x_groups: Labels of shape (n,), or memberships of shape (n, C) that weigh each row in each of C groups. The
            result is then the mean over the groups of the squared MMD within each, under one kernel and one median.
            A group is left out unless it has a row in both samples, or two if ``unbiased``; with no group left the
            result is 0. Beside memberships, labels number their columns from 0.
        y_groups: The same for y.
        distributed: Takes the arguments as this rank's rows of one global batch. Every rank must make the call
            and run its backward pass. Each reduces a share of the pairs and returns the global value.
        group: The process group for that; by default torch's default one.

    Returns:
        A scalar: float64 for float64 input, else float32.

    Raises:
        ValueError: If the shapes or devices do not fit together, or only one sample has groups.

    Example:
        >>> mmd2([0.0, 1.0], [0.0, 1.0, 2.0], Gaussian(1.0))
        tensor(0.1179)
        >>> mmd2([0.0, 1.0], [0.0, 2.0, 5.0], Gaussian(1.0), x_groups=["a", "b"], y_groups=["a", "b", "c"])
        tensor(0.3935)
    """
    reducer = reducer_for(distributed, group)
    if distributed:
        x, x_weights, x_groups = reducer.gather(x=x, x_weights=x_weights, x_groups=x_groups)
        y, y_weights, y_groups = reducer.gather(y=y, y_weights=y_weights, y_groups=y_groups)
    min_rows, kernel = 2 if unbiased else 1, kernel_or_default(kernel)
    nonnegative = kernel.is_conditionally_positive and not unbiased
    is_weighted = x_weights is not None or y_weights is not None
    is_grouped = x_groups is not None or y_groups is not None
    if not (is_weighted or is_grouped):
        if unbiased:
            x, y = as_comparable(x, y, min_rows=min_rows)
        return _mmd2(*kernel.grams(x, y, None, reducer), None, None, unbiased, nonnegative=nonnegative)
    x, y = as_comparable(x, y, min_rows=min_rows)
    if not is_weighted:
        return grouped_mmd2(x, y, (x_groups, y_groups), None, kernel, unbiased, reducer)
    p, q = as_weights(x_weights, x, "x_weights", min_rows), as_weights(y_weights, y, "y_weights", min_rows)
    if is_grouped:
        value = grouped_mmd2(x, y, (x_groups, y_groups), (p, q), kernel, unbiased, reducer)
    else:
        grams = kernel.grams(x, y, torch.cat([p.present, q.present]), reducer)
        value = _mmd2(*grams, p.probabilities, q.probabilities, unbiased, nonnegative=nonnegative)
    return p.or_nan(q.or_nan(value))


def mmd(x: ArrayLike, y: ArrayLike, kernel: Kernel | None = None) -> Tensor:
    """The MMD: the root of the biased :func:`mmd2`, and a distance. At 0 its gradient is 0.

    Returns:
        A scalar: float64 for float64 input, else float32.

    Raises:
        ValueError: If the shapes or devices do not fit together.
    """
    x, y = as_comparable(x, y)
    squared = mmd2(x, y, kernel)
    if x.shape == y.shape:  # the root would magnify rounding of 1e-8 to 1e-4
        squared = squared * (x != y).any()
    return safe_sqrt(squared)
