"""The MMD permutation test."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchkme._inputs import ArrayLike, Randomness, as_comparable, check_count, check_finite, numpy_generator
from torchkme._out_of_core.medians import resolved_in_parts
from torchkme._out_of_core.rows import Rows, check_alike, spans
from torchkme._progress import Advance, part_of, progress_bar
from torchkme.features import is_stationary
from torchkme.gram import LazyGram
from torchkme.kernels import Kernel, RadialKernel
from torchkme.kernels.arguments import resolved
from torchkme.significance._blocks import block_and_gap, block_mmd_draws, block_splits, sides_for
from torchkme.significance._candidates import Candidates, given_kernel, ladder_for, warn_if_blind
from torchkme.significance._result import WORST_ROUNDING, Null, PermutationResult, bandwidth_of, epsilon, ranked
from torchkme.significance._serial import check_block
from torchkme.significance._shuffles import SCRATCH_ELEMENTS, quadratic_forms, random_splits
from torchkme.significance._sketched import sketched_mmd_draws

_FEWEST_COLUMNS = 64  # of a product, or evaluating the kernel would outweigh it
_RUNGS, _SKETCHED_RUNGS = 8, 4  # each sketch takes a pass over the rows


@torch.no_grad()
def two_sample_test(
    x: ArrayLike,
    y: ArrayLike,
    kernel: Kernel | None = None,
    permutations: int = 999,
    generator: Randomness = None,
    *,
    features: int | None = None,
    block: int | None = None,
    progress: bool | None = None,
) -> PermutationResult:
    """Tests whether two samples come from one distribution, by the biased :func:`mmd2` under permutations.

    On independent rows, sorted or not, the level is exact at every sample size. A series is noticed and permuted in
    blocks; one whose dependence is too long for that raises a ``ValueError``.

    Args:
        x: A sample of shape (n, d), or (n,) for scalars.
        y: A sample of shape (m, d).
        kernel: By default the test adapts to the columns' units and to the length scale: it standardises the MMD^2
            at each of a ladder of Gaussian bandwidths, and takes a soft maximum. A kernel is used as given; with
            several ``scales`` the test adapts among those.
        permutations: The number of null draws. The p-value is at least ``1 / (permutations + 1)``.
        generator: The source of the permutations, or a seed; by default torch's global one.
        features: Sketches each kernel by so many features, which makes time linear, and reads a ``numpy.memmap``
            in parts. The level stays exact.
        block: So many consecutive rows change sides together. None chooses, and 1 declares the rows independent.
        progress: Whether to show a bar. By default one appears after a few seconds, on a terminal or in a notebook.

    Returns:
        A :class:`PermutationResult`, with the p-value, the statistic and its null draws.

    Raises:
        ValueError: If the shapes do not fit together, a cell is NaN or infinite, or a series' dependence is too long.

    Example:
        >>> two_sample_test(torch.randn(200, 3), torch.randn(300, 3) + 1).pvalue
        0.001
    """
    if features is None:
        x, y = as_comparable(x, y)
        check_finite(x=x, y=y)
    samples = Rows(x, "x"), Rows(y, "y")
    kernel = given_kernel(kernel, samples[0])
    check_alike(*samples, axis=1)
    draws, random = 1 + check_count(permutations, "permutations"), numpy_generator(generator)
    sizes, device = [len(sample) for sample in samples], samples[0].device
    block = check_block(block, min(sizes), 1)
    block, gap = block_and_gap(samples) if block is None else (block, 0)
    if kernel is None:
        candidates: Candidates = ladder_for(samples, random, _RUNGS if features is None else _SKETCHED_RUNGS)
    else:
        if features is None:
            kernel = resolved(kernel, *[sample[:] for sample in samples])
        else:
            kernel = resolved_in_parts(kernel, samples, device)
        warn_if_blind(kernel, samples)
        candidates = Candidates(_by_bandwidth(kernel))
    with progress_bar("Two-sample test", progress) as bar, torch.autocast(device.type, enabled=False):
        if features is None and kernel is not None and block == 1:
            pooled = torch.cat([sample[:] for sample in samples])
            values, rounding = _exact_draws(candidates.kernels, pooled, sizes[0], draws, random, bar.update)
        else:
            sides = sides_for(sizes, block, gap, random)
            splits = block_splits(sides, draws, random, device)
            if features is None:
                values, rounding = block_mmd_draws(candidates, samples, sides, splits, bar.update)
            else:
                kernels = candidates.kernels
                values, rounding = sketched_mmd_draws(kernels, samples, sides, splits, features, random, bar.update)
    values = values.masked_fill(values.abs() <= rounding[:, None], 0)
    name, null = "MMD^2" if features is None else "Sketched MMD^2", Null("permutations", block)
    return ranked(name, values, rounding, lambda best: bandwidth_of(candidates.kernels[best]), null)


def _by_bandwidth(kernel: Kernel) -> Sequence[Kernel]:
    return kernel.by_scale() if isinstance(kernel, RadialKernel) and len(kernel.scales) > 1 else [kernel]


def _exact_draws(
    kernels: Sequence[Kernel], pooled: Tensor, n: int, draws: int, random: np.random.Generator, advance: Advance
) -> tuple[Tensor, Tensor]:
    """For each kernel, the MMD^2 of the first n rows against the rest, then of random splits; and its rounding."""
    # Shuffled rows make the observed split round like any other.
    order = torch.from_numpy(random.permutation(len(pooled))).to(pooled.device)
    pooled, observed, seed = pooled[order], order < n, int(random.integers(2**62))
    results, step = [], part_of(advance, 1 / len(kernels))
    for kernel in kernels:
        gram, unit = kernel(pooled).in_own_units()
        values, rounding = _split_forms(gram, is_stationary(kernel), observed, draws, seed, step)
        if rounding > WORST_ROUNDING * values[1:].std(correction=0) and gram.widened().dtype != gram.dtype:
            values, rounding = _split_forms(
                gram.widened(), is_stationary(kernel), observed, draws, seed, part_of(step, 0)
            )
        results.append((values * unit, rounding * unit))
    return torch.stack([values for values, _ in results]), torch.stack([rounding for _, rounding in results])


def _split_forms(
    gram: LazyGram, stationary: bool, observed: Tensor, draws: int, seed: int, advance: Advance
) -> tuple[Tensor, Tensor]:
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
        advance(len(splits) / draws)
    step = 1 / n + 1 / (total - n)  # between the weights of x and of y; also the sum of their squares
    largest = first_row.abs().max().maximum(diagonal.max()).double()
    return torch.cat(values) * step**2, epsilon(gram.dtype) * largest * step
