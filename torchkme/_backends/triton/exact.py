"""Sweeps from explicit differences. They take any term, and are the fastest way for narrow points."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torchkme._backends.terms import Factor
from torchkme._backends.triton.code import Parameter
from torchkme._backends.triton.shapes import NARROW, Shape
from torchkme._backends.triton.variant import Variant
from torchkme._backends.triton.writer import Writer

_CHUNK = "_chunk"  # in place of one feature's index: a run of features, on a new first axis
UNROLL = 8


class ExactWriter(Writer):
    """Rows lie on a tile's last axis, and so across threads: each thread sums its own rows without shuffles.

    Given the shape of a tensor-core sweep as ``repairs``, it covers only the tiles on that sweep's lists.
    """

    column_axis = 0

    def __init__(self, variant: Variant, shape: Shape, repairs: Shape | None = None) -> None:
        super().__init__(variant, shape, repairs.rows // shape.rows if repairs else 1)
        self.regime = "repair" if repairs else "exact"
        self._wide_arguments: dict[Factor, str] = {}
        self._partial_sums: dict[str, str] = {}
        if repairs:
            self._walk_the_list(repairs)
            return
        self.check_finite()
        with self.before.block("if first >= last"):
            self.before.add("return")
        if shape.step:
            self._walk_in_steps()
        else:
            with self.loop.block(f"for left in range(first, last, {shape.columns})"):
                self._tile(masked=True)

    def _walk_in_steps(self) -> None:
        """Column by column, each sum is one chain of fused multiply-adds. Only tiles at an edge pay for masks."""
        loop, rows, columns = self.loop, self.shape.rows, self.shape.columns
        at_edge = f"m < corner + {columns}"
        if self.sweep.pairs != "all":
            at_edge = f"({at_edge}) | ((top + {rows} > corner) & (top < corner + {columns}))"
        masked_steps = f"for left in range(corner, tl.minimum(corner + {columns}, m), {self.step})"
        whole_steps = f"for offset in tl.range(0, {columns}, {self.step}, loop_unroll_factor={UNROLL})"
        with loop.block(f"for corner in range(first, last, {columns})"):
            with loop.block(f"if {at_edge}"), loop.block(masked_steps):
                self._tile(masked=True)
            with loop.block("else"), loop.block(whole_steps):
                loop.add("left = corner + offset")
                self._tile(masked=False)
            for name, partial in self._partial_sums.items():
                self.add_sums(name, self.row_sums(name, partial))
                loop.add(f"{partial} = tl.full({self.tile}, 0, {self.real})")

    def add_tile(self, name: str, tile: str) -> None:
        if not self.shape.step:
            return super().add_tile(name, tile)
        if name not in self._partial_sums:
            zeros = f"tl.full({self.tile}, 0, {self.real})"
            self._partial_sums[name] = self.before.variable(f"{name}_partial", zeros)
        self.loop.add(f"{self._partial_sums[name]} += {tile}")

    def _walk_the_list(self, other: Shape) -> None:
        parts = other.columns // self.shape.columns
        self.parameters.append(Parameter("lists"))
        self.before.add(
            "# A list holds its length, then the tiles that the tensor cores gave up.",
            f"lists += tl.program_id(0) // {other.rows // self.shape.rows} * (span + 1)",
            "listed = tl.load(lists).to(tl.int64)",
        )
        with self.before.block("if (listed == 0) | (top >= n)"):
            self.before.add("return")
        with self.loop.block(f"for part in range(0, listed * {parts})"):
            self.loop.add(
                f"tile = tl.load(lists + (part // {parts} + 1)).to(tl.int64)",
                f"left = tile * {other.columns} + part % {parts} * {self.shape.columns}",
            )
            self._tile(masked=True)

    def _tile(self, masked: bool) -> None:
        self.start_tile(masked)
        for index, output in enumerate(self.sweep.outputs):
            tile, scale = self.weights(index)
            if self.variant.output_width(output) > NARROW:
                self._reduce_wide(index, tile, scale)
            else:
                self.reduce(index, tile, scale)

    def argument(self, factor: Factor, multipliers: Sequence[str] = ()) -> str:
        if self.widths[factor.x] <= NARROW:
            return super().argument(factor, multipliers)
        key = factor._replace(profile="")
        if key not in self._wide_arguments:
            total = self.loop.variable(factor.argument, f"tl.full({self.tile}, 0, {self.real})")
            with self._chunks(factor.x):
                self.loop.add(f"{total} += tl.sum({self.summand(factor, _CHUNK)}, 0)")
            self._wide_arguments[key] = total
        return self.multiplied(self._wide_arguments[key], multipliers)

    def _reduce_wide(self, index: int, tile: str, scale: str) -> None:
        name, output = self.outputs[index], self.sweep.outputs[index]
        with self._chunks(output.points.y):
            products = f"{tile}[None, :, :] * {self.contraction(output, _CHUNK)}"
            sums = self.loop.let(f"{name}_in_tile", f"tl.sum({products}, 1)")
            if output.reduction == "metric":
                totals = f"tl.sum(tl.where(inside[None, :], {sums}, 0.0), 1).to(tl.float64) * {scale}"
                self.add_to(self.loop, index, "features", totals, "live")
                return
            sums += f" * {self.narrowed(scale)}"
            if output.reduction == "gaps" and self.variant.is_per_feature(output.points.metric):
                sums += f" * {self._entries(output.points.metric)}[:, None]"
            cells = f"rows[None, :] * {self.output_width(output)} + features[:, None]"
            self.add_to(self.loop, index, cells, sums, "inside[None, :] & live[:, None]")

    @contextmanager
    def _chunks(self, slot: int) -> Iterator[None]:
        width, chunk = self.width(slot), self.shape.features
        with self.loop.block(f"for start in range(0, {width}, {chunk})"):
            self.loop.add(f"features = start + tl.arange(0, {chunk})", f"live = features < {width}")
            yield

    def _load_chunk(self, slot: int, axis: str, indices: str, exists: str) -> str:
        name = self.operands[slot]
        load = f"helpers.load_chunk({name}_ptr, {indices}, {exists}, features, {self.width(slot)})"
        return self.loop.let(f"{name}_{axis}", f"{load}.to({self.real})")

    def _entries(self, slot: int) -> str:
        name = self.operands[slot]
        return self.loop.let(f"{name}_k", f"tl.load({name}_ptr + features, live, 0.0).to({self.real})")

    def row(self, slot: int, k: Any) -> str:
        if k != _CHUNK:
            return super().row(slot, k)
        return self._load_chunk(slot, "i", "rows", "inside") + "[:, None, :]"

    def column(self, slot: int, k: Any) -> str:
        if k != _CHUNK:
            return super().column(slot, k)
        return self._load_chunk(slot, "j", "left + steps.to(tl.int64)", "present") + "[:, :, None]"

    def entry(self, slot: int, k: Any) -> str:
        return f"{self._entries(slot)}[:, None, None]" if k == _CHUNK else super().entry(slot, k)
