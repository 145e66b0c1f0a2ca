"""How often each test rejects a true null hypothesis at level 0.05."""

import argparse
from collections.abc import Callable
from functools import partial

import torch

import torchkme as kme
from benchmarks.studies.problems import metropolis, print_header, print_row, rejected, series
from torchkme.kernels import Delta, Gaussian

PERMUTATIONS = 99


def normal(n: int, d: int = 3) -> torch.Tensor:
    return torch.randn(n, d)


def tied(n: int, d: int = 2) -> torch.Tensor:
    return torch.randint(3, (n, d))


def same(x: torch.Tensor, y: torch.Tensor, **options: object) -> float:
    return kme.two_sample_test(x, y, permutations=PERMUTATIONS, **options).pvalue


def apart(x: torch.Tensor, y: torch.Tensor, **options: object) -> float:
    return kme.independence_test(x, y, permutations=PERMUTATIONS, **options).pvalue


def fits(x: torch.Tensor) -> float:
    return kme.goodness_of_fit_test(x, -x, permutations=PERMUTATIONS).pvalue


def mixed(n: int) -> torch.Tensor:
    return normal(n).exp() * torch.tensor([1e-3, 1, 1e3])


def sorted_rows(n: int) -> torch.Tensor:
    rows = normal(n) + 2 * normal(n, 1)
    return rows[rows[:, 0].argsort()]


INDEPENDENT_ROWS = {
    "`two_sample_test` | normal, 100 and 100": lambda: same(normal(100), normal(100)),
    "`two_sample_test` | mixed units, 30 and 300": lambda: same(mixed(30), mixed(300)),
    "`two_sample_test` | tied, 40 and 150": lambda: same(tied(40), tied(150)),
    "`two_sample_test` | sorted, 301 and 350": lambda: same(sorted_rows(301), sorted_rows(350)),
    "`two_sample_test`, one kernel | normal, 50 and 120": lambda: same(normal(50), normal(120), kernel=Gaussian()),
    "`two_sample_test`, 64 features | normal, 300 and 700": lambda: same(normal(300), normal(700), features=64),
    "`independence_test` | normal, 100": lambda: apart(normal(100), normal(100)),
    "`independence_test` | mixed units, 40": lambda: apart(mixed(40), mixed(40)),
    "`independence_test` | tied against labels, 100": lambda: apart(tied(100), tied(100, 1), kernel_y=Delta()),
    "`independence_test`, 32 features | normal, 301": lambda: apart(normal(301, 8), normal(301, 8), features=32),
    "`goodness_of_fit_test` | normal, 200": lambda: fits(normal(200)),
}
Draw = Callable[[], torch.Tensor]
ON_SERIES: dict[str, Callable[[Draw], float]] = {
    "`two_sample_test`": lambda draw: same(draw(), draw()),
    "`independence_test`": lambda draw: apart(draw(), draw()),
    "`goodness_of_fit_test`": lambda draw: fits(draw()),
}
SERIES: dict[str, Draw] = {
    **{f"AR(1) at {correlation}": partial(series, 300, correlation) for correlation in (0.2, 0.5, 0.8, 0.9)},
    "AR(1) at 0.9, d=10": partial(series, 300, 0.9, 10),
    "Metropolis chain, d=2": partial(metropolis, 300, 2, 1.5),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    runs = parser.parse_args().runs
    torch.manual_seed(0)
    print_header("Test", "Data and rows", "Rejected")
    for name, pvalue in INDEPENDENT_ROWS.items():
        print_row(name, rejected(pvalue, runs)[:1], 3)
    print_header("300 rows of", *ON_SERIES, "Most refused")
    for name, draw in SERIES.items():
        levels, refusals = zip(*[rejected(partial(test, draw), runs) for test in ON_SERIES.values()], strict=True)
        print_row(name, [*levels, max(refusals)], 3)
    print_header("Refused", *ON_SERIES)
    for n in (100, 300, 1000):
        walks = [partial(test, lambda n=n: normal(n, 1).cumsum(0)) for test in ON_SERIES.values()]
        print_row(f"random walks of {n} rows", [rejected(walk, runs // 5)[1] for walk in walks])


if __name__ == "__main__":
    main()
