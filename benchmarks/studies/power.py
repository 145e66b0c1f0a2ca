"""Power at level 0.05 beside a single median bandwidth; and beside hyppo's tests, on hyppo's own simulations."""

import argparse
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from hyppo.independence import Hsic
from hyppo.ksample import MMD
from hyppo.tools import SIMULATIONS, indep_sim, rot_ksamp
from sklearn.datasets import load_wine
from torch import Tensor

import torchkme as kme
from benchmarks.studies.problems import LEVEL, mixture, print_header, print_row, series
from torchkme.kernels import Gaussian

PERMUTATIONS = 39  # on hyppo's simulations, where its own tests set the cost
MEDIAN = Gaussian()

Test = Callable[[np.ndarray, np.ndarray], float]
Pair = tuple[Tensor, Tensor]
INDEPENDENCE: dict[str, Test] = {
    "`independence_test`": lambda x, y: kme.independence_test(x, y, permutations=PERMUTATIONS).pvalue,
    "its median": lambda x, y: kme.independence_test(x, y, MEDIAN, MEDIAN, PERMUTATIONS).pvalue,
    "hyppo `Hsic`": lambda x, y: Hsic().test(x, y, reps=PERMUTATIONS, auto=False).pvalue,
}
TWO_SAMPLE: dict[str, Test] = {
    "`two_sample_test`": lambda x, y: kme.two_sample_test(x, y, permutations=PERMUTATIONS).pvalue,
    "its median": lambda x, y: kme.two_sample_test(x, y, MEDIAN, PERMUTATIONS).pvalue,
    "hyppo `MMD`": lambda x, y: MMD().test(x, y, reps=PERMUTATIONS, auto=False).pvalue,
}
DEFAULT_AND_MEDIAN: dict[str, Test] = {
    "Default": lambda x, y: kme.two_sample_test(x, y).pvalue,
    "`Gaussian()`": lambda x, y: kme.two_sample_test(x, y, MEDIAN).pvalue,
}


def powers(tests: dict[str, Test], draws: list) -> list[float]:
    return [float(np.mean([test(x, y) <= LEVEL for x, y in draws])) for test in tests.values()]


def some_rows(table: Tensor, count: int) -> Tensor:
    return table[torch.randperm(len(table))[:count]]


def shifted_column(table: Tensor, column: int, rows: int) -> Pair:
    x, y = some_rows(table, 2 * rows).chunk(2)
    y[:, column] += 3 * table[:, column].std()
    return x, y


def white_wines(folder: Path) -> Tensor:
    cells = np.loadtxt(folder / "wine-quality.tsv", str, skiprows=1)
    return torch.from_numpy(cells[cells[:, -1] == "white", :11].astype(float))


def problems(folder: Path | None) -> Iterator[tuple[str, Callable[[], Pair]]]:
    yield "mixture, 500 a side", lambda: (mixture(500), mixture(500, 0.5))
    for d, shift in [(1, 0.35), (2, 0.28), (10, 0.16), (50, 0.1)]:
        yield (
            f"mean shift of {shift}, d={d}, 100 a side",
            lambda d=d, s=shift: (torch.randn(100, d), torch.randn(100, d) + s),
        )
    yield "mean shift of 1.5, AR(1) at 0.9, 300 a side", lambda: (series(300, 0.9), series(300, 0.9) + 1.5)
    if folder:
        credit = torch.from_numpy(np.loadtxt(folder / "german-credit.tsv", skiprows=1))
        good, bad = [credit[credit[:, -1] == risk, :-1] for risk in (1, 0)]
        yield "good and bad German credit, 75 a side", lambda: (some_rows(good, 75), some_rows(bad, 75))


def worst_column(table: Tensor, rows: int, runs: int) -> np.ndarray:
    draws = [partial(shifted_column, table, column, rows) for column in range(table.shape[1])]
    return np.min([powers(DEFAULT_AND_MEDIAN, [draw() for _ in range(runs)]) for draw in draws], 0)


def detected(table: Tensor, column: int, detector: kme.stream.DriftDetector) -> bool:
    detector.reset()
    return detector.update(shifted_column(table, column, detector.window)[1]).drifted


def on_tables(folder: Path | None, runs: int) -> None:
    print_header("Two samples", *DEFAULT_AND_MEDIAN)
    for name, draw in problems(folder):
        print_row(name, powers(DEFAULT_AND_MEDIAN, [draw() for _ in range(3 * runs)]))
    wines = {"scikit-learn's wine": torch.from_numpy(load_wine().data)}
    for name, table in (wines | ({"white wine": white_wines(folder)} if folder else {})).items():
        print_row(f"3 deviations in the worst column of {name}, 89 a side", worst_column(table, 89, runs // 2))
    if folder:
        reference, later = some_rows(white_wines(folder), 4000).chunk(2)
        detectors = [kme.stream.DriftDetector(reference, kernel) for kernel in (None, MEDIAN)]
        found = [
            [[detected(later, j, detector) for _ in range(runs // 2)] for j in range(11)] for detector in detectors
        ]
        print_row("the same, in one window of `DriftDetector`", np.mean(found, 2).min(1))


def on_hyppo(rows: int, runs: int) -> None:
    warnings.filterwarnings("ignore", "The number of replications is low")
    np.random.seed(0)  # hyppo draws from the global generator
    print_header("Simulation", *INDEPENDENCE, *TWO_SAMPLE)
    table = []
    for name in [name for name in SIMULATIONS if name != "multimodal_independence"]:  # which is a null case
        noise = {} if name == "multiplicative_noise" else {"noise": True}
        paired = [indep_sim(name, rows, 1, **noise) for _ in range(runs)]
        # A call gives a sample and its own rotation, so each side comes from a call of its own.
        rotated = [tuple(rot_ksamp(name, rows, 1)[side] for side in (0, 1)) for _ in range(runs)]
        table.append(powers(INDEPENDENCE, paired) + powers(TWO_SAMPLE, rotated))
        print_row(name, table[-1])
    print_row("Mean", np.mean(table, 0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--rows", type=int, default=50, help="of hyppo's simulations")
    parser.add_argument("--tables", type=Path, help="a folder that holds wine-quality.tsv and german-credit.tsv")
    options = parser.parse_args()
    torch.manual_seed(0)
    on_tables(options.tables, options.runs)
    on_hyppo(options.rows, options.runs)


if __name__ == "__main__":
    main()
