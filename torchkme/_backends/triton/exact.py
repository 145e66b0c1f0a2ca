"""Sweeps from explicit differences. They take any term, and are the fastest way for narrow points."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torchkme._backends.terms import Factor
from torchkme._backends.triton.shapes import NARROW, Shape
from torchkme._backends.triton.writer import Variant, Writer, add_to

_CHUNK = "features"  # in place of one feature's index: a run of features, on a new first axis
UNROLL = 8


class ExactWriter(Writer):
    """Rows lie on a tile's last axis, and so across threads: each thread sums its own rows without shuffles.

    Given the shape of a tensor-core sweep as ``repairs``, it covers only the tiles on that sweep's lists.
    """

    column_axis = 0

    def __init__(self, variant: Variant, shape: Shape, repairs: Shape | None = None) -> None:
        super().__init__(variant, shape, repairs.rows // shape.rows if repairs else 1)
        self._wide_arguments: dict[Factor, str] = {}
        self._partial_sums: dict[tuple[int, ...], str] = {}
        if repairs:
            with self._listed_tiles(repairs):
                self._tile(edge=True)
            return
        self.check_finite()
        with self.before.block("if first >= last"):
            self.before.add("return")
        if shape.step:
            self._walk_in_steps()
        else:
            with self.loop.block(f"for left in range(first, last, {shape.columns})"):
                self._tile(edge=True)

    def _walk_in_steps(self) -> None:
        """Column by column, each sum is one chain of fused multiply-adds. Only tiles at an edge pay for masks."""
        loop, (rows, columns) = self.loop, self.shape[:2]
        at_edge = f"if (m < corner + {columns})"
        at_edge += f" | ((top + {rows} > corner) & (top < corner + {columns}))" * (self.sweep.pairs != "all")
        masked_steps = f"for left in range(corner, tl.minimum(corner + {columns}, m), {self.step})"
        whole_steps = f"for offset in tl.range(0, {columns}, {self.step}, loop_unroll_factor={UNROLL})"
        with loop.block(f"for corner in range(first, last, {columns})"):
            with loop.block(at_edge), loop.block(masked_steps):
                self._tile(edge=True)
            with loop.block("else"), loop.block(whole_steps):
                loop.add("left = corner + offset")
                self._tile(edge=False)
            for key, partial in self._partial_sums.items():
                self.add_sums(key, self.row_sums(partial))
                self.loop.add(f"{partial} = tl.full({self.tile}, 0, {self.real})")

    def add_tile(self, key: tuple[int, ...], tile: str) -> str:
        if not self.shape.step:
            return super().add_tile(key, tile)
        if key not in self._partial_sums:
            self._partial_sums[key] = self.before.variable(f"tl.full({self.tile}, 0, {self.real})")
        self.loop.add(f"{self._partial_sums[key]} += {tile}")
        return self.running_sums(key)

    @contextmanager
    def _listed_tiles(self, other: Shape) -> Iterator[None]:
        parts = other.columns // self.shape.columns
        self.extra.append("lists")
        self.before.add(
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
            yield

    def _tile(self, edge: bool) -> None:
        self.masked = edge
        if edge:
            self.start_tile()
        for index, output in enumerate(self.sweep.outputs):
            tile, scale = self.weights(output, edge)
            if self.variant.output_width(output) > NARROW:
                self._reduce_wide(index, tile, scale)
            else:
                self.reduce(index, tile, scale)

    def argument(self, factor: Factor, multiple: str) -> str:
        if self.widths[factor.x] <= NARROW:
            return super().argument(factor, multiple)
        key = factor._replace(profile="")
        if key not in self._wide_arguments:
            total = self._wide_arguments[key] = self.loop.variable(f"tl.full({self.tile}, 0, {self.real})")
            with self._chunks(factor.x):
                self.loop.add(f"{total} += tl.sum({self.summand(factor, _CHUNK)}, 0)")
        return self.stretched(self._wide_arguments[key], multiple)

    def _reduce_wide(self, index: int, tile: str, scale: str) -> None:
        output = self.sweep.outputs[index]
        with self._chunks(output.points.y):
            sums = self.loop.let(f"tl.sum({tile}[None, :, :] * {self.contraction(output, _CHUNK)}, 1)")
            if output.reduction == "metric":
                totals = f"tl.sum(tl.where(inside[None, :], {sums}, 0.0), 1).to(tl.float64) * {scale}"
                self.loop.add(add_to(index, "features", totals, "live"))
                return
            sums += f" * {self.narrowed(scale)}"
            if output.reduction == "gaps" and self.variant.is_per_feature(output.points.metric):
                sums += f" * {self._entries(output.points.metric)}[:, None]"
            cells = f"rows[None, :] * {self.output_width(output)} + features[:, None]"
            self.loop.add(add_to(index, cells, sums, "inside[None, :] & live[:, None]"))

    @contextmanager
    def _chunks(self, slot: int) -> Iterator[None]:
        with self.loop.block(f"for start in range(0, width{slot}, {self.shape.features})"):
            self.loop.add(f"features = start + tl.arange(0, {self.shape.features})", f"live = features < width{slot}")
            yield

    def _load_chunk(self, slot: int, points: str, mask: str) -> str:
        """Loaded with two axes: a load with three would spread the features of all later steps across threads."""
        cells = f"in{slot} + {points}[None, :] * width{slot} + features[:, None]"
        return self.loop.let(f"tl.load({cells}, {mask}[None, :] & live[:, None], 0.0).to({self.real})")

    def _entries(self, slot: int) -> str:
        return self.loop.let(f"tl.load(in{slot} + features, live, 0.0).to({self.real})")

    def row(self, slot: int, k: Any) -> str:
        if k != _CHUNK:
            return super().row(slot, k)
        return self._load_chunk(slot, "rows", "inside") + "[:, None, :]"

    def column(self, slot: int, k: Any) -> str:
        if k != _CHUNK:
            return super().column(slot, k)
        return self._load_chunk(slot, "(left + steps.to(tl.int64))", "present") + "[:, :, None]"

    def entry(self, slot: int, k: Any) -> str:
        return f"{self._entries(slot)}[:, None, None]" if k == _CHUNK else super().entry(slot, k)
