"""Whether the CPU backend picks the faster way: the time of its choice over that of the sweep or a route, forced.

``python -m benchmarks.studies.routes`` prints the worst cases, and ``--all`` every one.
"""

import argparse
import itertools
import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from unittest.mock import patch

import torch

import torchkme as kme
from benchmarks import dense
from torchkme._backends.routes import costs
from torchkme.kernels import Energy, Gaussian, InverseMultiquadric, Laplace

ROWS = (100, 300, 1000, 3000, 10_000, 30_000, 100_000, 10**6)
TAILS = {"normal": lambda x: x, "Student's t(3)": lambda x: x / torch.randn(len(x), 3).square().mean(1, True).sqrt()}
SLOWEST_SWEEP = 0.4  # in seconds; beyond it, a sweep's time is scaled up from that of fewer rows


def seconds(call: Callable[[], object], way: AbstractContextManager[object]) -> float:
    with way:
        times: list[float] = []
        while len(times) < 2 or (sum(times) < 0.03 and len(times) < 50):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
    return min(times)


def problems() -> Iterator[tuple[str, int, str, kme.kernels.Kernel, torch.dtype]]:
    for d, tails, share in itertools.product((1, 2, 3, 4), TAILS, (1, 0.1)):
        yield f"Gaussian({share} medians)", d, tails, Gaussian(share * d**0.5), torch.float32
    for d in (1, 2, 3):
        yield "four bandwidths", d, "normal", Gaussian(d**0.5, scales=(0.125, 0.25, 0.5, 1)), torch.float32
        yield "InverseMultiquadric", d, "normal", InverseMultiquadric(d**0.5), torch.float32
        yield "Gaussian, float64", d, "normal", Gaussian(d**0.5), torch.float64
    yield "Energy", 1, "Student's t(3)", Energy(), torch.float32
    yield "Laplace", 1, "normal", Laplace(1.0), torch.float32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true")
    options, rows = parser.parse_args(), []
    torch.manual_seed(0)
    for name, d, tails, kernel, dtype in problems():
        sweep = per_pair = 0.0
        for n in ROWS:
            x, y = [(TAILS[tails](torch.randn(n, d)) + shift).to(dtype) for shift in (0, 0.5)]
            call, expected = dense.step(kme.mmd2, x, y, kernel), per_pair * n**2
            sweep = (
                expected if expected > SLOWEST_SWEEP else seconds(call, patch.object(costs, "FEWEST_PAIRS", math.inf))
            )
            per_pair = sweep / n**2
            # A route that is expected to take over three times the sweep's time is no candidate.
            forced = patch.multiple(costs, FEWEST_PAIRS=1, sweep=lambda *_, budget=sweep: max(1e9 * budget, 3e6))
            if expected > SLOWEST_SWEEP:
                with patch.object(kme._backends.get_backend("cpu", x.device).router, "sweep", _no_large_sweep()):
                    route, chosen = [_unless_swept(call, way, sweep) for way in (forced, nullcontext())]
            else:
                route, chosen = seconds(call, forced), seconds(call, nullcontext())
            rows.append((chosen / min(sweep, route), f"{name} | {d} | {tails} | {n}", sweep, route, chosen))
            if min(sweep, route) > SLOWEST_SWEEP / 4:
                break
    print("| Kernel | d | Tails | n | Sweep, ms | Route, ms | Chosen, ms | Over the best |\n" + "|---" * 8 + "|")
    for ratio, case, *times in rows if options.all else sorted(rows, reverse=True)[:10]:
        print(f"| {case} | " + " | ".join(f"{1e3 * part:.3g}" for part in times) + f" | {ratio:.2f} |")
    print(f"\n{sum(row[0] > 1.2 for row in rows)} of {len(rows)} choices are more than 20% slower than the best.")


class _Swept(Exception):
    """The call chose a sweep of all pairs, whose time is known."""


def _no_large_sweep() -> Callable[..., object]:
    sweep = kme._backends.get_backend("cpu", torch.device("cpu")).router.sweep

    def guarded(name: str, plan: kme._backends.Plan, *arguments: object) -> object:
        if len(plan.terms) > 1:  # outliers go one term at a time
            raise _Swept
        return sweep(name, plan, *arguments)

    return guarded


def _unless_swept(call: Callable[[], object], way: AbstractContextManager[object], sweep: float) -> float:
    try:
        return seconds(call, way)
    except _Swept:
        return sweep


if __name__ == "__main__":
    main()
