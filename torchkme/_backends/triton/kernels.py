"""Which regime and shape suit a sweep, and its kernels."""

from functools import cached_property
from typing import Any

import torch
import triton

from torchkme._backends import profiles
from torchkme._backends.terms import Factor
from torchkme._backends.triton.exact import ExactWriter
from torchkme._backends.triton.functions import flat_radius
from torchkme._backends.triton.packing import Layout
from torchkme._backends.triton.resident import ResidentWriter
from torchkme._backends.triton.shapes import NARROW, RESIDENT, Hardware, Shape, smallest_fit
from torchkme._backends.triton.streamed import StreamedWriter
from torchkme._backends.triton.tensor import TensorWriter, pack_key
from torchkme._backends.triton.variant import Variant

_WARP_CELLS = 112 * 32  # of tiles and accumulators, with room left for the temporaries


class Kernels:
    """The kernels of one variant on one kind of hardware, written when first needed.

    Those that find the variant's peaks have its regimes and shapes, so that both round a large exponent alike.
    """

    def __init__(self, variant: Variant, hardware: Hardware, pieces: int, finds_peaks: bool) -> None:
        self.variant, self.hardware, self.finds_peaks = variant, hardware, finds_peaks
        self.written = variant.for_peaks() if finds_peaks else variant
        self.pieces = 2 if variant.sweep.has_envelope else pieces  # an exponent needs all its digits
        self.output_bytes = sum(map(variant.output_width, variant.sweep.outputs)) * variant.dtype.itemsize
        self.packed_widths = _packed_widths(variant) if "streamed" in hardware.table else {}
        self.packed_width = sum(self.packed_widths.values())
        self._exact: dict[Shape, Any] = {}

    @cached_property
    def exact_regime(self) -> str:
        if max(self.variant.widths) > NARROW:
            return "block"
        sweep, widths = self.variant.sweep, self.variant.widths
        held = sum(widths[factor.x] * (2 if factor.argument == "cross" else 1) for factor in sweep.factors)
        width = max(held, self.output_bytes // self.variant.dtype.itemsize - 1) * self.variant.dtype.itemsize // 4
        return smallest_fit(self.hardware.table, "narrow", width) or "narrow"

    @cached_property
    def tensor_regime(self) -> str:
        if self.variant.dtype is torch.float64:
            return "double"
        padded = [_resident_width(width) for width in self.packed_widths.values()]
        if max(self._accumulated_width, *padded) > RESIDENT:
            return "streamed"
        return smallest_fit(self.hardware.table, "resident", sum(padded)) or "streamed"

    @property
    def _accumulated_width(self) -> int:
        keys = [pack_key(out.points) for out in self.variant.sweep.outputs if out.reduction in ("product", "gaps")]
        return sum(_resident_width(self.packed_widths[key]) for key in keys if key in self.packed_widths)

    @cached_property
    def tensor_shape(self) -> Shape:
        """The table's tiles fill the registers with one simple factor. Anything more gets fewer columns."""
        shape, sweep = self.hardware.table[self.tensor_regime], self.variant.sweep
        tiles = 1 if self._is_simple() else 1 + max(len(sweep.factors), len(sweep.outputs) - 1)
        accumulated = 0 if shape.features else self._accumulated_width
        while shape.columns > 32 and shape.rows * (tiles * shape.columns + accumulated) > _WARP_CELLS * shape.warps:
            shape = shape._replace(columns=shape.columns // 2)
        return shape

    def _is_simple(self) -> bool:
        first, *others = self.variant.sweep.factors
        profile = profiles.decode(first.profile)
        is_cheap = first.argument == "dot" or (profile.family == "exp" and len(profile.rates) == 1)
        reductions = {output.reduction for output in self.variant.sweep.outputs}
        only_sums = reductions <= {"total", "rows", "product", "gaps"}
        return is_cheap and only_sums and not others and pack_key(first) in self.packed_widths

    @cached_property
    def layouts(self) -> dict[Factor, Layout]:
        chunk = self.tensor_shape.features
        form = (torch.float64, 1) if self.variant.dtype is torch.float64 else (torch.float16, self.pieces)
        return {
            key: Layout(*form, triton.cdiv(width, chunk) * chunk if chunk else _resident_width(width))
            for key, width in self.packed_widths.items()
            if not (self.finds_peaks and key.x is None)
        }

    def exact(self, shape: Shape) -> Any:
        if shape not in self._exact:
            self._exact[shape] = ExactWriter(self.written, shape).kernel()
        return self._exact[shape]

    @cached_property
    def tensor(self) -> tuple[Any, TensorWriter]:
        """The kernel, and its writer, which knows what it takes."""
        regime = StreamedWriter if self.tensor_shape.features else ResidentWriter
        writer = regime(self.written, self.tensor_shape, self.layouts)
        return writer.kernel(), writer

    @cached_property
    def repair(self) -> Any:
        return ExactWriter(self.written, self.hardware.table["block"], repairs=self.tensor_shape).kernel()


def _resident_width(width: int) -> int:
    return max(16, 1 << (width - 1).bit_length())


def _packed_widths(variant: Variant) -> dict[Factor, int]:
    """The points that tensor cores should take, if they can take all the wide ones."""
    packed = {}
    outputs = variant.sweep.outputs
    for factor in [*variant.sweep.factors, *[output.points for output in outputs if output.reduction == "product"]]:
        width = variant.widths[factor.y]
        moments = any(output.reduction == "metric" and output.points == factor for output in outputs)
        if factor.argument == "cross" or (moments and variant.is_per_feature(factor.metric)):
            if width > NARROW:
                return {}
        # In few dimensions close pairs are common, and only a flat profile spares their repair.
        elif width > NARROW or (width > NARROW // 2 and flat_radius(profiles.decode(factor.profile))):
            packed[pack_key(factor)] = width
    return packed
