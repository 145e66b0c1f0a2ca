"""How often each test rejects a true null hypothesis at level 0.05."""

import argparse
import math

import torch

import torchkme as kme
from torchkme.kernels import Delta, Gaussian

LEVEL, PERMUTATIONS = 0.05, 99
ADAPTIVE = Gaussian(scales=(0.25, 0.5, 1, 2, 4))


def normal(n: int, d: int = 3) -> torch.Tensor:
    return torch.randn(n, d)


def tied(n: int, d: int = 2) -> torch.Tensor:
    return torch.randint(3, (n, d))


def same(x: torch.Tensor, y: torch.Tensor, **options: object) -> float:
    return kme.two_sample_test(x, y, permutations=PERMUTATIONS, **options).pvalue


def apart(x: torch.Tensor, y: torch.Tensor, **options: object) -> float:
    return kme.independence_test(x, y, permutations=PERMUTATIONS, **options).pvalue


SETTINGS = {
    "`two_sample_test` | normal, 100 and 100": lambda: same(normal(100), normal(100)),
    "`two_sample_test` | normal, 30 and 500": lambda: same(normal(30), normal(500)),
    "`two_sample_test` | tied, 40 and 150": lambda: same(tied(40), tied(150)),
    "`two_sample_test`, five scales | normal, 50 and 120": lambda: same(normal(50), normal(120), kernel=ADAPTIVE),
    "`two_sample_test`, five scales | tied, 40 and 150": lambda: same(tied(40), tied(150), kernel=ADAPTIVE),
    "`two_sample_test`, 64 features | normal, 700 and 2,000": lambda: same(normal(700), normal(2000), features=64),
    "`two_sample_test`, 64 features | tied, 300 and 1,000": lambda: same(tied(300), tied(1000), features=64),
    "`independence_test` | normal, 100": lambda: apart(normal(100), normal(100)),
    "`independence_test` | normal scalars, 500": lambda: apart(normal(500, 1), normal(500, 1)),
    "`independence_test` | tied against labels, 100": lambda: apart(tied(100), tied(100, 1), kernel_y=Delta()),
    "`independence_test`, 32 features | normal, 1,001": lambda: apart(normal(1001), normal(1001), features=32),
    "`independence_test`, 32 features | tied, 500": lambda: apart(tied(500), tied(500), features=32),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    runs = parser.parse_args().runs
    torch.manual_seed(0)
    print(f"{runs} runs each; binomial standard error {math.sqrt(LEVEL * (1 - LEVEL) / runs):.4f}\n")
    print("| Test | Data and rows | Rejected |\n|---|---|---|")
    for name, pvalue in SETTINGS.items():
        print(f"| {name} | {sum(pvalue() <= LEVEL for _ in range(runs)) / runs:.3f} |", flush=True)


if __name__ == "__main__":
    main()
