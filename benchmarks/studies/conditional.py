"""Level and power of the conditional independence test beside causal-learn's KCI, on the same draws."""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import combinations
from pathlib import Path

import numpy as np
import torch
from causallearn.utils.KCI.KCI import KCI_CInd
from torch import Tensor

import torchkme as kme
from benchmarks.studies.problems import LEVEL, print_header, print_row

Triple = tuple[Tensor, Tensor, Tensor]
# Pairs of proteins that are dependent in the table of Sachs and others (2005).
SACHS_EDGES = ["raf mek", "plc pip3", "pip2 pip3", "erk akt", "erk pka", "akt pka", "pkc p38", "pkc jnk"]


def ours(x: Tensor, y: Tensor, z: Tensor) -> float:
    return kme.conditional_independence_test(x, y, z, permutations=199).pvalue


def kci(*variables: Tensor) -> float:
    return KCI_CInd().compute_pvalue(*[v.double().reshape(len(v), -1).numpy() for v in variables])[0]


def noises(n: int, link: float) -> tuple[Tensor, Tensor]:
    first = torch.randn(n)
    return first, link * first + (1 - link**2) ** 0.5 * torch.randn(n)


def linear(n: int, link: float) -> Triple:
    z, (a, b) = torch.randn(n, 1), noises(n, link)
    return z[:, 0] + a, z[:, 0] + b, z


def curved(n: int, link: float, d: int = 2) -> Triple:
    z, (a, b) = torch.randn(n, d), noises(n, link)
    return (2 * z[:, 0]).sin() + z[:, 1] + 0.5 * a, z[:, 0] * z[:, 1] + z[:, 1].tanh() + 0.5 * b, z


def warped(n: int, link: float) -> Triple:
    z, (a, b) = torch.randn(n, 3), noises(n, link)
    return (z.mean(1) + 0.5 * a).exp(), (z.mean(1) + 0.5 * b) ** 3, z


def spreading(n: int, link: float) -> Triple:
    z, (a, b) = torch.randn(n, 1), noises(n, link)
    return z[:, 0] * a, z[:, 0] * b, z


def turning(n: int, link: float) -> Triple:
    z, (a, b) = torch.randn(n, 1), noises(n, link)
    return z[:, 0] + a, z[:, 0] + z[:, 0].sign() * b, z


SIMULATIONS: dict[str, Callable[[int, float], Triple]] = {
    "linear, z in 1-D": linear,
    "curved, z in 2-D": curved,
    "curved, z in 5-D": partial(curved, d=5),
    "skewed, z in 3-D": warped,
    "noise that grows with z": spreading,
    "a link whose sign follows z": turning,
}


def shares(draws: list[Triple], peer_runs: int) -> list[float]:
    tests = [(ours, draws), (kci, draws[:peer_runs])]
    return [float(np.mean([test(*draw) <= LEVEL for draw in own])) for test, own in tests]


def sachs(folder: Path, rows: int, runs: int, peer_runs: int) -> list[float]:
    """Nulls add real, shuffled noise to functions of two real columns; links are tested given two other columns."""
    table = np.genfromtxt(folder / "sachs.tsv", names=True)
    names, values = list(table.dtype.names), torch.tensor(table.tolist())
    pairs, nulls, links = list(combinations(range(len(names)), 2)), [], []
    for run in range(runs):
        z, a, b = [values[torch.randperm(len(values))[:rows]] for _ in range(3)]
        parents, (i, j) = z[:, pairs[int(torch.randint(len(pairs), ()))]], torch.randint(len(names), (2,))
        nulls.append((a[:, i] * parents.prod(1).sqrt(), b[:, j] * parents[:, 0], parents))
        edge = [names.index(name) for name in SACHS_EDGES[run % len(SACHS_EDGES)].split()]
        others = [column for column in torch.randperm(len(names)).tolist() if column not in edge][:2]
        links.append((z[:, edge[0]], z[:, edge[1]], z[:, others]))
    return shares(nulls, peer_runs) + shares(links, peer_runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=300)
    parser.add_argument("--peer-runs", type=int, default=100)
    parser.add_argument("--rows", type=int, default=400)
    parser.add_argument("--tables", type=Path, help="a folder that holds sachs.tsv")
    options = parser.parse_args()
    torch.manual_seed(0)
    np.random.seed(0)  # causal-learn draws from the global generator
    print_header("Data", "Level", "KCI's", "Power", "KCI's")
    for name, draw in SIMULATIONS.items():
        nulls = [draw(options.rows, 0.0) for _ in range(options.runs)]
        links = [draw(options.rows, 0.25) for _ in range(options.peer_runs)]
        print_row(name, shares(nulls, options.peer_runs) + shares(links, options.peer_runs), 3)
    if options.tables:
        print_row("Sachs", sachs(options.tables, options.rows, options.runs, options.peer_runs), 3)


if __name__ == "__main__":
    main()
