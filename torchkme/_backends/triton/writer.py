"""What the source of every sweep shares: the program's place, narrow operands, weights and row-wise sums."""

from typing import Any, NamedTuple

import torch

from torchkme._backends import profiles
from torchkme._backends.terms import X_SIDE, Y_SIDE, Factor
from torchkme._backends.triton import functions
from torchkme._backends.triton.code import Code, jit
from torchkme._backends.triton.shapes import NARROW, Shape
from torchkme._backends.triton.sweeps import Output, Part, Sweep

# A launch starts at `first_program`. The columns are cut into `splits` runs of `span` tiles. With `private` = 1 each
# program has its own targets.
SIZES = ("first_program", "n", "m", "batch", "splits", "span", "private", "coefficient")


class Variant(NamedTuple):
    """All that a kernel's source depends on."""

    sweep: Sweep
    widths: tuple[int, ...]  # by slot; 0 for a scalar
    dtype: torch.dtype
    batched: bool

    def output_width(self, output: Output) -> int:
        slot = output.points.metric if output.reduction == "metric" else output.points.y
        return 1 if slot is None else max(1, self.widths[slot])

    def is_per_feature(self, metric: int | None) -> bool:
        return metric is not None and self.widths[metric] > 0


class Writer:
    """Writes a kernel in three parts: ``before`` the loop over tiles of columns, the ``loop``, and ``after`` it.

    The kernel takes ``SIZES``, the operands, their batch strides if any, their widths, the targets, then ``extra``.
    Offsets that grow with n, m or the batch are 64-bit scalars or live outside the loop; those in a tile are 32-bit.
    """

    column_axis: int  # of a tile

    def __init__(self, variant: Variant, shape: Shape, parts: int = 1) -> None:
        """With several ``parts``, so many blocks of rows stand in the place of one program of another sweep."""
        self.variant, self.sweep, self.widths, self.shape = variant, variant.sweep, variant.widths, shape
        self.before, self.loop, self.after = Code("held"), Code("t"), Code("end")
        self.real = "tl.float64" if variant.dtype is torch.float64 else "tl.float32"
        self.step = shape.step or shape.columns
        self.tile = (shape.rows, self.step) if self.column_axis else (self.step, shape.rows)
        self.extra: list[str] = []
        self.masked = True  # whether the tile at hand may pass the last column or meet the diagonal
        self._sums: dict[tuple[int, ...], str] = {}
        self._locate(parts)

    def kernel(self) -> Any:
        slots = range(len(self.widths))
        operands = [f"in{slot}" for slot in slots]
        strides = [f"stride{slot}" for slot in slots] * self.variant.batched
        arguments = [f"{name}: tl.int64" for name in SIZES] + operands + [f"{name}: tl.int64" for name in strides]
        arguments += [f"width{slot}" for slot in slots if self.widths[slot] > NARROW]
        arguments += [f"out{index}" for index in range(len(self.sweep.outputs))] + self.extra
        lines = [f"def sweep({', '.join(arguments)}):", *self.before.lines, *self.loop.lines, *self.after.lines, ""]
        stacked = [  # one sum for each row, which may lie anywhere in a stack of such
            f"out{index}"
            for index, output in enumerate(self.sweep.outputs)
            if output.reduction in ("rows", "product") and self.variant.output_width(output) == 1
        ]
        return jit("\n".join(lines), (*SIZES, *operands, *strides, *stacked))

    def _locate(self, parts: int) -> None:
        rows, columns = self.shape[:2]
        self.before.add(
            f"# {self.shape}",
            f"program = first_program + tl.program_id(0) // {parts}",
            f"programs = (n + {rows * parts - 1}) // {rows * parts} * splits",
            "problem = program // programs",
            "place = program % programs",
            "split = place % splits",
            f"top = (place // splits * {parts} + tl.program_id(0) % {parts}) * {rows}",
            f"lanes = tl.arange(0, {rows})",
            f"steps = tl.arange(0, {self.step})",
            "rows = top + lanes",
            "inside = rows < n",
            f"first = split * span * {columns}",
            f"last = tl.minimum(first + span * {columns}, m)",
            "scale = coefficient.to(tl.float64)",
        )
        if self.sweep.pairs in ("upper", "half"):
            self.before.add(f"first = tl.maximum(first, top // {columns} * {columns})")
        if self.sweep.pairs == "lower":
            self.before.add(f"last = tl.minimum(last, top + {rows})")
        if self.sweep.mean is not None:
            self.before.add(f"scale = scale / (n.to(tl.float64) * (m - {self.sweep.mean}).to(tl.float64))")
        if self.variant.batched:
            self.before.add(*[f"in{slot} += problem * stride{slot}" for slot in range(len(self.widths))])
        for index, output in enumerate(self.sweep.outputs):
            if output.reduction in ("matrix", "new_matrix"):
                self.before.add(f"out{index} += problem * n * m")
            elif output.reduction in ("total", "metric"):
                own = f"(place * {parts} + tl.program_id(0) % {parts})"
                self.before.add(f"out{index} += ({own} * private * batch + problem) * {self.output_width(output)}")
            else:
                self.before.add(f"out{index} += (split * private * batch + problem) * n * {self.output_width(output)}")

    def check_finite(self) -> None:
        """Makes a form NaN if a point is not finite. The programs share one pass over the points."""
        totals = [index for index, output in enumerate(self.sweep.outputs) if output.reduction == "total"]
        if not totals:
            return
        sides = [(role, getattr(factor, role)) for factor in self.sweep.factors for role in X_SIDE + Y_SIDE]
        sizes = {slot: f"{'n' if role in X_SIDE else 'm'}.to(tl.int64)" for role, slot in sides if slot is not None}
        self.before.add(f"poison = tl.full((512,), 0, {self.real})")
        for slot, rows in sizes.items():
            size = self.before.let(f"{rows} * {self.width(slot)}")
            with self.before.block(f"for scanned in range(place * 512, {size}, programs * 512)"):
                cells = self.before.let("scanned + tl.arange(0, 512)")
                self.before.add(f"poison += tl.load(in{slot} + {cells}, {cells} < {size}, 0.0).to({self.real}) * 0")
        found = self.before.let("tl.sum(poison, 0).to(tl.float64)")
        self.before.add(f'tl.atomic_add(out{totals[0]}, {found}, {found} != 0, sem="relaxed")')

    def start_tile(self) -> None:
        self.loop.add(f"present = steps < tl.minimum(m - left, {self.step}).to(tl.int32)")

    def pairs_where(self, relation: str) -> str:
        """The tile of ``j relation i``, in 32 bits."""
        shift = self.loop.let("tl.maximum(tl.minimum(top - left, 65536), -65536).to(tl.int32)")
        return self.loop.let(f"{self.by_column('steps')} {relation} {self.by_row(f'(lanes + {shift})')}")

    def by_row(self, vector: str) -> str:
        return f"{vector}[:, None]" if self.column_axis else f"{vector}[None, :]"

    def by_column(self, vector: str) -> str:
        return f"{vector}[None, :]" if self.column_axis else f"{vector}[:, None]"

    def width(self, slot: int) -> str:
        return f"width{slot}" if self.widths[slot] > NARROW else str(self.widths[slot])

    def output_width(self, output: Output) -> str:
        width = self.variant.output_width(output)
        return self.width(output.points.y) if width > NARROW else str(width)

    def scalar(self, slot: int | None) -> str:
        """A factor for float64 expressions: the operand if it is a scalar, else nothing."""
        is_scalar = slot is not None and not self.widths[slot]
        return " * " + self.before.let(f"tl.load(in{slot}).to(tl.float64)") if is_scalar else ""

    # Feature k of a narrow operand.

    def row(self, slot: int, k: Any) -> str:
        load = f"tl.load(in{slot} + rows * {self.widths[slot]} + {k}, inside, 0.0).to({self.real})"
        return self.before.let(self.by_row(load))

    def column(self, slot: int, k: Any) -> str:
        width, mask = self.widths[slot], ", present, 0.0" * self.masked
        cells = self.loop.let(f"in{slot} + left * {width} + steps * {width}")
        return self.loop.let(self.by_column(f"tl.load({cells} + {k}{mask}).to({self.real})"))

    def entry(self, slot: int, k: Any) -> str:
        return self.before.let(f"tl.load(in{slot} + {k}).to({self.real})")

    def gap(self, x: int, y: int, k: Any) -> str:
        return self.loop.let(f"{self.row(x, k)} - {self.column(y, k)}")

    def summand(self, factor: Factor, k: Any, with_metric: bool = True) -> str:
        """Feature k's share of the factor's argument."""
        if factor.argument == "dot":
            moved = "" if self.sweep.origin is None else f" - {self.entry(self.sweep.origin, k)}"
            return f"{self.row(factor.x, k)} * ({self.column(factor.y, k)}{moved})"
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

    def argument(self, factor: Factor, multiple: str) -> str:
        """The tile of q before its scalar metric. ``multiple`` is empty or further factors, as in ``" * a * b"``."""
        return self.stretched(self.narrow_argument(factor), multiple)

    def narrow_argument(self, factor: Factor) -> str:
        return self.loop.let(" + ".join(self.summand(factor, k) for k in range(self.widths[factor.x])))

    def stretch(self, multiple: str) -> str:
        return self.before.let(f"(tl.full((), 1, tl.float64){multiple}).to({self.real})")

    def narrowed(self, scale: str) -> str:
        return self.before.let(f"{scale}.to({self.real})")

    def stretched(self, tile: str, multiple: str) -> str:
        return self.loop.let(f"{tile} * {self.stretch(multiple)}") if multiple else tile

    def profile_input(self, factor: Factor) -> str:
        rate = functions.leading_rate(profiles.decode(factor.profile))
        return self.argument(factor, functions.times(self.scalar(factor.metric), rate))

    def _part(self, part: Part) -> tuple[float, str | None]:
        kind, factor = part[0], self.sweep.factors[part[1]]
        if kind == "argument":
            largest = torch.finfo(torch.float32).max  # so that a far point's weight of 0 stays 0
            q = self.argument(factor, "")
            return 1.0, self.loop.let(f"tl.minimum({q}, {largest!r})") if self.variant.dtype is torch.float32 else q
        if kind in ("cos", "sin"):
            return 1.0, functions.wave(self.loop, kind, self.argument(factor, ""), self.variant.dtype)
        profile, z = profiles.decode(factor.profile), self.profile_input(factor)
        if kind == "slope":
            return functions.evaluate(self.loop, profile.derivative(), z, self.variant.dtype)
        constant, tile = functions.evaluate(self.loop, profile, z, self.variant.dtype)
        if factor.x_offset is None:
            return constant, tile
        value = functions.times(tile, constant) if tile else repr(constant)
        return 1.0, self.loop.let(f"{value} - {self.row(factor.x_offset, 0)} - {self.column(factor.y_offset, 0)}")

    def weights(self, output: Output, edge: bool) -> tuple[str, str]:
        """The output's weights as a tile, and the float64 scalar that multiplies it."""
        parts, constant, tiles = output.parts, float(output.multiple), []
        if output.reduction == "metric" and self.is_plain_sum(output):
            parts += (("argument", parts[0][1]),)
        for part in parts:
            multiple, tile = self._part(part)
            constant *= multiple
            tiles += [tile] if tile else []
        tile = self.loop.let(" * ".join(sorted(tiles)) or f"tl.full({self.tile}, 1, {self.real})")
        metric = self.scalar(output.points.metric) if output.reduction == "gaps" else ""
        scale = self.before.let(functions.times("scale", constant) + self.scalar(output.gain) + metric)
        return (self._on_pairs(tile) if edge else tile), scale

    def kept_pairs(self) -> str:
        """The mask of the tile's pairs that the sweep covers."""
        present = self.by_column("present")
        if self.sweep.pairs == "all":
            return present
        relation = {"distinct": "!=", "upper": ">", "lower": "<", "half": ">="}[self.sweep.pairs]
        return self.loop.let(f"{present} & {self.pairs_where(relation)}")

    def _on_pairs(self, tile: str) -> str:
        if self.sweep.pairs == "half":
            tile = f"tl.where({self.pairs_where('==')}, {tile} * 0.5, {tile})"
        return self.loop.let(f"tl.where({self.kept_pairs()}, {tile}, 0.0)")

    # Sums.

    def is_plain_sum(self, output: Output) -> bool:
        if output.reduction == "metric":
            return not self.variant.is_per_feature(output.points.metric)
        return output.reduction in ("total", "rows")

    def reduce(self, index: int, tile: str, scale: str) -> None:
        """Adds one tile of weights to an output of narrow width."""
        output = self.sweep.outputs[index]
        if output.reduction in ("matrix", "new_matrix"):
            return self.write_matrix(index, tile, scale)
        is_sum = self.is_plain_sum(output)
        for k in range(self.variant.output_width(output)):
            is_new = (index, k) not in self._sums
            total = self.add_tile((index, k), tile if is_sum else f"{tile} * {self.contraction(output, k)}")
            if is_new:
                self._commit(index, k, total, scale)

    def add_tile(self, key: tuple[int, ...], tile: str) -> str:
        """Adds the tile's row sums to the running sums of this key, and returns their name."""
        return self.add_sums(key, self.row_sums(tile))

    def running_sums(self, key: tuple[int, ...]) -> str:
        if key not in self._sums:
            self._sums[key] = self.before.variable(f"tl.full(({self.shape.rows},), 0, {self.real})")
            self.before.add(f"{self._sums[key]}_lost = {self._sums[key]}")
        return self._sums[key]

    def add_sums(self, key: tuple[int, ...], sums: str) -> str:
        """By Kahan's method: a row may have 10^8 columns."""
        total = self.running_sums(key)
        step = self.loop.variable(f"{sums} + {total}_lost")
        grown = self.loop.variable(f"{total} + {step}")
        self.loop.add(f"{total}_lost = {step} - ({grown} - {total})", f"{total} = {grown}")
        return total

    def row_sums(self, tile: str) -> str:
        return self.loop.let(f"tl.sum({tile}, {self.column_axis})")

    def _commit(self, index: int, k: int, total: str, scale: str) -> None:
        output = self.sweep.outputs[index]
        sums = f"({total}.to(tl.float64) + {total}_lost.to(tl.float64)) * {scale}"
        if output.reduction in ("total", "metric"):
            self.after.add(add_to(index, str(k), f"tl.sum(tl.where(inside, {sums}, 0.0), 0)"))
            return
        if output.reduction == "gaps" and self.variant.is_per_feature(output.points.metric):
            sums += f" * {self.entry(output.points.metric, k)}"
        self.after.add(add_to(index, f"rows * {self.output_width(output)} + {k}", sums, "inside"))

    def write_matrix(self, index: int, tile: str, scale: str, condition: str = "") -> None:
        cells = f"{self.by_column('((left + steps.to(tl.int64)) * n + top)')} + {self.by_row('lanes')}"
        values = f"{tile} * {self.narrowed(scale)}"
        mask = self.by_row("inside") + f" & {self.by_column('present')}" * self.masked
        if self.sweep.outputs[index].reduction == "new_matrix":
            self.loop.add(f"tl.store(out{index} + {cells}, {values}, {mask}{condition})")
        else:
            self.loop.add(add_to(index, cells, values, mask + condition))


def add_to(index: int, cells: str, values: str, mask: str = "None") -> str:
    """The line that adds to a target. Nothing reads a target during the kernel, so no ordering is needed."""
    return f'tl.atomic_add(out{index} + ({cells}), ({values}).to(out{index}.dtype.element_ty), {mask}, sem="relaxed")'
