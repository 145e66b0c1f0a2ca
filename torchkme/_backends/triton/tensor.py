"""Sweeps on tensor cores: one product for the arguments, and one more for each wide output, as in flash attention.

A tile in which ``|x|^2 + |y|^2 - 2 x.y`` has cancelled adds nothing and goes on the program's list, which an exact
sweep then works off. So the loop has no slow branch, and none of the registers that one would take.
"""

from collections.abc import Mapping
from typing import Any

import torch

from torchkme._backends import profiles
from torchkme._backends.terms import Factor
from torchkme._backends.triton.code import Code
from torchkme._backends.triton.functions import flat_radius
from torchkme._backends.triton.packing import LEAST, ROW_MULTIPLE, TOP, Layout, Packed
from torchkme._backends.triton.shapes import Shape
from torchkme._backends.triton.sweeps import Output
from torchkme._backends.triton.writer import Variant, Writer, add_to

# A squared distance below this share of its row's squared norm has lost too many bits. Only the row's norm is
# needed: a column that close has much the same.
_CANCELLATION_THRESHOLD = 1 / 8
_LIFTED_TO = 4  # a higher power of 2 would cost the exponent more bits than it spares the small weights


def pack_key(factor: Factor) -> Factor:
    """Factors and outputs with the same key share their packed points."""
    return Factor(factor.argument, "", factor.x, factor.y, factor.metric)


class TensorWriter(Writer):
    """What the two regimes share. They differ in where the points and a wide output's sums are held."""

    column_axis = 1

    def __init__(self, variant: Variant, shape: Shape, layouts: Mapping[Factor, Layout]) -> None:
        super().__init__(variant, shape)
        self.layouts, self.names = layouts, {key: f"pack{index}" for index, key in enumerate(layouts)}
        self.distances = [key for key in layouts if key.argument == "distance"]
        self.lifted = self._can_lift()
        # The kernel takes the packs, then any lists, then each program's scratch, then the transposed slots.
        self.scratch: list[tuple[int, torch.dtype]] = []
        self.transposed: list[int] = []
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

    def _tile(self, edge: bool) -> None:
        self.masked = edge
        if edge:
            self.start_tile()
        self.products = {key: self._product(key) for key in self.layouts if key.x is not None}
        weights = [self.weights(output, edge) for output in self.sweep.outputs]
        self._judge()
        for index, output in enumerate(self.sweep.outputs):
            tile, scale = weights[index]
            if self._is_packed(output):
                self._contract(index, self._off_diagonal(pack_key(output.points), tile), scale)
            else:
                self.reduce(index, tile, scale)

    def _can_lift(self) -> bool:
        """Whether the weights are one exponential, whose largest in a row is known from the nearest column."""
        first, *others = self.sweep.factors
        profile = profiles.decode(first.profile)
        return (
            (profile.family, len(profile.rates), first.x_offset, others) == ("exp", 1, None, [])
            and pack_key(first) in self.distances
            and self.variant.dtype is torch.float32
            and {output.reduction for output in self.sweep.outputs} - {"total"} == {"gaps"}
        )

    def _is_packed(self, output: Output) -> bool:
        return output.reduction in ("product", "gaps") and pack_key(output.points) in self.layouts

    def _locate_packs(self) -> None:
        whole = ROW_MULTIPLE
        self.before.add(*[f"padded_{size} = ({size} + {whole - 1}) // {whole} * {whole}" for size in "nm"])
        for key, name in self.names.items():
            self.extra += [f"{name}_{field}" for field in Packed._fields] + [f"{name}_width"]
            pitch = f"({self.layouts[key].pieces} * {self._padded_width(key)})"
            self.before.add(
                f"{name}_x += (problem * padded_n + top) * {pitch}",
                f"{name}_y += problem * padded_m * {pitch}",
                f"{name}_restore += problem * {self.width(key.y)}",
            )
        if self.distances:
            self.extra.append("lists")
            self.before.add("lists += tl.program_id(0) * (span + 1)", "listed = tl.full((), 0, tl.int32)")
            with self.before.block("if first >= last"):
                self.before.add("tl.store(lists, listed)", "return")
            self.after.add("tl.store(lists, listed)")
        else:
            with self.before.block("if first >= last"):
                self.before.add("return")

    def _pieces(self, code: Code, key: Factor, side: str, features: str) -> list[str]:
        """The high and low halves of this tile's rows of x or y."""
        pieces, width = self.layouts[key].pieces, self._padded_width(key)
        start, points = ("", "lanes") if side == "x" else (f" + left * ({pieces} * {width})", "steps")
        cells = f"{self.names[key]}_{side}{start} + ({points}[:, None] * ({pieces} * {width}) + {features}[None, :]"
        return [code.let(f"tl.load({cells} + {piece} * {width}))") for piece in range(pieces)]

    def _dot(self, left: list[str], right: list[str]) -> str:
        """Tensor cores truncate as they add, so the small products go first, and every sum starts from 0."""
        total = "None"
        for i, j in [(1, 0), (0, 1), (0, 0)] if len(left) == 2 else [(0, 0)]:
            total = self.loop.variable(f"tl.dot({left[i]}, {right[j]}, {total}, out_dtype={self.real})")
        return total

    def _run_of_products(self, code: Code, key: Factor, features: str) -> str:
        """X.Y over these features. The rows of x are loaded in ``code``."""
        x = self._pieces(code, key, "x", features)
        return self._dot(x, [f"tl.trans({piece})" for piece in self._pieces(self.loop, key, "y", features)])

    def _product(self, key: Factor) -> str:
        """The tile of X.Y; for a distance, of ``|Y|^2 - 2 X.Y``."""
        products = self._dot_products(key)
        if key.argument == "dot":
            return products
        norms = self._along_columns(f"{self.names[key]}_y_norms + problem * padded_m")
        return self.loop.let(f"{norms} - 2 * {products}")

    def column(self, slot: int, k: Any) -> str:
        """From a padded transpose, whose loads are aligned and need no mask."""
        if slot not in self.transposed:
            self.transposed.append(slot)
            self.extra.append(f"columns{slot}")
        return self._along_columns(f"columns{slot} + (problem * {self.widths[slot]} + {k}) * padded_m")

    def _along_columns(self, start: str) -> str:
        return self.loop.let(f"tl.load({self.before.let(start)} + left + steps)[None, :]")

    def _unit(self, key: Factor) -> str:
        return " * " + self.before.let(f"tl.load({self.names[key]}_unit + problem)")

    def _norms(self, key: Factor) -> str:
        return self.before.let(f"tl.load({self.names[key]}_x_norms + problem * padded_n + rows)")

    def argument(self, factor: Factor, multiple: str) -> str:
        key = pack_key(factor)
        if key not in self.layouts:
            return super().argument(factor, multiple)
        multiple += self._unit(key)
        if key.argument == "dot":
            return self.stretched(self.products[key], multiple)
        norms, own = self.before.let(f"{self._norms(key)} * {self.stretch(multiple)}"), "0.0"
        if self.lifted:
            lift = self._lift(self.stretch(multiple), norms)
            norms, own = f"({norms} + {lift})", f"{lift}[:, None]"
        tile = self.loop.let(f"{self.products[key]} * {self.stretch(multiple)} + {norms}[:, None]")
        return self._off_diagonal(key, tile, own)

    def _off_diagonal(self, key: Factor, tile: str, fill: str = "0.0") -> str:
        """A point's distance from itself is known, and must not be expanded."""
        if not (self.masked and key.argument == "distance" and key.x == key.y):
            return tile
        return self.loop.let(f"tl.where({self.pairs_where('==')}, {fill}, {tile})")

    def _nearest(self, key: Factor) -> str:
        """Each row's least ``|Y|^2 - 2 X.Y`` in this tile."""
        tile = self._off_diagonal(key, self.products[key], 'float("inf")')
        tile = f'tl.where({self.kept_pairs()}, {tile}, float("inf"))' if self.masked else tile
        return self.loop.let(f"tl.min({tile}, 1)")

    def _lift(self, stretch: str, norms: str) -> str:
        """The power of 2 that brings each row's largest exponential near 1. It joins the exponent for free."""
        largest = f"{self._nearest(self.distances[0])} * {stretch} + {norms}"
        lift = self.loop.let(f"tl.floor({_LIFTED_TO} - tl.maximum({largest}, {_LIFTED_TO - 126}))")
        self._lowering = self.loop.let(f"tl.exp2(-{lift})")
        return lift

    def _judge(self) -> None:
        """Lists the tile unless it is sound."""
        if not self.distances:
            return
        close = " | ".join(f"({self._nearest(key)} < {self._limit(key)})" for key in self.distances)
        self.loop.add(
            f"spoilt = tl.max(({close}).to(tl.int32), 0)",
            "sound = spoilt == 0",
            f"tl.store(lists + 1 + listed, left // {self.shape.columns}, spoilt > 0)",
            "listed += spoilt",
        )

    def _limit(self, key: Factor) -> str:
        """The least sound ``|Y|^2 - 2 X.Y`` of each row. Below a distance of 1 a feature, float16 underflows."""
        limit = f"{self.width(key.x)} + {self._norms(key)} * {_CANCELLATION_THRESHOLD - 1}"
        # Where the profile is flat a small distance needs no digits, unless another factor picks out close pairs.
        radii = [
            flat_radius(profiles.decode(factor.profile)) if pack_key(factor) == key else 0.0
            for factor in self.sweep.factors
            if pack_key(factor) == key or (factor.argument == "distance" and factor.x_offset is None)
        ]
        if min(radii) and self.sweep.outputs[0].reduction not in ("matrix", "new_matrix"):
            limit += f" - {min(radii)!r} / {self.stretch(self.scalar(key.metric) + self._unit(key))}"
        return self.before.let(f'tl.where(inside, {limit}, -float("inf"))')

    def _if_sound(self, value: str, otherwise: str) -> str:
        return f"tl.where(sound, {value}, {otherwise})" if self.distances else value

    def _sound_mask(self) -> str:
        return f" & (lanes < tl.where(sound, {self.shape.rows}, 0))[:, None]" if self.distances else ""

    def row_sums(self, tile: str) -> str:
        sums = super().row_sums(tile)
        return self._if_sound(f"{sums} * {self._lowering}" if self.lifted else sums, "0.0")

    def write_matrix(self, index: int, tile: str, scale: str, condition: str = "") -> None:
        super().write_matrix(index, tile, scale, self._sound_mask())

    def _packed_weights(self, index: int, tile: str) -> tuple[list[str], str, str]:
        """The pieces that multiply Y, their rows' units, and for gaps the running sums that multiply X."""
        output = self.sweep.outputs[index]
        sums = self.add_tile((index,), tile) if output.reduction == "gaps" else ""
        pieces, unit = self._split(tile, self.layouts[pack_key(output.points)])
        return pieces, f"-{unit}" if sums else unit, sums

    def _own_points(self, key: Factor, features: str, sums: str) -> str:
        """``X sum(w)``, after the loop."""
        x = " + ".join(f"{half}.to({self.real})" for half in self._pieces(self.after, key, "x", features))
        return f"({x}) * {sums}[:, None]"

    def _split(self, tile: str, layout: Layout) -> tuple[list[str], str]:
        """The weights in the packed form, each row scaled on its own, and the rows' units."""
        if layout.dtype is torch.float64:
            return [tile], self.before.let(f"tl.full(({self.shape.rows},), 1, tl.float64)")
        if self.lifted:
            scaled, unit = tile, self._lowering
        else:
            unit = self.loop.let(f"tl.maximum(tl.max(tl.abs({tile}), 1), {LEAST!r}) * {1 / TOP!r}")
            scaled = self.loop.let(f"{tile} * (1 / {unit})[:, None]")
        pieces = [self.loop.let(f"{scaled}.to(tl.float16)")]
        if layout.pieces == 2:
            pieces.append(self.loop.let(f"({scaled} - {pieces[0]}.to(tl.float32)).to(tl.float16)"))
        return pieces, unit

    def _commit_chunk(self, code: Code, index: int, features: str, sums: str, scale: str) -> None:
        key = pack_key(self.sweep.outputs[index].points)
        live = code.let(f"{features} < {self.width(key.y)}")
        restore = f"(tl.load({self.names[key]}_restore + {features}, {live}, 0.0) * {self.narrowed(scale)})"
        cells = f"top * {self.width(key.y)} + (lanes[:, None] * {self.width(key.y)} + {features}[None, :])"
        mask = f"inside[:, None] & {live}[None, :]"
        code.add(add_to(index, cells, f"({sums}) * {restore}[None, :]", mask))
