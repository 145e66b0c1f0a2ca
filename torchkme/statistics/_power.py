"""The power of the MMD test, as an objective for learning its kernel (Liu et al., 2020)."""

from torch import Tensor

from torchkme._inputs import ArrayLike, as_comparable, as_paired
from torchkme.gram import Group, LazyGram, for_differences, fused, reducer_for
from torchkme.kernels import Kernel
from torchkme.kernels.arguments import kernel_or_default

_VARIANCE_FLOOR = 1e-8


@fused
def _power(Kxx: LazyGram, Kxy: LazyGram, Kyy: LazyGram) -> Tensor:
    Kxx, Kxy, Kyy = for_differences(Kxx, Kxy, Kyy)
    n, H = Kxx.shape[0], Kxx + Kyy - Kxy - Kxy.T
    means = H.mean(1, keepdim=True)
    statistic = (means.sum() - H.trace() / n) / (n - 1)
    variance = 4 * ((means - means.mean()) ** 2).mean()
    power: Tensor = statistic * (variance + _VARIANCE_FLOOR) ** -0.5
    return power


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

    Returns:
        A scalar: float64 for float64 input, else float32.

    Raises:
        ValueError: If the samples differ in their rows or columns.

    Example:
        >>> kernel = Gaussian(1.0, learnable=True)
        >>> (-mmd_power(torch.randn(200, 2), 2 * torch.randn(200, 2), kernel)).backward()
    """
    reducer = reducer_for(distributed, group)
    x, y = reducer.gather(x=x, y=y)
    x, y = as_paired(*as_comparable(x, y, min_rows=2))
    return _power(*kernel_or_default(kernel).grams(x, y, None, reducer))
