"""The leading eigenpairs of a matrix that is known by its products, by a restarted block Krylov method."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchkme._inputs import check_fits
from torchkme._progress import Advance
from torchkme.solvers._base import ConvergenceError

_MOST_PRODUCTS = 300
_SEED = 0x6B6D65  # not one that a user would have drawn the data with
_BLOCKS_KEPT = 12  # the basis restarts beyond so many blocks


def block_size(count: int) -> int:
    """Spare columns cost little in a Gram product, and widen the gap that convergence depends on."""
    return count + max(8, count // 2)


def falling_eigh(symmetric: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eigh(symmetric)
    return values.flip(0), vectors.flip(1)


def random_columns(rows: int, columns: int, like: Tensor) -> Tensor:
    """The same on every call, and drawn apart from the global generator."""
    generator = torch.Generator(like.device).manual_seed(_SEED)
    return torch.randn(rows, columns, generator=generator, dtype=like.dtype, device=like.device)


@torch.no_grad()
def krylov_eigenpairs(
    multiply: Callable[[Tensor], Tensor],
    start: Tensor,
    count: int,
    tolerance: float,
    noise: float,
    decompose: Callable[[Tensor], tuple[Tensor, Tensor]] = falling_eigh,
    advance: Advance = lambda share: None,
) -> tuple[Tensor, Tensor]:
    """``count`` eigenvalues and unit eigenvectors, each with ``|A v - value v| <= tolerance |value| + noise``.

    Args:
        multiply: The product of the real matrix A with (n, c) columns.
        start: The first block, of more than ``count`` independent columns. The better it is, the fewer products.
        count: The number of eigenpairs.
        tolerance: Relative to each eigenvalue.
        noise: The rounding error of a product with a unit vector.
        decompose: The eigenpairs of a small dense matrix, the wanted ones first. They may be complex.
        advance: Takes the shares of the work as they are done, counted in digits of the residuals.
    """
    n, width = start.shape
    most = _BLOCKS_KEPT * width
    check_fits("The eigensolver's basis", (n, 2 * min(n, most)), start.dtype, "Ask for fewer eigenpairs.")
    basis, images, block, done = start[:, :0], start[:, :0], start, 0.0
    for _ in range(_MOST_PRODUCTS):
        block = orthonormal(block, basis)
        if not block.shape[1]:
            break
        basis, images = torch.cat([basis, block], 1), torch.cat([images, multiply(block)], 1)
        values, mixtures = decompose(basis.T @ images)
        vectors = _mixed(basis, mixtures[:, :width])
        residuals = _mixed(images, mixtures[:, :width]) - vectors * values[:width]
        errors = torch.linalg.vector_norm(residuals, dim=0)
        unsettled = ~(errors <= tolerance * values[:width].abs() + noise)
        if not unsettled[:count].any():
            return values[:count], vectors[:, :count]
        if (share := min(math.log(errors[:count].max()) / math.log(tolerance), 1)) > done:
            advance(share - done)
            done = share
        block = _real_span(residuals[:, unsettled])
        if basis.shape[1] + block.shape[1] > most:
            kept = orthonormal(_real_span(mixtures[:, : most // 3]), basis.new_empty(len(mixtures), 0))
            basis, images = basis @ kept, images @ kept
    raise ConvergenceError(
        f"The leading {count} eigenpairs did not converge: a residual of {errors[:count].max():.2g} is left. "
        "Many eigenvalues are then nearly of one size. Widen the bandwidth, or ask for more or fewer of them."
    )


def orthonormal(block: Tensor, basis: Tensor) -> Tensor:
    """Orthonormal columns for what ``block`` adds to the span of the orthonormal ``basis``."""
    block = block / torch.linalg.vector_norm(block, dim=0).clamp_min(torch.finfo(block.dtype).tiny)
    for _ in range(2):  # the second round removes the rounding of the first
        block = block - basis @ (basis.T @ block)
        squares, directions = torch.linalg.eigh(block.T @ block)
        new = squares > 1e3 * torch.finfo(block.dtype).eps
        block = block @ (directions[:, new] * squares[new].rsqrt())
    return block


def _mixed(columns: Tensor, mixtures: Tensor) -> Tensor:
    return (
        torch.complex(columns @ mixtures.real, columns @ mixtures.imag) if mixtures.is_complex() else columns @ mixtures
    )


def _real_span(columns: Tensor) -> Tensor:
    return torch.view_as_real(columns).flatten(1) if columns.is_complex() else columns
