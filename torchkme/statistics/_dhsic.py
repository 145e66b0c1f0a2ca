"""Joint dependence among several variables (Pfister et al., 2018)."""

from collections.abc import Sequence
from functools import reduce
from operator import mul
from typing import Any

import torch
from torch import Tensor

from torchkme._inputs import ArrayLike, as_all_paired
from torchkme.gram import Group, LazyGram, fused, reducer_for
from torchkme.kernels import Kernel
from torchkme.kernels.arguments import kernel_or_default
from torchkme.statistics._hsic import hsic

# Float32 takes a sweep for each pair of variables, and more steps than a small batch can repay.
_MOST_VARIABLES, _FEWEST_ROWS = 4, 128
_LEVEL_ROWS = 32


@fused
def _dhsic(*grams: LazyGram) -> Tensor:
    wide = [K.widened() for K in grams]  # three numbers near 1 cancel
    means = [K.mean(1, keepdim=True) for K in wide]
    marginals = reduce(mul, [column.mean() for column in means])
    distance: Tensor = reduce(mul, wide).mean() + marginals - 2 * reduce(mul, means).mean()
    return distance


@fused
def _dhsic_about_levels(*grams: LazyGram) -> Tensor:
    """The same for float32. Each matrix is a constant level plus deviations, and what would cancel is left out."""
    levels = [K.detach()[:_LEVEL_ROWS, :_LEVEL_ROWS].mean() for K in grams]
    deviations = [K.less_level(level) for K, level in zip(grams, levels, strict=True)]
    means = [D.mean(1, keepdim=True) for D in deviations]
    joint, mixed = _interactions(levels, deviations, grams), _interactions(levels, means)
    marginals = _interactions(levels, [column.mean() for column in means])
    distance: Tensor = joint.mean() + marginals - 2 * mixed.mean()
    return distance


def _interactions(levels: Sequence[Tensor], deviations: Sequence[Any], grams: Sequence[LazyGram] = ()) -> Any:
    """The product of the sums of a level and a deviation, less its parts with one deviation or none.

    The deviations are tensors, or lazy matrices whose sums with their levels are the ``grams``.
    """
    wholes = grams or [deviation + level for deviation, level in zip(deviations, levels, strict=True)]
    scaled = LazyGram.scaled if grams else mul
    none, one, more = levels[0], deviations[0], None
    for level, deviation, whole in zip(levels[1:], deviations[1:], wholes[1:], strict=True):
        more = one * deviation if more is None else more * whole + one * deviation
        none, one = none * level, scaled(one, level) + scaled(deviation, none)
    return more


def dhsic(
    variables: Sequence[ArrayLike],
    kernels: Sequence[Kernel | None] | Kernel | None = None,
    *,
    distributed: bool = False,
    group: Group = None,
) -> Tensor:
    """The squared MMD between the joint distribution of the variables and the product of their marginals.

    It is near 0 only if all are jointly independent, which pairwise :func:`hsic` cannot establish. For two
    variables it is their biased HSIC.

    Args:
        variables: A list of two or more samples with paired rows, each of shape (n, d_p) or (n,).
        kernels: One kernel for each variable, or one for all. By default Gaussians with median bandwidths.
        distributed: The value of the global batch; see :func:`mmd2`.
        group: The process group for that.

    Returns:
        A scalar: float64 for float64 input, else float32.

    Raises:
        ValueError: If there are fewer than two variables, their rows differ, or a kernel does not suit.

    Example:
        >>> x, y = torch.tensor([1, 1, -1, -1]), torch.tensor([1, -1, 1, -1])
        >>> dhsic([x, y, x * y], Delta())
        tensor(0.1250)
    """
    if not isinstance(variables, (list, tuple)) or len(variables) < 2:
        got = f"{len(variables)} sample(s)" if isinstance(variables, list | tuple) else type(variables).__name__
        raise ValueError(
            f"variables must be a list of two or more samples, got {got}. For the columns of x, pass x.unbind(1)."
        )
    chosen = _one_each(kernels, len(variables))
    if len(variables) == 2:
        return hsic(variables[0], variables[1], chosen[0], chosen[1], distributed=distributed, group=group)
    if not all(kernel.is_positive_definite for kernel in chosen):
        raise ValueError(f"kernels must be positive definite for three or more variables, got {chosen}. Use Laplace.")
    reducer = reducer_for(distributed, group)
    names = [f"variables[{index}]" for index in range(len(variables))]
    if distributed:
        variables = reducer.gather(**dict(zip(names, variables, strict=True)))
    samples = as_all_paired(variables, names)
    grams = [kernel.gram(sample, None, reducer) for kernel, sample in zip(chosen, samples, strict=True)]
    is_narrow = all(K.is_radial and K.dtype is torch.float32 for K in grams)
    pays = len(grams) <= _MOST_VARIABLES and len(samples[0]) >= _FEWEST_ROWS
    return (_dhsic_about_levels if is_narrow and pays else _dhsic)(*grams, nonnegative=True)


def _one_each(kernels: Sequence[Kernel | None] | Kernel | None, count: int) -> list[Kernel]:
    if not isinstance(kernels, (list, tuple)):
        return [kernel_or_default(kernels, "kernels")] * count  # type: ignore[arg-type]
    if len(kernels) != count:
        raise ValueError(f"kernels must hold one kernel for each of the {count} variables, got {len(kernels)}.")
    return [kernel_or_default(kernel, f"kernels[{index}]") for index, kernel in enumerate(kernels)]
