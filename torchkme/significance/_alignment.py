"""``sum_ij K_ij L[order_i, order_j]`` for centred K and L and many orders, by the cheapest of four exact ways.

No single product serves all orders, as one does for MMD. But scalars and labels have Gram matrices of low rank,
and wide points are cheaper to look up than to compare again.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchkme._out_of_core.rows import spans
from torchkme.features import pivoted_cholesky
from torchkme.gram import LazyGram
from torchkme.significance._shuffles import quadratic_forms

_FEWEST_ROWS_TO_FACTOR, _HIGHEST_RANK = 256, 256
_MOST_STORED_ENTRIES, _BAND_ENTRIES = 2**23, 2**16
# Costs in floating-point operations of a matrix product: one kernel profile, and moving one number.
_PROFILE_COST, _GATHER_COST = 40, 100


class Alignment(NamedTuple):
    compute: Callable[[Tensor], Tensor]  # (count, n) orders to (count,) sums
    elements: int  # of scratch, for each order


def cheapest_alignment(left: LazyGram, right: LazyGram) -> Alignment:
    """For symmetric, uncentred matrices. Either may be the one permuted, as an order is as likely as its inverse."""
    n, dtype = left.shape[0], torch.promote_types(left.dtype, right.dtype)
    factors = [_centred_factor(gram, dtype) for gram in (left, right)]
    ranks = [math.inf if factor is None else factor.shape[1] for factor in factors]
    if ranks[0] < ranks[1]:
        left, right, factors, ranks = right, left, factors[::-1], ranks[::-1]
    options: list[tuple[float, Callable[[], Alignment]]] = []
    options.append((n**2 * (_pair_cost(left) + _pair_cost(right)) / 2, lambda: _fused(left, right)))
    if n**2 <= _MOST_STORED_ENTRIES:
        options.append((n**2 * _GATHER_COST, lambda: _stored(left, right, dtype)))
    high, low = factors
    if low is not None:
        options.append((n**2 * ranks[1], lambda: _one_factor(left, low)))
        if high is not None:
            options.append((2 * n * ranks[0] * ranks[1], lambda: _two_factors(high, low)))
    return min(options, key=lambda option: option[0])[1]()


def _fused(left: LazyGram, right: LazyGram) -> Alignment:
    K, L = left.centrable().centered(), right.centrable().centered()
    elements = sum(operand.numel() for operand in L.operands())
    return Alignment(torch.vmap(lambda order: (K * L[order, order]).sum()), elements)


def _stored(left: LazyGram, right: LazyGram, dtype: torch.dtype) -> Alignment:
    """Over one triangle, in bands of rows that stay in cache."""
    K, L = [gram.centrable().centered().to_dense().to(dtype) for gram in (left, right)]
    n = len(K)
    K = K.triu(1).add_(K.triu())
    bands = spans(n, max(1, _BAND_ENTRIES // n) if K.is_cpu else n)
    rows, entries = K.new_empty(0), K.new_empty(0)  # reused, as fresh pages would cost more than the work

    def compute(orders: Tensor) -> Tensor:
        totals = orders.new_zeros(len(orders), dtype=torch.float64)
        for band in bands:
            torch.index_select(L, 0, orders[:, band].flatten(), out=rows.resize_(0))
            columns = orders[:, None, band.start :].expand(-1, band.stop - band.start, -1)
            torch.gather(rows.view(len(orders), -1, n), 2, columns, out=entries.resize_(0))
            totals += entries.mul_(K[band, band.start :]).sum(2).sum(1, dtype=torch.float64)
        return totals

    return Alignment(compute, 4 * n * bands[0].stop)


def _one_factor(left: LazyGram, factor: Tensor) -> Alignment:
    K = left.centrable().centered()
    diagonal = K.diagonal()

    def compute(orders: Tensor) -> Tensor:
        return quadratic_forms(K, diagonal, _permuted(factor, orders).to(K.dtype)).view(len(orders), -1).sum(1)

    return Alignment(compute, factor.numel())


def _two_factors(left: Tensor, right: Tensor) -> Alignment:
    def compute(orders: Tensor) -> Tensor:
        return (left.T @ _permuted(right, orders)).double().square_().sum(0).view(len(orders), -1).sum(1)

    return Alignment(compute, right.numel())


def _permuted(factor: Tensor, orders: Tensor) -> Tensor:
    """The (n, r) factor in each order, side by side: (n, count * r)."""
    return factor.index_select(0, orders.T.flatten()).view(len(factor), -1)


def _centred_factor(gram: LazyGram, dtype: torch.dtype) -> Tensor | None:
    """F with ``F F' = H K H`` to the precision of ``dtype``, or None if it would have many columns."""
    n = gram.shape[0]
    if n < _FEWEST_ROWS_TO_FACTOR or not gram.positive_definite:
        return None
    limit = min(_HIGHEST_RANK, n // 4)
    factor = pivoted_cholesky(gram, limit).factor
    if not 0 < factor.shape[1] < limit:
        return None
    factor = factor - factor.mean(0)
    variances, directions = torch.linalg.eigh(factor.T @ factor)
    kept: Tensor = factor @ directions[:, variances >= torch.finfo(dtype).eps * variances[-1]]
    return kept.to(dtype)


def _pair_cost(gram: LazyGram) -> float:
    return sum(2 * factor.x.shape[1] + _PROFILE_COST for term in gram.terms for factor in term.factors)
