"""Frozen feature maps, in the form that sums over many rows need."""

import copy
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchkme._columns import Columns, places_of
from torchkme._inputs import ArrayLike, check_fits, working_dtype
from torchkme._numerics import with_bad_rows
from torchkme._out_of_core.rows import Rows, check_cells, spans
from torchkme._state import LocalState, Saved, check_shapes, off_meta
from torchkme._text import check_not_text
from torchkme.features import NystromFeatures, check_stationary, frequency_blocks, frequency_count, waves
from torchkme.gram import fourier_sums
from torchkme.kernels import Kernel
from torchkme.kernels.arguments import check_resolved, frozen

_CPU_FEATURE_ELEMENTS = 2**20  # features held at once: within the cache, or enough to fill a GPU
_DEVICE_FEATURE_ELEMENTS = 2**24
_ORIGIN_ROWS = 5
_BLOCK_ENTRIES = 2**22  # of the frequencies, in one sweep
_FLOAT64_ENTRIES = 2**18  # of them widened at a time; larger temporaries would fragment the heap
_MOST_FLOAT32_ENTRIES = 2**25  # more frequencies are held in bfloat16


class Sketch(LocalState):
    """A feature map that stays the same for the life of a stream."""

    columns: Columns = None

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

    def for_points(self, dimension: int, columns: Columns, name: str) -> "Sketch":
        """The sketch for points of so many columns, with their names if it has none yet. This one stays as it is."""
        if dimension != self.dimension:
            raise ValueError(
                f"{name} must have {self.dimension} column(s), as this stream's points do; got {dimension}."
            )
        if columns is None or self.columns is not None:
            return self
        sketch = copy.copy(self)
        sketch.columns = columns
        return sketch

    def for_rows(self, rows: Rows) -> "Sketch":
        """:meth:`for_points`, after putting a frame's columns in the order of the earlier ones."""
        rows.order_as(self.columns)
        return self.for_points(rows.shape[1], rows.columns, rows.name)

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
        ours, theirs = [{key: t for key, t in sketch.state_dict().items() if key[0] != "_"} for sketch in (self, other)]
        return (
            repr(self) == repr(other)
            and places_of(other.columns, self.columns, "other", "this stream") is None
            and ours.keys() == theirs.keys()
            and all(
                ours[key].shape == theirs[key].shape and (ours[key].cpu() == theirs[key].cpu()).all() for key in ours
            )
        )

    def _settings(self) -> dict[str, Any]:
        return {} if self.columns is None else {"columns": self.columns}

    def _restore(self, saved: Saved) -> None:
        super()._restore(saved)
        self.columns = tuple(saved.settings.get("columns", ())) or None


class FourierSketch(Sketch):
    """The features of :class:`RandomFourierFeatures`, drawn once the first rows show their dimension.

    Phases are taken from a point amid each chunk and turned back in float64, so offset data keeps its digits.
    """

    def __init__(self, kernel: Kernel, features: int, seed: int, name: str) -> None:
        undrawn = torch.zeros(frequency_count(features), 0)
        super().__init__(frequencies=undrawn, amplitude=torch.zeros((), dtype=torch.float64), seed=torch.tensor(seed))
        self.kernel, self.columns = frozen(check_stationary(kernel, name)), kernel.columns

    @property
    def width(self) -> int:
        return 2 * self.state["frequencies"].shape[0]

    @property
    def dimension(self) -> int:
        return self.state["frequencies"].shape[1]

    def for_points(self, dimension: int, columns: Columns, name: str) -> Sketch:
        if self.dimension or not dimension:
            return super().for_points(dimension, columns, name)
        # Rounded draws are random draws too. They are the same numbers for points of either dtype.
        shape = self.width // 2, dimension
        dtype = torch.float32 if math.prod(shape) <= _MOST_FLOAT32_ENTRIES else torch.bfloat16
        check_fits("The frequencies", shape, dtype, "Use fewer features, or fewer columns.")
        frequencies, mass = torch.empty(shape, dtype=dtype, device=self.device), 0.0
        rows = _block_rows(dimension, _FLOAT64_ENTRIES)
        draws = frequency_blocks(self.kernel, dimension, shape[0], rows, int(self.state["seed"]))
        for block, (values, weights) in zip(frequencies.split(rows), draws, strict=True):
            block.copy_(values)
            mass += weights.sum().item()
        drawn, amplitude = copy.copy(self), self.state["amplitude"].new_tensor(math.sqrt(mass / shape[0]))
        drawn.state = self.state | {"frequencies": frequencies, "amplitude": amplitude}
        return drawn.for_points(dimension, columns, name)

    def features(self, points: Tensor, spare: int = 0) -> Tensor:
        points, origin = self._centre(points)
        moved, table = points - origin, origin.new_empty((self.width + spare, len(points))).T
        # Column-major, so that each block of either half is written in one piece.
        halves = [half.split(_block_rows(self.dimension), 1) for half in table[:, : self.width].chunk(2, 1)]
        for (block, turn), *out in zip(self._blocks(origin), *halves, strict=True):
            waves(moved, block, (turn % math.tau).to(origin.dtype), out)
        table[:, : self.width] *= self.state["amplitude"]
        return table

    def moments(self, points: Tensor, weights: Tensor | None = None) -> Tensor:
        (points, origin), amplitude = self._centre(points), self.state["amplitude"]
        blocks = self._blocks(origin)
        sums = torch.cat(
            [fourier_sums(points, origin, t, weights) * torch.polar(amplitude, turn) for t, turn in blocks]
        )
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

    def _centre(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Floating points, and an origin that no outlier drags away."""
        if not check_not_text(points).is_floating_point():
            points = points.float() if points.itemsize <= 2 else points.double()
        origin = points[:: -(-len(points) // _ORIGIN_ROWS)].to(working_dtype(points)).sort(0).values
        return points, origin[len(origin) // 2]

    def _blocks(self, origin: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Some frequencies at a time in the origin's dtype, with the float64 phases of the origin."""
        wide, rows = origin.double(), _block_rows(self.dimension, _FLOAT64_ENTRIES)
        for block in self.state["frequencies"].split(_block_rows(self.dimension)):
            yield block.to(origin.dtype), torch.cat([part.double() @ wide for part in block.split(rows)])

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"features": self.width}

    def _saved_state(self) -> dict[str, Tensor]:
        """Undrawn frequencies are absent, as a fit that was never made is."""
        return {name: tensor for name, tensor in self.state.items() if tensor.numel()}

    def _restore(self, saved: Saved) -> None:
        super()._restore(saved)
        if self.state["frequencies"].shape[1:] == (0,):  # format 1 saved them as an empty tensor
            saved.tensors.pop(saved.path + "frequencies", None)
        if saved.manifest is not None and saved.get("frequencies") is None:
            self.state["frequencies"] = torch.zeros(saved.settings.get("features", 0) // 2, 0, device=self.device)

    def _check(self) -> None:
        state, dimension = self.state, self.state["frequencies"].shape[-1:].numel()
        axes = {"frequencies": "f d", "amplitude": "", "seed": ""}
        check_shapes({name: (state[name], axes[name]) for name in axes}, d=dimension)


def _block_rows(dimension: int, entries: int = _BLOCK_ENTRIES) -> int:
    return max(1, entries // dimension)


class NystromSketch(Sketch):
    """The features of :class:`NystromFeatures`, in float64."""

    def __init__(self, kernel: Kernel, landmarks: ArrayLike, name: str) -> None:
        super().__init__()
        self.nystrom = NystromFeatures(check_resolved(kernel, name), landmarks)
        self.columns = self.nystrom.kernel.columns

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
        features = with_bad_rows(self.nystrom.gram(points) @ self.nystrom.whitening, points)
        return torch.nn.functional.pad(features, (0, spare)) if spare else features


@off_meta()
def sketch_of(kernel: Kernel, features: int, seed: int, landmarks: ArrayLike | None, name: str = "kernel") -> Sketch:
    if landmarks is None:
        return FourierSketch(kernel, features, seed, name)
    return NystromSketch(kernel, landmarks, name)


def check_sums(sums: Tensor, *samples: Rows) -> None:
    """Bad cells show in their sums, so clean data is never read twice."""
    if not math.isfinite(sums.sum()):
        check_cells(*samples)
        raise ValueError("The points overflow when divided by the bandwidth. Rescale them, or use float64.")
