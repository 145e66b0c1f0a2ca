"""Online detection of a change in distribution."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchkme._inputs import ArrayLike, as_comparable, as_sample, check_count, check_finite, check_positive, to_widest
from torchkme._out_of_core.rows import Batches, Rows, batches_of
from torchkme._progress import progress_bar
from torchkme._state import LocalState, Saved, check_shapes, off_meta
from torchkme._text import is_text
from torchkme.kernels import Kernel
from torchkme.kernels.arguments import check_fitted_kernel, check_frozen, frozen, kernel_or_default, kernel_to_restore
from torchkme.significance import (
    Candidates,
    Ladder,
    bandwidth_of,
    check_block,
    dependence_of,
    ladder_for,
    warn_if_blind,
)
from torchkme.stream._calibration import calibrated
from torchkme.stream._windows import alarm_rows, window_pair_sums, window_sums

_FEWEST_WINDOWS = 10  # in the reference; with fewer, its own noise sets the false-alarm rate
_RUNGS = 5  # every new row meets the reference at each


@dataclass(frozen=True)
class DriftReport:
    """What one update found. Rows are numbered from the detector's start or last reset.

    Attributes:
        start: The number of the update's first row.
        statistics: For each row, the unbiased MMD^2 between the reference and the window that ends there. With
            no kernel given, the largest of them over the bandwidths, each in its standard deviations without drift.
            NaN until the first window is full.
        threshold: The detector's threshold.
        alarms: The numbers of the rows that raised an alarm.
        bandwidths: For each alarm, the bandwidth that raised it: a number, a list with one per column, or None.
        block: The detector's :attr:`~DriftDetector.block`.
        name: What the statistics are, as a label.
    """

    start: int
    statistics: Tensor
    threshold: float
    alarms: list[int]
    bandwidths: list[Any] = field(default_factory=list)
    block: int = 1
    name: str = "MMD^2"

    @property
    def drifted(self) -> bool:
        return bool(self.alarms)


class DriftDetector(LocalState):
    """Raises an alarm when the latest rows differ from a reference sample by more than chance.

    Each new row ends a window, whose exact MMD to the reference is compared with a threshold. After an alarm the
    next needs a window of new rows. For independent rows the threshold is calibrated on shuffles of the reference,
    which takes time in proportion to ``mean_time * window``. A series is noticed, and calibrated in its own order.
    A row then costs one kernel value per reference row and bandwidth.

    Args:
        reference: Rows from before any drift, of shape (n, d) or (n,). The false-alarm rate is only as accurate
            as they are representative: give 100 windows' worth if you can.
        kernel: By default the detector adapts to the columns' units and to the length scale, by watching a ladder
            of Gaussian bandwidths. A kernel is copied, and used as given.
        window: The rows in a window. A longer one sees smaller changes, and sees large ones later.
        mean_time: The mean number of rows between false alarms.
        seed: Chooses the shuffles.
        block: The rows that the stream's dependence spans. None chooses, 1 declares the rows independent, and any
            other number keeps the reference in order.
        progress: Whether to show a bar while calibrating. By default one appears after a few seconds, on a
            terminal or in a notebook.

    Example:
        >>> detector = DriftDetector(torch.randn(5000, 3), window=50, mean_time=2000)
        >>> detector.update(torch.randn(100, 3) + 1).drifted
        True
    """

    @off_meta()
    @torch.no_grad()
    def __init__(
        self,
        reference: ArrayLike,
        kernel: Kernel | None = None,
        *,
        window: int = 50,
        mean_time: float = 10_000,
        seed: int = 0,
        block: int | None = None,
        progress: bool | None = None,
    ) -> None:
        window, reference = check_count(window, "window", 2), as_sample(reference, "reference")
        is_adaptive, kernel = kernel is None and not is_text(reference), kernel_or_default(kernel)
        n = len(reference)
        if n < _FEWEST_WINDOWS * window:
            raise ValueError(
                f"reference needs at least {_FEWEST_WINDOWS} windows of {window} rows, got {n} rows. "
                "Give more, or shorten the window."
            )
        if check_positive(mean_time, "mean_time") < 2 * window:
            raise ValueError(f"mean_time must be at least two windows, {2 * window} rows, got {mean_time}.")
        check_finite(reference=reference)
        reference = kernel.ordered(reference, "reference")
        kernel = check_frozen(frozen(kernel.resolve(reference)), reference)
        reference = reference.detach().clone(memory_format=torch.contiguous_format)
        sample, random = Rows(reference, "reference"), np.random.default_rng(seed)
        if (block := check_block(block, n, 2)) is None:
            dependence = dependence_of(sample)
            dependence.check_fades(n, "reference")
            block = dependence.span
        origin, units, scales = [to_widest(reference.new_empty(shape)) for shape in ((0,), (0, 0), (0, 0))]
        if is_adaptive:
            ladder = ladder_for([sample], random, _RUNGS, widest=1)
            origin, units, scales = ladder.origin, ladder.units, ladder.scales
        else:
            warn_if_blind(kernel, [sample], stacklevel=5)
        candidates = ladder if is_adaptive else Candidates([kernel])
        with progress_bar("Calibrating", progress) as bar, torch.autocast(reference.device.type, enabled=False):
            grams = [candidate(reference).centrable() for candidate in candidates.kernels]
            row_sums = torch.stack([gram.off_diagonal().sum(1).double() for gram in grams])
            shuffles = random if block == 1 else None
            found = calibrated(candidates, reference, row_sums, window, mean_time, shuffles, bar.update)
        baseline = row_sums.sum(1) / (n * (n - 1))
        rounding = 4 * torch.finfo(grams[0].dtype).eps * baseline.abs().max()  # so that ties stay below the threshold
        super().__init__(
            reference=reference,
            baseline=baseline - found.centres,
            threshold=found.threshold + rounding,
            recent=reference[:window],  # placeholders until a window has been seen
            recent_means=row_sums.new_zeros(len(candidates), window),
            clock=torch.tensor([0, window - 1], device=reference.device),  # rows seen; first row that may alarm
            spreads=found.spreads,
            block=torch.tensor(block, device=reference.device),
            origin=origin,
            units=units,  # with no rows, the kernel is used as it is
            scales=scales,
        )
        self.kernel = kernel

    @property
    def block(self) -> int:
        """1 if the rows were taken as independent, else the number of rows that their dependence spans."""
        return int(self.state["block"])

    @property
    def window(self) -> int:
        return len(self.state["recent"])

    @property
    def threshold(self) -> float:
        return self.state["threshold"].item()

    @torch.no_grad()
    def update(self, x: Batches) -> DriftReport:
        """Takes the next rows, (n, d), or a loader of them. If one is NaN or infinite, it raises and takes none."""
        chunks = self._chunks(x)
        first = [*islice(chunks, 1)]  # which may move the state to its device
        recent, means = self.state["recent"], self.state["recent_means"]
        candidates, parts = self._candidates(), [means[:, :0]]
        for chunk in chain(first, chunks):
            check_finite(x=chunk)
            chunk, reference = as_comparable(chunk, self.state["reference"], ("x", "the reference"))
            with torch.autocast(self.device.type, enabled=False):
                recent, means = torch.cat([recent, chunk]), torch.cat([means, candidates.means(chunk, reference)], 1)
                parts.append(self._scores(candidates, recent, means))
            recent, means = recent[len(chunk) :].clone(), means[:, len(chunk) :].clone()
        (statistics, strongest), threshold = torch.cat(parts, 1).max(0), self.threshold
        start, armed = self.state["clock"].tolist()
        statistics[: max(0, self.window - 1 - start)] = math.nan
        alarms = alarm_rows(start + (statistics > threshold).cpu().numpy().nonzero()[0], self.window, armed)
        bandwidths = [bandwidth_of(candidates.kernels[int(strongest[alarm - start])]) for alarm in alarms]
        clock = [start + len(statistics), alarms[-1] + self.window if alarms else armed]
        self.state.update(recent=recent, recent_means=means, clock=self.state["clock"].new_tensor(clock))
        name = "Largest MMD score" if isinstance(candidates, Ladder) else "MMD^2"
        return DriftReport(start, statistics, threshold, alarms, bandwidths, self.block, name)

    def reset(self) -> None:
        """Forgets the rows seen. The reference and the threshold stay."""
        self.state.update(
            recent=self.state["reference"][: self.window],
            recent_means=torch.zeros_like(self.state["recent_means"]),
            clock=self.state["clock"].new_tensor([0, self.window - 1]),
        )

    def extra_repr(self) -> str:
        shape = tuple(self.state["reference"].shape)
        return f"reference={shape}, window={self.window}, block={self.block}, threshold={self.threshold:.4g}"

    def _chunks(self, x: Batches) -> Iterator[Tensor]:
        for rows in batches_of(x, "x"):
            self._follow(rows.device)
            rows.order_as(self.kernel.columns, "the reference")
            yield from rows.chunks(self.device, max(1, rows.chunk_rows(self.device) // len(self.state["baseline"])))

    def _candidates(self) -> Candidates:
        if len(self.state["units"]):
            return Ladder(self.state["origin"], self.state["units"], self.state["scales"])
        return Candidates([self.kernel])

    def _scores(self, candidates: Candidates, points: Tensor, means: Tensor) -> Tensor:
        """(kernels, rows after the first window). ``means`` holds each row's mean kernel values with the reference."""
        window, count = self.window, len(points) - self.window
        padding = -count % window
        points = torch.cat([points, points[:padding]]).unflatten(0, (-1, window))
        means = torch.cat([means, means[:, :padding]], 1).unflatten(1, (-1, window))
        inside = window_pair_sums(candidates, points[:-1], points[1:]) / (window * (window - 1))
        across = window_sums(means[:, :-1], means[:, 1:]) / window
        statistics = (inside - 2 * across).flatten(1)[:, :count] + self.state["baseline"][:, None]
        return statistics / self.state["spreads"][:, None]

    def _restore(self, saved: Saved) -> None:
        baseline, means = saved.get("baseline"), saved.get("recent_means")
        if saved.manifest is None and baseline is not None and means is not None:  # format 1 had one kernel
            empty = baseline.new_empty
            added = {"baseline": baseline[None], "recent_means": means[None], "spreads": baseline.new_ones(1)}
            added |= {"block": torch.tensor(1), "origin": empty(0), "units": empty(0, 0), "scales": empty(0, 0)}
            for name, tensor in added.items():
                saved.replace(name, tensor)
        super()._restore(saved)
        self.kernel = frozen(kernel_to_restore(self.kernel, saved.of("kernel")))

    def _check(self) -> None:
        state = self.state
        axes = {"reference": "n d", "recent": "w d", "baseline": "k", "spreads": "k", "recent_means": "k w"}
        axes |= {"threshold": "", "block": "", "clock": "2"}
        if state["units"].numel():
            axes |= {"origin": "d", "units": "v d", "scales": "v r"}
        check_shapes({name: (state[name], axes[name]) for name in axes}, k=max(1, int(state["scales"].count_nonzero())))
        check_fitted_kernel(self.kernel, state["reference"])
