"""Random Fourier features.

Each radial profile is a mixture of Gaussians, ``f(q) = f(0) E exp(-p q / 2)`` over a random precision p, and a
product of Gaussians adds their precisions. So a frequency is a standard normal vector times the root of
``sum p * metric`` over the factors of one term of the kernel.
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from torchkme._inputs import (
    ArrayLike,
    Randomness,
    beside,
    check_count,
    check_fits,
    numpy_generator,
    widest_dtype,
    working_dtype,
)
from torchkme._state import Saved, Stateful, off_meta
from torchkme._text import check_not_text
from torchkme.features._waves import waves
from torchkme.gram import Profile, Term, decode
from torchkme.kernels import Kernel, Multiple, Product, RadialKernel, Sum
from torchkme.kernels.arguments import check_resolved

# By family: draws of the precision at rate 1.
_PRECISIONS: dict[str, Callable[[np.random.Generator, float, int], np.ndarray]] = {
    "exp": lambda random, power, count: np.full(count, 2.0),
    "power": lambda random, power, count: 2 * random.gamma(-power, size=count),
    "matern": lambda random, power, count: 1 / random.chisquare(2 * power, count),
}


def is_stationary(kernel: Kernel) -> bool:
    """Whether the kernel has Fourier features: it is radial, or a sum, multiple or product of radial kernels."""
    if isinstance(kernel, Sum | Product | Multiple):
        return all(is_stationary(part) for part in kernel.children() if isinstance(part, Kernel))
    return isinstance(kernel, RadialKernel)


def check_stationary(kernel: Kernel, name: str = "kernel") -> Kernel:
    if not is_stationary(check_resolved(kernel, name)):
        raise ValueError(
            f"Fourier features need a radial {name}, or sums, multiples and products of such; got {kernel}. "
            "NystromFeatures takes any positive definite kernel."
        )
    return kernel


def frequency_count(features: int) -> int:
    if check_count(features, "features", 2) % 2:
        raise ValueError(f"features must be even, as each frequency gives a cosine and a sine; got {features}.")
    return features // 2


def sample_frequencies(
    kernel: Kernel, dimension: int, count: int, generator: Randomness = None
) -> tuple[Tensor, Tensor]:
    """Independent draws from the kernel's spectral measure: ``k(x, y) = E sum_f weights[f] cos(t[f].(x - y))``.

    Args:
        kernel: A radial kernel with a fixed bandwidth, or sums, multiples and products of such.
        dimension: The number of columns of the points.
        count: The number of frequencies.
        generator: The source of randomness; by default torch's global one.

    Returns:
        The frequencies t, (count, dimension), and their weights, (count,), which all equal ``k(x, x) / count``.
        Both are float64, on the CPU, and differentiable in the kernel's parameters.

    Example:
        >>> frequencies, weights = sample_frequencies(Gaussian(2.0), dimension=3, count=1000)
    """
    count = check_count(count, "count")
    return next(frequency_blocks(kernel, dimension, count, count, generator))


def frequency_blocks(
    kernel: Kernel, dimension: int, count: int, rows: int, generator: Randomness
) -> Iterator[tuple[Tensor, Tensor]]:
    """:func:`sample_frequencies`, so many ``rows`` at a time."""
    _check_size(min(rows, count), check_count(dimension, "dimension"))
    random = numpy_generator(generator)
    mixtures = _draw_mixtures(check_stationary(kernel), dimension, count, random)
    for precisions, shares in zip(*[part.split(rows) for part in mixtures], strict=True):
        yield _spectrum(kernel, torch.from_numpy(random.standard_normal((len(shares), dimension))), precisions, shares)


def _check_size(count: int, dimension: int) -> None:
    # The directions, and the frequencies made of them.
    check_fits("The frequencies", (2, count, dimension), torch.float64, "Use fewer features, or fewer columns.")


class RandomFourierFeatures(Stateful):
    """Cosines and sines of random projections, whose inner product is the kernel in expectation.

    The error of an entry is about ``k(x, x) / sqrt(features)``, in any dimension. The random draws are fixed, but
    the frequencies follow a learnable bandwidth, and gradients reach it.

    Args:
        kernel: A radial kernel with a fixed bandwidth, or sums, multiples and products of such.
        dimension: The number of columns of the points.
        features: The number of outputs: the cosines of ``features / 2`` frequencies, then their sines.
        seed: Equal seeds give equal features, on any device.

    Shape:
        (n, dimension) to (n, features).

    Example:
        >>> RandomFourierFeatures(Gaussian(1.0), dimension=3, features=512)(torch.randn(10, 3)).shape
        torch.Size([10, 512])
    """

    _fitted_together = ("directions", "precisions", "shares")
    directions: Tensor
    precisions: Tensor
    shares: Tensor

    @off_meta()
    def __init__(self, kernel: Kernel, dimension: int, features: int = 2048, seed: int = 0) -> None:
        super().__init__()
        self.kernel, count, random = check_stationary(kernel), frequency_count(features), numpy_generator(seed)
        _check_size(count, check_count(dimension, "dimension"))
        precisions, shares = _draw_mixtures(kernel, dimension, count, random)
        directions, device = torch.from_numpy(random.standard_normal((count, dimension))), torch.get_default_device()
        for name, draws in zip(self._fitted_together, (directions, precisions, shares), strict=True):
            self.register_buffer(name, draws.to(device, widest_dtype(device)))

    def spectrum(self) -> tuple[Tensor, Tensor]:
        """The current frequencies and weights; see :func:`sample_frequencies`."""
        return _spectrum(self.kernel, self.directions, self.precisions, self.shares)

    def forward(self, x: ArrayLike) -> Tensor:
        x = check_not_text(self.kernel.ordered(x, "x", min_rows=0), "x")
        # With the phases, and their cosines and sines before they are joined.
        check_fits("The features", (x.shape[0], 5 * len(self.shares)), working_dtype(x), "Transform the rows in parts.")
        x = beside(x, self.directions, ("x", "the feature map"))
        if x.shape[1] != self.directions.shape[1]:
            raise ValueError(f"x must have dimension={self.directions.shape[1]} columns, got shape {tuple(x.shape)}.")
        (frequencies, weights), dtype = self.spectrum(), working_dtype(x)
        return torch.cat(waves(x.to(dtype), frequencies.to(dtype)), 1).mul_(weights.sqrt().repeat(2).to(dtype))

    def _restore(self, saved: Saved) -> None:
        for name in self._fitted_together:
            own, tensor = getattr(self, name), saved.get(name)
            if isinstance(tensor, Tensor) and tensor.shape == own.shape:  # a copy into float32 would round it
                setattr(self, name, own.to(tensor.dtype))


def _terms(kernel: Kernel, like: Tensor) -> tuple[Term, ...]:
    return kernel.blocks(like[:1].to(widest_dtype(like.device)))(0, 0)


def _mass(term: Term) -> Tensor:
    """The term's value at distance 0."""
    profiles = [decode(factor.profile) for factor in term.factors]
    peak = float(np.prod([sum(profile.weights) * profile.matern_form()[0][0] for profile in profiles]))
    mass: Tensor = term.factors[0].x.new_full((), peak)
    return mass if term.gain is None else mass * term.gain


def _draw_mixtures(kernel: Kernel, dimension: int, count: int, random: np.random.Generator) -> tuple[Tensor, Tensor]:
    """What is random besides the directions: precisions (count, factors), shares (count, terms)."""
    terms = _terms(kernel, torch.zeros(1, dimension, device="cpu"))
    masses = np.array([_mass(term).item() for term in terms])
    chances = masses / masses.sum()
    chosen = random.multinomial(1, chances, count)
    precisions = [
        chosen[:, index] * _precisions(decode(factor.profile), count, random)
        for index, term in enumerate(terms)
        for factor in term.factors
    ]
    return torch.from_numpy(np.stack(precisions, 1)), torch.from_numpy(chosen / (count * chances))


def _precisions(profile: Profile, count: int, random: np.random.Generator) -> np.ndarray:
    rates = random.choice(profile.rates, count, p=np.divide(profile.weights, sum(profile.weights)))
    precisions: np.ndarray = rates * _PRECISIONS[profile.family](random, profile.power, count)
    return precisions.clip(min=1e-30)  # at 0 the root has no slope


def _spectrum(kernel: Kernel, directions: Tensor, precisions: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    terms = _terms(kernel, directions)
    metrics = torch.broadcast_tensors(*[factor.metric.reshape(-1) for term in terms for factor in term.factors])
    variances = (precisions[:, :, None] * torch.stack(metrics)).sum(1)
    return directions * variances.sqrt(), (shares * torch.stack([_mass(term) for term in terms])).sum(1)
