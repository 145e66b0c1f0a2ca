"""Power at level 0.05 beside hyppo's permutation tests, on the same draws of hyppo's own simulations."""

import argparse
import warnings
from collections.abc import Callable, Iterable

import numpy as np
import torch
from hyppo.independence import Hsic
from hyppo.ksample import MMD
from hyppo.tools import SIMULATIONS, indep_sim, rot_ksamp

import torchkme as kme
from torchkme.kernels import Gaussian

LEVEL, PERMUTATIONS = 0.05, 39
ADAPTIVE = Gaussian(scales=(0.125, 0.25, 0.5, 1, 2))

Test = Callable[[np.ndarray, np.ndarray], float]
INDEPENDENCE: dict[str, Test] = {
    "`independence_test`": lambda x, y: kme.independence_test(x, y, permutations=PERMUTATIONS).pvalue,
    "hyppo `Hsic`": lambda x, y: Hsic().test(x, y, reps=PERMUTATIONS, auto=False).pvalue,
}
TWO_SAMPLE: dict[str, Test] = {
    "`two_sample_test`": lambda x, y: kme.two_sample_test(x, y, permutations=PERMUTATIONS).pvalue,
    "five scales": lambda x, y: kme.two_sample_test(x, y, ADAPTIVE, PERMUTATIONS).pvalue,
    "hyppo `MMD`": lambda x, y: MMD().test(x, y, reps=PERMUTATIONS, auto=False).pvalue,
}


def powers(tests: dict[str, Test], draws: list[tuple[np.ndarray, np.ndarray]]) -> list[float]:
    return [float(np.mean([test(x, y) <= LEVEL for x, y in draws])) for test in tests.values()]


def print_row(name: str, values: Iterable[float]) -> None:
    print(f"| {name} | " + " | ".join(f"{value:.2f}" for value in values) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--rows", type=int, default=50)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "The number of replications is low")
    torch.manual_seed(0)
    np.random.seed(0)  # hyppo draws from the global generator
    columns = ["Simulation", *INDEPENDENCE, *TWO_SAMPLE]
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    table = []
    for name in [name for name in SIMULATIONS if name != "multimodal_independence"]:  # which is a null case
        noise = {} if name == "multiplicative_noise" else {"noise": True}
        paired = [indep_sim(name, options.rows, 1, **noise) for _ in range(options.runs)]
        # A call gives a sample and its own rotation, so each side comes from a call of its own.
        rotated = [tuple(rot_ksamp(name, options.rows, 1)[side] for side in (0, 1)) for _ in range(options.runs)]
        table.append(powers(INDEPENDENCE, paired) + powers(TWO_SAMPLE, rotated))
        print_row(name, table[-1])
    print_row("Mean", np.mean(table, 0))


if __name__ == "__main__":
    main()
