"""Online detection of a change in distribution."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchkme._inputs import ArrayLike, as_comparable, as_sample, check_count, check_finite, check_positive
from torchkme._out_of_core.rows import Rows
from torchkme._state import LocalState
from torchkme.kernels import Kernel
from torchkme.kernels._arguments import frozen, kernel_or_default
from torchkme.stream._windows import alarm_rows, calibrated_threshold, window_pair_sums, window_sums

_FEWEST_WINDOWS = 10  # in the reference; with fewer, its own noise sets the false-alarm rate


@dataclass(frozen=True)
class DriftReport:
    """What one update found. Rows are numbered from the detector's start or last reset.

    Attributes:
        start: The number of the update's first row.
        statistics: For each row, the unbiased MMD^2 between the reference and the window that ends there. NaN
            until the first window is full.
        threshold: The detector's threshold.
        alarms: The numbers of the rows that raised an alarm.
    """

    start: int
    statistics: Tensor
    threshold: float
    alarms: list[int]

    @property
    def drifted(self) -> bool:
        return bool(self.alarms)


class DriftDetector(LocalState):
    """Raises an alarm when the latest rows differ from a reference sample by more than chance.

    Each new row ends a window, whose exact MMD to the reference is compared with a threshold. After an alarm the
    next needs a window of new rows. The threshold is calibrated on shuffles of the reference, so rows must be
    independent; that takes time in proportion to ``mean_time * window``. A row then costs one kernel value per
    reference row.

    Args:
        reference: Rows from before any drift, of shape (n, d) or (n,). The false-alarm rate is only as accurate
            as they are representative: give 100 windows' worth if you can.
        kernel: By default a Gaussian whose bandwidth is the median distance in the reference. It is copied.
        window: The rows in a window. A longer one sees smaller changes, and sees large ones later.
        mean_time: The mean number of rows between false alarms.
        seed: Chooses the shuffles.
        progress: Shows a progress bar while calibrating.

    Example:
        >>> detector = DriftDetector(torch.randn(5000, 3), window=50, mean_time=2000)
        >>> detector.update(torch.randn(100, 3) + 1).drifted
        True
    """

    @torch.no_grad()
    def __init__(
        self,
        reference: ArrayLike,
        kernel: Kernel | None = None,
        *,
        window: int = 50,
        mean_time: float = 10_000,
        seed: int = 0,
        progress: bool = False,
    ) -> None:
        window, reference = check_count(window, "window", 2), as_sample(reference, "reference").detach().clone()
        n = len(reference)
        if n < _FEWEST_WINDOWS * window:
            raise ValueError(
                f"reference needs at least {_FEWEST_WINDOWS} windows of {window} rows, got {n} rows. "
                "Give more, or shorten the window."
            )
        if check_positive(mean_time, "mean_time") < 2 * window:
            raise ValueError(f"mean_time must be at least two windows, {2 * window} rows, got {mean_time}.")
        check_finite(reference=reference)
        kernel = frozen(kernel_or_default(kernel).resolve(reference))
        gram = kernel(reference).centrable()
        row_sums = gram.off_diagonal().sum(1).double()
        baseline = row_sums.sum() / (n * (n - 1))
        threshold = calibrated_threshold(kernel, reference, row_sums, window, mean_time, seed, progress)
        rounding = 4 * torch.finfo(gram.dtype).eps * baseline.abs()  # so that ties with the threshold stay below it
        super().__init__(
            reference=reference,
            baseline=baseline,
            threshold=threshold + rounding,
            recent=reference[:window],  # placeholders until a window has been seen
            recent_means=row_sums.new_zeros(window),
            clock=torch.tensor([0, window - 1], device=reference.device),  # rows seen; first row that may alarm
        )
        self.kernel = kernel

    @property
    def window(self) -> int:
        return len(self.state["recent"])

    @property
    def threshold(self) -> float:
        return self.state["threshold"].item()

    @torch.no_grad()
    def update(self, x: ArrayLike) -> DriftReport:
        """Takes the next rows, (n, d), in any chunking. If one is NaN or infinite, it raises and takes none."""
        rows = Rows(x, "x", 0)
        self._follow(rows.device)
        recent, means = self.state["recent"], self.state["recent_means"]
        parts = [means[:0]]
        for chunk in rows.chunks(self.device):
            check_finite(x=chunk)
            chunk, reference = as_comparable(chunk, self.state["reference"], ("x", "the reference"))
            new_means = self.kernel(chunk, reference).centrable().mean(1)
            recent, means = torch.cat([recent, chunk]), torch.cat([means, new_means])
            parts.append(self._statistics(recent, means))
            recent, means = recent[len(chunk) :].clone(), means[len(chunk) :].clone()
        statistics, threshold = torch.cat(parts), self.threshold
        start, armed = self.state["clock"].tolist()
        statistics[: max(0, self.window - 1 - start)] = math.nan
        alarms = alarm_rows(start + (statistics > threshold).cpu().numpy().nonzero()[0], self.window, armed)
        clock = [start + len(rows), alarms[-1] + self.window if alarms else armed]
        self.state.update(recent=recent, recent_means=means, clock=self.state["clock"].new_tensor(clock))
        return DriftReport(start, statistics, threshold, alarms)

    def reset(self) -> None:
        """Forgets the rows seen. The reference and the threshold stay."""
        self.state.update(
            recent=self.state["reference"][: self.window],
            recent_means=torch.zeros_like(self.state["recent_means"]),
            clock=self.state["clock"].new_tensor([0, self.window - 1]),
        )

    def extra_repr(self) -> str:
        return f"reference={tuple(self.state['reference'].shape)}, window={self.window}, threshold={self.threshold:.4g}"

    def _statistics(self, points: Tensor, means: Tensor) -> Tensor:
        """For each row after the first window. ``means`` holds each row's mean kernel value with the reference."""
        window, count = self.window, len(points) - self.window
        padding = -count % window
        points = torch.cat([points, points[:padding]]).unflatten(0, (-1, window))
        means = torch.cat([means, means[:padding]]).view(-1, window)
        inside = window_pair_sums(self.kernel, points[:-1], points[1:]) / (window * (window - 1))
        across = window_sums(means[:-1], means[1:]) / window
        return (inside - 2 * across + self.state["baseline"]).flatten()[:count]
