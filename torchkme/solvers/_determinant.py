"""``log det(K + shift I)``, exactly where a dense factor is small, and in linear memory beyond.

There, with M the shifted matrix of a low-rank factor and ``B = M^(-1/2) (K + shift I) M^(-1/2)``, it is
``log det(M) + tr log(B)``. The first part is exact. The second is small, and is estimated from fixed random signs by
Gauss quadrature, whose nodes come from the coefficients of conjugate gradients (Ubaru, Chen and Saad, 2017).
"""

import torch
from torch import Tensor

from torchkme._autograd import differentiating
from torchkme._progress import progress_bar
from torchkme.solvers._automatic import DENSE_ROWS
from torchkme.solvers._base import ConvergenceError, Matrix
from torchkme.solvers._cholesky import row_products
from torchkme.solvers._conjugate_gradient import iterate
from torchkme.solvers._pivoting import pivoted_factor
from torchkme.solvers._quadratic import dense_factor

_EXACT_ROWS = DENSE_ROWS // 2  # the backward pass holds four such matrices
_RANK, _FACTOR_ENTRIES = 1024, 2**24
_PROBES, _GOAL, _MAX_ITERATIONS = 32, 1e-4, 1000


def log_determinant(matrix: Matrix, shift: Tensor) -> Tensor:
    """A float64 scalar. Up to 2,896 rows it is exact with all its derivatives; beyond, it has its first ones.

    Raises:
        ConvergenceError: If the matrix is singular, or too nearly so for the iteration.
    """
    matrix = matrix.widened()
    shift = shift.to(matrix.device, matrix.dtype)
    if matrix.shape[0] > _EXACT_ROWS:
        return _estimated(matrix, shift)
    if (lower := dense_factor(matrix.to_dense(), shift)) is None:
        raise _singular(shift)
    value: Tensor = 2 * lower.diagonal().log().sum()
    return value


def _estimated(matrix: Matrix, shift: Tensor) -> Tensor:
    n, constant = matrix.shape[0], matrix.with_operands([operand.detach() for operand in matrix.operands()])
    if not (given := float(shift.detach())) > 0:
        raise _singular(shift)
    rank = min(_RANK, max(_FACTOR_ENTRIES // n, 64))
    factor, _, residual = pivoted_factor(constant, constant.diagonal(), rank, enough=lambda _: 1e-3 * given)
    level = given + float(residual.mean())
    eigenvalues, rotation = torch.linalg.eigh(row_products(factor.mT))
    roots = (eigenvalues.clamp_min(0) + level).sqrt()
    factor = factor @ (rotation / roots)  # now level M^-1 = I - F F'

    def whitened(vectors: Tensor) -> Tensor:
        shrunk = (factor.mT @ vectors) * (roots / (roots + level**0.5))[:, None]
        return torch.addmm(vectors, factor, shrunk, alpha=-1) / level**0.5

    def multiply(directions: Tensor) -> Tensor:
        vectors = whitened(directions)
        images = whitened((constant @ vectors).add_(vectors, alpha=given))
        curvatures.append((directions * images).sum(0))
        bar.update((1 - bar.n) / 20)  # the number of iterations is not known
        return images

    def observe(residuals: Tensor) -> Tensor:
        energies.append(residuals.square().sum(0))
        return residuals

    curvatures, energies = list[Tensor](), list[Tensor]()
    signs = torch.randint(2, (n, _PROBES), generator=torch.Generator().manual_seed(0), device="cpu").to(factor) * 2 - 1
    with progress_bar("Log determinant", None) as bar:
        solved, iterations = iterate(multiply, observe, _MAX_ITERATIONS, False, signs, _GOAL)
    if iterations == _MAX_ITERATIONS:
        raise _singular(shift)
    value = 2 * roots.log().sum() + (n - len(roots)) * roots.new_tensor(level).log()
    value = value + n * _mean_logarithm(torch.stack(energies, 1), torch.stack(curvatures, 1))
    if not (differentiating() and any(tensor.requires_grad for tensor in [shift, *matrix.operands()])):
        return value
    # The derivative is tr(A^-1 dA): exactly tr(M^-1 dA), and by the probes for the small difference of the inverses.
    left = torch.cat([whitened(solved - signs) / _PROBES, factor / -level], 1)
    right = torch.cat([whitened(signs), factor], 1)
    linear = matrix.bilinear(left, right) + shift * (left * right).sum() + (matrix.diagonal() + shift).sum() / level
    estimate: Tensor = value + (linear - linear.detach())
    return estimate


def _mean_logarithm(energies: Tensor, curvatures: Tensor) -> Tensor:
    """The mean of ``z' log(B) z / z'z``, from (probes, steps) values of ``r'r`` and ``p'B p``."""
    total = energies.new_zeros(())
    for energy, curvature in zip(energies, curvatures, strict=True):
        steps = int((energy > 1e-24 * energy[0]).cumprod(0).sum())  # after which only rounding was left
        inverse_lengths, ratios = (curvature / energy)[:steps], (energy[1:] / energy[:-1])[: steps - 1]
        diagonal = inverse_lengths + torch.nn.functional.pad(ratios * inverse_lengths[:-1], (1, 0))
        nodes, vectors = torch.linalg.eigh(diagonal.diag() + (ratios.sqrt() * inverse_lengths[:-1]).diag(-1))
        total += vectors[0].square() @ nodes.log()
    return total / len(energies)


def _singular(shift: Tensor) -> ConvergenceError:
    return ConvergenceError(
        f"The Gram matrix plus {float(shift.detach()):.3g} is too near singular for its determinant, or not finite. "
        "Raise the noise, or narrow the bandwidth."
    )
