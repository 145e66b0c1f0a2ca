"""The leave-one-out error of many ridges at once, in closed form.

With ``A = (K + shift I)^-1``, leaving row i out gives it the error ``(A y)_i / A_ii``. An intercept turns A into
``A - A 1 1'A / 1'A 1``. If ``K = G G'`` with orthogonal columns of squared norms e, then
``shift A = I - G diag(1 / (e + shift)) G'``, so one decomposition serves every ridge.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchkme._inputs import check_finite
from torchkme.features._cholesky import PivotedCholesky, pivoted_cholesky
from torchkme.features.tuning._bandwidths import by_medians
from torchkme.features.tuning._observations import observations
from torchkme.gram import LazyGram, spread_rows
from torchkme.kernels import Kernel
from torchkme.kernels.arguments import resolved

_ROWS = 1000  # the decompositions take cubic time
_STRETCHES = (1.0, 0.5, 0.25, 2.0)  # of the median; a tie goes to the first
_RIDGES = [10 ** (step / 2 - 6) for step in range(13)]  # times the mean of k(x, x)
_NEGLIGIBLE = 1e-3 * _RIDGES[0]  # an entry of K that no ridge would notice
_OUTPUT_RANK = 128
_RESIDUAL_ELEMENTS = 2**21
# The share of k(y, y) that the features of a target may leave out. Finer ones would mostly magnify rounding.
_FEATURE_TOLERANCE = 1e-4


def choose_on_grid(
    kernel: Kernel, x: Tensor, y: Tensor, center: bool, kernel_y: Kernel | None = None
) -> tuple[Kernel, float]:
    """The resolved kernel and the ridge with the least leave-one-out error in the (n, c) targets, or their features.

    It tries 13 ridges and 4 multiples of each median, on at most 1,000 distinct rows.
    """
    check_finite(x=x, y=y)
    stretches = _STRETCHES[:1] if kernel.is_resolved else _STRETCHES
    candidates = [by_medians(kernel, resolved(kernel, x)).stretched(stretch) for stretch in stretches]
    with torch.no_grad():
        found = observations(x, y)
        distinct = found.rows if found.copies > 1 else torch.arange(len(x), device=x.device)
        n = len(distinct)
        rows = distinct[spread_rows(min(n, _ROWS), n, x.device)]
        x, y = x.detach()[rows], y.detach()[rows]
        if kernel_y is not None:
            outputs = kernel_y(y).detach()
            y = pivoted_cholesky(outputs, _OUTPUT_RANK, _NEGLIGIBLE * float(outputs.diagonal().mean())).factor
        grams = [candidate(x).detach().widened() for candidate in candidates]
        size = float(grams[0].diagonal().mean()) or 1.0
        shifts = torch.tensor(_RIDGES, dtype=grams[0].dtype, device=x.device) * (size * len(x))
        scores = torch.stack([errors(gram, y, shifts, center, _NEGLIGIBLE * size) for gram in grams])
        best, step = divmod(int(scores.nan_to_num(torch.inf).argmin()), len(_RIDGES))
    # The shift is a ratio of noise to signal, so it is what carries over from a subsample.
    return candidates[best], size * max(_RIDGES[step] * len(x) / n, _RIDGES[0])


def errors(gram: LazyGram, y: Tensor, shifts: Tensor, center: bool, negligible: float) -> Tensor:
    """The mean squared leave-one-out error for each shift."""
    residuals, diagonal = _fits(*_orthogonal_factor(gram, negligible), y, shifts, center)
    return (residuals.square().sum(-1) / diagonal.square()).mean(0)


def target_features(gram: LazyGram, rank: int) -> PivotedCholesky:
    """The features that stand for a variable where it is regressed on another."""
    return pivoted_cholesky(gram, rank, _FEATURE_TOLERANCE * float(gram.diagonal().mean()))


def best_residuals(grams: Sequence[LazyGram], y: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The (n, c) leave-one-out residuals and leverages, each column under the matrix and ridge that suit it best.

    Each matrix is replaced by a factor of at most ``rank`` columns, so time is linear in the rows.
    """
    best, leverages, least = torch.zeros_like(y), torch.zeros_like(y), torch.full_like(y[0], torch.inf)
    for gram in grams:
        size = float(gram.diagonal().mean()) or 1.0
        basis, eigenvalues = _rotated(pivoted_cholesky(gram, rank, _NEGLIGIBLE * size).factor)
        for ridges in y.new_tensor(_RIDGES).split(max(1, _RESIDUAL_ELEMENTS // y.numel())):
            residuals, diagonal = _fits(basis, eigenvalues, y, ridges * (size * len(y)), True)
            residuals /= diagonal[..., None]
            error, step = residuals.square().sum(0).nan_to_num(torch.inf).min(0)
            (better,) = (error < least).nonzero(as_tuple=True)
            best[:, better], leverages[:, better] = residuals[:, step[better], better], 1 - diagonal[:, step[better]]
            least = least.minimum(error)
    return best, leverages


def _fits(basis: Tensor, eigenvalues: Tensor, y: Tensor, shifts: Tensor, center: bool) -> tuple[Tensor, Tensor]:
    """The (n, shifts, c) residuals of the fits to all rows, and 1 less their (n, shifts) leverages."""
    y = y.to(basis.dtype)
    columns = torch.nn.functional.pad(y - y.mean(0) * center, (0, 1), value=1)
    gains = 1 / (eigenvalues[:, None] + shifts)  # (rank, shifts)
    diagonal = 1 - basis.square() @ gains  # (n, shifts)
    shrunk = gains[:, :, None] * (basis.mT @ columns)[:, None]
    residuals = columns[:, None] - torch.tensordot(basis, shrunk, 1)  # (n, shifts, c + 1)
    residuals, of_ones = residuals[..., :-1], residuals[..., -1:]
    if center:
        shares = of_ones / of_ones.sum(0)
        residuals, diagonal = residuals - shares * residuals.sum(0), diagonal - (shares * of_ones)[..., 0]
    return residuals, diagonal


def _orthogonal_factor(gram: LazyGram, negligible: float) -> tuple[Tensor, Tensor]:
    """G and e. In few dimensions a smooth kernel has a low rank, which spares most of the work."""
    factor, _, remainder = pivoted_cholesky(gram, gram.shape[0] // 4 + 1, negligible)
    if remainder.max() <= negligible:
        return _rotated(factor)
    eigenvalues, eigenvectors = torch.linalg.eigh(gram.to_dense())
    eigenvalues = eigenvalues.clamp_min(0)
    return eigenvectors * eigenvalues.sqrt(), eigenvalues


def _rotated(factor: Tensor) -> tuple[Tensor, Tensor]:
    eigenvalues, rotation = torch.linalg.eigh(factor.mT @ factor)
    return factor @ rotation, eigenvalues
