"""Frozen feature maps, in the form that sums over many rows need."""

import copy
import math

import torch
from torch import Tensor

from torchkme._inputs import ArrayLike, check_finite, working_dtype
from torchkme._out_of_core.rows import Rows, spans
from torchkme._out_of_core.state import Stateful
from torchkme.features import NystromFeatures, sample_frequencies
from torchkme.features._fourier import check_stationary, frequency_count
from torchkme.gram import fourier_sums
from torchkme.kernels import Kernel
from torchkme.kernels._arguments import check_resolved, frozen

_CPU_FEATURE_ELEMENTS = 2**20  # features held at once: within the cache, or enough to fill a GPU
_DEVICE_FEATURE_ELEMENTS = 2**24
_ORIGIN_ROWS = 5


class Sketch(Stateful):
    """A feature map that stays the same for the life of a stream."""

    @property
    def width(self) -> int:
        raise NotImplementedError

    @property
    def dimension(self) -> int:
        """The number of columns of the points; 0 while it is still open."""
        raise NotImplementedError

    def features(self, points: Tensor, spare: int = 0) -> Tensor:
        """(n, d) to (n, width + spare), for at most ``batch_rows`` points. The spare columns are left to fill."""
        raise NotImplementedError

    def squared_norms(self, features: Tensor) -> Tensor:
        return features.square().sum(1)

    def variance(self, contributions: Tensor) -> Tensor:
        """The variance, over the draw of the features, of a sum with one contribution from each."""
        return contributions.new_full((), math.nan)

    @property
    def batch_rows(self) -> int:
        elements = _CPU_FEATURE_ELEMENTS if self.device.type == "cpu" else _DEVICE_FEATURE_ELEMENTS
        return max(1, elements // max(1, self.width))

    def for_dimension(self, dimension: int, name: str) -> "Sketch":
        """The sketch for points of so many columns. This one stays as it is."""
        if dimension != self.dimension:
            raise ValueError(
                f"{name} must have {self.dimension} column(s), as this stream's points do; got {dimension}."
            )
        return self

    def moments(self, points: Tensor, weights: Tensor | None = None) -> Tensor:
        """The float64 sums of ``w f`` and of ``(w f)^2`` over the points, for each feature f and last for f = 1."""
        weights = torch.ones(len(points), dtype=torch.float64, device=points.device) if weights is None else weights
        totals = weights.new_zeros(2, self.width + 1)
        totals[0, -1], totals[1, -1] = weights.sum(), weights.square().sum()
        for span in spans(len(points), self.batch_rows):
            features = self.features(points[span])
            features *= weights[span, None].to(features.dtype)
            totals[0, :-1] += features.sum(0)
            totals[1, :-1] += features.square_().sum(0)
        return totals

    def matches(self, other: "Sketch") -> bool:
        ours, theirs = self.state_dict(), other.state_dict()
        return (
            repr(self) == repr(other)
            and ours.keys() == theirs.keys()
            and all(torch.equal(ours[name].cpu(), theirs[name].cpu()) for name in ours)
        )


class FourierSketch(Sketch):
    """The features of :class:`RandomFourierFeatures`, drawn once the first rows show their dimension.

    Phases are taken from a point amid each chunk and turned back in float64, so offset data keeps its digits.
    """

    def __init__(self, kernel: Kernel, features: int, seed: int, name: str) -> None:
        undrawn = torch.zeros(frequency_count(features), 0, dtype=torch.float64)
        super().__init__(frequencies=undrawn, amplitude=undrawn.new_zeros(()), seed=torch.tensor(seed))
        self.kernel = frozen(check_stationary(kernel, name))

    @property
    def width(self) -> int:
        return 2 * self.state["frequencies"].shape[0]

    @property
    def dimension(self) -> int:
        return self.state["frequencies"].shape[1]

    def for_dimension(self, dimension: int, name: str) -> Sketch:
        if self.dimension or not dimension:
            return super().for_dimension(dimension, name)
        generator = torch.Generator().manual_seed(int(self.state["seed"]))
        frequencies, weights = sample_frequencies(self.kernel, dimension, self.width // 2, generator)
        drawn = copy.copy(self)
        drawn.state = self.state | {
            "frequencies": frequencies.float().double().to(self.device),  # the same numbers for either dtype
            "amplitude": weights.mean().sqrt().to(self.device),
        }
        return drawn

    def features(self, points: Tensor, spare: int = 0) -> Tensor:
        points, origin, turn = self._centre(points)
        frequencies, dtype = self.state["frequencies"], origin.dtype
        with torch.autocast(points.device.type, enabled=False):
            # Feature by feature, so that both halves are written in place.
            table = origin.new_empty((self.width + spare, len(points)))
            cosines, sines = table[: self.width].chunk(2)
            torch.addmm((turn % math.tau).to(dtype)[:, None], frequencies.to(dtype), (points - origin).T, out=sines)
            torch.cos(sines, out=cosines)
            sines.sin_()
        table[: self.width] *= self.state["amplitude"]
        return table.T

    def moments(self, points: Tensor, weights: Tensor | None = None) -> Tensor:
        points, origin, turn = self._centre(points)
        amplitude = self.state["amplitude"]
        sums = fourier_sums(points, origin, self.state["frequencies"], weights) * torch.polar(amplitude, turn)
        mass = squared_mass = amplitude.new_full((1,), len(points))
        if weights is not None:
            mass, squared_mass = weights.sum(0, keepdim=True), weights.square().sum(0, keepdim=True)
        # A cosine's square and its sine's are only ever used together, and they add up to 1.
        squares = (amplitude.square() * squared_mass / 2).expand(self.width)
        return torch.cat([sums.real, sums.imag, mass, squares, squared_mass]).view(2, -1)

    def squared_norms(self, features: Tensor) -> Tensor:
        return self.state["amplitude"].square() * (self.width // 2)

    def variance(self, contributions: Tensor) -> Tensor:
        by_frequency = contributions.view(2, -1).sum(0)
        count = len(by_frequency)
        return (by_frequency - by_frequency.mean()).square().sum() * count / (count - 1)

    def _centre(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Floating points, an origin that no outlier drags away, and the float64 phases of that origin."""
        if not points.is_floating_point():
            points = points.float() if points.itemsize <= 2 else points.double()
        origin = points[:: -(-len(points) // _ORIGIN_ROWS)].to(working_dtype(points)).sort(0).values
        origin = origin[len(origin) // 2]
        return points, origin, self.state["frequencies"] @ origin.double()


class NystromSketch(Sketch):
    """The features of :class:`NystromFeatures`, in float64."""

    def __init__(self, kernel: Kernel, landmarks: ArrayLike, name: str) -> None:
        super().__init__()
        self.nystrom = NystromFeatures(check_resolved(kernel, name), landmarks)

    @property
    def device(self) -> torch.device:
        return self.nystrom.landmarks.device

    @property
    def width(self) -> int:
        return self.nystrom.rank

    @property
    def dimension(self) -> int:
        return self.nystrom.landmarks.shape[1]

    def features(self, points: Tensor, spare: int = 0) -> Tensor:
        features = self.nystrom.gram(points) @ self.nystrom.whitening
        features += (points * 0).sum(1, keepdim=True)  # or an infinite point would pass as a far one
        return torch.nn.functional.pad(features, (0, spare)) if spare else features


def sketch_of(kernel: Kernel, features: int, seed: int, landmarks: ArrayLike | None, name: str = "kernel") -> Sketch:
    if landmarks is None:
        return FourierSketch(kernel, features, seed, name)
    return NystromSketch(kernel, landmarks, name).cpu()


def check_sums(sums: Tensor, *samples: Rows) -> None:
    """Bad cells show in their sums, so clean data is never read twice."""
    if not math.isfinite(sums.sum()):
        for sample in samples:
            for chunk in sample.chunks(sample.device):
                check_finite(**{sample.name: chunk})
        raise ValueError("The points overflow when divided by the bandwidth. Rescale them, or use float64.")
