"""Sweeps on tensor cores: one product for the arguments, and one more for each wide output, as in flash attention.

A tile in which ``|x|^2 + |y|^2 - 2 x.y`` has cancelled adds nothing and goes on the program's list, which an exact
sweep then works off. So the loop has no slow branch, and none of the registers that one would take.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torchkme._backends import profiles
from torchkme._backends.terms import Factor
from torchkme._backends.triton.code import Code, Parameter
from torchkme._backends.triton.functions import flat_radius
from torchkme._backends.triton.packing import ROW_MULTIPLE, Layout, Packed
from torchkme._backends.triton.shapes import Shape
from torchkme._backends.triton.sweeps import Output
from torchkme._backends.triton.variant import Variant, numbered
from torchkme._backends.triton.writer import Writer

# A squared distance below this share of its row's squared norm has lost too many bits. Only the row's norm is
# needed: a column that close has much the same.
_CANCELLATION_THRESHOLD = 1 / 8


def pack_key(factor: Factor) -> Factor:
    """Factors and outputs with the same key share their packed points."""
    return Factor(factor.argument, "", factor.x, factor.y, factor.metric)


class TensorWriter(Writer):
    """What the two regimes share. They differ in where the points and a wide output's sums are held.

    X and Y are the packed points. The launch reads ``packs``, ``scratch`` and ``transposed`` for the further
    arguments that the kernel takes.
    """

    column_axis = 1

    def __init__(self, variant: Variant, shape: Shape, layouts: Mapping[Factor, Layout]) -> None:
        super().__init__(variant, shape)
        self.layouts = layouts
        self.packs = dict(zip(layouts, numbered("packed" for _ in layouts), strict=True))
        self.scratch: dict[str, tuple[int, torch.dtype]] = {}  # the size of each program's share
        self.transposed: dict[str, int] = {}  # the slots of narrow operands
        self.distances = [key for key in layouts if key.argument == "distance"]
        self.shifts_exponents = self._can_shift_exponents()
        self.check_finite()
        self._locate_packs()

    def _padded_width(self, key: Factor) -> str:
        raise NotImplementedError

    def _dot_products(self, key: Factor) -> str:
        """The tile of X.Y."""
        raise NotImplementedError

    def _contract(self, index: int, tile: str, scale: str) -> None:
        """Adds ``w Y`` to an output, or for gaps ``X sum(w) - w Y``."""
        raise NotImplementedError

    def _tile(self, masked: bool) -> None:
        self.start_tile(masked)
        self._products = {key: self._product(key) for key in self.layouts if key.x is not None}
        weights = [self.weights(index) for index in range(len(self.outputs))]
        self._list_if_cancelled()
        for index, output in enumerate(self.sweep.outputs):
            tile, scale = weights[index]
            if self._is_packed(output):
                self._contract(index, self._off_diagonal(pack_key(output.points), tile), scale)
            else:
                self.reduce(index, tile, scale)

    def _can_shift_exponents(self) -> bool:
        """Whether the weights are one exponential, whose largest in a row is known from the nearest column."""
        first, *others = self.sweep.factors
        profile = profiles.decode(first.profile)
        return (
            (profile.family, len(profile.rates), first.x_offset, others) == ("exp", 1, None, [])
            and pack_key(first) in self.distances
            and self.variant.dtype is torch.float32
            and not self.sweep.has_envelope
            and {output.reduction for output in self.sweep.outputs} - {"total"} == {"gaps"}
        )

    def _is_packed(self, output: Output) -> bool:
        return output.reduction in ("product", "gaps") and pack_key(output.points) in self.layouts

    def _locate_packs(self) -> None:
        whole = ROW_MULTIPLE
        self.before.add(*[f"padded_{size} = ({size} + {whole - 1}) // {whole} * {whole}" for size in "nm"])
        for key, pack in self.packs.items():
            self.parameters += [Parameter(f"{pack}_{field}") for field in (*Packed._fields, "width")]
            self.before.add(
                f"{pack}_x += (problem * padded_n + top) * {self._pitch(key)}",
                f"{pack}_y += problem * padded_m * {self._pitch(key)}",
                f"{pack}_restore += problem * {self.width(key.y)}",
            )
        if self.distances:
            self.parameters.append(Parameter("lists"))
            self.before.add("lists += tl.program_id(0) * (span + 1)", "listed = tl.full((), 0, tl.int32)")
            with self.before.block("if first >= last"):
                self.before.add("tl.store(lists, listed)", "return")
            self.after.add("tl.store(lists, listed)")
        else:
            with self.before.block("if first >= last"):
                self.before.add("return")

    def _pitch(self, key: Factor) -> str:
        """From one packed point to the next."""
        return f"({self.layouts[key].pieces} * {self._padded_width(key)})"

    def _row_pieces(self, code: Code, key: Factor, features: str) -> str:
        form = f"{features}, {self._padded_width(key)}, {self.layouts[key].pieces}"
        return code.let("x_pieces", f"helpers.load_pieces({self.packs[key]}_x, lanes, {form})")

    def _column_pieces(self, key: Factor, features: str) -> str:
        form = f"{features}, {self._padded_width(key)}, {self.layouts[key].pieces}"
        start = f"{self.packs[key]}_y + left * {self._pitch(key)}"
        return self.loop.let("y_pieces", f"helpers.load_pieces({start}, steps, {form})")

    def _run_of_products(self, code: Code, key: Factor, features: str) -> str:
        """X.Y over these features. The rows of x are loaded in ``code``."""
        x, y = self._row_pieces(code, key, features), self._column_pieces(key, features)
        return self.loop.let("dots", f"helpers.dot({x}, helpers.transpose({y}), {self.real})")

    def _product(self, key: Factor) -> str:
        """The tile of X.Y; for a distance, of ``|Y|^2 - 2 X.Y``."""
        products = self._dot_products(key)
        if key.argument == "dot":
            return products
        norms = self._along_columns("y_norms", f"{self.packs[key]}_y_norms + problem * padded_m")
        return self.loop.let("expanded", f"{norms} - 2 * {products}")

    def column(self, slot: int, k: Any) -> str:
        """From a padded transpose, whose loads are aligned and need no mask."""
        name = f"{self.operands[slot]}_transposed"
        if name not in self.transposed:
            self.transposed[name] = slot
            self.parameters.append(Parameter(name))
        start = f"{name} + (problem * {self.widths[slot]} + {k}) * padded_m"
        return self._along_columns(f"{self.operands[slot]}_j{k}", start)

    def _along_columns(self, name: str, start: str) -> str:
        return self.loop.let(name, f"tl.load({self.before.let(f'{name}_ptr', start)} + left + steps)[None, :]")

    def _unit(self, key: Factor) -> str:
        return self.before.let("unit", f"tl.load({self.packs[key]}_unit + problem)")

    def _norms(self, key: Factor) -> str:
        return self.before.let("x_norms", f"tl.load({self.packs[key]}_x_norms + problem * padded_n + rows)")

    def argument(self, factor: Factor, multipliers: Sequence[str] = ()) -> str:
        key = pack_key(factor)
        if key not in self.layouts:
            return super().argument(factor, multipliers)
        multipliers = [*multipliers, self._unit(key)]
        if key.argument == "dot":
            return self.multiplied(self._products[key], multipliers)
        rate = self.rate(multipliers)
        norms, on_diagonal = self.before.let("x_norms_times_rate", f"{self._norms(key)} * {rate}"), "0.0"
        if self.shifts_exponents:  # scales each row's weights into float16's range, at no cost per pair
            shift = self.loop.let("shift", f"helpers.exponent_shift({self._nearest(key)} * {rate} + {norms})")
            self._unshift = self.loop.let("unshift", f"tl.exp2(-{shift})")
            norms, on_diagonal = f"({norms} + {shift})", f"{shift}[:, None]"
        tile = self.loop.let("z", f"{self._products[key]} * {rate} + {norms}[:, None]")
        return self._off_diagonal(key, tile, on_diagonal)

    def _off_diagonal(self, key: Factor, tile: str, fill: str = "0.0") -> str:
        """A point's distance from itself is known, and must not be expanded."""
        if not (self.masked and key.argument == "distance" and key.x == key.y):
            return tile
        return self.loop.let(f"{tile}_off_diagonal", f"tl.where({self.pairs_where('==')}, {fill}, {tile})")

    def _nearest(self, key: Factor) -> str:
        """Each row's least ``|Y|^2 - 2 X.Y`` in this tile."""
        tile = self._off_diagonal(key, self._products[key], 'float("inf")')
        if self.masked:
            tile = f'tl.where({self.kept_pairs()}, {tile}, float("inf"))'
        return self.loop.let("nearest", f"tl.min({tile}, 1)")

    def _list_if_cancelled(self) -> None:
        if self.distances:
            close = " | ".join(f"({self._nearest(key)} < {self._limit(key)})" for key in self.distances)
            tile = f"left // {self.shape.columns}"
            self.loop.add(f"accurate, listed = helpers.list_if_cancelled(lists, listed, {tile}, {close})")

    def _limit(self, key: Factor) -> str:
        """The least accurate ``|Y|^2 - 2 X.Y`` of each row. Below a distance of 1 a feature, float16 underflows."""
        limit = f"{self.width(key.x)} + {self._norms(key)} * {_CANCELLATION_THRESHOLD - 1}"
        # Where the profile is flat a small distance needs no digits, unless another factor picks out close pairs.
        radii = [
            flat_radius(profiles.decode(factor.profile)) if pack_key(factor) == key else 0.0
            for factor in self.sweep.factors
            if pack_key(factor) == key or (factor.argument == "distance" and factor.x_offset is None)
        ]
        if min(radii) and not self.sweep.outputs[0].is_matrix:
            limit += f" - {min(radii)!r} / {self.rate([*self.scalars(key.metric), self._unit(key)])}"
        return self.before.let("limit", f'tl.where(inside, {limit}, -float("inf"))')

    def if_accurate(self, value: str, otherwise: str) -> str:
        return f"tl.where(accurate, {value}, {otherwise})" if self.distances else value

    def row_sums(self, name: str, tile: str) -> str:
        sums = super().row_sums(name, tile)
        return self.if_accurate(f"{sums} * {self._unshift}" if self.shifts_exponents else sums, "0.0")

    def matrix_mask(self) -> list[str]:
        mask = super().matrix_mask()
        if self.distances:
            mask.append(f"(lanes < tl.where(accurate, {self.shape.rows}, 0))[:, None]")
        return mask

    def _packed_weights(self, index: int, tile: str) -> tuple[str, str]:
        """The pieces that multiply Y, each row scaled on its own, and the rows' units."""
        name, output = self.outputs[index], self.sweep.outputs[index]
        layout = self.layouts[pack_key(output.points)]
        if output.reduction == "gaps":
            self.add_tile(name, tile)
        if layout.dtype is torch.float64:
            pieces, units = f"({tile},)", self.before.let("ones", f"tl.full(({self.shape.rows},), 1, tl.float64)")
        elif self.shifts_exponents:
            pieces, units = f"helpers.split({tile}, {layout.pieces})", self._unshift
        else:
            units = self.loop.let(f"{name}_row_units", f"helpers.row_units({tile})")
            pieces = f"helpers.split({tile} * (1 / {units})[:, None], {layout.pieces})"
        return self.loop.let(f"{name}_pieces", pieces), f"-{units}" if output.reduction == "gaps" else units

    def _own_points(self, index: int, features: str) -> str:
        """``X sum(w)`` for gaps, after the loop."""
        x = self._row_pieces(self.after, pack_key(self.sweep.outputs[index].points), features)
        sums, _ = self.running_sums(self.outputs[index])
        return f"helpers.join({x}, {self.real}) * {sums}[:, None]"

    def _commit_chunk(self, code: Code, index: int, features: str, sums: str, scale: str) -> None:
        key = pack_key(self.sweep.outputs[index].points)
        width = self.width(key.y)
        live = code.let("live", f"{features} < {width}")
        restore = f"tl.load({self.packs[key]}_restore + {features}, {live}, 0.0) * {self.narrowed(scale)}"
        result = code.variable(f"{self.outputs[index]}_result", f"({sums}) * {code.let('restore', restore)}[None, :]")
        cells = f"top * {width} + (lanes[:, None] * {width} + {features}[None, :])"
        self.add_to(code, index, cells, result, f"inside[:, None] & {live}[None, :]")
