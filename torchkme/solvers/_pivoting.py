"""Pivoted Cholesky factorisation of a lazy matrix, a block of pivots at a time."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchkme.solvers._base import Matrix

_CANDIDATES = 64  # in one round
_WEAKEST_PIVOT = 0.003  # as a share of the largest residual; weaker ones would magnify rounding
_ROUNDING = 64  # in units of eps times the largest diagonal entry


class PivotedCholesky(NamedTuple):
    """``K = factor @ factor.T`` plus a positive semi-definite remainder.

    Attributes:
        factor: (n, r). Its rows at the pivots are the lower Cholesky factor of ``K[pivots, pivots]``.
        pivots: (r,) row numbers, in the order of the columns.
        residual: (n,), the diagonal of the remainder.
    """

    factor: Tensor
    pivots: Tensor
    residual: Tensor


@torch.no_grad()
def pivoted_factor(
    matrix: Matrix,
    diagonal: Tensor,
    rank: int,
    atol: float = 0.0,
    enough: Callable[[int], float] | None = None,
    ranked: bool = True,
) -> PivotedCholesky:
    """A deterministic, detached factor of a positive semi-definite matrix with this diagonal, in its dtype.

    It stops at ``rank`` columns, or once no entry of the remainder exceeds ``atol``, or only rounding is left, or the
    remainder's trace is at most ``enough(columns so far)``. Unless ``ranked``, it takes strong pivots as they come,
    which is quicker and explains a little less.
    """
    residual = diagonal.clone()
    floor = max(atol, _ROUNDING * torch.finfo(matrix.dtype).eps * residual.max().item())
    columns, pivots = residual.new_empty(rank, len(residual)), residual.new_empty(rank, dtype=torch.long)
    done = 0
    while done < rank and (largest := residual.max().item()) > floor:
        if enough is not None and residual.sum() <= enough(done):
            break
        candidates = _candidates(residual)
        known = columns[:done, candidates]
        remainder = torch.addmm(matrix[candidates, candidates].to_dense(), known.T, known, alpha=-1)
        least = max(floor, _WEAKEST_PIVOT * largest)
        whole = None if ranked else _whole(remainder[: rank - done, : rank - done], least)
        order, triangle = whole or _greedy(remainder.cpu().numpy(), rank - done, least)
        if not order:
            break
        new, chosen = slice(done, done + len(order)), candidates[order]
        block = matrix[chosen].to_dense().addmm_(known[:, order].T, columns[:done], alpha=-1)
        # Solving from the right suits the row-major block, which is then not transposed.
        upper = torch.from_numpy(triangle).to(block.device)
        torch.linalg.solve_triangular(upper, block.T, upper=True, left=False, out=columns[new].T)
        pivots[new], done = chosen, new.stop
        residual.sub_(torch.square(columns[new], out=block).sum(0)).clamp_min_(0).index_fill_(0, chosen, 0)
    return PivotedCholesky(columns[:done].T, pivots[:done], residual)


def _candidates(residual: Tensor) -> Tensor:
    """The row that is worst explained, and rows spread evenly over the remainder's trace.

    Taking only the worst rows would spend the rank on the tails, and leave several times the trace.
    """
    totals = residual.cumsum(0)
    marks = torch.arange(0.5, _CANDIDATES, dtype=totals.dtype, device=totals.device) * (totals[-1] / _CANDIDATES)
    return torch.cat([residual.argmax()[None], torch.searchsorted(totals, marks)]).unique()


def _whole(matrix: Tensor, floor: float) -> tuple[list[int], np.ndarray] | None:
    """As :func:`_greedy` in one library call, if every pivot exceeds ``floor`` in the order given."""
    upper, failure = torch.linalg.cholesky_ex(matrix, upper=True)
    if failure or not upper.diagonal().min() ** 2 > floor:
        return None
    return list(range(len(matrix))), upper.cpu().numpy()


def _greedy(matrix: np.ndarray, rank: int, floor: float) -> tuple[list[int], np.ndarray]:
    """The pivots of a small matrix that exceed ``floor``, largest first, and their upper Cholesky factor."""
    residual, columns = matrix.diagonal().copy(), np.empty_like(matrix)
    order: list[int] = []
    for step in range(min(rank, len(matrix))):
        pivot = int(residual.argmax())
        if not residual[pivot] > floor:
            break
        columns[step] = (matrix[pivot] - columns[:step, pivot] @ columns[:step]) / np.sqrt(residual[pivot])
        residual -= columns[step] ** 2
        residual[pivot] = 0
        order.append(pivot)
    return order, np.triu(columns[: len(order), order])
