"""The HSIC permutation test."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchkme._inputs import ArrayLike, Randomness, as_paired, check_count, check_finite, numpy_generator, working_dtype
from torchkme._out_of_core.medians import resolved_in_parts
from torchkme._out_of_core.rows import Rows, check_alike, spans
from torchkme._progress import Advance, progress_bar
from torchkme.kernels import Kernel
from torchkme.kernels.arguments import resolved
from torchkme.significance._alignment import cheapest_alignment
from torchkme.significance._candidates import Candidates, given_kernel, ladder_for, warn_if_blind
from torchkme.significance._result import Null, PermutationResult, bandwidth_of, epsilon, ranked
from torchkme.significance._serial import check_block, dependence_of, joint_dependence
from torchkme.significance._shifts import CentredGrams, shifted_hsic_draws
from torchkme.significance._shuffles import SCRATCH_ELEMENTS, block_orders
from torchkme.significance._sketched import sketched_hsic_draws

_RUNGS, _SKETCHED_RUNGS = 4, 3  # for each variable; every pair of them is a statistic
_MOST_EXACT_ENTRIES = 5e8  # of all Gram matrices, which take a few seconds; beyond them an adaptive test is sketched
_FEATURES, _FEW_PAIRS = 256, 6  # few bandwidths mean many dimensions, which need more features, and leave time for them


@torch.no_grad()
def independence_test(
    x: ArrayLike,
    y: ArrayLike,
    kernel_x: Kernel | None = None,
    kernel_y: Kernel | None = None,
    permutations: int = 999,
    generator: Randomness = None,
    *,
    features: int | None = None,
    block: int | None = None,
    progress: bool | None = None,
) -> PermutationResult:
    """Tests whether paired samples are independent, by the biased :func:`hsic` under permutations of the pairing.

    If either variable has independent rows, the level is exact at every sample size. Two series are noticed, and
    one is shifted in a ring against the other; dependence that is too long for that raises a ``ValueError``.

    Args:
        x: A sample of shape (n, d), or (n,) for scalars.
        y: A sample of shape (n, e), whose row i was observed with row i of x.
        kernel_x: By default the test adapts to the columns' units and to the length scale, over a ladder of Gaussian
            bandwidths, and sketches them above 5,000 to 11,000 rows. A kernel is used as given.
        kernel_y: The same for y. Use ``Delta()`` for labels.
        permutations: The number of null draws. A series has fewer if it has fewer shifts.
        generator: The source of the permutations, or a seed; by default torch's global one.
        features: Sketches each kernel by so many features, such as 256, which makes time linear, and reads a
            ``numpy.memmap`` in parts. The level stays exact.
        block: So many consecutive rows move together. None chooses, and 1 declares the rows independent.
        progress: Whether to show a bar. By default one appears after a few seconds, on a terminal or in a notebook.

    Returns:
        A :class:`PermutationResult`, with the p-value, the statistic and its null draws.

    Raises:
        ValueError: If the shapes do not fit together, a cell is NaN or infinite, or a series' dependence is too long.

    Example:
        >>> x = torch.randn(300)
        >>> independence_test(x, x.square() + torch.randn(300)).pvalue
        0.001
    """
    if features is None:
        x, y = as_paired(x, y)
        check_finite(x=x, y=y)
    samples = Rows(x, "x"), Rows(y, "y")
    check_alike(*samples, axis=0)
    draws, random = 1 + check_count(permutations, "permutations"), numpy_generator(generator)
    n = len(samples[0])
    null = _null_for(samples, check_block(block, n, 2))
    block = null.block if null.method == "permutations" else None
    given = [_given(kernel, rows, features) for kernel, rows in zip((kernel_x, kernel_y), samples, strict=True)]
    is_adaptive = None in given
    for kernel, rows in zip(given, samples, strict=True):
        if kernel is not None:
            warn_if_blind(kernel, [rows], f"kernel_{rows.name}")
    left, right = _candidates(given, samples, _RUNGS if features is None else _SKETCHED_RUNGS, random)
    can_sketch = is_adaptive and all(kernel is None or kernel.is_positive_definite for kernel in given)
    if features is None and can_sketch and n**2 * (len(left) + len(right)) > _MOST_EXACT_ENTRIES:
        left, right = _candidates(given, samples, _SKETCHED_RUNGS, random)
        features = _FEATURES * (2 if len(left) * len(right) <= _FEW_PAIRS else 1)
    with progress_bar("Independence test", progress) as bar, torch.autocast(samples[0].device.type, enabled=False):
        if features is not None:
            kernels = left.kernels, right.kernels
            values = sketched_hsic_draws(kernels, samples, features, block, draws, random, bar.update)
            null = null if block == 1 else null._replace(method="circular shifts")
        elif any((sample[:] == sample.head).all() for sample in samples):  # rounding would be all there is to rank
            values = torch.zeros(1, draws, dtype=torch.float64)
        elif is_adaptive or block is None:
            whole = slice(n - n % (block or 1))
            grams = CentredGrams(left, samples[0][whole]), CentredGrams(right, samples[1][whole])
            values = shifted_hsic_draws(*grams, block, draws, random, bar.update)
        else:
            values = _exact_draws([*left.kernels, *right.kernels], samples, block, draws, random, bar.update)
    rounding = epsilon(working_dtype(*[sample.head for sample in samples])) * values.abs().amax(1)

    def bandwidths(best: int) -> tuple[Any, Any]:
        return bandwidth_of(left.kernels[best // len(right)]), bandwidth_of(right.kernels[best % len(right)])

    lead = max(1, (len(values) - 1) / 4)  # the medians keep a fifth of the weight, or the many fine pairs swamp them
    return ranked("HSIC" if features is None else "Sketched HSIC", values, rounding, bandwidths, null, lead)


def _given(kernel: Kernel | None, sample: Rows, features: int | None) -> Kernel | None:
    if (kernel := given_kernel(kernel, sample, f"kernel_{sample.name}")) is None:
        return None
    return resolved(kernel, sample[:]) if features is None else resolved_in_parts(kernel, [sample], sample.device)


def _candidates(
    given: Sequence[Kernel | None], samples: Sequence[Rows], rungs: int, random: np.random.Generator
) -> list[Candidates]:
    return [
        ladder_for([sample], random, rungs, widest=1) if kernel is None else Candidates([kernel])
        for kernel, sample in zip(given, samples, strict=True)
    ]


def _null_for(samples: Sequence[Rows], block: int | None) -> Null:
    if block is not None:
        return Null("permutations", block)
    dependence = joint_dependence(*map(dependence_of, samples))
    if not dependence.is_serial:
        return Null("permutations", 1)
    dependence.check_fades(len(samples[0]), "x and y")
    return Null("circular shifts", dependence.span)


def _exact_draws(
    kernels: Sequence[Kernel],
    samples: Sequence[Rows],
    block: int,
    draws: int,
    random: np.random.Generator,
    advance: Advance,
) -> Tensor:
    """(1, draws): the HSIC as observed, then with the blocks in random orders."""
    n, device = len(samples[0]), samples[0].device
    (K, x_unit), (L, y_unit) = [kernel(rows[:]).in_own_units() for kernel, rows in zip(kernels, samples, strict=True)]
    alignment, scale = cheapest_alignment(K, L), float(x_unit) * float(y_unit) / n**2
    values = torch.zeros(draws, dtype=torch.float64)
    for batch in spans(draws, max(1, SCRATCH_ELEMENTS // alignment.elements)):
        orders = block_orders(batch.stop - batch.start, n, block, random, device)
        if batch.start == 0:
            orders[0] = torch.arange(n)
        values[batch] = alignment.compute(orders).cpu().double() * scale
        advance(len(orders) / len(values))
    if all(kernel.is_conditionally_positive for kernel in kernels):
        values.clamp_min_(0)
    return values[None]
