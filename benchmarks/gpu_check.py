"""``python -m benchmarks.gpu_check``: the tests that use a GPU, then the GPU targets, in under eight minutes.

It is also the pytest plugin that picks each worker's share of those tests.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Generator, Sequence
from typing import Any

import pytest
import torch

SECONDS = 470
TEST_SECONDS = 200  # most of it goes into compiling the several hundred kernels that the tests reach
MOST_WORKERS = 16
BYTES_PER_WORKER = 3 * 2**30
# The suite, and the rows of it that are GPU targets.
TABLES = [("gpu", ""), ("operators", "Ridge fit n=1000000 d=8"), ("large", r"StreamingMMD 10\^8")]
_MISSING_PEER = re.compile(r"No module named '(dcor|geomloss|hyppo|kooplearn|matplotlib|pykeops|scipy|sklearn)")


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--share", type=int, nargs=2, help="this worker's number, and how many there are")


def pytest_collection_modifyitems(config: Any, items: list[Any]) -> None:
    worker, workers = config.getoption("--share")
    chosen = [item for item in items if _uses_the_gpu(item)]
    # Neighbours share kernels, so they go to one worker. The first alone runs the tests that need most of the memory.
    items[:] = [
        item
        for position, item in enumerate(chosen)
        if worker == (0 if "two_to_the_31" in item.name else position // 4 % workers)
    ]


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: Any) -> Generator[None, Any, Any]:
    return _skipped_if_a_peer_is_missing((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: Any) -> Generator[None, Any, Any]:
    return _skipped_if_a_peer_is_missing((yield))


def _skipped_if_a_peer_is_missing(report: Any) -> Any:
    """Some tests compare with other libraries, which this machine need not have."""
    missing = report.failed and _MISSING_PEER.search(str(report.longrepr))
    if missing:
        report.outcome, report.longrepr = "skipped", (report.nodeid, 0, missing[0])
    return report


def _uses_the_gpu(item: Any) -> bool:
    if "backend" in item.fixturenames:
        return not item.callspec.params["backend"].startswith("cpu")
    return "device" in item.fixturenames


def run_together(commands: Sequence[Sequence[str]], deadline: float, **environment: str) -> bool:
    """Whether all succeed by the deadline. Their output goes straight to the terminal."""
    processes = [
        subprocess.Popen([sys.executable, "-m", *command], env=os.environ | environment, start_new_session=True)
        for command in commands
    ]
    try:
        codes = [process.wait(max(0, deadline - time.monotonic())) for process in processes]
    except subprocess.TimeoutExpired:
        print(
            "\nOut of time: the rest of this part did not run. Compiled kernels are cached, so try again.", flush=True
        )
        return False
    finally:
        for process in processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # with the compilers that it started
    return not any(codes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--patience", type=float, default=1.0, help="multiplies the time limits, for slower machines")
    patience, start = parser.parse_args().patience, time.monotonic()
    if not torch.cuda.is_available():
        raise SystemExit("This check needs a CUDA GPU, and torch sees none. `make test` runs the checks without one.")
    run_together([["torchkme"]], start + patience * TEST_SECONDS)

    memory = torch.cuda.get_device_properties(0).total_memory
    workers = max(1, min(MOST_WORKERS, len(os.sched_getaffinity(0)), memory // BYTES_PER_WORKER))
    tests = ["pytest", "tests", "-q", "-rfEs", "--tb=short", "-p", "benchmarks.gpu_check", "-p", "no:cacheprovider"]
    commands = [[*tests, "--share", str(worker), str(workers)] for worker in range(workers)]
    passed = {"tests": run_together(commands, start + patience * TEST_SECONDS, OMP_NUM_THREADS="1")}
    for suite, rows in TABLES:
        command = ["benchmarks", suite, "--only", rows, "--seconds", "0.5"]
        passed[f"{suite} table"] = run_together([command], start + patience * SECONDS)

    print(*[f"{part}: {'done' if ok else 'FAILED OR UNFINISHED'}" for part, ok in passed.items()], sep="\n")
    print(f"{time.monotonic() - start:.0f} s in all")
    raise SystemExit(not all(passed.values()))


if __name__ == "__main__":
    main()
