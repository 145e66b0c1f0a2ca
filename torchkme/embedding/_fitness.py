"""The weights before and after one step of selection."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchkme._inputs import widest_dtype
from torchkme.embedding._values import Observable, scalars_at


class Step(NamedTuple):
    """All in the widest dtype, with the atoms last."""

    before: Tensor
    after: Tensor
    log_ratio: Tensor  # log(fitness / mean fitness); -inf where the fitness is 0


def probabilities(weights: Tensor) -> Tensor:
    """The weights of a distribution, scaled to mass 1, in the widest dtype."""
    weights = weights.to(widest_dtype(weights.device))
    mass = weights.sum(-1, keepdim=True)
    if not ((weights >= 0).all() & (mass > 0).all() & mass.isfinite().all()):
        raise ValueError(
            "weights must be finite, not negative and not all 0 here, got values from "
            f"{weights.min():.3g} to {weights.max():.3g}. Turn a signed embedding into a sample with herd() first."
        )
    return weights / mass


def selection_step(atoms: Tensor, weights: Tensor, fitness: Observable | None, log_fitness: Observable | None) -> Step:
    before = probabilities(weights)
    if fitness is not None and log_fitness is None:
        values = scalars_at(atoms, fitness, "fitness").to(before.dtype)
        if not (values.isfinite() & (values >= 0)).all():
            raise ValueError(
                f"fitness must be finite and not negative, got values from {values.min():.3g} to {values.max():.3g}. "
                "Pass scores of either sign, or ones whose exponential overflows, as log_fitness=."
            )
        ratio = values / _mean(before, values)
        return Step(before, before * ratio, ratio.masked_fill(ratio == 0, 1).log().masked_fill(ratio == 0, -torch.inf))
    if log_fitness is not None and fitness is None:
        return tilted(before, scalars_at(atoms, log_fitness, "log_fitness"), "log_fitness")
    raise TypeError("Give exactly one of fitness and log_fitness.")


def tilted(before: Tensor, log_fitness: Tensor, name: str) -> Step:
    """``softmax(log before + log_fitness)``, written so that weights of 0 keep their finite gradients."""
    if not (log_fitness < torch.inf).all():
        raise ValueError(f"{name} must not be NaN or +inf, got a largest value of {log_fitness.max()}.")
    largest = torch.finfo(before.dtype).max
    log_fitness = log_fitness.to(before.dtype)
    shifted = log_fitness - (log_fitness + before.log()).detach().amax(-1, keepdim=True).clamp_min(-largest)
    # Only atoms of weight 0, or next to it, can reach the cap.
    fitness = shifted.clamp_max(math.log(largest) - 1).exp()
    mean = _mean(before, fitness)
    return Step(before, before * fitness / mean, shifted - mean.log())


def _mean(before: Tensor, fitness: Tensor) -> Tensor:
    mean = (before * fitness).sum(-1, keepdim=True)
    if not (mean > 0).all():
        raise ValueError("The fitness is 0 on every atom that has weight, so none survives. Try log_fitness=.")
    return mean
