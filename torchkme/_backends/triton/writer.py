"""What the source of every sweep shares: the program's place, narrow operands, weights and row-wise sums."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from torchkme._backends import profiles
from torchkme._backends.profiles import Profile
from torchkme._backends.terms import X_SIDE, Y_SIDE, Factor
from torchkme._backends.triton import functions
from torchkme._backends.triton.code import Code, Parameter, jit
from torchkme._backends.triton.shapes import NARROW, Shape
from torchkme._backends.triton.sweeps import Output, Part
from torchkme._backends.triton.variant import Variant

# A launch starts at `first_program`. The columns are cut into `splits` runs of `span` tiles. With `private` = 1 each
# program has its own targets.
_SIZES = ("first_program", "n", "m", "batch", "splits", "span", "private", "coefficient")
_RELATIONS = {"distinct": "!=", "upper": ">", "lower": "<", "half": ">="}  # of j to i


class Writer:
    """Writes a kernel in three parts: ``before`` the loop over tiles of columns, the ``loop``, and ``after`` it.

    A method that returns text has added the lines that it needs, and returns an expression for the result.
    Offsets that grow with n, m or the batch are 64-bit scalars or live outside the loop; those in a tile are 32-bit.
    """

    regime: str  # starts the kernel's name
    column_axis: int  # of a tile

    def __init__(self, variant: Variant, shape: Shape, parts: int = 1) -> None:
        """With several ``parts``, so many blocks of rows stand in the place of one program of another sweep."""
        self.variant, self.sweep, self.widths, self.shape = variant, variant.sweep, variant.widths, shape
        self.operands, self.outputs = variant.operand_names, variant.output_names
        taken: set[str] = set()
        self.before, self.loop, self.after = Code(taken), Code(taken), Code(taken)
        self.real = "tl.float64" if variant.dtype is torch.float64 else "tl.float32"
        self.step = shape.step or shape.columns
        self.tile = (shape.rows, self.step) if self.column_axis else (self.step, shape.rows)
        self.masked = True  # whether the tile at hand may pass the last column or meet the diagonal
        self.parameters = self._common_parameters()
        self._sums: dict[str, tuple[str, str]] = {}
        self._peak = ""
        self._locate(parts)

    def kernel(self) -> Any:
        description = [f"{self.shape}", "", *self.variant.formula()]
        name = f"{self.regime}_{self.variant.name}"
        return jit(name, self.parameters, description, [self.before, self.loop, self.after])

    def _common_parameters(self) -> list[Parameter]:
        parameters = [Parameter(name, is_int64=True, is_specialised=False) for name in _SIZES]
        for name, width in zip(self.operands, self.widths, strict=True):
            parameters.append(Parameter(f"{name}_ptr", is_specialised=False))
            if self.variant.batched:
                parameters.append(Parameter(f"{name}_stride", is_int64=True, is_specialised=False))
            if width > NARROW:
                parameters.append(Parameter(f"{name}_width"))
        for name, output in zip(self.outputs, self.sweep.outputs, strict=True):
            # One sum for each row may lie anywhere in a stack of such.
            may_be_stacked = output.reduction in ("rows", "product") and self.variant.output_width(output) == 1
            parameters.append(Parameter(f"{name}_out", is_specialised=not may_be_stacked))
        return parameters

    def _locate(self, parts: int) -> None:
        rows, columns = self.shape.rows, self.shape.columns
        self.before.add(
            "# This program takes the rows from `top` on, and the columns from `first` to `last`.",
            f"programs, problem, place, split, top = helpers.locate(first_program, n, splits, {rows}, {parts})",
            f"lanes = tl.arange(0, {rows})",
            f"steps = tl.arange(0, {self.step})",
            "rows = top + lanes",
            "inside = rows < n",
            f"first = split * span * {columns}",
            f"last = tl.minimum(first + span * {columns}, m)",
        )
        if self.sweep.pairs in ("upper", "half"):
            self.before.add(f"first = tl.maximum(first, top // {columns} * {columns})")
        if self.sweep.pairs == "lower":
            self.before.add(f"last = tl.minimum(last, top + {rows})")
        self.before.add("scale = coefficient.to(tl.float64)")
        if self.sweep.mean is not None:
            self.before.add(f"scale = scale / (n.to(tl.float64) * (m - {self.sweep.mean}).to(tl.float64))")
        if self.variant.batched:
            self.before.add(*[f"{name}_ptr += problem * {name}_stride" for name in self.operands])
        for name, output in zip(self.outputs, self.sweep.outputs, strict=True):
            if output.is_matrix:
                self.before.add(f"{name}_out += problem * n * m")
            elif output.reduction in ("total", "metric"):
                own = "place" if parts == 1 else f"(place * {parts} + tl.program_id(0) % {parts})"
                self.before.add(f"{name}_out += ({own} * private * batch + problem) * {self.output_width(output)}")
            else:
                self.before.add(f"{name}_out += (split * private * batch + problem) * n * {self.output_width(output)}")

    def check_finite(self) -> None:
        """Makes a form NaN if a point is not finite. The programs share one pass over the points."""
        if "total" not in self.outputs:
            return
        sides = [(role, getattr(factor, role)) for factor in self.sweep.factors for role in X_SIDE + Y_SIDE]
        counts = {slot: "n" if role in X_SIDE else "m" for role, slot in sides if slot is not None}
        self.before.add(f"found = tl.full((helpers.SCAN,), 0, {self.real})")
        for slot, count in counts.items():
            points = f"{self.operands[slot]}_ptr, {count}.to(tl.int64) * {self.width(slot)}"
            self.before.add(f"found = helpers.scan_for_nonfinite(found, {points}, place, programs)")
        self.before.add("helpers.report_nonfinite(total_out, found)")

    def start_tile(self, masked: bool) -> None:
        self.masked = masked
        if masked:
            self.loop.add(f"present = steps < tl.minimum(m - left, {self.step}).to(tl.int32)")

    def pairs_where(self, relation: str) -> str:
        """The tile of ``j relation i``."""
        diagonal = self.loop.let("diagonal_steps", "helpers.diagonal_steps(lanes, top, left)")
        name = "on_diagonal" if relation == "==" else "in_range"
        return self.loop.let(name, f"{self.by_column('steps')} {relation} {self.by_row(diagonal)}")

    def by_row(self, vector: str) -> str:
        return f"{vector}[:, None]" if self.column_axis else f"{vector}[None, :]"

    def by_column(self, vector: str) -> str:
        return f"{vector}[None, :]" if self.column_axis else f"{vector}[:, None]"

    def width(self, slot: int) -> str:
        return f"{self.operands[slot]}_width" if self.widths[slot] > NARROW else str(self.widths[slot])

    def output_width(self, output: Output) -> str:
        width = self.variant.output_width(output)
        return self.width(output.points.y) if width > NARROW else str(width)

    def scalars(self, *slots: int | None) -> list[str]:
        """Those of the operands that are scalars, in float64."""
        names = [self.operands[slot] for slot in slots if slot is not None and not self.widths[slot]]
        return [self.before.let(name, f"tl.load({name}_ptr).to(tl.float64)") for name in names]

    def narrowed(self, scalar: str) -> str:
        return self.before.let(f"{scalar}_real", f"{scalar}.to({self.real})")

    # Feature k of a narrow operand.

    def row(self, slot: int, k: Any) -> str:
        name = self.operands[slot]
        load = f"tl.load({name}_ptr + rows * {self.widths[slot]} + {k}, inside, 0.0).to({self.real})"
        return self.before.let(f"{name}_i{k}", self.by_row(load))

    def column(self, slot: int, k: Any) -> str:
        name, width = self.operands[slot], self.widths[slot]
        cells = self.loop.let(f"{name}_cells", f"{name}_ptr + left * {width} + steps * {width}")
        load = f"tl.load({cells} + {k}, present, 0.0)" if self.masked else f"tl.load({cells} + {k})"
        return self.loop.let(f"{name}_j{k}", self.by_column(f"{load}.to({self.real})"))

    def entry(self, slot: int, k: Any) -> str:
        name = self.operands[slot]
        return self.before.let(f"{name}_k{k}", f"tl.load({name}_ptr + {k}).to({self.real})")

    def gap(self, x: int, y: int, k: Any) -> str:
        return self.loop.let(f"{self.operands[x]}_gap{k}", f"{self.row(x, k)} - {self.column(y, k)}")

    def summand(self, factor: Factor, k: Any, with_metric: bool = True) -> str:
        """Feature k's share of the factor's argument."""
        if factor.argument == "dot":
            row, column = self.row(factor.x, k), self.column(factor.y, k)
            if self.sweep.origin is not None:
                column = f"({column} - {self.entry(self.sweep.origin, k)})"
            return f"{row} * {column}"
        gap = self.gap(factor.x, factor.y, k)
        other = gap if factor.argument == "distance" else self.gap(factor.u, factor.v, k)
        has_metric = with_metric and self.variant.is_per_feature(factor.metric)
        return f"{gap} * {self.entry(factor.metric, k)} * {other}" if has_metric else f"{gap} * {other}"

    def contraction(self, output: Output, k: Any) -> str:
        """What the weights multiply for feature k of the output."""
        if output.reduction == "product":
            return self.column(output.points.y, k)
        if output.reduction == "gaps":
            return self.gap(output.points.x, output.points.y, k)
        return self.summand(output.points, k, with_metric=False)  # the weight goes first, as the square may overflow

    # Weights.

    def argument(self, factor: Factor, multipliers: Sequence[str] = ()) -> str:
        """The tile of q without its scalar metric, times any float64 scalars."""
        summands = [self.summand(factor, k) for k in range(self.widths[factor.x])]
        return self.multiplied(self.loop.let(factor.argument, " + ".join(summands)), multipliers)

    def rate(self, multipliers: Sequence[str]) -> str:
        """The product of float64 scalars, rounded once."""
        product = " * ".join(["tl.full((), 1, tl.float64)", *multipliers])
        return self.before.let("rate", f"({product}).to({self.real})")

    def multiplied(self, tile: str, multipliers: Sequence[str]) -> str:
        if not multipliers:
            return tile
        rate = self.rate(multipliers)
        return self.loop.let(
            "z", f"helpers.rounded_product({tile}, {rate})" if self.sweep.has_envelope else f"{tile} * {rate}"
        )

    def _gives_up_its_tail(self, factor: Factor) -> bool:
        return self.sweep.has_envelope and factor.decays()

    def _profile_and_input(self, factor: Factor) -> tuple[Profile, str]:
        profile = profiles.decode(factor.profile)
        if self._gives_up_its_tail(factor):
            profile = functions.slowest_first(profile)
        multipliers, rate = self.scalars(factor.metric), functions.leading_rate(profile)
        return profile, self.argument(factor, multipliers if rate == 1 else [*multipliers, repr(rate)])

    def _part(self, part: Part) -> tuple[float, str | None]:
        """A constant, and the tile that it multiplies; None stands for all ones."""
        kind, index = part
        factor = self.sweep.factors[index]
        if kind == "argument":
            q = self.argument(factor)
            if self.variant.dtype is torch.float32:  # so that a far point's weight of 0 stays 0
                q = self.loop.let("bounded", f"tl.minimum({q}, {torch.finfo(torch.float32).max!r})")
            return 1.0, q
        if kind in ("cos", "sin"):
            return 1.0, functions.wave(self.loop, kind, self.argument(factor), self.variant.dtype)
        profile, z = self._profile_and_input(factor)
        if self._gives_up_its_tail(factor):
            wanted = profile.derivative() if kind == "slope" else profile
            return functions.remainder(self.loop, wanted, z, profile, self.variant.dtype)
        if kind == "slope":
            return functions.evaluate(self.loop, profile.derivative(), z)
        constant, tile = functions.evaluate(self.loop, profile, z)
        if factor.x_offset is None:
            return constant, tile
        value = functions.times(tile, constant) if tile else repr(constant)
        centred = f"{value} - {self.row(factor.x_offset, 0)} - {self.column(factor.y_offset, 0)}"
        return 1.0, self.loop.let("centred", centred)

    def weights(self, index: int) -> tuple[str, str]:
        """An output's weights as a tile, and the float64 scalar that multiplies it."""
        name, output = self.outputs[index], self.sweep.outputs[index]
        parts, constant, tiles = output.parts, float(output.multiple), []
        if output.reduction == "metric" and self.is_plain_sum(output):
            _, differentiated = parts[0]
            parts += (("argument", differentiated),)
        for part in parts:
            multiple, tile = self._part(part)
            constant *= multiple
            if tile:
                tiles.append(tile)
        tiles.sort()  # so that equal products are computed once
        if output.reduction == "peak":
            others = f" + helpers.rough_log2({' * '.join(tiles)})" if tiles else ""
            tile, nothing = self.loop.let("log_weights", self._exponent() + others), '-float("inf")'
        else:
            if self.sweep.has_envelope:
                tiles.append(self._envelope(output))
            ones = f"tl.full({self.tile}, 1, {self.real})"
            tile, nothing = self.loop.let(f"{name}_weights", " * ".join(tiles) or ones), "0.0"
        scalars = self.scalars(output.gain, output.points.metric if output.reduction == "gaps" else None)
        scale = self.before.let(f"{name}_scale", " * ".join([functions.times("scale", constant), *scalars]))
        if self.masked:
            if self.sweep.pairs == "half":
                tile = f"tl.where({self.pairs_where('==')}, {tile} * 0.5, {tile})"
            tile = self.loop.let(f"{name}_masked", f"tl.where({self.kept_pairs()}, {tile}, {nothing})")
        return tile, scale

    def _exponent(self) -> str:
        """The tile of the envelope's base-2 logarithm, before any peaks."""
        decaying = filter(self._gives_up_its_tail, self.sweep.factors)
        tails = [functions.tail_exponent(self.loop, *self._profile_and_input(factor)) for factor in decaying]
        exponent = " + ".join(tails) or f"tl.full({self.tile}, 0, {self.real})"
        if self.sweep.shifts:
            of_rows, of_columns = self.sweep.shifts
            for k in (0, 1):  # the large parts cancel first
                exponent += f" - {self.row(of_rows, k)} - {self.column(of_columns, k)}"
        return self.loop.let("exponent", exponent)

    def _envelope(self, output: Output) -> str:
        exponent = self._exponent()
        if self.sweep.peaks is not None:
            exponent += f" - {self.row(self.sweep.peaks, 0)}"
        # A term that is multiplied by 0 may lie far above the others, and its sums must not overflow.
        is_absent = " * ".join(["scale", *self.scalars(output.gain)]) + " == 0"
        largest = round(0.92 * math.log2(torch.finfo(self.variant.dtype).max), 1)
        cap = self.before.let("cap", f'tl.where({is_absent}, -float("inf"), {largest}).to({self.real})')
        return self.loop.let("envelope", f"helpers.envelope({exponent}, {cap})")

    def kept_pairs(self) -> str:
        """The mask of the tile's pairs that the sweep covers."""
        present = self.by_column("present")
        if self.sweep.pairs == "all":
            return present
        return self.loop.let("kept", f"{present} & {self.pairs_where(_RELATIONS[self.sweep.pairs])}")

    # Sums. Each has a name, under which the tiles of every loop find it.

    def is_plain_sum(self, output: Output) -> bool:
        if output.reduction == "metric":
            return not self.variant.is_per_feature(output.points.metric)
        return output.reduction in ("total", "rows")

    def reduce(self, index: int, tile: str, scale: str) -> None:
        """Adds one tile of weights to an output of narrow width."""
        output = self.sweep.outputs[index]
        if output.is_matrix:
            return self.write_matrix(index, tile, scale)
        if output.reduction == "peak":
            return self._raise_peaks(tile, scale)
        for k in range(self.variant.output_width(output)):
            name = self.outputs[index] if self.is_plain_sum(output) else f"{self.outputs[index]}_k{k}"
            is_new = name not in self._sums
            self.add_tile(name, tile if self.is_plain_sum(output) else f"{tile} * {self.contraction(output, k)}")
            if is_new:
                self._commit(index, k, name, scale)

    def add_tile(self, name: str, tile: str) -> None:
        self.add_sums(name, self.row_sums(name, tile))

    def row_sums(self, name: str, tile: str) -> str:
        return self.loop.let(f"{name}_in_tile", f"tl.sum({tile}, {self.column_axis})")

    def running_sums(self, name: str) -> tuple[str, str]:
        """The variables of each row's sum, and of what its rounding has lost."""
        if name not in self._sums:
            sums = self.before.variable(f"{name}_sums", f"tl.full(({self.shape.rows},), 0, {self.real})")
            self._sums[name] = sums, self.before.variable(f"{name}_lost", sums)
        return self._sums[name]

    def add_sums(self, name: str, addends: str) -> None:
        sums, lost = self.running_sums(name)
        self.loop.add(f"{sums}, {lost} = helpers.kahan_add({sums}, {lost}, {addends})")

    def _commit(self, index: int, k: int, name: str, scale: str) -> None:
        output, (sums, lost) = self.sweep.outputs[index], self.running_sums(name)
        result = f"({sums}.to(tl.float64) + {lost}.to(tl.float64)) * {scale}"
        if output.reduction == "gaps" and self.variant.is_per_feature(output.points.metric):
            result += f" * {self.entry(output.points.metric, k)}"
        result = self.after.variable(f"{name}_result", result)
        if output.reduction in ("total", "metric"):
            self.add_to(self.after, index, str(k), f"tl.sum(tl.where(inside, {result}, 0.0), 0)")
        else:
            self.add_to(self.after, index, f"rows * {self.output_width(output)} + {k}", result, "inside")

    def if_accurate(self, value: str, otherwise: str) -> str:
        """For a regime that may leave a tile to the repair."""
        return value

    def _raise_peaks(self, tile: str, scale: str) -> None:
        if not self._peak:
            self._peak = self.before.variable("peak", f'tl.full(({self.shape.rows},), -float("inf"), {self.real})')
            scaled = f"{self._peak} + helpers.rough_log2({self.narrowed(scale)})"
            self.after.add(f"helpers.raise_to(peak_out + rows, {scaled}, inside)")
        raised = f"tl.maximum({self._peak}, tl.max({tile}, {self.column_axis}))"
        self.loop.add(f"{self._peak} = {self.if_accurate(raised, self._peak)}")

    def matrix_mask(self) -> list[str]:
        return [self.by_row("inside"), self.by_column("present")] if self.masked else [self.by_row("inside")]

    def write_matrix(self, index: int, tile: str, scale: str) -> None:
        cells = f"{self.by_column('((left + steps.to(tl.int64)) * n + top)')} + {self.by_row('lanes')}"
        values, mask = f"{tile} * {self.narrowed(scale)}", " & ".join(self.matrix_mask())
        if self.sweep.outputs[index].reduction == "new_matrix":
            self.loop.add(f"tl.store({self.outputs[index]}_out + {cells}, {values}, {mask})")
        else:
            self.add_to(self.loop, index, cells, values, mask)

    def add_to(self, code: Code, index: int, cells: str, values: str, mask: str = "None") -> None:
        code.add(f"helpers.add_to({self.outputs[index]}_out + ({cells}), {values}, {mask})")
