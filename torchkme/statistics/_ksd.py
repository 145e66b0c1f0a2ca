"""Kernel Stein discrepancy: the distance from a sample to a density that is known up to a constant."""

from collections.abc import Callable
from functools import lru_cache
from typing import TypeAlias

import torch
from torch import Tensor

from torchkme._autograd import constant_when_compiled, is_transformed
from torchkme._distributed import Group, reducer_for
from torchkme._inputs import ArrayLike, as_floating, as_sample, as_tensor, check_same_device, working_dtype
from torchkme.gram import IDENTITY, Factor, Term, Terms, averaged, decode
from torchkme.kernels import Kernel
from torchkme.kernels._arguments import kernel_or_default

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

    Example:
        >>> ksd2([0.0], lambda x: -x, Gaussian(1.0))
        tensor(1.)
    """
    reducer = reducer_for(distributed, group)
    x = as_floating(as_tensor(x))
    scores = as_floating(as_tensor(score(x) if callable(score) else score))
    points, gradients = as_sample(x, "x", min_rows=0), as_sample(scores, "score", min_rows=0)
    if points.shape != gradients.shape:
        raise ValueError(
            f"score must give one gradient per row, of the shape {tuple(x.shape)} of x, got {tuple(scores.shape)}. "
            "For a log-density, use torchkme.nn.KSDLoss(log_density=...)."
        )
    check_same_device(points, gradients, ("x", "score"))
    points, gradients = reducer.gather(x=points, score=gradients)
    terms = stein_terms(kernel_or_default(kernel), as_sample(points, "x", 2 if unbiased else 1), gradients)
    return reducer.form(averaged(terms, distinct=unbiased), nonnegative=not unbiased)


def stein_terms(kernel: Kernel, x: Tensor, scores: Tensor) -> Terms:
    """The Stein kernel of ``k = f(r' M r)``, where r is ``x_i - x_j`` and g are the scores:

    ``f g_i.g_j - 2 f' ((g_i - g_j)' M r + tr M) - 4 f'' r' M^2 r``
    """
    terms: Terms = ()
    for term in kernel.blocks(x)(0, 0):
        factor = term.factors[0]
        radial = len(term.factors) == 1 and factor.argument == "distance" and factor.x is x
        if not radial or not _derivatives(factor.profile):
            raise ValueError(
                "kernel must be a twice differentiable function of the distance, such as Gaussian, "
                f"InverseMultiquadric, Matern with nu of 1.5 or more, or a sum of those; got {kernel}."
            )
        slope, curvature = _derivatives(factor.profile)
        (n, d), metric = x.shape, factor.metric
        half_trace = metric.sum() * -0.5 if metric.ndim else metric * (-0.5 * d)
        offsets = half_trace.to(working_dtype(x, scores)).expand(n, 1)
        for multiple, profile, weights in [
            (1, factor.profile, Factor("dot", IDENTITY, scores, scores)),
            (-2, slope, Factor("cross", IDENTITY, x, x, metric, scores, scores, offsets, offsets)),
            (-4, curvature, Factor("distance", IDENTITY, x, x, metric.square())),
        ]:
            terms += (Term((Factor("distance", profile, x, x, metric), weights), term.gain, multiple),)
    return terms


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


@constant_when_compiled
def _derivatives(profile: str) -> tuple[str, ...]:
    return _cached_derivatives(profile)  # Dynamo would look through a cache on this function itself


@lru_cache(maxsize=1024)
def _cached_derivatives(profile: str) -> tuple[str, ...]:
    """The first two derivatives of a profile, or nothing if its slope is infinite at 0."""
    f = decode(profile)
    smooth = {"exp": True, "power": f.offset > 0, "matern": f.power > 1}[f.family]
    return (f.derivative().encode(), f.derivative().derivative().encode()) if smooth else ()
