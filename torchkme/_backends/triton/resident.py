"""Tensor-core sweeps whose rows stay in shared memory, and whose wide outputs are summed in registers."""

from collections.abc import Mapping

from torchkme._backends.terms import Factor
from torchkme._backends.triton.packing import Layout
from torchkme._backends.triton.shapes import Shape
from torchkme._backends.triton.tensor import TensorWriter, pack_key
from torchkme._backends.triton.writer import Variant


class ResidentWriter(TensorWriter):
    def __init__(self, variant: Variant, shape: Shape, layouts: Mapping[Factor, Layout]) -> None:
        super().__init__(variant, shape, layouts)
        self._totals: dict[int, str] = {}
        self._walk()

    def _walk(self) -> None:
        """First the tiles that need no mask, then the rest. A branch in one loop would cost moves and registers."""
        loop, (rows, columns) = self.loop, self.shape[:2]
        has_diagonal = self.sweep.pairs != "all" or any(key.x == key.y for key in self.distances)
        corner = f"top // {columns} * {columns}" if has_diagonal else "m"
        self.before.add(
            f"whole = tl.minimum(last + {columns - 1}, m) // {columns} * {columns}",
            f"diagonal = tl.minimum(tl.maximum({corner}, first), whole)",
            f"beyond = tl.minimum(tl.maximum({corner} + {max(rows, columns)}, first), whole)",
        )
        with loop.block(f"for visit in range(first, whole - (beyond - diagonal), {columns})"):
            loop.add("left = visit" + " + tl.where(visit < diagonal, 0, beyond - diagonal)" * has_diagonal)
            self._tile(edge=False)
        plain = "num_stages=1, disable_licm=True"  # what this loop hoisted would take registers from the first
        with loop.block(f"for visit in tl.range(diagonal, beyond + tl.maximum(last - whole, 0), {columns}, {plain})"):
            loop.add("left = visit + tl.where(visit < beyond, 0, whole - beyond)")
            self._tile(edge=True)

    def _padded_width(self, key: Factor) -> str:
        return str(self.layouts[key].width)

    def _features(self, key: Factor) -> str:
        return self.before.let(f"tl.arange(0, {self.layouts[key].width})")

    def _dot_products(self, key: Factor) -> str:
        return self._run_of_products(self.before, key, self._features(key))

    def _contract(self, index: int, tile: str, scale: str) -> None:
        key = pack_key(self.sweep.outputs[index].points)
        features, (pieces, unit, sums) = self._features(key), self._packed_weights(index, tile)
        if index not in self._totals:
            zeros = f"tl.full({self.shape.rows, self.layouts[key].width}, 0, {self.real})"
            total = self._totals[index] = self.before.variable(zeros)
            whole = f"{self._own_points(key, features, sums)} + {total}" if sums else total
            self._commit_chunk(self.after, index, features, whole, scale)
        total = self._totals[index]
        part = f"{self._dot(pieces, self._pieces(self.loop, key, 'y', features))} * {unit}[:, None]"
        self.loop.add(f"{total} = {self._if_sound(f'{total} + {part}', total)}")
