"""Tensor-core sweeps that take the features a chunk at a time.

A wide output then fits in no registers. So a program stores the weights of a group of tiles, and multiplies them out
together, which makes one addition to the output serve the whole group.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from torchkme._backends.terms import Factor
from torchkme._backends.triton.code import Code, Parameter
from torchkme._backends.triton.packing import Layout
from torchkme._backends.triton.shapes import Shape
from torchkme._backends.triton.tensor import TensorWriter, pack_key
from torchkme._backends.triton.variant import Variant


class StreamedWriter(TensorWriter):
    regime = "streamed"

    def __init__(self, variant: Variant, shape: Shape, layouts: Mapping[Factor, Layout]) -> None:
        super().__init__(variant, shape, layouts)
        self._stored: dict[int, str] = {}  # the scales of the outputs whose weights are stored
        for name, output in zip(self.outputs, self.sweep.outputs, strict=True):
            if self._is_packed(output):
                layout, cells = layouts[pack_key(output.points)], shape.rows * shape.group
                self._take_scratch(f"{name}_stored", cells * layout.pieces, layout.dtype)
                self._take_scratch(f"{name}_stored_units", cells // shape.columns, layout.real)
        self._walk()

    def _take_scratch(self, name: str, count: int, dtype: torch.dtype) -> None:
        self.parameters.append(Parameter(name))
        self.scratch[name] = count, dtype
        self.before.add(f"{name} += tl.program_id(0) * {count}")

    def _walk(self) -> None:
        loop, columns, group = self.loop, self.shape.columns, self.shape.group
        with loop.block(f"for corner in range(first, last, {group})"):
            loop.add(f"end = tl.minimum(corner + {group}, last)")
            with loop.block(f"for left in range(corner, end, {columns})"):
                self._tile(masked=True)  # beside so many products, masks cost nothing
            for index, scale in self._stored.items():
                loop.add("tl.debug_barrier()")
                self._contract_stored(index, scale)
                loop.add("tl.debug_barrier()")

    def _padded_width(self, key: Factor) -> str:
        return f"{self.packs[key]}_width"

    @contextmanager
    def _chunks(self, code: Code, key: Factor, size: int) -> Iterator[str]:
        with code.block(f"for start in range(0, {self._padded_width(key)}, {size})"):
            yield code.variable("features", f"start + tl.arange(0, {size})")

    def _dot_products(self, key: Factor) -> str:
        total = self.loop.variable("all_dots", f"tl.full({self.tile}, 0, {self.real})")
        with self._chunks(self.loop, key, self.shape.features) as features:
            self.loop.add(f"{total} += {self._run_of_products(self.loop, key, features)}")
        return total

    def _contract(self, index: int, tile: str, scale: str) -> None:
        name, output = self.outputs[index], self.sweep.outputs[index]
        pieces, units = self._packed_weights(index, tile)
        stored = f"{name}_stored, {name}_stored_units, {pieces}, {units}, {'accurate' if self.distances else True}"
        place = "tl.cast(left - corner, tl.int32)"
        self.loop.add(f"helpers.store_weights({stored}, {place}, lanes, steps, {self.shape.group})")
        self._stored[index] = scale
        if output.reduction == "gaps":
            self.after.add("tl.debug_barrier()")  # other threads added to these cells in the loop: fixes the order
            with self._chunks(self.after, pack_key(output.points), self.shape.features) as features:
                self._commit_chunk(self.after, index, features, self._own_points(index, features), scale)

    def _contract_stored(self, index: int, scale: str) -> None:
        name, key, shape = self.outputs[index], pack_key(self.sweep.outputs[index].points), self.shape
        depth = min(shape.features, shape.columns)  # a unit serves one tile
        with self._chunks(self.loop, key, max(64, shape.columns)) as features:
            tensors = f"{name}_stored, {name}_stored_units, {self.packs[key]}_y"
            place = f"corner, end, lanes, {features}, {self._padded_width(key)}"
            sizes = f"PIECES={self.layouts[key].pieces}, COLUMNS={shape.columns}, DEPTH={depth}, GROUP={shape.group}"
            total = self.loop.variable(f"{name}_products", f"helpers.multiply_stored({tensors}, {place}, {sizes})")
            self._commit_chunk(self.loop, index, features, total, scale)
