"""The HSIC permutation test."""

import torch

from torchkme._inputs import ArrayLike, as_paired, check_count, check_finite, numpy_generator, working_dtype
from torchkme._out_of_core.medians import resolved_in_parts
from torchkme._out_of_core.rows import Rows, check_alike, spans
from torchkme.kernels import Kernel
from torchkme.kernels._arguments import kernel_or_default, resolved
from torchkme.significance._alignment import cheapest_alignment
from torchkme.significance._result import PermutationResult, bandwidth_of, epsilon, ranked
from torchkme.significance._shuffles import SCRATCH_ELEMENTS, random_orders
from torchkme.significance._sketched import sketched_hsic_draws


@torch.no_grad()
def independence_test(
    x: ArrayLike,
    y: ArrayLike,
    kernel_x: Kernel | None = None,
    kernel_y: Kernel | None = None,
    permutations: int = 999,
    generator: torch.Generator | None = None,
    *,
    features: int | None = None,
) -> PermutationResult:
    """Tests whether paired samples are independent, by the biased :func:`hsic` under permutations of the pairing.

    The level is exact at every sample size, provided that the rows are independent. Two unrelated time series
    get p-values that are far too small.

    Args:
        x: A sample of shape (n, d), or (n,) for scalars.
        y: A sample of shape (n, e), whose row i was observed with row i of x.
        kernel_x: By default a Gaussian whose bandwidth is the median distance in x.
        kernel_y: The same for y. Use ``Delta()`` for labels.
        permutations: The number of null draws. The p-value is at least ``1 / (permutations + 1)``.
        generator: The source of the permutations; by default torch's global one.
        features: Sketches each kernel by so many features, such as 256, which makes time linear, and reads a
            ``numpy.memmap`` in parts. The level stays exact.

    Example:
        >>> x = torch.randn(300)
        >>> independence_test(x, x.square() + torch.randn(300)).pvalue
        0.001
    """
    kernels = [kernel_or_default(kernel_x, "kernel_x"), kernel_or_default(kernel_y, "kernel_y")]
    draws, random = 1 + check_count(permutations, "permutations"), numpy_generator(generator)
    if features is not None:
        samples = Rows(x, "x"), Rows(y, "y")
        check_alike(*samples, axis=0)
        kernels = [
            resolved_in_parts(kernel, [rows], rows.device) for kernel, rows in zip(kernels, samples, strict=True)
        ]
        values = sketched_hsic_draws(kernels, samples, features, draws, random)
        return ranked("Sketched HSIC", values, 0.0, tuple(map(bandwidth_of, kernels)))
    x, y = as_paired(x, y)
    check_finite(x=x, y=y)
    n, kernels = len(x), [resolved(kernels[0], x), resolved(kernels[1], y)]
    values = torch.zeros(draws, dtype=torch.float64)
    if (x != x[0]).any() and (y != y[0]).any():  # or rounding would be all there is to rank
        with torch.autocast(x.device.type, enabled=False):
            (K, x_unit), (L, y_unit) = kernels[0](x).in_own_units(), kernels[1](y).in_own_units()
            alignment, scale = cheapest_alignment(K, L), float(x_unit) * float(y_unit) / n**2
            for batch in spans(draws, max(1, SCRATCH_ELEMENTS // alignment.elements)):
                orders = random_orders(batch.stop - batch.start, n, random, x.device)
                if batch.start == 0:
                    orders[0] = torch.arange(n)
                values[batch] = alignment.compute(orders).cpu().double() * scale
    if all(kernel.is_conditionally_positive for kernel in kernels):
        values.clamp_min_(0)
    rounding = epsilon(working_dtype(x, y)) * abs(values[0].item())
    return ranked("HSIC", values, rounding, tuple(map(bandwidth_of, kernels)))
