"""Kernel Stein discrepancy: the distance from a sample to a density that is known up to a constant."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from torchkme._autograd import is_transformed
from torchkme._columns import Columns, columns_of, in_order
from torchkme._inputs import ArrayLike, as_floating, as_sample, as_tensor, on_one_device
from torchkme.gram import Group, reducer_for
from torchkme.kernels import Kernel, stein_gram
from torchkme.kernels.arguments import check_order, kernel_or_default

PointFunction: TypeAlias = Callable[[Tensor], Tensor]


def ksd2(
    x: ArrayLike,
    score: PointFunction | ArrayLike,
    kernel: Kernel | None = None,
    *,
    unbiased: bool = False,
    distributed: bool = False,
    group: Group = None,
) -> Tensor:
    """The squared kernel Stein discrepancy between a sample and a density p. It needs no draws from p.

    Args:
        x: A sample of shape (n, d), or (n,) for scalars.
        score: The function ``x -> grad log p(x)``, which keeps the shape of x, or its values on x.
        kernel: A smooth radial kernel, or a weighted sum of them. By default a Gaussian with the median bandwidth;
            ``InverseMultiquadric`` is the safer choice in many dimensions, as its tails notice stray points.
        unbiased: Leaves out the pairs of a point with itself. The result can then be negative.
        distributed: The value of the global batch; see :func:`mmd2`. The score sees this rank's rows only.
        group: The process group for that.

    Returns:
        A scalar: float64 for float64 input, else float32.

    Raises:
        ValueError: If the scores' shape is not that of x, or the kernel is not twice differentiable.

    Example:
        >>> ksd2([0.0], lambda x: -x, Gaussian(1.0))
        tensor(1.)
    """
    reducer = reducer_for(distributed, group)
    points, gradients, columns = points_and_scores(x, score)
    points, gradients = reducer.gather(x=points, score=gradients)
    kernel = check_order(kernel_or_default(kernel), columns)
    stein = stein_gram(kernel, as_sample(points, "x", 2 if unbiased else 1), gradients, reducer)
    return stein.average(distinct=unbiased).value(nonnegative=not unbiased)


def points_and_scores(x: ArrayLike, score: PointFunction | ArrayLike) -> tuple[Tensor, Tensor, Columns]:
    """Both as (n, d) tensors with their columns in one order, and the names of those."""
    x = as_tensor(x, "x")
    columns, x = columns_of(x), as_floating(x)
    scores = as_floating(in_order(as_tensor(score(x) if callable(score) else score, "score"), columns, "score", "x"))
    points, gradients = as_sample(x, "x", min_rows=0), as_sample(scores, "score", min_rows=0)
    if points.shape != gradients.shape:
        raise ValueError(
            f"score must give one gradient per row, of the shape {tuple(x.shape)} of x, got {tuple(scores.shape)}. "
            "For a log-density, use torchkme.nn.KSDLoss(log_density=...)."
        )
    points, gradients = on_one_device(points, gradients, ("x", "score"))
    return points, gradients, columns


def score_of(log_density: PointFunction, x: Tensor) -> Tensor:
    """``grad log p(x)``, differentiable in x and in the parameters of p, in any grad mode."""

    def total(points: Tensor) -> Tensor:
        values = log_density(points)
        if values.shape[:1] != points.shape[:1]:
            raise ValueError(
                f"log_density must give one value for each of the {points.shape[0]} rows, got shape "
                f"{tuple(values.shape)}. Do not sum or average over the batch."
            )
        return values.sum()

    if is_transformed():
        if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
            return torch.func.grad(total)(x)
        with torch.inference_mode(False), torch.no_grad():  # in it, torch 2.11's grad gives zeros
            return torch.func.grad(total)(x.clone())
    # Plain autograd is quicker, and works inside activation checkpoints.
    tracking = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad():
        # An alias, as log_density may also hold x itself, which is then a constant of the density.
        points = x.view_as(x) if tracking and x.requires_grad else x.detach().clone().requires_grad_()
        return torch.autograd.grad(total(points), points, create_graph=tracking)[0]
