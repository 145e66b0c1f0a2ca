"""Hilbert-Schmidt independence criterion, and its normalised form."""

import torch
from torch import Tensor

from torchkme._inputs import ArrayLike, as_paired, as_weights
from torchkme.gram import Group, LazyGram, Total, for_differences, fused, reducer_for
from torchkme.kernels import Kernel
from torchkme.kernels.arguments import kernel_or_default


@fused
def _hsic(K: LazyGram, L: LazyGram, p: Tensor | None) -> Total:
    # Centring one of the two is enough. Only linear kernels gain by that, and lose no digits.
    left = for_differences(K, weights=p)[0] if K.is_linear and L.is_linear else K.centered(p)
    return (left * L.centered(p)).average(p, p)


@fused
def _unbiased_hsic(K: LazyGram, L: LazyGram) -> Tensor:
    n = K.shape[0]
    return (K.centered(distinct=True) * L.centered(distinct=True)).sum() / (n * (n - 3))


@fused
def _cka(K: LazyGram, L: LazyGram, unbiased: bool) -> Tensor:
    is_constant = K.centers_to_rounding() | L.centers_to_rounding()
    K, L = K.centered(distinct=unbiased), L.centered(distinct=unbiased)
    xx, yy = [square.masked_fill(is_constant | (square <= 0), torch.inf) for square in ((K * K).mean(), (L * L).mean())]
    alignment: Tensor = (K * L).mean() * xx**-0.5 * yy**-0.5
    return alignment


def hsic(
    x: ArrayLike,
    y: ArrayLike,
    kernel_x: Kernel | None = None,
    kernel_y: Kernel | None = None,
    *,
    unbiased: bool = False,
    weights: ArrayLike | None = None,
    distributed: bool = False,
    group: Group = None,
) -> Tensor:
    """The dependence between paired samples, ``tr(K H L H) / n^2``. Near 0 when they are independent.

    Args:
        x: A sample of shape (n, d), or (n,) for scalars.
        y: A sample of shape (n, e), whose row i was observed with row i of x.
        kernel_x: By default a Gaussian whose bandwidth is the median distance in x.
        kernel_y: The same for y. Use ``Delta()`` for labels.
        unbiased: The U-statistic, which needs 4 rows and can be negative.
        weights: One weight per row, scaled to sum to 1, so that weight 2 equals a repeated row. For the biased
            estimator only. Rows of weight 0 are left out, of the median too. A negative weight gives NaN.
        distributed: The value of the global batch; see :func:`mmd2`.
        group: The process group for that.

    Returns:
        A scalar: float64 for float64 input, else float32.

    Raises:
        ValueError: If the shapes or devices do not fit together, there are too few rows, or unbiased has weights.

    Example:
        >>> hsic([0.0, 1.0], [0.0, 1.0], Gaussian(1.0), Gaussian(1.0))
        tensor(0.0387)
    """
    reducer = reducer_for(distributed, group)
    if distributed:
        x, y, weights = reducer.gather(x=x, y=y, weights=weights)
    x, y = as_paired(x, y, min_rows=4 if unbiased else 1)
    kernel_x, kernel_y = kernel_or_default(kernel_x, "kernel_x"), kernel_or_default(kernel_y, "kernel_y")
    positive = kernel_x.is_conditionally_positive and kernel_y.is_conditionally_positive
    if weights is None:
        K, L = kernel_x.gram(x, None, reducer), kernel_y.gram(y, None, reducer)
        return _unbiased_hsic(K, L) if unbiased else _hsic(K, L, None, nonnegative=positive)
    if unbiased:
        raise ValueError("weights apply to the biased HSIC only, got unbiased=True. Leave out one of the two.")
    p = as_weights(weights, x, "weights")
    K, L = kernel_x.gram(x, p.present, reducer), kernel_y.gram(y, p.present, reducer)
    return p.or_nan(_hsic(K, L, p.probabilities, nonnegative=positive))


def cka(
    x: ArrayLike,
    y: ArrayLike,
    kernel_x: Kernel | None = None,
    kernel_y: Kernel | None = None,
    *,
    unbiased: bool = False,
    distributed: bool = False,
    group: Group = None,
) -> Tensor:
    """Centred kernel alignment, ``hsic(x, y) / sqrt(hsic(x, x) hsic(y, y))``. Takes the arguments of :func:`hsic`.

    With the usual kernels the biased value lies in [0, 1]. It is 0 if either sample is constant.

    Choose ``unbiased=True`` to compare representations, and whenever the features are not far fewer than the rows:
    the biased linear CKA of two independent 256 x 4,096 samples is 0.94, and the unbiased one is near 0. The biased
    value suits a penalty on a few features, as it is never negative, and reproduces ``dcor``. For all pairs of many
    layers, use :func:`cka_matrix`.

    Returns:
        A scalar: float64 for float64 input, else float32.

    Raises:
        ValueError: If the shapes or devices do not fit together, or there are too few rows.
    """
    reducer = reducer_for(distributed, group)
    x, y = reducer.gather(x=x, y=y)
    x, y = as_paired(x, y, min_rows=4 if unbiased else 1)
    kernel_x, kernel_y = kernel_or_default(kernel_x, "kernel_x"), kernel_or_default(kernel_y, "kernel_y")
    (K, _), (L, _) = kernel_x.gram(x, None, reducer).in_own_units(), kernel_y.gram(y, None, reducer).in_own_units()
    positive = kernel_x.is_conditionally_positive and kernel_y.is_conditionally_positive
    return _cka(K, L, unbiased, nonnegative=positive and not unbiased)
