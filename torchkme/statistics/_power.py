"""The power of the MMD test, as an objective for learning its kernel (Liu et al., 2020)."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from torchkme._distributed import LOCAL, Group, Reducer, reducer_for
from torchkme._inputs import ArrayLike, as_comparable, as_paired, working_dtype
from torchkme.gram import LazyGram, Term, Terms, offset_factor, scaled, value_and_gradients
from torchkme.kernels import Kernel
from torchkme.kernels._arguments import kernel_or_default

_VARIANCE_FLOOR = 1e-8


def mmd_power(
    x: ArrayLike, y: ArrayLike, kernel: Kernel | None = None, *, distributed: bool = False, group: Group = None
) -> Tensor:
    """``U / sqrt(V + 1e-8)``: the unbiased squared MMD over the standard deviation of ``sqrt(n) U``.

    Maximise it to learn the kernel that best tells two distributions apart, then test on other rows. U pairs
    row i of x with row i of y, and so leaves out ``k(x[i], y[i])``.

    Args:
        x: A sample of shape (n, d), or (n,) for scalars, with n at least 2.
        y: A sample of the same shape.
        kernel: Usually a :class:`~torchkme.kernels.Deep` kernel, or one with a learnable bandwidth.
        distributed: The value of the global batch; see :func:`mmd2`.
        group: The process group for that.

    Example:
        >>> kernel = Gaussian(1.0, learnable=True)
        >>> (-mmd_power(torch.randn(200, 2), 2 * torch.randn(200, 2), kernel)).backward()
    """
    reducer = reducer_for(distributed, group)
    x, y = reducer.gather(x=x, y=y)
    x, y = as_paired(*as_comparable(x, y, min_rows=2))
    block = kernel_or_default(kernel).blocks(x, y)
    within, between = block(0, 0) + block(1, 1), block(0, 1)
    diagonal = LazyGram(within + _times(between, -2)).diagonal_terms()
    return reducer.with_shortcut(partial(_formula, reducer), _shortcut, within, between, diagonal)


def _times(terms: Terms, multiple: int) -> Terms:
    return tuple([Term(term.factors, term.gain, multiple * term.coefficient) for term in terms])


def _moments(reducer: Reducer, within: Terms, between: Terms, diagonal: Terms) -> tuple[Tensor, Tensor, Tensor]:
    """U, ``1 / sqrt(V + floor)``, and the centred row sums of ``Kxx + Kyy - Kxy - Kyx``."""
    points = within[0].factors[0].x
    n, opposed = points.shape[0], _times(between, -1)
    ones = points.new_ones((n, 1), dtype=working_dtype(points))
    sums = reducer.product(within + opposed + LazyGram(opposed).T.terms, ones)
    total = sums.sum()
    spread = sums - total / n
    variance = spread.square().sum() * (4 / n**3)
    return (total - reducer.form(diagonal)) / (n * (n - 1)), (variance + _VARIANCE_FLOOR).rsqrt(), spread


def _formula(reducer: Reducer, *matrices: Terms) -> Tensor:
    statistic, precision, _ = _moments(reducer, *matrices)
    return statistic * precision


def _shortcut(wanted: Sequence[Tensor], within: Terms, between: Terms, diagonal: Terms) -> list[Tensor]:
    """The derivative in row sum i weights row i, and by symmetry it may weight row and column i by half each."""
    statistic, precision, spread = _moments(LOCAL, within, between, diagonal)
    value, n = statistic * precision, len(spread)
    if not wanted:
        return [value]
    per_pair = precision / (n * (n - 1))
    weights = offset_factor(torch.addcmul(per_pair * -0.5, spread, value * precision.square(), value=2 / n**3))
    terms = tuple([term.times(weights) for term in within + _times(between, -2)])
    return [value, *value_and_gradients(terms + scaled(_times(diagonal, -1), per_pair), wanted)[1:]]
