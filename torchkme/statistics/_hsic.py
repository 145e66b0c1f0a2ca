"""Hilbert-Schmidt independence criterion, and its normalised form."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from torchkme._distributed import LOCAL, Group, Reducer, reducer_for
from torchkme._inputs import ArrayLike, as_floating, as_paired, as_probabilities, working_dtype
from torchkme.gram import (
    IDENTITY,
    Factor,
    LazyGram,
    Pairs,
    Term,
    Terms,
    bare,
    centred,
    centring_offsets,
    involved,
    multiplied,
    value_and_gradients,
    widened,
)
from torchkme.kernels import Kernel, Linear
from torchkme.kernels._arguments import kernel_or_default
from torchkme.statistics._covariance import linear_hsic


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
            estimator only. The median ignores weights.
        distributed: The value of the global batch; see :func:`mmd2`.
        group: The process group for that.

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
    if weights is not None:
        if unbiased:
            raise ValueError("weights apply to the biased HSIC only, got unbiased=True. Leave out one of the two.")
        column = as_probabilities(weights, x, "weights")[:, None]
        return _weighted_inner(_gram(kernel_x, x), _gram(kernel_y, y), column, positive, reducer)
    if _both_linear(kernel_x, kernel_y) and not distributed and min(x.shape[1], y.shape[1]) <= x.shape[0]:
        return linear_hsic(x, y, unbiased)
    return _centred_inner(_gram(kernel_x, x), _gram(kernel_y, y), unbiased, positive and not unbiased, reducer)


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
    """
    reducer = reducer_for(distributed, group)
    x, y = reducer.gather(x=x, y=y)
    x, y = as_paired(x, y, min_rows=4 if unbiased else 1)
    kernel_x, kernel_y = kernel_or_default(kernel_x, "kernel_x"), kernel_or_default(kernel_y, "kernel_y")
    if _both_linear(kernel_x, kernel_y) and not distributed and max(x.shape[1], y.shape[1]) <= x.shape[0]:
        return linear_hsic(x, y, unbiased, normalised=True)
    # Constant input leaves rounding over rounding, so it is recognised on the points.
    constant = (x == x[:1]).all() | (y == y[:1]).all()
    left, right = _gram(kernel_x, x), _gram(kernel_y, y)
    positive = kernel_x.is_conditionally_positive and kernel_y.is_conditionally_positive and not unbiased

    def formula(left: Terms, right: Terms) -> Tensor:
        joint = _centred_inner(left, right, unbiased, positive, reducer)
        xx, yy = [_centred_inner(matrix, matrix, unbiased, False, reducer) for matrix in (left, right)]
        return _normalised(joint, xx, yy, constant)

    if not _tiles_can_centre(left + right):
        return formula(left, right)
    return reducer.with_shortcut(formula, partial(_cka_and_gradients, unbiased, positive, constant), left, right)


def _centred_inner(left: Terms, right: Terms, unbiased: bool, nonnegative: bool, reducer: Reducer) -> Tensor:
    """The mean product of two symmetric matrices after centring both."""
    if not _tiles_can_centre(left + right):
        K, L = _centre([widened(left), widened(right)], unbiased, reducer)
        return reducer.form(_mean_product(K, L, unbiased), nonnegative).to(LazyGram(left + right).dtype)
    if reducer is LOCAL:  # the engine finds the offsets, and knows that gradients need not follow them
        return reducer.form(_mean_product(left, right, unbiased, uncentred=True), nonnegative)
    both = _centre([left] if right is left else [left, right], unbiased, reducer)
    return reducer.form(_mean_product(both[0], both[-1], unbiased), nonnegative)


def _both_linear(kernel_x: Kernel, kernel_y: Kernel) -> bool:
    return isinstance(kernel_x, Linear) and isinstance(kernel_y, Linear)


def _tiles_can_centre(terms: Terms) -> bool:
    return all(len(term.factors) == 1 for term in terms)


def _gram(kernel: Kernel, sample: Tensor) -> Terms:
    if isinstance(kernel, Linear):  # centring the points first spares the tiles a large common offset
        sample = as_floating(sample)
        sample = sample - sample.detach().mean(0, dtype=working_dtype(sample))
    return kernel.blocks(sample)(0, 0)


def _centre(matrices: Sequence[Terms], unbiased: bool, reducer: Reducer) -> list[Terms]:
    pairs: Pairs = "distinct" if unbiased else "all"
    return centred(matrices, centring_offsets(reducer.row_sums(bare(matrices, pairs)), pairs))


def _mean_product(left: Terms, right: Terms, unbiased: bool, uncentred: bool = False) -> Terms:
    pairs: Pairs = "distinct" if unbiased else "all"
    mean = 3 if unbiased else 0
    return tuple([Term(t.factors, t.gain, t.coefficient, pairs, mean, uncentred) for t in multiplied(left, right)])


def _normalised(joint: Tensor, xx: Tensor, yy: Tensor, constant: Tensor) -> Tensor:
    flat = constant | (torch.minimum(xx, yy) <= 0)
    return joint * (xx.masked_fill(flat, 1).rsqrt() * yy.masked_fill(flat, 1).rsqrt() * ~flat).to(joint.dtype)


def _cka_and_gradients(
    unbiased: bool, nonnegative: bool, constant: Tensor, wanted: Sequence[Tensor], left: Terms, right: Terms
) -> list[Tensor]:
    """With c the normaliser, ``d cka = c d joint - cka (d xx / xx + d yy / yy) / 2``."""
    K, L = _centre([left, right], unbiased, LOCAL)
    joint, *gradients = value_and_gradients(_mean_product(K, L, unbiased), wanted, nonnegative)
    sizes, halves = [], []
    for matrix in (K, L):
        # Holding one copy of the matrix still gives half the gradient of its square, at half the cost.
        moving = involved(matrix, wanted)
        still = LazyGram(matrix).detach().terms if moving else matrix
        size, *parts = value_and_gradients(_mean_product(matrix, still, unbiased), moving)
        sizes.append(size)
        halves.append(dict(zip(map(id, moving), parts, strict=True)))
    squares = torch.stack(sizes)
    squares.masked_fill_((squares <= 0).logical_or_(constant), torch.inf)
    normaliser = squares.rsqrt().prod()
    value = joint * normaliser
    for tensor, gradient in zip(wanted, gradients, strict=True):
        gradient.mul_(normaliser)
        for side, own in enumerate(halves):
            if id(tensor) in own:
                gradient.addcmul_(own[id(tensor)], value / squares[side], value=-1)
    return [value, *gradients]


def _weighted_inner(left: Terms, right: Terms, weights: Tensor, nonnegative: bool, reducer: Reducer) -> Tensor:
    """``sum_ij w_i w_j K_ij L_ij`` after centring both matrices under the (n, 1) probabilities w."""
    matrices = [left, right, (Term((Factor("dot", IDENTITY, weights, weights),)),)]

    def terms(left: Terms, right: Terms, pair_weights: Terms) -> Terms:
        column = pair_weights[0].factors[0].x
        means = reducer.row_sums(bare([left, right]), column)
        K, L = centred([left, right], means.sub((means * column).sum(1, keepdim=True), alpha=0.5))
        return multiplied(multiplied(K, L), pair_weights)

    # The total is stationary in the offsets, so the first derivative may take them for constants.
    return reducer.with_shortcut(
        lambda *matrices: reducer.form(terms(*matrices), nonnegative),
        lambda wanted, *matrices: value_and_gradients(terms(*matrices), wanted, nonnegative),
        *(matrices if _tiles_can_centre(left + right) else [widened(matrix) for matrix in matrices]),
    ).to(LazyGram(left + right + matrices[2]).dtype)
