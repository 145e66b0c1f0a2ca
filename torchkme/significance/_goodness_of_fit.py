"""The kernel Stein test of goodness of fit."""

import torch

from torchkme._inputs import ArrayLike, Randomness, check_count, check_finite, numpy_generator, working_dtype
from torchkme._out_of_core.rows import Rows
from torchkme._progress import progress_bar
from torchkme.gram import median_distance
from torchkme.kernels import InverseMultiquadric, Kernel, stein_gram
from torchkme.kernels.arguments import check_order, kernel_or_default, resolved
from torchkme.significance._candidates import column_units, random_points, warn_if_blind
from torchkme.significance._result import Null, PermutationResult, bandwidth_of, ranked
from torchkme.significance._serial import check_block, dependence_of
from torchkme.significance._signs import signed_block_and_gap, signed_draws
from torchkme.statistics import PointFunction, points_and_scores

_SCALES = (1.0, 0.25)  # of the median; the kernel's heavy tails cover what lies between and beyond


@torch.no_grad()
def goodness_of_fit_test(
    x: ArrayLike,
    score: PointFunction | ArrayLike,
    kernel: Kernel | None = None,
    permutations: int = 999,
    generator: Randomness = None,
    *,
    block: int | None = None,
    progress: bool | None = None,
) -> PermutationResult:
    """Tests whether a sample comes from a density p that is known up to a constant, by the biased :func:`ksd2`.

    The null multiplies the rows by random signs, so the level is right in large samples. The rows of a series, such
    as a Markov chain, share their signs in blocks. Like every Stein test, it cannot see wrong weights on modes that
    lie far apart.

    Args:
        x: A sample of shape (n, d), or (n,) for scalars.
        score: The function ``x -> grad log p(x)``, which keeps the shape of x, or its values on x.
        kernel: A smooth radial kernel. By default the test standardises the columns, and adapts between two
            inverse multiquadrics.
        permutations: The number of null draws. The p-value is at least ``1 / (permutations + 1)``.
        generator: The source of the signs, or a seed; by default torch's global one.
        block: So many consecutive rows share a sign. None chooses, and 1 declares the rows independent.
        progress: Whether to show a bar. By default one appears after a few seconds, on a terminal or in a notebook.

    Returns:
        A :class:`PermutationResult`, with the p-value, the statistic and its null draws.

    Raises:
        ValueError: If the shapes do not fit together, a cell is NaN or infinite, or a series' dependence is too long.

    Example:
        >>> goodness_of_fit_test(torch.randn(300, 2) + 0.5, lambda x: -x).pvalue
        0.001
    """
    with torch.enable_grad():  # the score may differentiate a log-density, in a copy of its own
        on_copy = (lambda points: score(points.detach().clone())) if callable(score) else score
        x, scores, columns = points_and_scores(x, on_copy)
    sample = Rows(x, "x", 2)
    x, scores = sample[:], scores.detach()
    check_finite(x=x, score=scores)
    draws, random = 1 + check_count(permutations, "permutations"), numpy_generator(generator)
    block, gap = check_block(block, len(x), 2), 0
    if block is None:
        block, gap = signed_block_and_gap(dependence_of(sample), len(x), "x")
    if kernel is None:
        (origin, units), dtype = column_units(random_points([sample], random)), working_dtype(x, scores)
        units = units * median_distance([(x - origin) / units])
        x, scores = ((x - origin) / units).to(dtype), (scores * units).to(dtype)
        kernels: list[Kernel] = [InverseMultiquadric(scale) for scale in _SCALES]
        bandwidths = [(units * scale).squeeze(0).tolist() for scale in _SCALES]
    else:
        kernels = [resolved(check_order(kernel_or_default(kernel), columns), x)]
        bandwidths = [bandwidth_of(kernels[0])]
        warn_if_blind(kernels[0], [sample])
    with progress_bar("Goodness of fit", progress) as bar, torch.autocast(x.device.type, enabled=False):
        grams = [stein_gram(candidate, x, scores) for candidate in kernels]
        values, rounding = signed_draws(grams, block, gap, draws, random, bar.update)
    return ranked("KSD^2", values, rounding, bandwidths.__getitem__, Null("wild bootstraps", block))
