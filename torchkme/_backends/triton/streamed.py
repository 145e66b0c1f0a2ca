"""Tensor-core sweeps that take the features a chunk at a time.

A wide output then fits in no registers. So a program stores the weights of a group of tiles, and multiplies them out
together, which makes one addition to the output serve the whole group.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from torchkme._backends.terms import Factor
from torchkme._backends.triton.code import Code
from torchkme._backends.triton.packing import Layout
from torchkme._backends.triton.shapes import Shape
from torchkme._backends.triton.tensor import TensorWriter, pack_key
from torchkme._backends.triton.writer import Variant


class StreamedWriter(TensorWriter):
    def __init__(self, variant: Variant, shape: Shape, layouts: Mapping[Factor, Layout]) -> None:
        super().__init__(variant, shape, layouts)
        self._stored: dict[int, str] = {}  # the scales of the outputs whose weights are stored
        for index, output in enumerate(self.sweep.outputs):
            if self._is_packed(output):
                layout, cells = layouts[pack_key(output.points)], shape.rows * shape.group
                self._take_scratch(f"weights{index}", cells * layout.pieces, layout.dtype)
                self._take_scratch(f"units{index}", cells // shape.columns, layout.real)
        self._walk()

    def _take_scratch(self, name: str, count: int, dtype: torch.dtype) -> None:
        self.extra.append(name)
        self.scratch.append((count, dtype))
        self.before.add(f"{name} += tl.program_id(0) * {count}")

    def _walk(self) -> None:
        loop, columns, group = self.loop, self.shape.columns, self.shape.group
        with loop.block(f"for corner in range(first, last, {group})"):
            end = loop.variable(f"tl.minimum(corner + {group}, last)")
            with loop.block(f"for left in range(corner, {end}, {columns})"):
                self._tile(edge=True)  # beside so many products, masks cost nothing
            for index, scale in self._stored.items():
                loop.add("tl.debug_barrier()")
                self._contract_stored(index, end, scale)
                loop.add("tl.debug_barrier()")

    def _padded_width(self, key: Factor) -> str:
        return f"{self.names[key]}_width"

    @contextmanager
    def _chunks(self, code: Code, key: Factor) -> Iterator[str]:
        with code.block(f"for start in range(0, {self._padded_width(key)}, {self.shape.features})"):
            yield code.variable(f"start + tl.arange(0, {self.shape.features})")

    def _dot_products(self, key: Factor) -> str:
        total = self.loop.variable(f"tl.full({self.tile}, 0, {self.real})")
        with self._chunks(self.loop, key) as features:
            self.loop.add(f"{total} += {self._run_of_products(self.loop, key, features)}")
        return total

    def _contract(self, index: int, tile: str, scale: str) -> None:
        pieces, unit, sums = self._packed_weights(index, tile)
        self._store(index, pieces, unit, scale)
        if sums:
            key = pack_key(self.sweep.outputs[index].points)
            self.after.add("tl.debug_barrier()")  # other threads added to these cells in the loop: fixes the order
            with self._chunks(self.after, key) as features:
                self._commit_chunk(self.after, index, features, self._own_points(key, features, sums), scale)

    def _store(self, index: int, pieces: list[str], unit: str, scale: str) -> None:
        group, place = self.shape.group, self.loop.let("tl.cast(left - corner, tl.int32)")
        cells = f"weights{index} + {place} + (lanes[:, None] * {len(pieces) * group} + steps[None, :])"
        for number, piece in enumerate(pieces):
            self.loop.add(f"tl.store({cells} + {number * group}, {self._if_sound(piece, '0.0')})")
        units = f"units{index} + {place} // {self.shape.columns} * {self.shape.rows} + lanes"
        self.loop.add(f"tl.store({units}, {self._if_sound(unit, '0.0')})")
        self._stored[index] = scale

    def _contract_stored(self, index: int, end: str, scale: str) -> None:
        key = pack_key(self.sweep.outputs[index].points)
        loop, shape, count, width = self.loop, self.shape, self.layouts[key].pieces, self._padded_width(key)
        across, depth = max(64, shape.columns), min(shape.features, shape.columns)  # a unit serves one tile
        with loop.block(f"for start in range(0, {width}, {across})"):
            features = loop.variable(f"start + tl.arange(0, {across})")
            total = loop.variable(f"tl.full({shape.rows, across}, 0, {self.real})")
            with loop.block(f"for offset in range(0, ({end} - corner).to(tl.int32), {depth})"):
                run = self.before.let(f"tl.arange(0, {depth})")
                cells = f"weights{index} + offset + (lanes[:, None] * {count * shape.group} + {run}[None, :])"
                weights = [loop.let(f"tl.load({cells} + {piece * shape.group})") for piece in range(count)]
                cells = f"{self.names[key]}_y + (corner + offset) * ({count} * {width})"
                cells += f" + ({run}[:, None] * ({count} * {width}) + {features}[None, :])"
                live = f"{features}[None, :] < {width}, 0.0"
                points = [loop.let(f"tl.load({cells} + {piece} * {width}, {live})") for piece in range(count)]
                unit = f"tl.load(units{index} + offset // {shape.columns} * {shape.rows} + lanes)"
                loop.add(f"{total} += {self._dot(weights, points)} * {unit}[:, None]")
            self._commit_chunk(loop, index, features, total, scale)
