"""Tensor-core sweeps whose rows stay in shared memory, and whose wide outputs are summed in registers."""

from collections.abc import Mapping

from torchkme._backends.terms import Factor
from torchkme._backends.triton.packing import Layout
from torchkme._backends.triton.shapes import Shape
from torchkme._backends.triton.tensor import TensorWriter, pack_key
from torchkme._backends.triton.variant import Variant


class ResidentWriter(TensorWriter):
    regime = "resident"

    def __init__(self, variant: Variant, shape: Shape, layouts: Mapping[Factor, Layout]) -> None:
        super().__init__(variant, shape, layouts)
        self._totals: dict[int, str] = {}
        self._walk()

    def _walk(self) -> None:
        """First the tiles that need no mask, then the rest. A branch in one loop would cost moves and registers."""
        loop, rows, columns = self.loop, self.shape.rows, self.shape.columns
        has_diagonal = self.sweep.pairs != "all" or any(key.x == key.y for key in self.distances)
        corner = f"top // {columns} * {columns}" if has_diagonal else "m"
        loop.add(
            f"whole, diagonal, beyond = helpers.unmasked_bounds(first, last, m, {corner}, {rows}, {columns})",
            "# The tiles that need no mask.",
        )
        with loop.block(f"for visit in range(first, whole - (beyond - diagonal), {columns})"):
            loop.add(
                "left = visit + tl.where(visit < diagonal, 0, beyond - diagonal)" if has_diagonal else "left = visit"
            )
            self._tile(masked=False)
        plain = "num_stages=1, disable_licm=True"  # what this loop hoisted would take registers from the first
        loop.add("# The tiles on the diagonal, and a last one that is not whole.")
        with loop.block(f"for visit in tl.range(diagonal, beyond + tl.maximum(last - whole, 0), {columns}, {plain})"):
            loop.add("left = visit + tl.where(visit < beyond, 0, whole - beyond)")
            self._tile(masked=True)

    def _padded_width(self, key: Factor) -> str:
        return str(self.layouts[key].width)

    def _features(self, key: Factor) -> str:
        return self.before.let("features", f"tl.arange(0, {self.layouts[key].width})")

    def _dot_products(self, key: Factor) -> str:
        return self._run_of_products(self.before, key, self._features(key))

    def _contract(self, index: int, tile: str, scale: str) -> None:
        name, output = self.outputs[index], self.sweep.outputs[index]
        key = pack_key(output.points)
        features, (pieces, units) = self._features(key), self._packed_weights(index, tile)
        if index not in self._totals:
            zeros = f"tl.full({self.shape.rows, self.layouts[key].width}, 0, {self.real})"
            total = self._totals[index] = self.before.variable(f"{name}_products", zeros)
            whole = f"{self._own_points(index, features)} + {total}" if output.reduction == "gaps" else total
            self._commit_chunk(self.after, index, features, whole, scale)
        total, points = self._totals[index], self._column_pieces(key, features)
        part = self.loop.let(f"{name}_part", f"helpers.dot({pieces}, {points}, {self.real}) * {units}[:, None]")
        self.loop.add(f"{total} = {self.if_accurate(f'{total} + {part}', total)}")
