"""A test of conditional independence, on the residuals of kernel regressions."""

import torch
from torch import Tensor

from torchkme._inputs import (
    ArrayLike,
    Randomness,
    as_all_paired,
    as_tensor,
    check_count,
    check_finite,
    numpy_generator,
    to_widest,
    working_dtype,
)
from torchkme._out_of_core.rows import Rows
from torchkme._progress import part_of, progress_bar
from torchkme._text import is_text
from torchkme.features.tuning import best_residuals, target_features
from torchkme.gram import LazyGram
from torchkme.kernels import Gaussian, Kernel, Linear
from torchkme.kernels.arguments import resolved, solvable
from torchkme.significance._candidates import warn_if_blind
from torchkme.significance._independence import independence_test
from torchkme.significance._result import Null, PermutationResult, bandwidth_of, ranked
from torchkme.significance._serial import check_block, dependence_of, joint_dependence
from torchkme.significance._signs import signed_block_and_gap, signed_draws

_FEWEST_ROWS = 10
_TARGET_RANK, _REGRESSION_RANK = 32, 192
_STRETCHES = (0.25, 0.5, 1.0, 2.0)  # of the median in z, among which the regressions choose
_LEADING = 4  # the features of x and of y by which the columns of z are weighed
_DETERMINED = 1e-5  # residuals below this share of the variance are the regression's own error


@torch.no_grad()
def conditional_independence_test(
    x: ArrayLike,
    y: ArrayLike,
    z: ArrayLike | None,
    kernel_x: Kernel | None = None,
    kernel_y: Kernel | None = None,
    kernel_z: Kernel | None = None,
    permutations: int = 999,
    generator: Randomness = None,
    *,
    block: int | None = None,
    progress: bool | None = None,
) -> PermutationResult:
    """Tests whether x is independent of y given z.

    It regresses features of x and of y on z, and asks whether their leave-one-out residuals covary: overall, or
    near some value of z. The null multiplies the rows by random signs. No test of this hypothesis has an exact
    level; this one's is right as far as the rows suffice to learn the regressions.

    Args:
        x: A sample of shape (n, d), or (n,) for scalars.
        y: A sample of shape (n, e), whose row i was observed with row i of x.
        z: A sample of shape (n, c). With None or no columns, this is :func:`independence_test`.
        kernel_x: By default a Gaussian with the median bandwidth, on the normal scores of each column's ranks, so
            that units and skew do not matter. A positive definite kernel is used as given, on the values.
        kernel_y: The same for y. Use ``Delta()`` for labels.
        kernel_z: The same for z. By default the regressions also choose its bandwidth and weigh its columns.
        permutations: The number of null draws. The p-value is at least ``1 / (permutations + 1)``.
        generator: The source of the signs, or a seed; by default torch's global one.
        block: So many consecutive rows share a sign. None chooses, and 1 declares the rows independent.
        progress: Whether to show a bar. By default one appears after a few seconds, on a terminal or in a notebook.

    Returns:
        A :class:`PermutationResult`, with the p-value, the statistic and its null draws.

    Raises:
        ValueError: If the samples are unpaired, too short or not finite, or a series' dependence is too long.

    Example:
        >>> z = torch.randn(400)
        >>> x = z.sin() + torch.randn(400)
        >>> conditional_independence_test(x, x + z + torch.randn(400), z).pvalue
        0.001
    """
    if z is None or as_tensor(z, "z", labels=True).shape[1:] == (0,):
        return independence_test(x, y, kernel_x, kernel_y, permutations, generator, block=block, progress=progress)
    variables = as_all_paired([x, y, z], "xyz")
    check_finite(**dict(zip("xyz", variables, strict=True)))
    n, dtype = len(variables[0]), working_dtype(*variables)
    if n < _FEWEST_ROWS:
        raise ValueError(f"x, y and z need at least {_FEWEST_ROWS} rows to learn a regression from, got {n}.")
    draws, random = 1 + check_count(permutations, "permutations"), numpy_generator(generator)
    block, gap, kernels = check_block(block, n, 2), 0, []
    for index, (name, kernel) in enumerate(zip("xyz", (kernel_x, kernel_y, kernel_z), strict=True)):
        if kernel is None and not is_text(variables[index]):
            variables[index] = _normal_scores(variables[index]).to(dtype)
        kernels.append(resolved(solvable(kernel, f"kernel_{name}"), variables[index]))
        if kernel is not None:
            warn_if_blind(kernels[-1], [Rows(variables[index], name)], f"kernel_{name}")
    x, y, z = variables
    with progress_bar("Conditional independence test", progress) as bar, torch.autocast(z.device.type, enabled=False):
        features = [_principal_features(kernel, points) for kernel, points in zip(kernels, (x, y), strict=False)]
        widths = [part.shape[1] for part in features]
        grams = [kernels[2](z)] if kernel_z is not None or is_text(z) else _regression_grams(z, features)
        residuals, leverages = best_residuals(grams, torch.cat(features, 1), _REGRESSION_RANK)
        (a, b), (a_leverages, b_leverages) = residuals.split(widths, 1), leverages.split(widths, 1)
        bar.update(0.5)
        if block is None:
            found = [dependence_of(Rows(part[:, -2:], name)) for part, name in ((a, "x"), (b, "y"))]
            block, gap = signed_block_and_gap(joint_dependence(*found), n, "x and y, given z,")
        is_determined = any(
            r.square().sum() <= _DETERMINED * f.square().sum() for r, f in zip((a, b), features, strict=True)
        )
        # In-sample residuals keep rows at the edge of z, where the fits extrapolate, from dominating.
        a, b = a * (1 - a_leverages), b * (1 - b_leverages) * (not is_determined)
        overall = Linear()(a.to(dtype)) * Linear()(b.to(dtype))
        grams = [overall, overall * kernels[2](z)]
        values, rounding = signed_draws(grams, block, gap, draws, random, part_of(bar.update, 0.5))
    # Both residuals miss the same directions, so their products vary less than the statistic does, by 1 - leverage.
    values[:, 1:] /= 1 - min(_mean_leverage(a, a_leverages), _mean_leverage(b, b_leverages))
    bandwidths = bandwidth_of(kernels[0]), bandwidth_of(kernels[1])
    return ranked("conditional HSIC", values, rounding, lambda _: bandwidths, Null("wild bootstraps", block))


def _normal_scores(sample: Tensor) -> Tensor:
    """Each column's ranks as normal quantiles. Ties share the middle of their ranks."""
    columns = (sample if sample.is_floating_point() else sample.long()).T.contiguous()
    ordered = columns.sort().values
    ranks = torch.searchsorted(ordered, columns) + torch.searchsorted(ordered, columns, right=True)
    scores: Tensor = torch.special.ndtri(to_widest(ranks.T) / (2 * len(sample)))
    return scores


def _principal_features(kernel: Kernel, points: Tensor) -> Tensor:
    """Centred, uncorrelated features, the largest last. They differ in smoothness, so each gets its own ridge."""
    factor = target_features(kernel(points), _TARGET_RANK).factor
    if (points == points[0]).all():
        return factor.new_zeros(len(points), 1)
    factor = factor - factor.mean(0)
    rotated: Tensor = factor @ torch.linalg.eigh(factor.T @ factor).eigenvectors
    return rotated / rotated.square().sum(1).mean().sqrt().clamp_min(torch.finfo(factor.dtype).tiny)


def _regression_grams(z: Tensor, features: list[Tensor]) -> list[LazyGram]:
    """At several bandwidths: on z, and on z with its columns weighed for each variable, as idle ones slow learning."""
    views: list[tuple[Tensor, tuple[float, ...]]] = [(z, _STRETCHES)]
    if z.shape[1] > 1:
        views += [(z * _relevance(z, own[:, -_LEADING:].to(z.dtype)), _STRETCHES[1:3]) for own in features]
    return [kernel(view) for view, scales in views for kernel in Gaussian(scales=scales).resolve(view).by_scale()]


def _relevance(z: Tensor, targets: Tensor) -> Tensor:
    """For each column of z, its mean squared covariance with the targets near a row, as a share of the largest."""
    K = Gaussian(scales=(0.5,))(z)
    mass = K.sum(1, keepdim=True)
    centres, strengths = K @ z / mass, z.new_zeros(z.shape[1])
    for target, local in zip(targets.T, (K @ targets / mass).T, strict=True):
        covariances = K @ (target[:, None] * z) / mass - local[:, None] * centres
        strengths += (mass * covariances.square()).sum(0)
    return strengths / strengths.max().clamp_min(torch.finfo(z.dtype).tiny)


def _mean_leverage(residuals: Tensor, leverages: Tensor) -> float:
    weights = residuals.square()
    return float((weights * leverages).sum() / weights.sum()) if weights.any() else 0.0
