"""The ``torch`` backend: bounded tiles of plain torch calls, on any device. Faster backends subclass it."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchkme._autograd import without_autocast
from torchkme._backends.formulas.factors import grouped, profile_of
from torchkme._backends.profiles import IDENTITY, Profile
from torchkme._backends.terms import X_SIDE, Y_SIDE, Factor, Plan, Term, encode, plan_of, term_shape
from torchkme._backends.tiled_arguments import argument_tile
from torchkme._backends.tiled_formulas import FormulaTile
from torchkme._backends.tiled_profiles import envelope, evaluate, remainder, slowest_decay
from torchkme._inputs import widest_dtype, working_dtype
from torchkme._numerics import nearest_power_of_two, precise_matmul

# Tiles that stay in cache on the CPU, and that outweigh their launches elsewhere.
_CPU_TILE_EDGE = 512
_DEVICE_TILE_EDGE = 1536

_UPPER_DISTANCES = plan_of(encode([Term((Factor("distance", IDENTITY, 0, 0),), pairs="upper")]))


class TiledBackend:
    """Plain tensors in, new contiguous tensors of ``dtype`` out.

    Operands have at most one batch axis, any strides and any floating dtype.
    """

    takes_arrays = False  # whether it also has array_of and on_arrays, for NumPy

    def describe(self) -> str:
        return "available"

    @without_autocast
    def product(self, plan: Plan, operands: Sequence[Tensor], vectors: Tensor, dtype: torch.dtype) -> Tensor:
        """The sum of the terms times ``vectors``: (m, c) to (n, c)."""
        n, _ = plan.matrix_shape(operands)
        shape = (*vectors.shape[:-2], n, vectors.shape[-1])
        totals = vectors.new_zeros(shape, dtype=widest_dtype(vectors.device))
        for tile in _tiles(plan, operands, dtype):
            values = tile.weighted(tile.values)
            totals[..., tile.rows, :] += values @ vectors[..., tile.columns, :].to(dtype)
            if tile.mirrored:
                totals[..., tile.columns, :] += values.mT @ vectors[..., tile.rows, :].to(dtype)
        return totals.to(dtype)

    @without_autocast
    def softmax(self, plan: Plan, operands: Sequence[Tensor], vectors: Tensor, dtype: torch.dtype) -> list[Tensor]:
        """The product of the sum of the terms, with its rows scaled to sum to 1; and the logarithms of its row sums.

        Those are (n, 1), in the widest dtype. No entry is negative. A row of zeros gives zeros and minus infinity,
        and one that meets a point that is not finite gives NaN.
        """
        wide, (n, _) = widest_dtype(vectors.device), plan.matrix_shape(operands)
        vectors = pad(vectors.to(dtype), (0, 1), value=1.0)
        totals = vectors.new_zeros((*vectors.shape[:-2], n, vectors.shape[-1]), dtype=wide)  # over exp(peaks)
        peaks = torch.full_like(totals[..., :1], torch.finfo(dtype).min, dtype=dtype)
        for tile in _tiles(plan, operands, dtype, by_rows=True):
            others, earlier = tile.weighted(tile.values[:-1]), peaks[..., tile.rows, :]
            sizes = (tile.exponents + others.log()).nan_to_num_(-torch.inf, neginf=-torch.inf)
            peak = torch.maximum(earlier, sizes.amax(-1, keepdim=True))
            part = (others * envelope(tile.exponents - peak)) @ vectors[..., tile.columns, :]
            totals[..., tile.rows, :].mul_((earlier - peak).exp_()).add_(part)
            earlier.copy_(peak)
        return softmax_results(plan, operands, totals[..., :-1], totals[..., -1:], peaks, dtype)

    def half_product(self, plan: Plan, operands: Sequence[Tensor], vectors: Tensor, dtype: torch.dtype) -> Tensor:
        """The product with any H for which ``H + H'`` is the sum of the terms, which are symmetric and ``distinct``."""
        return self.product(plan_of(encode([t._replace(pairs="upper") for t in plan.terms])), operands, vectors, dtype)

    def has_cheap_products(self, plan: Plan, operands: Sequence[Tensor], dtype: torch.dtype) -> bool:
        """Whether a product costs far less than a visit to every pair."""
        return False

    def row_sums(self, plan: Plan, operands: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        """The product with a column of ones, for operands without a batch axis."""
        ones = operands[0].new_ones((plan.matrix_shape(operands)[1], 1), dtype=dtype)
        return self.product(plan, operands, ones, dtype)

    @without_autocast
    def form(self, plan: Plan, operands: Sequence[Tensor], wanted: Sequence[int], dtype: torch.dtype) -> list[Tensor]:
        """The sum of all entries of all terms, then its gradient in each ``wanted`` slot.

        The sum is NaN if any point is not finite, even where a profile would map that point to 0.
        """
        wide = widest_dtype(operands[0].device)
        total = nan_unless_finite(plan, operands).to(wide)
        gradients = {slot: operands[slot].new_zeros(operands[slot].shape, dtype=wide) for slot in wanted}
        for tile in _tiles(plan, operands, dtype):
            copies = 2 if tile.mirrored else 1
            total += copies * tile.weighted(tile.values).sum(-1).sum(-1, dtype=wide)
            tile.add_gradients(gradients, copies)
        return [total.to(dtype), *[gradients[slot].to(dtype) for slot in wanted]]

    @without_autocast
    def dense(self, plan: Plan, operands: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        """The sum of the terms as an explicit (n, m) matrix."""
        matrix = operands[0].new_zeros((*plan.batch_shape(operands), *plan.matrix_shape(operands)), dtype=dtype)
        for tile in _tiles(plan, operands, dtype):
            values = tile.weighted(tile.values)
            matrix[..., tile.rows, tile.columns] += values
            if tile.mirrored:
                matrix[..., tile.columns, tile.rows] += values.mT
        return matrix

    def median_pair(self, points: Tensor, present: Tensor | None) -> Tensor:
        """The two present rows of (n, d) points whose distance is the lower median of the non-zero ones, or (0, 0)."""
        n, points = points.shape[-2], points.to(working_dtype(points))
        # The typical step from row to row is a unit that no outlier or absent row can spoil.
        steps = (points - points.roll(1, -2)).abs_().amax(-1)
        step, _ = _positive_median(steps if present is None else steps * present)
        squared = self.squared_distances(points / nearest_power_of_two(step)[..., None], present)
        middle, position = _positive_median(squared)
        return torch.cat([position // n, position % n], -1) * (middle > 0)

    def squared_distances(self, points: Tensor, present: Tensor | None) -> Tensor:
        """The flattened matrix, with zeros for absent rows and on and below the diagonal."""
        squared = self.dense(_UPPER_DISTANCES, [points], working_dtype(points))
        if present is not None:
            squared.masked_fill_(~(present[..., :, None] & present[..., None, :]), 0)
        return squared.flatten(-2)

    def argsort(self, keys: Tensor) -> Tensor:
        return keys.argsort()

    @without_autocast
    def fourier_sums(
        self, points: Tensor, origin: Tensor, frequencies: Tensor, weights: Tensor | None = None
    ) -> Tensor:
        """``sum_i w_i cos(t.(x_i - origin))`` and the same with sin, for each frequency t.

        Shapes (n, d), (d,), (f, d) and (n,) give (2, f), in the widest dtype. Absent weights are 1.
        """
        dtype = working_dtype(points)
        origin, frequencies = origin.to(dtype), frequencies.to(dtype)
        totals = points.new_zeros((2, len(frequencies)), dtype=widest_dtype(points.device))
        rows = max(1, _tile_edge(points) ** 2 // len(frequencies))
        for start in range(0, len(points), rows):
            phases = precise_matmul(points[start : start + rows] - origin, frequencies.T)
            for total, waves in zip(totals, (phases.cos(), phases.sin_()), strict=True):
                total += (waves if weights is None else waves.mul_(weights[start : start + rows, None])).sum(0)
        return totals


def _positive_median(values: Tensor) -> tuple[Tensor, Tensor]:
    """The lower median of the positive entries along the last axis, or 0, and its position. Both keep that axis."""
    values = values.nan_to_num(0)
    falling, rank = values.sort(descending=True), (values > 0).sum(-1, keepdim=True) // 2
    return falling.values.gather(-1, rank), falling.indices.gather(-1, rank)


def contiguous_problems(batch: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Each problem contiguous. What the whole batch shares stays one copy."""
    if batch.stride(0) == 0:
        return batch[:1].to(dtype).contiguous().expand(batch.shape)
    return batch.to(dtype).contiguous()


def softmax_results(
    plan: Plan, operands: Sequence[Tensor], products: Tensor, sums: Tensor, peaks: Tensor, dtype: torch.dtype
) -> list[Tensor]:
    """The means and the logarithms of the sums, from products and sums in units of ``exp(peaks)``."""
    factors = [factor for term in plan.terms for factor in term.factors if factor.argument != "shift"]
    for x, y in {(factor.x, factor.y) for factor in factors}:  # a point that is not finite gives NaN
        sums = sums + (operands[x] * 0).sum(-1, keepdim=True) + (operands[y] * 0).sum((-2, -1), keepdim=True)
    return [(products / sums.masked_fill(sums == 0, 1)).to(dtype), sums.log() + peaks]


def nan_unless_finite(plan: Plan, operands: Sequence[Tensor]) -> Tensor:
    """0 for each problem of the batch, or NaN if one of its points is NaN or infinite."""
    return reduce(torch.add, [(operands[slot] * 0).sum((-2, -1)) for slot in plan.data_slots])


class _Tile:
    """The factors of one term on a block of rows and columns.

    With shifts, or if ``enveloped``, the factors that decay leave their tails to one last value, ``exp(exponents)``.
    """

    def __init__(
        self,
        term: Term,
        operands: Sequence[Tensor],
        rows: slice,
        columns: slice,
        mirrored: bool,
        dtype: torch.dtype,
        enveloped: bool,
    ) -> None:
        self.term, self.rows, self.columns = term, rows, columns
        self.mirrored = mirrored  # stands for its transpose too
        self.scale = term.scale(*term_shape(term, operands))
        self.gain = 1.0 if term.gain is None else operands[term.gain].to(dtype)[..., None, None]
        self.shifts = [factor for factor in term.factors if factor.argument == "shift"]
        self.groups = grouped([factor for factor in term.factors if factor.argument != "shift"])
        self.arguments, self.values = [], []
        self.decays: list[Tensor | None] = []
        enveloped = enveloped or bool(self.shifts)
        for group in self.groups:
            parts = {(role, slot): operands[slot][where].to(dtype) for role, slot, where in self._parts(group)}
            own: dict[str, Any] = {role: parts[role, slot] for role, slot in group[0].roles()}
            factor = group[0]._replace(**own)
            argument = FormulaTile(group, operands, parts) if factor.argument == "formula" else argument_tile(factor)
            profile = profile_of(factor)
            self.decays.append(slowest_decay(profile, argument.q) if enveloped and factor.decays() else None)
            value = _value(profile, argument.q, self.decays[-1])
            if factor.x_offset is not None:
                value.sub_(factor.x_offset).sub_(factor.y_offset.mT)
            self.arguments.append(argument)
            self.values.append(value)
        if enveloped:
            self.exponents = self._exponents(operands)
            self.values.append(envelope(self.exponents))

    def _exponents(self, operands: Sequence[Tensor]) -> Tensor:
        """Summed in the dtype of the shifts, whose rounding would keep normalised rows from summing to 1."""
        parts = [decay for decay in self.decays if decay is not None]
        for shift in self.shifts:
            sides = operands[shift.x][..., self.rows, :], operands[shift.y][..., self.columns, :].mT
            parts += [side.masked_fill(side.isinf(), torch.inf) for side in sides]
        return reduce(torch.sub, parts, torch.zeros_like(self.values[0])).to(self.values[0].dtype)

    def _parts(self, group: Sequence[Factor]) -> Iterator[tuple[str, int, Any]]:
        """Each role in the group, its slot, and the index of this tile's part of that operand."""
        across = self.columns if group[0].argument == "matrix" else slice(None)
        for factor in group:
            for role, slot in factor.roles():
                where = (..., self.rows, across) if role in X_SIDE else (..., self.columns, slice(None))
                yield role, slot, where if role in X_SIDE + Y_SIDE else ...

    def _masked_product(self, values: Sequence[Tensor]) -> Tensor:
        product = reduce(torch.mul, values) if values else torch.ones_like(self.values[0])
        shift = self.rows.start - self.columns.start
        if self.term.pairs == "upper":
            return product.triu(shift + 1)
        if self.term.pairs == "lower":
            return product.tril(shift - 1)
        if self.term.pairs == "distinct" and shift == 0:
            return product.triu(1) + product.tril(-1)
        return product

    def weighted(self, values: Sequence[Tensor]) -> Tensor:
        return self._masked_product(values) * (self.scale * self.gain)

    def add_gradients(self, gradients: dict[int, Tensor], copies: int) -> None:
        if self.term.gain in gradients:
            gradients[self.term.gain] += copies * self.scale * self._masked_product(self.values).sum((-2, -1))
        for shift in self.shifts:
            for slot, part, axis in ((shift.x, self.rows, -1), (shift.y, self.columns, -2)):
                if slot in gradients:
                    gradients[slot][..., part, 0] -= copies * self.weighted(self.values).sum(axis)
        for index, group in enumerate(self.groups):
            others, argument, weights = (
                self.values[:index] + self.values[index + 1 :],
                self.arguments[index],
                None,
            )
            for role, slot, where in self._parts(group):
                if slot not in gradients:
                    continue
                if role in ("x_offset", "y_offset"):
                    gradient = -self.weighted(others).sum(-1 if role == "x_offset" else -2)[..., None]
                else:
                    if weights is None:
                        slope = _value(profile_of(group[0]).derivative(), argument.q, self.decays[index])
                        weights = self.weighted([slope, *others])
                    if isinstance(argument, FormulaTile):
                        gradient = argument.pull(role, slot, weights)
                    else:
                        gradient = argument.pull(role, weights)
                gradients[slot][where].add_(gradient, alpha=copies)


def _value(profile: Profile, q: Tensor, decay: Tensor | None) -> Tensor:
    return evaluate(profile, q) if decay is None else remainder(profile, q, decay)


def _tile_edge(like: Tensor) -> int:
    return _CPU_TILE_EDGE if like.is_cpu else _DEVICE_TILE_EDGE


def _numbers_per_pair(term: Term, operands: Sequence[Tensor]) -> int:
    """Each step of a formula may hold a number per feature or parameter, and it has many steps."""
    slots = [slot for factor in term.factors if factor.argument == "formula" for _, slot in factor.roles()]
    return max([2 * operands[slot].shape[-1] for slot in slots], default=1)


def _tiles(plan: Plan, operands: Sequence[Tensor], dtype: torch.dtype, by_rows: bool = False) -> Iterator[_Tile]:
    """``by_rows`` is for a softmax: each tile has an envelope, and none stands for its transpose."""
    batch = max(1, math.prod(plan.batch_shape(operands)))
    for term in plan.terms:
        edge = max(8, _tile_edge(operands[0]) // math.isqrt(batch * _numbers_per_pair(term, operands)))
        n, m = term_shape(term, operands)
        symmetric = term.is_symmetric() and not by_rows
        for i in range(0, n, edge):
            first = i if symmetric or term.pairs == "upper" else 0
            for j in range(first, min(m, i + 1) if term.pairs == "lower" else m, edge):
                yield _Tile(
                    term, operands, slice(i, i + edge), slice(j, j + edge), symmetric and i != j, dtype, by_rows
                )
