"""The weights before and after one step of selection."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchkme._inputs import to_widest
from torchkme.embedding.values import Observable, scalars_at


class Step(NamedTuple):
    """In the dtype of the given weights, with the atoms last."""

    before: Tensor
    after: Callable[[], Tensor]
    change: Callable[[], Tensor]  # after - before, which keeps its digits under weak selection
    log_ratio: Callable[[], Tensor]  # log(fitness / mean fitness); -inf where the fitness is 0


def probabilities(weights: Tensor) -> Tensor:
    """The weights of a distribution, scaled to mass 1."""
    mass = weights.sum(-1, keepdim=True)
    if not (weights.min().item() >= 0 and all(0 < own < math.inf for own in mass.flatten().tolist())):
        raise ValueError(
            "weights must be finite, not negative and not all 0 here, got values from "
            f"{weights.min():.3g} to {weights.max():.3g}. Turn a signed embedding into a sample with herd() first."
        )
    return weights / mass


def deviations(before: Tensor, values: Tensor) -> Tensor:
    """``before * (values - their mean)``. A second mean takes out the rounding of the first."""
    near = values - _mean(before.to(values.dtype), values).detach()
    near = near.to(before.dtype)
    return before * (near - _mean(before, near))


def _mean(before: Tensor, values: Tensor) -> Tensor:
    return (before * values).sum(-1, keepdim=True)


def selection_step(atoms: Tensor, weights: Tensor, fitness: Observable | None, log_fitness: Observable | None) -> Step:
    before = probabilities(weights)
    if fitness is not None and log_fitness is None:
        values = to_widest(scalars_at(atoms, fitness, "fitness"))  # which may lie outside float32's range
        if not (values.min().item() >= 0 and values.max().item() < math.inf):
            raise ValueError(
                f"fitness must be finite and not negative, got values from {values.min():.3g} to {values.max():.3g}. "
                "Pass scores of either sign, or ones whose exponential overflows, as log_fitness=."
            )
        ratio = values / _checked_mean(_mean(before, values))

        def log_ratio() -> Tensor:
            return ratio.masked_fill(ratio == 0, 1).log().masked_fill(ratio == 0, -torch.inf)

        return Step(
            before,
            lambda: (before * ratio).to(before.dtype),
            lambda: deviations(before.to(ratio.dtype), ratio).to(before.dtype),
            log_ratio,
        )
    if log_fitness is not None and fitness is None:
        return tilted(before, scalars_at(atoms, log_fitness, "log_fitness"), "log_fitness")
    raise TypeError("Give exactly one of fitness and log_fitness.")


def tilted(before: Tensor, log_fitness: Tensor, name: str) -> Step:
    """``softmax(log before + log_fitness)``, written so that weights of 0 keep their finite gradients."""
    largest = torch.finfo(before.dtype).max
    top = (log_fitness.detach() + before.detach().log()).amax(-1, keepdim=True).clamp_min_(-largest)
    if not top.max().item() < math.inf:
        raise ValueError(f"{name} must not be NaN or +inf, got a largest value of {log_fitness.max()}.")
    shifted = (log_fitness - top).to(before.dtype)
    cap = math.log(largest) - 1  # which only atoms of weight 0, or next to it, can reach
    shares = before * shifted.clamp_max(cap).exp_()
    mean = _checked_mean(shares.sum(-1, keepdim=True))

    def change() -> Tensor:
        # About the constant log mean fitness, a weak fitness is small, and so is its rounding.
        excess = (log_fitness - (top + mean.detach().log())).to(before.dtype).clamp_max(cap).expm1_()
        surplus = _mean(before, excess)
        return before * ((excess - surplus) / (1 + surplus))

    return Step(before, lambda: shares / mean, change, lambda: shifted - mean.log())


def _checked_mean(mean: Tensor) -> Tensor:
    if not mean.min().item() > 0:
        raise ValueError("The fitness is 0 on every atom that has weight, so none survives. Try log_fitness=.")
    return mean
