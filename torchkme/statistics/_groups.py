"""The mean over groups of the squared MMD within each.

With the groups' probabilities as the columns of P and Q, that is ``<K, P P'> - 2 <K, P Q'> + <K, Q Q'>``: one sweep,
whatever the number of groups. For labels, ``P P'`` is a weight for each row times a ``Delta`` kernel.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from torchkme._autograd import is_readable
from torchkme._columns import columns_of, named
from torchkme._inputs import (
    ArrayLike,
    Weights,
    as_comparable,
    as_sample,
    beside,
    to_widest,
    without_half,
    working_dtype,
)
from torchkme._numerics import with_bad_rows
from torchkme._text import check_not_text
from torchkme.gram import LOCAL, LazyGram, Reducer, Total, for_differences, fused
from torchkme.kernels import Delta, Kernel

_Grams: TypeAlias = Sequence[LazyGram]  # Kxx, Kxy and Kyy

_NO_MASS = 1e-30  # gradients grow as 1 / mass, and must stay within float32's range
_NO_PAIRS = 1e-12  # as a share of all pairs' mass; below it, that of the distinct pairs is rounding
_FEW_GROUPS = 64  # up to here, a column for each is quicker than comparing labels
_MANY_ROWS = 2048  # from here, skipping the pairs across groups repays sorting the rows
_SAME = Delta()


class _Scales(NamedTuple):
    """For one sample: what weighs its rows in the pairs with the other sample, and in the pairs within it."""

    between: Tensor
    within: Tensor

    def of_rows(self, rows: Tensor, dtype: torch.dtype, unbiased: bool) -> "_Scales":
        between = (rows * self.between).to(dtype)
        return _Scales(between, (rows * self.within).to(dtype) if unbiased else between)


def grouped_mmd2(
    x: Tensor,
    y: Tensor,
    groups: tuple[ArrayLike | None, ArrayLike | None],
    weights: tuple[Weights, Weights] | None,
    kernel: Kernel,
    unbiased: bool,
    reducer: Reducer,
) -> Tensor:
    """:func:`torchkme.mmd2` with groups, for comparable samples."""
    (P, is_label_x), (Q, is_label_y) = _as_groups(groups[0], x, "x_groups"), _as_groups(groups[1], y, "y_groups")
    dtype, are_labels = working_dtype(x), is_label_x and is_label_y
    if is_label_x == is_label_y:
        P, Q = as_comparable(P, Q, ("x_groups", "y_groups"))
    elif is_label_x:
        P = _one_hot(check_not_text(P, "Beside memberships, x_groups"), _numbered(Q), dtype)
    else:
        Q = _one_hot(check_not_text(Q, "Beside memberships, y_groups"), _numbered(P), dtype)
    present = None if weights is None else torch.cat([weights[0].present, weights[1].present])
    if not (are_labels or kernel.is_resolved):
        members = torch.cat([P.any(1), Q.any(1)])
        present = members if present is None else members & present
    grams = kernel.grams(x, y, present, reducer)
    nonnegative = kernel.is_conditionally_positive and not unbiased
    # As without groups, distinct pairs of unequal weight depend on a linear kernel's origin.
    may_move = not unbiased or (are_labels and weights is None)

    if are_labels:
        if not P.is_floating_point() and P.dtype is not torch.int64:
            P, Q = P.long(), Q.long()
        is_small = is_readable(P) and x.shape[0] + y.shape[0] < _MANY_ROWS
        if not is_small or (names := P.unique()).shape[0] > _FEW_GROUPS:
            return _from_labels(grams, (P, Q), weights, unbiased, may_move, nonnegative)
        P, Q = _one_hot(P, names, dtype), _one_hot(Q, names, dtype)
    if weights is not None:
        P, Q = P * weights[0].probabilities, Q * weights[1].probabilities
    return _from_memberships(*grams, P, Q, unbiased, may_move, nonnegative=nonnegative)


def _as_groups(groups: ArrayLike | None, sample: Tensor, name: str) -> tuple[Tensor, bool]:
    """(n, 1) labels or floating (n, C) memberships, and whether they are labels."""
    if groups is None:
        raise ValueError(f"{name} is None, but the other sample has groups. Give both x_groups and y_groups.")
    table = as_sample(groups, name, 0)
    if table.shape[0] != sample.shape[0]:
        raise ValueError(
            f"{name} must hold a label or a row of memberships for each of the {sample.shape[0]} rows, "
            f"got shape {tuple(table.shape)}."
        )
    table = beside(table, sample, (name, "its sample"))
    if table.shape[1] == 1:
        is_whole = not table.is_floating_point() and table.dtype is not torch.bool
        if is_whole or getattr(groups, "ndim", 1) == 1:
            return table, True
        if table.is_floating_point() and is_readable(table) and not table.frac().any() and (table != table[:1]).any():
            raise ValueError(
                f"{name} is one column of whole floats, which could be labels or one group's memberships. "
                "Give labels the shape (n,), or give the memberships as weights."
            )
    if table.dtype is not (dtype := working_dtype(table, sample)):
        table = named(check_not_text(table, name).to(dtype), columns_of(table))
    if not (is_readable(table) and table.min().item() >= 0):
        table = named(table * torch.where((table < 0).any(), torch.nan, 1.0), columns_of(table))
    return table, False


def _numbered(memberships: Tensor) -> Tensor:
    return torch.arange(memberships.shape[1], device=memberships.device)


def _one_hot(labels: Tensor, names: Tensor, dtype: torch.dtype) -> Tensor:
    return with_bad_rows((labels == names).to(dtype), labels).to(dtype)  # whatever the labels' own dtype


def _scales(masses: Sequence[Tensor], squares: Sequence[Tensor] | None) -> list[_Scales]:
    """From each group's sum of weights in x and in y, and for the unbiased estimator its sum of squared weights.

    A group that is left out gets 0. The others share the division by their number, half on each side of a pair.
    """
    is_left_out = (masses[0] <= _NO_MASS) | (masses[1] <= _NO_MASS)
    pairs = []
    for mass, square in zip(masses, squares or (), strict=False):
        pairs.append(mass * mass - square)
        is_left_out = is_left_out | (pairs[-1] <= mass * mass * _NO_PAIRS)
    kept = masses[0].new_ones(*masses[0].shape).masked_fill(is_left_out, 0)
    count = kept.sum()
    share = kept * count.masked_fill(count <= 0, 1) ** -0.5
    between = [share / mass.masked_fill(is_left_out, 1) for mass in masses]
    within = [share * mass.masked_fill(is_left_out, 1) ** -0.5 for mass in pairs] or between
    return [_Scales(between[0], within[0]), _Scales(between[1], within[1])]


def _total(grams: _Grams, p: _Scales, q: _Scales, unbiased: bool) -> Total:
    Kxx, Kxy, Kyy = grams
    if unbiased:
        Kxx, Kyy = Kxx.off_diagonal(), Kyy.off_diagonal()
    between = Kxy.weighted(p.between, q.between).total()
    return Kxx.weighted(p.within).total() - 2 * between + Kyy.weighted(q.within).total()


def _about_origin(grams: _Grams, p: _Scales) -> _Grams:
    rows = p.between.detach().sum(1, keepdim=True)
    return for_differences(*grams, weights=rows / (rows.sum() + _NO_MASS))


@fused
def _from_memberships(
    Kxx: LazyGram, Kxy: LazyGram, Kyy: LazyGram, P: Tensor, Q: Tensor, unbiased: bool, may_move: bool
) -> Total:
    wide, grams = [to_widest(P), to_widest(Q)], (Kxx, Kxy, Kyy)
    squares = [(rows * rows).sum(0, keepdim=True) for rows in wide] if unbiased else None
    x_scales, y_scales = _scales([rows.sum(0, keepdim=True) for rows in wide], squares)
    p, q = x_scales.of_rows(wide[0], P.dtype, unbiased), y_scales.of_rows(wide[1], Q.dtype, unbiased)
    return _total(_about_origin(grams, p) if may_move else grams, p, q, unbiased)


def _from_labels(
    grams: _Grams,
    labels: tuple[Tensor, Tensor],
    weights: tuple[Weights, Weights] | None,
    unbiased: bool,
    may_move: bool,
    nonnegative: bool,
) -> Tensor:
    # A group's number is its first place among the sorted labels, so no size depends on their values.
    pooled = torch.cat([without_half(side[:, 0].detach()) for side in labels])
    numbers = torch.searchsorted(pooled.sort().values, pooled).split([side.shape[0] for side in labels])
    given = [side.new_ones(side.shape, dtype=torch.float32) for side in labels]
    given = given if weights is None else [side.probabilities for side in weights]
    wide = [to_widest(with_bad_rows(rows, side)) for rows, side in zip(given, labels, strict=True)]

    def totals(power: int) -> list[Tensor]:
        zeros = wide[0].new_zeros(pooled.shape[0] + 1, 1)  # NaN sorts past the end
        return [zeros.index_add(0, numbers[side], wide[side] ** power) for side in (0, 1)]

    dtype, scales = working_dtype(grams[0], *given), _scales(totals(1), totals(2) if unbiased else None)  # type: ignore[arg-type]
    p, q = [
        _Scales(*[scale[numbers[side]] for scale in scales[side]]).of_rows(wide[side], dtype, unbiased)
        for side in (0, 1)
    ]
    grams = _about_origin(grams, p) if may_move else grams
    if is_readable(pooled) and pooled.shape[0] >= _MANY_ROWS and grams[0].reducer is LOCAL:
        return _group_by_group(grams, numbers, p, q, unbiased, nonnegative)
    same = _SAME.grams(numbers[0].int(), numbers[1].int())
    return _total([gram * mask for gram, mask in zip(grams, same, strict=True)], p, q, unbiased).value(nonnegative)


def _group_by_group(
    grams: _Grams, numbers: Sequence[Tensor], p: _Scales, q: _Scales, unbiased: bool, nonnegative: bool
) -> Tensor:
    """Visits no pair across groups. Those within a factor 2 in size are padded to one shape, and form one batch."""
    counts = torch.stack([side.bincount(minlength=1 + sum(map(len, numbers))) for side in numbers])
    firsts, orders, sizes = counts.cumsum(1) - counts, [side.argsort(stable=True) for side in numbers], counts.amax(0)
    levels = (sizes.max() / sizes).log2().floor()

    def padded(side: int, scales: _Scales, chosen: Tensor) -> tuple[Tensor, _Scales]:
        places = torch.arange(max(1, int(counts[side, chosen].max())), device=chosen.device)
        is_real = places < counts[side, chosen, None]
        rows = orders[side][(firsts[side, chosen, None] + places) * is_real]
        return rows, _Scales(*[scale[rows] * is_real[..., None] for scale in scales])

    def within(x: tuple[Tensor, _Scales], y: tuple[Tensor, _Scales]) -> Tensor:
        (rows, p), (columns, q) = x, y
        blocks = grams[0][rows, rows], grams[1][rows, columns], grams[2][columns, columns]
        return _total(blocks, p, q, unbiased).value(nonnegative)

    batches = [levels == level for level in levels[sizes > 0].unique()]
    return torch.cat([torch.vmap(within)(padded(0, p, chosen), padded(1, q, chosen)) for chosen in batches]).sum()
