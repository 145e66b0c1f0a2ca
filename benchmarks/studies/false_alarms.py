"""The drift detector's mean time between false alarms on fresh rows, over the time that was asked for."""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor

from torchkme.stream import DriftDetector

ALARMS = 400  # expected for each reference

DATA: dict[str, Callable[[int], Tensor]] = {
    "normal, d=1": lambda n: torch.randn(n),
    "normal, d=16": lambda n: torch.randn(n, 16),
    "log-normal, d=3": lambda n: torch.randn(n, 3).exp(),
    "tied, d=3": lambda n: torch.randint(3, (n, 3)),
}
# data, reference rows, window, mean time
SETTINGS = [
    *[(name, 5000, 50, 1000) for name in DATA],
    ("normal, d=1", 2000, 20, 10_000),
    ("normal, d=1", 500, 50, 1000),
    ("normal, d=16", 500, 50, 1000),
]


def measured_ratio(draw: Callable[[int], Tensor], rows: int, window: int, mean_time: int, seed: int) -> float:
    detector = DriftDetector(draw(rows), window=window, mean_time=mean_time, seed=seed)
    return ALARMS / sum(len(detector.update(draw(ALARMS * mean_time // 10)).alarms) for _ in range(10))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--references", type=int, default=8)
    references = parser.parse_args().references
    torch.manual_seed(0)
    print("| Data | Reference rows | `window` | `mean_time` | Measured / asked | Range over references |")
    print("|---" * 6 + "|")
    for name, *sizes in SETTINGS:
        ratios = torch.tensor([measured_ratio(DATA[name], *sizes, seed) for seed in range(references)])
        cells = [name, *[f"{size:,}" for size in sizes], f"{ratios.mean():.2f}"]
        print("| " + " | ".join(cells) + f" | {ratios.min():.2f} to {ratios.max():.2f} |", flush=True)


if __name__ == "__main__":
    main()
