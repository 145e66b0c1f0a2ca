"""The default regressions on real tables as they come, beside scikit-learn's tuned Gaussian process.

The folder holds concrete.txt, energy.txt, yacht.txt and airfoil.tsv, from the UCI Machine Learning Repository, each
with its target in the last column. Each split holds out a fifth of the rows.
"""

import argparse
import json
import math
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from statistics import mean
from typing import TypeVar

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from torch import Tensor

from benchmarks.runner import wait_for_idle_threads
from benchmarks.studies import fashion
from torchkme import nn

TABLES = ("concrete.txt", "energy.txt", "yacht.txt", "airfoil.tsv")
Split = tuple[Tensor, Tensor, Tensor, Tensor]  # x and y to fit, then to test
_Result = TypeVar("_Result")


def split_of(table: np.ndarray, seed: int, in_order: bool) -> Split:
    order = np.random.default_rng(seed).permutation(len(table))
    held, kept = order[: len(table) // 5], order[len(table) // 5 :]
    fit, test = torch.tensor(table[np.sort(kept) if in_order else kept]), torch.tensor(table[held])
    return fit[:, :-1], fit[:, -1], test[:, :-1], test[:, -1]


def timed(call: Callable[[], _Result]) -> tuple[_Result, float]:
    wait_for_idle_threads()
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def error(predictions: Tensor, y: Tensor) -> float:
    return (predictions - y).square().mean().sqrt().item()


def peer(x: Tensor, y: Tensor, x_test: Tensor, y_test: Tensor) -> tuple[float, float]:
    """The error and the seconds, with one bandwidth for each standardised column, all starting from sqrt(d)."""
    x, x_test = (((part - x.mean(0)) / x.std(0)).numpy() for part in (x, x_test))
    signal = kernels.ConstantKernel() * kernels.RBF(np.full(x.shape[1], x.shape[1] ** 0.5))
    model = GaussianProcessRegressor(signal + kernels.WhiteKernel(0.1), normalize_y=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # an idle column's bandwidth reaches its bound
        predictions, seconds = timed(lambda: model.fit(x, y.numpy()).predict(x_test))
    return error(torch.from_numpy(predictions), y_test), seconds


def conformal_width(ridge: nn.KernelRidge, x: Tensor, y: Tensor) -> float:
    """Of constant 90% intervals, from the exact leave-one-out residuals of this ridge regression."""
    system = ridge.fitted.kernel(x).to_dense() + len(x) * ridge.fitted.ridge * torch.eye(len(x))
    inverse = torch.linalg.inv(system)
    inverse -= inverse.sum(0).outer(inverse.sum(0)) / inverse.sum()
    return 2 * (inverse @ y / inverse.diagonal()).abs().kthvalue(math.ceil(0.9 * (len(x) + 1))).values.item()


def ours(x: Tensor, y: Tensor, x_test: Tensor, y_test: Tensor) -> dict[str, float]:
    ridge, process = nn.KernelRidge(), nn.GaussianProcess()
    predictions, ridge_seconds = timed(lambda: ridge.fit(x, y)(x_test))
    means, process_seconds = timed(lambda: process.fit(x, y)(x_test).mean)
    deviations = (process(x_test).variance + process.fitted.noise).sqrt()
    low, high = nn.ConditionalMeanEmbedding().fit(x, y).quantile(x_test, [0.05, 0.95])[..., 0]
    return {
        "Ridge error": error(predictions, y_test),
        "Process error": error(means, y_test),
        "Ridge seconds": ridge_seconds,
        "Process seconds": process_seconds,
        "Process 95% covers": ((y_test - means).abs() <= 1.96 * deviations).double().mean().item(),
        "Conditional 90% covers": ((low <= y_test) & (y_test <= high)).double().mean().item(),
        "Conditional width": (high - low).mean().item(),
        "Conformal width": conformal_width(ridge, x, y),
    }


def tables(folder: Path, splits: int, in_order: bool, saved: Path | None) -> None:
    known = json.loads(saved.read_text()) if saved is not None and saved.exists() else {}
    columns = {}
    for name in TABLES:
        table, rows = np.loadtxt(folder / name, skiprows=int(name.endswith(".tsv"))), []
        for seed in range(splits):
            split, key = split_of(table, seed, in_order), f"{name} {seed}"
            known[key] = known.get(key) or peer(*split)
            if saved is not None:
                saved.write_text(json.dumps(known))
            rows.append({"scikit-learn error": known[key][0], "scikit-learn seconds": known[key][1], **ours(*split)})
        columns[Path(name).stem] = {label: mean(row[label] for row in rows) for label in rows[0]}
    print("| Mean over the splits | " + " | ".join(columns) + " |\n|" + "---|" * (len(columns) + 1))
    for label in rows[0]:
        print(f"| {label} | " + " | ".join(f"{column[label]:.3g}" for column in columns.values()) + " |")


def pixels(folder: Path, splits: int, rows: int) -> None:
    """Ridge regression on the indicators of the ten classes, by default and by the grid around the median."""
    (x, labels), (x_test, truth) = fashion.load(folder, "train"), fashion.load(folder, "t10k")
    y, y_test = (torch.nn.functional.one_hot(part).float() for part in (labels, truth))
    for rule in ("auto", "loo"):
        parts = [slice(seed * rows, (seed + 1) * rows) for seed in range(splits)]
        scores = [nn.KernelRidge(ridge=rule).fit(x[part], y[part])(x_test) for part in parts]
        accuracy = mean((score.argmax(1) == truth).double().mean().item() for score in scores)
        squares = mean(error(score, y_test) for score in scores)
        print(f"Fashion-MNIST, {rows} rows, ridge={rule!r}: error {squares:.4f}, accuracy {accuracy:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=Path, help="the folder of the four tables")
    parser.add_argument("--fashion", type=Path, help="holds Fashion-MNIST's four .gz files")
    parser.add_argument("--splits", type=int, default=5)
    parser.add_argument("--rows", type=int, default=3000, help="of Fashion-MNIST, in each split")
    parser.add_argument("--in-order", action="store_true", help="fits the rows in the order of their file")
    parser.add_argument("--peer-results", type=Path, help="a JSON file that keeps scikit-learn's figures between runs")
    options = parser.parse_args()
    if options.tables is None and options.fashion is None:
        parser.error("give --tables, --fashion or both")
    if options.tables is not None:
        tables(options.tables, options.splits, options.in_order, options.peer_results)
    if options.fashion is not None:
        pixels(options.fashion, options.splits, options.rows)


if __name__ == "__main__":
    main()
