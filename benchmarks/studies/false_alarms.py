"""The drift detector's rate of false alarms on fresh rows, over the rate that was asked for."""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.studies.problems import print_header, print_row, series
from torchkme.stream import DriftDetector

DATA: dict[str, Callable[[int], Tensor]] = {
    "normal, d=1": lambda n: torch.randn(n),
    "normal, d=16": lambda n: torch.randn(n, 16),
    "log-normal, d=3": lambda n: torch.randn(n, 3).exp(),
    "tied, d=3": lambda n: torch.randint(3, (n, 3)),
    "AR(1) at 0.5": lambda n: series(n, 0.5),
    "AR(1) at 0.9": lambda n: series(n, 0.9),
    "AR(1) at 0.9, d=8": lambda n: series(n, 0.9, 8),
}
# data, reference rows, window, mean time
SETTINGS = [
    *[(name, 5000, 50, 1000) for name in DATA],
    ("normal, d=1", 2000, 20, 10_000),
    ("normal, d=16", 500, 50, 1000),
    ("AR(1) at 0.9", 20_000, 50, 1000),
    ("AR(1) at 0.9", 2000, 50, 10_000),
    ("AR(1) at 0.9", 300, 20, 500),
]


def measured_ratio(name: str, rows: int, window: int, mean_time: int, alarms: int, seed: int) -> float:
    """On a stream in which so many alarms are expected."""
    detector = DriftDetector(DATA[name](rows), window=window, mean_time=mean_time, seed=seed)
    return len(detector.update(DATA[name](alarms * mean_time)).alarms) / alarms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--references", type=int, default=5, help="for independent rows; a series gets 8 times more")
    references = parser.parse_args().references
    torch.manual_seed(0)
    print_header("Data", "Reference rows", "`window`", "`mean_time`", "Measured / asked", "Lower quartile", "Upper")
    for name, *sizes in SETTINGS:
        count, alarms = (8 * references, 40) if name.startswith("AR") else (references, 150)
        ratios = torch.tensor([measured_ratio(name, *sizes, alarms, seed) for seed in range(count)])
        cells = " | ".join([name, *[f"{size:,}" for size in sizes]])
        print_row(cells, [ratios.mean(), ratios.quantile(0.25), ratios.quantile(0.75)])


if __name__ == "__main__":
    main()
