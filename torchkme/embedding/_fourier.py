"""The Fourier picture: characteristic functions, and the MMD as their weighted distance."""

from typing import Any

import torch
from torch import Tensor

from torchkme._autograd import Function, is_plain
from torchkme._inputs import ArrayLike, Randomness, as_comparable, widest_dtype
from torchkme._numerics import precise_matmul
from torchkme._text import check_not_text
from torchkme.embedding._embedding import Embedding, check_embedding
from torchkme.embedding.values import as_tensor_like
from torchkme.features import frequency_count, sample_frequencies, waves
from torchkme.gram import fourier_sums

_TILE_ENTRIES = {"cpu": 2**17}  # phases held at once: on the CPU, what stays in cache
_DEVICE_TILE_ENTRIES = 2**24


def characteristic_function(mu: Embedding, frequencies: ArrayLike) -> Tensor:
    """``sum_i weights[i] exp(1j * t . atoms[i])`` for each frequency t. The kernel plays no part.

    Shape:
        frequencies is (f, d), or (f,) for scalars. The result is complex, of shape (f,) or (batch, f).

    Raises:
        ValueError: If the frequencies and the atoms differ in their columns.

    Example:
        >>> characteristic_function(Embedding(None, [0.0, 1.0]), [0.0, torch.pi / 2])
        tensor([1.0000+0.0000j, 0.5000+0.5000j])
    """
    atoms, weights = check_not_text(check_embedding(mu, "mu").atoms, "mu"), mu.weights
    wide = widest_dtype(atoms.device)
    frequencies, points = as_comparable(
        as_tensor_like(frequencies, atoms.new_empty(0, dtype=wide)), atoms.to(wide), ("frequencies", "atoms")
    )
    origin = points.detach().mean(0)  # offset atoms would round their phases
    columns = weights.reshape(-1, len(atoms)).T
    sums = _Waves.call(frequencies.to(weights.dtype), (points - origin).to(weights.dtype), columns)
    turn = (1j * (frequencies * origin).sum(1)).exp().to(sums.dtype)
    values: Tensor = (sums.T * turn).reshape(*mu.batch_shape, -1)
    return values


def spectral_mmd2(mu: Embedding, nu: Embedding, features: int = 2048, generator: Randomness = None) -> Tensor:
    """``(mu - nu).squared_norm()`` as the mean of ``|cf_mu(t) - cf_nu(t)|^2`` over the kernel's spectral measure.

    The estimate is unbiased for that value, and takes time linear in the number of atoms.

    Args:
        mu: An embedding under a radial kernel, or sums, multiples and products of such.
        nu: Another, with the same kernel.
        features: Twice the number of random frequencies. The error falls as its root.
        generator: The source of randomness; by default torch's global one.

    Returns:
        A scalar: float64 for float64 input, else float32.

    Raises:
        ValueError: If the kernel is not stationary.
    """
    difference = check_embedding(mu, "mu") - check_embedding(nu, "nu")
    frequencies, weights = sample_frequencies(mu.kernel, mu.atoms.shape[1], frequency_count(features), generator)
    device = mu.atoms.device
    gaps = torch.view_as_real(characteristic_function(difference, frequencies.to(device, widest_dtype(device))))
    return (gaps.square().sum(-1) * weights.to(gaps)).sum(-1)


class _Waves(Function):
    """``exp(1j * a @ b.T) @ V``, fused or in tiles. Its gradients are the same product, so all orders follow."""

    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, b: Tensor, vectors: Tensor) -> Tensor:
        if vectors.shape[1] == 1 and not vectors.is_complex() and is_plain([a, b, vectors]):
            sums = fourier_sums(b, b.new_zeros(b.shape[1]), a, vectors[:, 0])
            return sums.to(a.dtype.to_complex())[:, None]
        entries = _TILE_ENTRIES.get(a.device.type, _DEVICE_TILE_ENTRIES)
        rows = min(len(a), max(int(entries**0.5), entries // len(b)))
        vectors = vectors + 0j
        parts = torch.cat([vectors.real, vectors.imag], 1)
        tiles = list(zip(b.split(entries // rows), parts.split(entries // rows), strict=True))
        return torch.cat([_Waves._band(band, tiles) for band in a.split(rows)])

    @staticmethod
    def _band(a: Tensor, tiles: list[tuple[Tensor, Tensor]]) -> Tensor:
        cosines = sines = a.new_zeros((), dtype=widest_dtype(a.device))
        for b, parts in tiles:
            tile_cosines, tile_sines = [precise_matmul(parts.T, wave).to(cosines) for wave in waves(b, a)]
            cosines, sines = cosines + tile_cosines, sines + tile_sines
        (cos_real, cos_imaginary), (sin_real, sin_imaginary) = cosines.chunk(2), sines.chunk(2)
        return torch.complex((cos_real - sin_imaginary).to(a.dtype), (sin_real + cos_imaginary).to(a.dtype)).T

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        a, b, vectors = ctx.saved_tensors
        pulled, (in_a, in_b, in_vectors) = upstream.conj().resolve_conj(), ctx.needs_input_grad
        return (
            _Waves._slope(a, b, pulled, vectors) if in_a else None,
            _Waves._slope(b, a, vectors, pulled) if in_b else None,
            (torch.conj if vectors.is_complex() else torch.real)(_Waves.call(b, a, pulled)) if in_vectors else None,
        )

    @staticmethod
    def _slope(a: Tensor, b: Tensor, left: Tensor, right: Tensor) -> Tensor:
        """The gradient in a of ``Re sum(left * (exp(1j * a @ b.T) @ right))``."""
        moments: Tensor = _Waves.call(a, b, (right[:, :, None] * b[:, None]).flatten(1))
        return -(left[:, :, None] * moments.unflatten(1, (-1, b.shape[1]))).sum(1).imag
