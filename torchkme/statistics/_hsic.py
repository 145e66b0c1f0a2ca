"""Hilbert-Schmidt independence criterion, and its normalised form."""

from torch import Tensor

from torchkme._inputs import ArrayLike, as_floating, as_paired, working_dtype
from torchkme.gram import LazyGram, Pairs, Terms, form, multiplied, restricted
from torchkme.kernels import Kernel, Linear
from torchkme.kernels._default import kernel_or_default


def hsic(
    x: ArrayLike,
    y: ArrayLike,
    kernel_x: Kernel | None = None,
    kernel_y: Kernel | None = None,
    *,
    unbiased: bool = False,
) -> Tensor:
    """The dependence between paired samples, ``tr(K H L H) / n^2``. Near 0 when they are independent.

    Args:
        x: A sample of shape (n, d), or (n,) for scalars.
        y: A sample of shape (n, e), whose row i was observed with row i of x.
        kernel_x: By default a Gaussian whose bandwidth is the median distance in x.
        kernel_y: The same for y. Use ``Delta()`` for labels.
        unbiased: The U-statistic, which needs 4 rows and can be negative.

    Example:
        >>> hsic([0.0, 1.0], [0.0, 1.0], Gaussian(1.0), Gaussian(1.0))
        tensor(0.0387)
    """
    x, y = as_paired(x, y, min_rows=4 if unbiased else 1)
    kernel_x, kernel_y = kernel_or_default(kernel_x, "kernel_x"), kernel_or_default(kernel_y, "kernel_y")
    positive = kernel_x.is_conditionally_positive and kernel_y.is_conditionally_positive
    return centred_inner(_gram(kernel_x, x), _gram(kernel_y, y), unbiased, positive and not unbiased)


def cka(
    x: ArrayLike,
    y: ArrayLike,
    kernel_x: Kernel | None = None,
    kernel_y: Kernel | None = None,
    *,
    unbiased: bool = False,
) -> Tensor:
    """Centred kernel alignment, ``hsic(x, y) / sqrt(hsic(x, x) hsic(y, y))``. Takes the arguments of :func:`hsic`.

    The biased value lies in [0, 1]. It is 0 if either sample is constant.
    """
    x, y = as_paired(x, y, min_rows=4 if unbiased else 1)
    left = _gram(kernel_or_default(kernel_x, "kernel_x"), x)
    right = _gram(kernel_or_default(kernel_y, "kernel_y"), y)
    joint = centred_inner(left, right, unbiased, not unbiased)
    xx, yy = centred_inner(left, left, unbiased), centred_inner(right, right, unbiased)
    # Constant input leaves rounding over rounding, so it is recognised on the points.
    flat = (x == x[:1]).all() | (y == y[:1]).all() | (xx <= 0) | (yy <= 0)
    return joint * (xx.masked_fill(flat, 1).rsqrt() * yy.masked_fill(flat, 1).rsqrt() * ~flat).to(joint.dtype)


def centred_inner(left: Terms, right: Terms, unbiased: bool, nonnegative: bool = False) -> Tensor:
    """The mean product of two symmetric matrices after centring both."""
    pairs: Pairs = "distinct" if unbiased else "all"
    terms = multiplied(left, right)
    if all(len(term.factors) == 2 for term in terms):
        centred = [term._replace(pairs=pairs, mean=3 if unbiased else 0, centred=True) for term in terms]
        return form(centred, nonnegative)
    # Tiles centre single factors only. For a product of kernels, expand, and let float64 absorb the cancellation.
    dtype = LazyGram(terms).dtype
    K, L = LazyGram(restricted(left, pairs)).double(), LazyGram(restricted(right, pairs)).double()
    n, a, b = K.shape[0], K.sum(1), L.sum(1)
    if unbiased:
        value = ((K * L).sum() - 2 * a @ b / (n - 2) + a.sum() * b.sum() / ((n - 1) * (n - 2))) / (n * (n - 3))
    else:
        value = ((K * L).sum() - 2 * a @ b / n + a.sum() * b.sum() / n**2) / n**2
    return (value - value.detach().clamp(max=0) if nonnegative else value).to(dtype)


def _gram(kernel: Kernel, sample: Tensor) -> Terms:
    if isinstance(kernel, Linear):  # centring the points first spares the tiles a large common offset
        sample = as_floating(sample)
        sample = sample - sample.detach().mean(0, dtype=working_dtype(sample))
    return kernel.blocks(sample)(0, 0)
