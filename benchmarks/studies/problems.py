"""The simulated data of the studies of tests, and the table that they print."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from scipy.signal import lfilter
from torch import Tensor

LEVEL = 0.05


def series(n: int, correlation: float, d: int = 1) -> Tensor:
    """Independent, stationary AR(1) columns with unit variance."""
    shocks = torch.randn(n, d).numpy()
    shocks[1:] *= np.sqrt(1 - correlation**2)
    return torch.from_numpy(lfilter([1], [1, -correlation], shocks, axis=0)).float()


def metropolis(n: int, d: int, step: float, mean: float = 0.0) -> Tensor:
    """A random-walk Metropolis chain for a unit normal, started in equilibrium."""
    moves, chances = step * torch.randn(n, d).numpy(), torch.rand(n).log().numpy()
    chain = torch.randn(n, d).numpy()
    for row in range(1, n):
        here, there = chain[row - 1], chain[row - 1] + moves[row]
        chain[row] = there if chances[row] < (here @ here - there @ there) / 2 else here
    return torch.from_numpy(chain) + mean


def mixture(n: int, deviation: float = 1.0) -> Tensor:
    """MMD-FUSE's four Gaussians at (+-20, +-20); one of them has the given deviation."""
    corners = torch.randint(2, (n, 2))
    return 40.0 * corners - 20 + torch.randn(n, 2) * torch.where(corners.all(1, keepdim=True), deviation, 1.0)


def rejected(pvalue: Callable[[], float], runs: int) -> tuple[float, float]:
    """The share of rejections among the runs that give a p-value, and the share of runs refused as too dependent."""
    pvalues = []
    for _ in range(runs):
        try:
            pvalues.append(pvalue())
        except ValueError as error:
            if "too long" not in str(error):
                raise
    return sum(p <= LEVEL for p in pvalues) / max(1, len(pvalues)), 1 - len(pvalues) / runs


def print_header(*columns: str) -> None:
    print("\n| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")


def print_row(name: str, values: Iterable[float], digits: int = 2) -> None:
    print(f"| {name} | " + " | ".join(f"{value:.{digits}f}" for value in values) + " |", flush=True)
