"""The Bayes rule and the filter with no settings, against the exact posteriors of normal models.

python -m benchmarks.studies.posteriors
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.studies.problems import print_header, print_row
from torchkme import Embedding
from torchkme.nn import KernelBayesFilter, KernelBayesRule

NOISES = (1.0, 0.3, 0.1, 0.03, 0.01)  # of an observation, in deviations of the prior
QUERIES, DRAWS, LEVEL = 200, 400, 0.9


class Outcome(NamedTuple):
    """For each query and column."""

    variance_ratios: Tensor
    errors: Tensor  # of the mean, in exact deviations
    covered: Tensor  # whether the central interval of the draws holds the true value

    @classmethod
    def of(cls, posteriors: Embedding, means: Tensor, variances: Tensor | float, truths: Tensor) -> "Outcome":
        weights, atoms = posteriors.weights.double(), posteriors.atoms.double()
        found = weights @ atoms
        spreads = (weights[..., None] * (atoms - found[:, None]).square()).sum(1)
        low, high = posteriors.sample(DRAWS).quantile(torch.tensor([1 - LEVEL, 1 + LEVEL]) / 2, 1)
        return cls(spreads / variances, (found - means) / variances**0.5, (low <= truths) & (truths <= high))


def conjugate(n: int, noise: float, columns: int = 1, prior: float = 1.0) -> Outcome:
    """Simulations from N(0, 1). Another ``prior`` has that deviation, around 0.5, and is given as a sample."""
    theta, centre, noise = torch.randn(n, columns), 0.0 if prior == 1 else 0.5, noise * prior
    rule = KernelBayesRule().fit(theta, theta + noise * torch.randn_like(theta))
    truths = centre + prior * torch.randn(QUERIES, columns)
    observed, variance = truths + noise * torch.randn_like(truths), 1 / (prior**-2 + noise**-2)
    posteriors = rule(observed, None if prior == 1 else centre + prior * torch.randn(n, columns))
    return Outcome.of(posteriors, variance * (centre / prior**2 + observed / noise**2), variance, truths)


def filtering(n: int, noise: float, decay: float = 0.9) -> Outcome:
    """Against the Kalman filter, for a state of variance 1 that keeps ``decay`` of itself in each step."""
    states = torch.randn(n + QUERIES, 1)
    for step in range(1, len(states)):
        states[step] = decay * states[step - 1] + (1 - decay**2) ** 0.5 * states[step]
    observations, observed = (states + noise * torch.randn_like(states)).split([n, QUERIES])
    mean, variance, exact = 0.0, 1.0, []
    for value in observed[:, 0].tolist():
        gain = variance / (variance + noise**2)
        mean, variance = mean + gain * (value - mean), (1 - gain) * variance
        exact.append((mean, variance))
        mean, variance = decay * mean, decay**2 * variance + 1 - decay**2
    beliefs = KernelBayesFilter().fit(states[:n], observations)(observed)
    return Outcome.of(beliefs, *torch.tensor(exact).split(1, 1), states[n:])


PROBLEMS: dict[str, Callable[[int, float], Outcome]] = {
    "One parameter": conjugate,
    "Three parameters": partial(conjugate, columns=3),
    "A prior of a quarter the width": partial(conjugate, prior=0.25),
    "The filter": filtering,
}


def summary(outcomes: list[Outcome]) -> list[float]:
    ratios, errors, covered = [torch.cat(parts).double() for parts in zip(*outcomes, strict=True)]
    within = ((ratios > 1 / 1.5) & (ratios < 1.5)).double().mean()
    return [float(value) for value in (ratios.median(), within, errors.abs().median(), covered.mean())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--rows", type=int, default=2000)
    options = parser.parse_args()
    torch.manual_seed(0)
    print_header("Problem, noise", "Median variance ratio", "Share within 1.5", "Median error", "Coverage of 90%")
    for name, problem in PROBLEMS.items():
        for noise in NOISES:
            print_row(f"{name}, {noise:g}", summary([problem(options.rows, noise) for _ in range(options.runs)]))


if __name__ == "__main__":
    main()
