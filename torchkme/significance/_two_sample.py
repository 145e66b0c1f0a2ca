"""The MMD permutation test."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchkme._inputs import ArrayLike, as_comparable, check_count, check_finite, numpy_generator
from torchkme._out_of_core.medians import resolved_in_parts
from torchkme._out_of_core.rows import Rows, check_alike, spans
from torchkme.features import is_stationary
from torchkme.gram import LazyGram
from torchkme.kernels import Kernel, RadialKernel
from torchkme.kernels._arguments import kernel_or_default, resolved
from torchkme.significance._result import PermutationResult, bandwidth_of, epsilon, ranked
from torchkme.significance._shuffles import SCRATCH_ELEMENTS, quadratic_forms, random_splits
from torchkme.significance._sketched import sketched_mmd_draws

_FEWEST_COLUMNS = 64  # of a product, or evaluating the kernel would outweigh it
_WORST_ROUNDING = 0.01  # in standard deviations of the null; beyond it the draws are redone in float64


@torch.no_grad()
def two_sample_test(
    x: ArrayLike,
    y: ArrayLike,
    kernel: Kernel | None = None,
    permutations: int = 999,
    generator: torch.Generator | None = None,
    *,
    features: int | None = None,
) -> PermutationResult:
    """Tests whether two samples come from one distribution, by the biased :func:`mmd2` under permutations.

    The level is exact at every sample size, provided that the rows are independent. Time series, and repeated
    measurements of one subject, get p-values that are far too small.

    Args:
        x: A sample of shape (n, d), or (n,) for scalars.
        y: A sample of shape (m, d).
        kernel: By default a Gaussian whose bandwidth is the median distance in the pooled sample. With several
            ``scales`` the test adapts: it standardises the MMD^2 at each bandwidth and takes a soft maximum.
        permutations: The number of null draws. The p-value is at least ``1 / (permutations + 1)``.
        generator: The source of the permutations; by default torch's global one.
        features: Sketches the kernel by so many features, which makes time linear, and reads a ``numpy.memmap``
            in parts. The level stays exact.

    Example:
        >>> two_sample_test(torch.randn(200, 3), torch.randn(300, 3) + 1).pvalue
        0.001
    """
    kernel, draws = kernel_or_default(kernel), 1 + check_count(permutations, "permutations")
    random = numpy_generator(generator)
    if features is None:
        x, y = as_comparable(x, y)
        check_finite(x=x, y=y)
        pooled = torch.cat([x, y])
        kernels = _by_bandwidth(resolved(kernel, pooled))
        values, rounding = _exact_draws(kernels, pooled, len(x), draws, random)
    else:
        samples = Rows(x, "x"), Rows(y, "y")
        check_alike(*samples, axis=1)
        kernels = _by_bandwidth(resolved_in_parts(kernel, samples, samples[0].device))
        values, rounding = sketched_mmd_draws(kernels, samples, features, draws, random)
    values = values.masked_fill(values.abs() <= rounding[:, None], 0)
    if len(kernels) == 1:
        name = "MMD^2" if features is None else "Sketched MMD^2"
        return ranked(name, values[0], rounding.item(), bandwidth_of(kernels[0]))
    # The observed value is standardised along with the draws, so that they stay exchangeable.
    spread = values.std(1).maximum(rounding / _WORST_ROUNDING).clamp_min(torch.finfo(values.dtype).tiny)
    scores = (values - values.mean(1, keepdim=True)) / spread[:, None]
    fused, best = scores.logsumexp(0) - math.log(len(kernels)), kernels[int(scores[:, 0].argmax())]
    return ranked("Fused MMD score", fused, (rounding / spread).max().item(), bandwidth_of(best))


def _by_bandwidth(kernel: Kernel) -> Sequence[Kernel]:
    return kernel.by_scale() if isinstance(kernel, RadialKernel) and len(kernel.scales) > 1 else [kernel]


def _exact_draws(
    kernels: Sequence[Kernel], pooled: Tensor, n: int, draws: int, random: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """For each kernel, the MMD^2 of the first n rows against the rest, then of random splits; and its rounding."""
    # Shuffled rows make the observed split round like any other.
    order = torch.from_numpy(random.permutation(len(pooled))).to(pooled.device)
    pooled, observed, seed = pooled[order], order < n, int(random.integers(2**62))
    results = []
    for kernel in kernels:
        gram, unit = kernel(pooled).in_own_units()
        values, rounding = _split_forms(gram, is_stationary(kernel), observed, draws, seed)
        if rounding > _WORST_ROUNDING * values[1:].std(correction=0) and gram.widened().dtype != gram.dtype:
            values, rounding = _split_forms(gram.widened(), is_stationary(kernel), observed, draws, seed)
        results.append((values * unit, rounding * unit))
    return torch.stack([values for values, _ in results]), torch.stack([rounding for _, rounding in results])


def _split_forms(gram: LazyGram, stationary: bool, observed: Tensor, draws: int, seed: int) -> tuple[Tensor, Tensor]:
    total, n, random = len(observed), int(observed.sum()), np.random.default_rng(seed)
    first_row = gram[:1].to_dense()[0]
    diagonal = first_row[:1] if stationary else gram.diagonal()
    values = []
    for batch in spans(draws, max(_FEWEST_COLUMNS, SCRATCH_ELEMENTS // total)):
        splits = random_splits(batch.stop - batch.start, total, n, random, gram.device)
        if batch.start == 0:
            splits[0] = observed
        weights = splits.T.contiguous().to(gram.dtype).sub_(n / total)
        values.append(quadratic_forms(gram, diagonal, weights))
    step = 1 / n + 1 / (total - n)  # between the weights of x and of y; also the sum of their squares
    largest = first_row.abs().max().maximum(diagonal.max()).double()
    return torch.cat(values) * step**2, epsilon(gram.dtype) * largest * step
