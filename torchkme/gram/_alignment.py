"""The inner products of many centred Gram matrices, from one pass over the tiles of each.

A tile of all the matrices is stacked, so that one matrix product serves all pairs. The sums are float64, in which the
centring can wait for the end.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchkme._autograd import is_readable
from torchkme._backends.terms import Terms, to_slots, to_tensors
from torchkme._inputs import to_widest
from torchkme.gram._lazy import LazyGram, for_differences
from torchkme.gram._recomputed import recomputed
from torchkme.gram._reductions import dense

_STACKED_ENTRIES = 2**22
_SHORTEST_EDGE = 64
_SAMPLED_ROWS = 16


class InnerProducts(NamedTuple):
    """Of a left and b right matrices, in the widest dtype."""

    between: Tensor  # (a, b)
    left: Tensor  # (a,): of each with itself
    right: Tensor  # (b,)


def centred_products(left: Sequence[LazyGram], right: Sequence[LazyGram] | None, distinct: bool) -> InnerProducts:
    """``(K.centered(distinct=distinct) * L.centered(distinct=distinct)).sum()`` for symmetric matrices of one size.

    None for ``right`` stands for ``left`` again. A matrix whose centring leaves only rounding counts as 0.
    """
    grams, split = [*left, *(right or ())], None if right is None else len(left)
    n, widths = grams[0].shape[0], [gram.terms[0].factors[0].x.shape[1] for gram in grams]
    if all(gram.is_linear for gram in grams) and sum(widths) < n:
        return _from_moments([gram.centered(distinct=distinct) for gram in grams], split)
    products, rows, levels = _sums([_near_origin(gram) for gram in grams], split, distinct)
    totals = rows.sum(1, keepdim=True)
    by_rows, by_total = (2 / (n - 2), 1 / ((n - 1) * (n - 2))) if distinct else (2 / n, 1 / n**2)
    parts = zip(products, _products(rows, split), _products(totals, split), strict=True)
    between, squares = [entries - by_rows * of_rows + by_total * of_totals for entries, of_rows, of_totals in parts]
    # Each entry has its rounding, and so has the difference above.
    eps = max(torch.finfo(gram.dtype).eps for gram in grams)
    noise = (n * eps * levels) ** 2 + 64 * torch.finfo(squares.dtype).eps * products[1]
    kept = (squares <= noise).logical_not()
    return InnerProducts(between * kept[:split, None] * kept[split:], *_halves(squares * kept, split))


def _from_moments(centred: Sequence[LazyGram], split: int | None) -> InnerProducts:
    """Linear kernels on many rows of few features, for which the engine needs no tiles."""
    own, (left, right) = range(len(centred)), _halves(range(len(centred)), split)
    pairs = sorted({(min(a, b), max(a, b)) for a in left for b in right} | {(a, a) for a in own})
    sums = {(a, b): to_widest((centred[a] * centred[b]).sum()) for a, b in pairs}
    between = torch.stack([torch.stack([sums[min(a, b), max(a, b)] for b in right]) for a in left])
    return InnerProducts(between, *_halves(torch.stack([sums[a, a] for a in own]), split))


def _near_origin(gram: LazyGram) -> LazyGram:
    """A matrix that centres to the same. A few rows can show that the pass which moves the points is needless."""
    points = gram.terms[0].factors[0].x
    if gram.is_linear and is_readable(points):
        few = points.detach()[:_SAMPLED_ROWS].float()
        # Every row must agree, as a single row of padding would make offset points look widely spread.
        if (4 * torch.pairwise_distance(few[1:], few[:-1], eps=0) > torch.linalg.vector_norm(few[1:], dim=1)).all():
            return gram
    return for_differences(gram)[0]


def _sums(grams: Sequence[LazyGram], split: int | None, distinct: bool) -> tuple[Sequence[Tensor], Tensor, Tensor]:
    """The :func:`_products` of the matrices less their levels, the (layers, n) row sums of those, and the levels."""
    n, edge = grams[0].shape[0], max(_SHORTEST_EDGE, math.isqrt(_STACKED_ENTRIES // len(grams)))
    if n <= edge:
        stack = to_widest(torch.stack([gram.to_dense() for gram in grams]))
        levels = stack[:, 0, -1].detach().clone()
        between, squares, rows = _of_stack(stack.sub_(levels[:, None, None]), split, distinct)
        return (between, squares), rows, levels
    levels = to_widest(torch.stack([gram[:1, -1:].detach().to_dense()[0, 0] for gram in grams]))
    count = -(-n // edge)
    spans = [slice(n * index // count, n * (index + 1) // count) for index in range(count)]
    between, squares, rows = [levels.new_zeros(())] * 3
    for i, j in [(row, column) for row in range(count) for column in range(row, count)]:
        first, second, is_diagonal = spans[i], spans[j], i == j
        tiles = [gram[first, second].terms for gram in grams]
        terms, operands = to_slots([term for tile in tiles for term in tile])
        tile = partial(_of_tile, terms, [len(tile) for tile in tiles], split, distinct, is_diagonal)
        products, own, *margins = recomputed(tile, levels, *operands)
        between, squares = [
            total + part * (1 if is_diagonal else 2) for total, part in ((between, products), (squares, own))
        ]
        for span, margin in zip((first, second), margins, strict=False):
            rows = rows + pad(margin, (span.start, n - span.stop))
    return (between, squares), rows, levels


def _of_tile(
    slots: Terms,
    counts: list[int],
    split: int | None,
    distinct: bool,
    is_diagonal: bool,
    levels: Tensor,
    *operands: Tensor,
) -> tuple[Tensor, ...]:
    """Off the diagonal, a tile also stands for its transpose, whose row sums come last."""
    terms = iter(to_tensors(slots, operands))
    tiles = [dense(tuple([next(terms) for _ in range(count)])) for count in counts]
    stack = to_widest(torch.stack(tiles)).sub_(levels[:, None, None])
    return _of_stack(stack, split, distinct) if is_diagonal else (*_of_stack(stack, split, False), stack.sum(1))


def _of_stack(stack: Tensor, split: int | None, without_diagonal: bool) -> tuple[Tensor, Tensor, Tensor]:
    if without_diagonal:
        stack.diagonal(dim1=1, dim2=2).mul_(0)  # which keeps the NaN of an infinite point
    return *_products(stack.flatten(1), split), stack.sum(2)


def _products(vectors: Tensor, split: int | None) -> tuple[Tensor, Tensor]:
    """Of the rows before the split with those after it, and of each row with itself."""
    left, right = _halves(vectors, split)
    between = left @ right.T
    return between, between.diagonal().clone() if split is None else torch.linalg.vecdot(vectors, vectors)


def _halves(both: Any, split: int | None) -> tuple[Any, Any]:
    return (both, both) if split is None else (both[:split], both[split:])
