"""Times torchkme beside its peers: interleaved, after warm-up, and only once their values agree."""

import ctypes
import gc
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

OURS = "torchkme"
SAMPLE_SECONDS = 0.03  # quick calls are repeated for this long in each sample
WARM_SECONDS = 0.2  # calls up to this long get an untimed run before each sample, which wakes their threads
FEWEST_ROUNDS, MOST_ROUNDS = 2, 15
HOPELESS = 3  # a peer this many times slower than the fastest peer is not timed again

Result = Tensor | Sequence[Tensor]
Contenders = Mapping[str, Callable[[], Result]]


@dataclass
class Case:
    """``build()`` makes the inputs and returns the calls to time, by name: ours first, then the peers."""

    name: str
    build: Callable[[], Contenders]
    target: float | None = None  # the ratio that we aim for
    tolerance: float = 1e-3  # on the relative difference in norm of each result
    floor_seconds: Callable[[], float] | None = None  # the time at the hardware's ceiling
    rehearsal: Callable[[], Contenders] | None = None  # a small version, as the warm-up of a case that is timed once


@dataclass
class Report:
    case: Case
    seconds: dict[str, list[float]] = field(default_factory=dict)
    peak_bytes: dict[str, int | None] = field(default_factory=dict)
    disagreeing: list[str] = field(default_factory=list)

    def median(self, name: str) -> float:
        return statistics.median(self.seconds[name])

    @property
    def peers(self) -> list[str]:
        """Fastest first. A peer whose values differ from ours is timed all the same, and flagged."""
        return sorted((name for name in self.seconds if name != OURS), key=self.median)

    @property
    def ratio(self) -> float | None:
        return self.median(self.peers[0]) / self.median(OURS) if self.peers else None

    def spread(self) -> tuple[float, float]:
        """The quartiles of the ratio over the rounds."""
        pairs = zip(self.seconds[self.peers[0]], self.seconds[OURS], strict=False)
        ratios = torch.tensor([theirs / ours for theirs, ours in pairs])
        return ratios.quantile(0.25).item(), ratios.quantile(0.75).item()


def measure(case: Case, device: torch.device, budget_seconds: float) -> Report:
    if case.rehearsal:
        return _measure_once(case, case.rehearsal, device)
    contenders, report = case.build(), Report(case)
    expected = contenders[OURS]()
    repeats = {}
    for name, call in contenders.items():
        if not _agree(call(), expected, case.tolerance):  # also the warm-up
            report.disagreeing.append(name)
        wait_for_idle_threads()
        report.peak_bytes[name], seconds = peak_and_time(call, device)
        repeats[name] = int(SAMPLE_SECONDS / seconds) + 1
        report.seconds[name] = [seconds if seconds > WARM_SECONDS else _sample(call, repeats[name], True, device)]
    limit = HOPELESS * report.median(report.peers[0]) if report.peers else 0
    timed = [name for name in contenders if name == OURS or report.median(name) <= limit]
    deadline = time.perf_counter() + budget_seconds
    for done in range(1, MOST_ROUNDS):
        if done >= FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        for name in timed:
            warm = report.median(name) <= WARM_SECONDS
            report.seconds[name].append(_sample(contenders[name], repeats[name], warm, device))
    return report


def _measure_once(case: Case, rehearsal: Callable[[], Contenders], device: torch.device) -> Report:
    for call in rehearsal().values():
        call()
    report, results = Report(case), []
    for name, call in case.build().items():
        report.peak_bytes[name], seconds = peak_and_time(lambda call=call: results.append(call()), device)
        report.seconds[name] = [seconds]
        if not _agree(results[-1], results[0], case.tolerance):
            report.disagreeing.append(name)
    return report


def _agree(actual: Result, expected: Result, tolerance: float) -> bool:
    pairs = [(actual, expected)] if isinstance(expected, Tensor) else zip(actual, expected, strict=True)
    return all((a - b.to(a.device)).norm() <= tolerance * b.norm().item() for a, b in pairs)


def _sample(call: Callable[[], Result], repeats: int, warm: bool, device: torch.device) -> float:
    wait_for_idle_threads()
    if warm:
        _time(call, repeats, device)
    return _time(call, repeats, device)


def _time(call: Callable[[], Result], repeats: int, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize()
    return (time.perf_counter() - start) / repeats


def wait_for_idle_threads() -> None:
    """A BLAS pool spins for a while after its last call, and would take a core from the next contender."""
    for _ in range(50):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.002:
            return


def peak_and_time(call: Callable[[], Result], device: torch.device) -> tuple[int | None, float]:
    """The peak memory of one call above what was in use before it, and its time."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        seconds = _time(call, 1, device)
        return torch.cuda.max_memory_allocated() - before, seconds
    if sys.platform != "linux":
        return None, _time(call, 1, device)
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the call could reuse freed pages unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _resident_peak()
    seconds = _time(call, 1, device)
    return _resident_peak() - before, seconds


def _resident_peak() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
