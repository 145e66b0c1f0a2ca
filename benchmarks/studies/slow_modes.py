"""The slow timescales that ``Koopman()`` finds with no settings, as multiples of the true ones.

python -m benchmarks.studies.slow_modes
"""

import argparse
import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from scipy.signal import lfilter
from torch import Tensor

from benchmarks.studies.problems import print_header, print_row
from torchkme.nn import Koopman

System = tuple[Tensor, Tensor]  # a trajectory, and its true slowest timescales in rows

PRINZ_STEP, PRINZ_STEPS_PER_ROW = 1e-3, 5


def prinz_force(x: Tensor | float, exp: Callable = math.exp) -> Tensor | float:
    """Minus the slope of the four-well potential of Prinz and others (2011)."""
    barriers = 512 * x * exp(-80 * x**2) + 128 * (x - 0.5) * exp(-80 * (x - 0.5) ** 2)
    return barriers + 160 * (x + 0.5) * exp(-40 * (x + 0.5) ** 2) - 32 * x**7


def prinz(steps: int) -> System:
    """Euler steps of overdamped Langevin dynamics. The truth is that of the same chain, on a fine grid."""
    x, rows, step = 0.25, [], PRINZ_STEP
    for kick in ((2 * step) ** 0.5 * torch.randn(steps * PRINZ_STEPS_PER_ROW, dtype=torch.float64)).tolist():
        rows.append(x := x + step * prinz_force(x) + kick)
    grid = torch.linspace(-1.3, 1.3, 260, dtype=torch.float64)
    chain = (-(grid - (grid + step * prinz_force(grid, torch.exp))[:, None]).square() / (4 * step)).softmax(1)
    rates = -PRINZ_STEPS_PER_ROW * torch.linalg.eigvals(chain).abs().topk(3).values[1:].log()
    return torch.tensor(rows[::PRINZ_STEPS_PER_ROW])[:, None], 1 / rates


def ornstein_uhlenbeck(steps: int, timescale: float = 100.0) -> System:
    decay, kicks = math.exp(-1 / timescale), torch.randn(steps, dtype=torch.float64).numpy()
    states, _ = lfilter([(1 - decay**2) ** 0.5], [1, -decay], kicks, zi=[float(torch.randn(()))])
    return torch.from_numpy(states).float()[:, None], torch.tensor([timescale, timescale / 2])


def among_fast_columns(system: Callable[[int], System], steps: int) -> System:
    """In thousandths, beside four columns that forget within a few rows, in units up to 1,000."""
    states, timescales = system(steps)
    fast = [unit * ornstein_uhlenbeck(steps, 2.0)[0] for unit in (1, 10, 100, 1000)]
    return torch.cat([states / 1000 + 0.1, *fast], 1), timescales


SYSTEMS: dict[str, Callable[[int], System]] = {
    "Prinz potential": prinz,
    "Ornstein-Uhlenbeck": ornstein_uhlenbeck,
    "Prinz among fast columns": partial(among_fast_columns, prinz),
}


def ratios(model: Koopman, system: System) -> Tensor:
    states, timescales = system
    return model.fit(states).timescales(3)[1:] / timescales


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--steps", type=int, default=100_000)
    options = parser.parse_args()
    torch.manual_seed(0)
    columns = [f"{mode}: {name}" for mode in ("Slowest", "Second") for name in ("least", "median", "most")]
    print_header("System", *columns)
    for name, simulate in SYSTEMS.items():
        found = torch.stack([ratios(Koopman(), simulate(options.steps)) for _ in range(options.runs)])
        print_row(name, np.quantile(found, [0, 0.5, 1], axis=0).T.flatten().tolist(), 2)


if __name__ == "__main__":
    main()
