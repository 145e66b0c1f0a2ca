"""Joint dependence among several variables (Pfister et al., 2018)."""

from collections.abc import Sequence
from functools import partial, reduce

import torch
from torch import Tensor

from torchkme._distributed import LOCAL, Group, Reducer, reducer_for
from torchkme._inputs import ArrayLike, as_paired, widest_dtype
from torchkme._numerics import clamp_rounding
from torchkme.gram import LazyGram, Terms, averaged, involved, multiplied, offset_factor, value_and_gradients, widened
from torchkme.kernels import Kernel
from torchkme.kernels._arguments import kernel_or_default
from torchkme.statistics._hsic import hsic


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

    Example:
        >>> x, y = torch.tensor([1, 1, -1, -1]), torch.tensor([1, -1, 1, -1])
        >>> dhsic([x, y, x * y], Delta())
        tensor(0.1250)
    """
    if not isinstance(variables, list | tuple) or len(variables) < 2:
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
    named = {f"variables[{index}]": variable for index, variable in enumerate(variables)}
    first, *others = reducer.gather(**named)
    pairs = [as_paired(first, other, ("variables[0]", f"variables[{i + 1}]")) for i, other in enumerate(others)]
    samples = [pairs[0][0], *[pair[1] for pair in pairs]]
    grams = [kernel.blocks(sample)(0, 0) for kernel, sample in zip(chosen, samples, strict=True)]
    return reducer.with_shortcut(partial(_formula, reducer), _shortcut, *grams)


def _one_each(kernels: Sequence[Kernel | None] | Kernel | None, count: int) -> list[Kernel]:
    if not isinstance(kernels, list | tuple):
        return [kernel_or_default(kernels, "kernels")] * count  # type: ignore[arg-type]
    if len(kernels) != count:
        raise ValueError(f"kernels must hold one kernel for each of the {count} variables, got {len(kernels)}.")
    return [kernel_or_default(kernel, f"kernels[{index}]") for index, kernel in enumerate(kernels)]


def _row_means(grams: Sequence[Terms], reducer: Reducer) -> Tensor:
    """Shape (p, n, 1). Three numbers near 1 cancel in dHSIC, so all of it runs in float64."""
    points = grams[0][0].factors[0].x
    n = points.shape[0]
    means = reducer.row_sums(sum(grams, ()), points.new_ones((n, 1), dtype=widest_dtype(points.device)) / n)
    if means.shape[0] == len(grams):
        return means
    return torch.stack([terms.sum(0) for terms in means.split([len(gram) for gram in grams])])


def _formula(reducer: Reducer, *grams: Terms) -> Tensor:
    joint = reducer.form(averaged(widened(reduce(multiplied, grams))))
    means = _row_means(grams, reducer).unbind()
    product_of_marginals = reduce(torch.mul, [column.mean() for column in means])
    value = joint + product_of_marginals - 2 * reduce(torch.mul, means).mean()
    return clamp_rounding(value).to(LazyGram(sum(grams, ())).dtype)


def _shortcut(wanted: Sequence[Tensor], *grams: Terms) -> list[Tensor]:
    """The marginal part is linear in each matrix, so one sweep with the right pair weights has all gradients."""
    means = _row_means(grams, LOCAL)
    rows = torch.cat([means, means.mean(1, keepdim=True)], 1).unbind()
    # Weighted by its offsets, any one matrix has the marginal part for its mean. Keep those that have gradients.
    moving = [index for index, gram in enumerate(grams) if involved(gram, wanted)] or [0]
    terms = reduce(multiplied, grams)
    for index in moving:
        others = reduce(torch.mul, rows[:index] + rows[index + 1 :])
        offsets = others[:-1].sub(others[-1], alpha=0.5)
        terms += tuple([term.times(offset_factor(offsets)) for term in grams[index]])
    value, *gradients = value_and_gradients(averaged(terms), wanted)
    if len(moving) > 1:
        value.add_((offsets * means[index]).mean(), alpha=2 * (len(moving) - 1))
    return [value.clamp_min_(0).to(LazyGram(sum(grams, ())).dtype), *gradients]
