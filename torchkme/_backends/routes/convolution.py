"""A smooth profile between the nodes of a grid, as B-splines need it.

A B-spline blurs what it spreads or gathers. Dividing the profile's spectrum by that blur, once for each side, makes the
splines interpolate the profile. What error remains is aliasing, and falls with the ``order``-th power of the spacing.
"""

import math
from functools import cached_property, lru_cache, reduce

import numpy as np
import torch
from torch import Tensor

from torchkme._backends import profiles
from torchkme._backends.profiles import Profile
from torchkme._backends.routes import costs
from torchkme._backends.tiled_profiles import evaluate

# By order. The error of a slope, in units of the profile's height over its length; that of a value is 20 times less.
_TOLERANCE = {8: 1.2e-6, 16: 1e-11}
# The nodes over which the inverse of the blur fades to that tolerance.
_MARGIN = {8: 32, 16: 96}
_LONGEST_MATRIX = 400


def is_smooth(profile: Profile) -> bool:
    return profile.family == "exp" or (profile.family == "power" and profile.power < 0 < profile.offset)


def length_of(profile: Profile) -> float:
    """The distance over which the narrowest component changes: for a Gaussian, its bandwidth."""
    steepness = 1 if profile.family == "exp" else max(-profile.power, 0.5)
    return (2 * steepness * max(profile.rates)) ** -0.5


@lru_cache(maxsize=1024)
def widest_spacing(text: str, order: int) -> float:
    """The spacing at which the aliases of the narrowest component's spectrum add up to the tolerance."""
    profile = profiles.decode(text)
    profile, length = profile._replace(weights=(1.0,), rates=(max(profile.rates),)), length_of(profile)
    distances = np.fft.fftfreq(8192, 1 / 256)  # in lengths; the window lets heavy tails end
    samples = _values(profile, (distances * length) ** 2) * np.exp(-((distances / 16) ** 2) / 2)
    spectrum = np.abs(np.fft.rfft(samples)) * (2 / len(samples))
    frequencies = np.flatnonzero(spectrum > 1e-17) * (2 * np.pi / 256)
    spectrum, spacing = spectrum[spectrum > 1e-17], 0.5
    while spacing > 1 / 64:
        aliases = np.maximum(2 * np.pi / spacing - frequencies, frequencies)
        if 2 * (spectrum * (frequencies / aliases) ** order * aliases).sum() <= _TOLERANCE[order]:
            break
        spacing *= 0.97
    return spacing * length


class Convolution:
    """Along the last axes of a grid, which it moves to the front: after each factor's turn, all are back in place.

    A Gaussian is a product over the axes, so short ones take a matrix each. Otherwise it is one FFT.
    """

    def __init__(self, text: str, order: int, spacings: tuple[float, ...], nodes: tuple[int, ...]) -> None:
        self.profile, self.order, self.spacings, self.nodes = profiles.decode(text), order, spacings, nodes
        self.periods = tuple([_period(self.profile, order, *axis) for axis in zip(spacings, nodes, strict=True)])
        self.parts = [self.profile] if len(nodes) == 1 else _components(self.profile)
        self.growth = math.prod(self.periods) / math.prod(nodes)
        self.cost_per_node, self.by_matrices = costs.fft(self.growth), False
        if (len(nodes) == 1 or self.profile.family == "exp") and max(nodes) <= _LONGEST_MATRIX:
            cost = costs.matrices(len(self.parts), nodes)
            if len(nodes) == 1 or cost < self.cost_per_node or _is_small(text, nodes):
                self.cost_per_node, self.by_matrices, self.growth = cost, True, 1

    def __call__(self, grids: Tensor) -> Tensor:
        """(count, nodes in all) to the same shape."""
        if not self.by_matrices:
            return self._by_fft(grids)
        return reduce(Tensor.add_, (_along_each_axis(matrices, grids) for matrices in self._matrices))

    @cached_property
    def _matrices(self) -> list[list[Tensor]]:
        """By part, then from the last axis to the first. The last carries the part's weight."""
        axes = list(zip(self.spacings, self.nodes, strict=True))[::-1]
        shapes = [[part, *[part._replace(weights=(1.0,))] * (len(axes) - 1)] for part in self.parts]
        return [[_matrix(own, self.order, *axis) for own, axis in zip(row, axes, strict=True)] for row in shapes]

    @cached_property
    def _spectrum(self) -> Tensor:
        return _spectrum(self.profile, self.order, self.spacings, self.periods)

    def _by_fft(self, grids: Tensor) -> Tensor:
        spectra = torch.fft.rfftn(grids.reshape(len(grids), -1, *self.nodes), self.periods)
        torch.view_as_real(spectra).mul_(self._spectrum[..., None])
        fields = torch.fft.irfftn(spectra, self.periods)[(..., *map(slice, self.nodes))]
        return fields.movedim(1, -1).flatten(1)


def convolution_for(text: str, order: int, spacings: tuple[float, ...], nodes: tuple[int, ...]) -> Convolution:
    """Small ones are kept between calls. Those always take matrices."""
    return (_kept if _is_small(text, nodes) else Convolution)(text, order, spacings, nodes)


_kept = lru_cache(maxsize=32)(Convolution)


def _is_small(text: str, nodes: tuple[int, ...]) -> bool:
    return sum(nodes) <= 160 and (len(nodes) == 1 or profiles.decode(text).family == "exp")


def _along_each_axis(matrices: list[Tensor], grids: Tensor) -> Tensor:
    for matrix in matrices:
        grids = torch.matmul(matrix, grids.reshape(len(grids), -1, len(matrix)).mT)
    return grids.flatten(1)


def _components(profile: Profile) -> list[Profile]:
    return [profile._replace(weights=(w,), rates=(r,)) for w, r in zip(profile.weights, profile.rates, strict=True)]


def _values(profile: Profile, squared: np.ndarray) -> np.ndarray:
    return evaluate(profile, torch.from_numpy(squared)).numpy()


def _period(profile: Profile, order: int, spacing: float, nodes: int) -> int:
    """Long enough that no node feels another from the far side, or the kink where the profile wraps around."""
    least = 2 * (nodes + _MARGIN[order])
    if profile.family == "exp":
        reach = math.ceil(math.sqrt(40 / min(profile.rates)) / spacing) + order
        least = min(least, max(nodes, reach) + reach)
    return min([factor << max(0, math.ceil(math.log2(least / factor))) for factor in (1, 3, 5, 7, 9, 15, 25)])


def _spectrum(profile: Profile, order: int, spacings: tuple[float, ...], periods: tuple[int, ...]) -> Tensor:
    steps = [np.minimum(np.arange(period), np.arange(period, 0, -1)) for period in periods]
    squared = reduce(np.add.outer, [(step * spacing) ** 2 for step, spacing in zip(steps, spacings, strict=True)])
    spectrum = torch.fft.rfftn(evaluate(profile, torch.from_numpy(squared))).real.contiguous()
    for axis, period in enumerate(periods):
        blur = np.abs(np.fft.fft(_spline_at_nodes(order), period))[: spectrum.shape[axis]]
        spectrum.movedim(axis, -1).div_(torch.from_numpy(blur**2))
    return spectrum


def _spline_at_nodes(order: int) -> np.ndarray:
    values = np.ones(1)
    for degree in range(1, order):  # de Boor's rule
        places = np.arange(degree + 1)
        values = (places * np.append(values, 0) + (degree + 1 - places) * np.append(0, values)) / degree
    return values


def _matrix(profile: Profile, order: int, spacing: float, nodes: int) -> Tensor:
    diagonals = _row(profile, order, spacing)[_LONGEST_MATRIX - nodes : _LONGEST_MATRIX + nodes - 1]
    return torch.from_numpy(np.lib.stride_tricks.sliding_window_view(diagonals, nodes)[::-1].copy())


@lru_cache(maxsize=256)
def _row(profile: Profile, order: int, spacing: float) -> np.ndarray:
    """The diagonals of every matrix, from the lowest to the highest."""
    period = _period(profile, order, spacing, _LONGEST_MATRIX)
    half = torch.fft.irfft(_spectrum(profile, order, (spacing,), (period,)), period).numpy()[:_LONGEST_MATRIX]
    return np.concatenate([half[:0:-1], half])
