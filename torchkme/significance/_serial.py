"""Tells a series from independent rows, and both from rows that are merely sorted.

Each column gives two bounded features, of its level and of its spread. Where none is correlated with its value in
the next row, the rows are independent. A correlation that dies out within a small part of the sample is that of a
series. One that lasts may also come from sorting, by class or along a curve; but sorted rows are a trend plus
independent noise, so a polynomial through a few neighbours leaves uncorrelated residuals, and in a series it does not.
So do the means between a few jumps.
"""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from torchkme._inputs import check_count, check_finite, to_widest
from torchkme._out_of_core.rows import Rows
from torchkme.significance._candidates import medians_and_deviations

_MOST_ROWS, _MOST_COLUMNS = 2**14, 64  # that are read at once
_FALSE_ALARMS = 0.004  # the chance that independent rows are taken for a series
_SHORT = 50  # a correlation that fades within this fraction of the rows is no trend
_LONG_RUN, _SHORT_RUN, _DEGREE = 48, 16, 4  # of the local polynomials
# The least excess correlation of their residuals that counts: as it is, and in standard errors for either length.
_ROUGH_EXCESS, _CLEAR_SCORE, _FAINT_SCORE = 0.1, 3.0, 1.0
_SMOOTH_TIME = 6  # a Markov time above it means little noise
_NOISELESS = 1e-3  # the share of a run's variance that its polynomial leaves
_MOST_CLASSES, _MOST_JUMPS = 32, 12
BLOCK_TIMES = 8  # a block is so many correlation times, if the rows allow


class Dependence(NamedTuple):
    """How the rows of a sample depend on those before them."""

    time: float = 1.0  # 1 + twice the sum of the autocorrelations; 1 unless the rows are a series
    markov_time: float = 1.0  # the same, were they powers of the first; it is the less noisy of the two
    is_ordered: bool = False  # a series, or sorted
    is_rough: bool = False  # a series that no smooth curve plus independent noise explains

    @property
    def is_serial(self) -> bool:
        return self.time > 1

    @property
    def span(self) -> int:
        """The rows after which the correlation has all but gone; 1 for independent rows."""
        return math.ceil(4 * self.time) if self.is_serial else 1

    @property
    def cautious_time(self) -> float:
        """The sum of the autocorrelations falls short on few rows, where the Markov time does not."""
        return min(max(self.markov_time, 0.7 * self.time), 1.5 * self.time)

    def check_fades(self, rows: float, name: str) -> None:
        """Refuses a series with too few independent stretches in so many rows, such as a random walk."""
        # A random walk seldom seems to have 7 stretches, and hardly ever 11, which can be asked of many rows.
        longest = min(rows / 7, max(rows / 11, 40))
        # The Markov time of a smooth series is far too long.
        if self.time > rows / 3.5 or min(self.markov_time, 2.5 * self.time) > longest:
            raise self.too_long(name)

    def too_long(self, name: str) -> ValueError:
        return ValueError(
            f"The rows of {name} stay correlated for about {self.time:.0f} rows, which is too long for a valid test "
            "on so few. Give a longer series, or take differences to remove a trend. If the rows are independent "
            "and only sorted, pass block=1."
        )

    def gap(self, block: int) -> int:
        """The rows to leave out at the end of each block, so that it is nearly independent of the next."""
        return min(round(self.cautious_time), block // 2)


def check_block(block: int | None, rows: int, fewest: int) -> int | None:
    if block is not None and check_count(block, "block") > max(1, rows // fewest):
        raise ValueError(f"block can be at most {max(1, rows // fewest)} for {rows} rows, got {block}. Shorten it.")
    return None if block is None else int(block)


def dependence_of(sample: Rows) -> Dependence:
    """From the first rows, and from ever sparser ones while the correlation outlasts those."""
    stride, found = 1, _examined(sample, 1)
    while found.time > stride * _MOST_ROWS / _SHORT and stride * _MOST_ROWS < len(sample):
        stride = min(16 * stride, math.ceil(len(sample) / _MOST_ROWS))
        found = found._replace(time=max(found.time, stride * _examined(sample, stride).time))
    return found


def joint_dependence(x: Dependence, y: Dependence) -> Dependence:
    """That which matters to a product of the two. One variable of independent rows makes permutations exact."""
    if x.is_serial and y.is_serial:
        return min(x, y)
    series, other = max(x, y), min(x, y)
    return series if series.is_rough and other.is_ordered else Dependence()


def _examined(sample: Rows, stride: int) -> Dependence:
    rows = sample[: stride * _MOST_ROWS : stride]
    check_finite(**{sample.name: rows})
    if len(rows) < _SHORT_RUN:
        return Dependence()
    columns = np.ascontiguousarray(to_widest(rows[:, :: math.ceil(rows.shape[1] / _MOST_COLUMNS)]).T.cpu().numpy())
    is_sorted = _is_sorted(columns)
    unexplained = Dependence(is_ordered=bool((is_sorted & (np.ptp(columns, axis=1) > 0)).any()))
    if is_sorted.all():
        return unexplained
    columns = columns[~is_sorted]
    medians, deviations = medians_and_deviations(columns)
    columns = ((columns - medians) / deviations).clip(-1e6, 1e6)
    bells = 1 / (1 + columns**2 / 4)
    features = np.concatenate([columns * np.sqrt(bells), bells])
    features -= features.mean(1, keepdims=True)
    features /= features.std(1, keepdims=True) + 1e-9
    for rank, chosen in enumerate(_most_correlated(features)):
        correlations, own = _autocorrelations(features[chosen]), columns[np.unique(chosen % len(columns))]
        markov_time = max(_markov_time(features[chosen]), _markov_time(own.clip(-10, 10)))
        is_rough, is_noiseless = _roughness(own, _LONG_RUN, _CLEAR_SCORE)
        if is_rough and markov_time > _SMOOTH_TIME:  # a curve with little noise may have bent too fast for those runs
            is_rough, is_noiseless = _roughness(own, _SHORT_RUN, _FAINT_SCORE)
        is_rough = is_rough and not _is_stepwise(own)
        # Beside a trend, a weak correlation that seems to fade is only that trend, lost in noise.
        if is_rough or (rank == 0 and correlations.sum() < correlations[:1].sum() * max(3, len(rows) / _SHORT)):
            return Dependence(1 + 2 * float(correlations.sum()), markov_time, True, is_rough and not is_noiseless)
        unexplained = Dependence(is_ordered=True)
    return unexplained


def _is_sorted(columns: np.ndarray) -> np.ndarray:
    """For each column: whether it nearly always moves one way, or holds a few labels that each come in one run."""
    steps = np.diff(columns)
    rises, falls = (steps > 0).sum(1), (steps < 0).sum(1)
    is_sorted: np.ndarray = np.minimum(rises, falls) <= (rises + falls) / 40
    for column in (rises + falls < min(_MOST_CLASSES, columns.shape[1] / 8)).nonzero()[0]:
        is_sorted[column] |= len(np.unique(columns[column])) == rises[column] + falls[column] + 1
    return is_sorted


def _most_correlated(features: np.ndarray) -> list[np.ndarray]:
    """The standardised features that are correlated between neighbours beyond chance: the strongest, then the rest."""
    products = features[:, 1:] * features[:, :-1]
    products = np.concatenate([products, products.mean(0, keepdims=True)])  # weak correlations add up in the last
    # Dividing by the products' own norm keeps two rare values that meet by chance from counting.
    scores = products.sum(1) / (np.linalg.norm(products, axis=1) + 1e-30)
    is_clear = scores > NormalDist().inv_cdf(1 - _FALSE_ALARMS / len(products))
    if not is_clear[:-1].any():
        return [np.arange(len(features))] if is_clear[-1] else []
    correlations = products[:-1].mean(1) * is_clear[:-1]
    is_strong = correlations >= 0.85 * correlations.max()
    return [group.nonzero()[0] for group in (is_strong, is_clear[:-1] & ~is_strong) if group.any()]


def _markov_time(values: np.ndarray) -> float:
    """From von Neumann's ratio of the squared steps to the variance, which is ``2 - 2 r`` at correlation r."""
    ratio = ((np.diff(values) ** 2).mean(1) / (values.var(1) + 1e-30)).mean()
    return max(1.0, 4 / max(float(ratio), 1e-30) - 1)


def _autocorrelations(features: np.ndarray) -> np.ndarray:
    """Their mean over the features, from lag 1 up to its first zero."""
    n = features.shape[1]
    size = 1 << (2 * n).bit_length()
    sums = np.fft.irfft((np.abs(np.fft.rfft(features, size)) ** 2).sum(0))[:n]
    correlations: np.ndarray = sums[1 : int((sums <= 0).argmax())] / sums[0]
    return correlations


def _roughness(columns: np.ndarray, length: int, score: float) -> tuple[bool, bool]:
    """Whether the residuals of local polynomials are correlated, and whether they are all but 0.

    This is Durbin and Watson's ratio in each run, whose mean and variance under independent noise are known.
    """
    length = columns.shape[1] // max(1, round(columns.shape[1] / length))
    basis = np.linalg.qr(np.vander(np.linspace(-1, 1, length), _DEGREE + 1, increasing=True), "complete")[0]
    contrasts = basis[:, _DEGREE + 1 :]
    neighbours = (contrasts[1:].T @ contrasts[:-1] + contrasts[:-1].T @ contrasts[1:]) / 2
    spectrum = np.linalg.eigvalsh(neighbours)
    runs = columns[:, : columns.shape[1] // length * length].reshape(len(columns), -1, length)
    runs = runs - runs[..., :1]
    residuals, variances = runs @ contrasts, length * runs.var(2)
    norms = (residuals**2).sum(2)
    if not (varies := norms > 1e-20 * variances).any():
        return False, True
    excess = varies * (((residuals @ neighbours) * residuals).sum(2) / np.where(varies, norms, 1) - spectrum.mean())
    mean = excess.sum() / varies.sum()
    # Columns may move together, so the spread over the runs counts where it is the larger.
    independent = 2 * spectrum.var() / (len(spectrum) + 2) * varies.sum()
    error = math.sqrt(max(independent, ((excess - mean * varies).sum(0) ** 2).sum())) / varies.sum()
    is_noiseless = np.median(norms[varies] / variances[varies]) < _NOISELESS
    return bool(mean > max(score * error, _ROUGH_EXCESS)), bool(is_noiseless)


def _is_stepwise(columns: np.ndarray) -> bool:
    """Whether the means between a few jumps, found one at a time, leave uncorrelated residuals."""
    n = columns.shape[1]
    segments = [columns.clip(-10, 10)]
    splits = [_best_split(segments[0])]
    for _ in range(min(_MOST_JUMPS, max(2, n // 25))):
        index = splits.index(max(splits))
        segments[index : index + 1] = halves = np.split(segments[index], [splits[index][1]], 1)
        splits[index : index + 1] = map(_best_split, halves)
    residuals = np.concatenate([part - part.mean(1, keepdims=True) for part in segments], 1)
    return bool((residuals[:, 1:] * residuals[:, :-1]).sum() <= max(0.15, 2 / math.sqrt(n)) * (residuals**2).sum())


def _best_split(segment: np.ndarray) -> tuple[float, int]:
    """The most variance that one jump can explain, and the row after it."""
    if (n := segment.shape[1]) < 2:
        return -1.0, 0
    sums, before = (segment - segment.mean(1, keepdims=True)).cumsum(1)[:, :-1], np.arange(1, n)
    gains = (sums**2).sum(0) * n / (before * (n - before))
    return float(gains.max()), 1 + int(gains.argmax())
