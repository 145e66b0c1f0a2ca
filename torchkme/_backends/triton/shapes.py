"""The launch table. ``python -m benchmarks.sweep`` measures a better one for the GPU at hand."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
from torch.torch_version import TorchVersion

NARROW = 8  # up to this width an operand's features are unrolled, and its rows stay in registers
RESIDENT = 128  # up to this width tensor cores take all features in one product, and accumulate in registers


class Shape(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int = 1
    features: int = 0  # taken at a time from wide operands; 0 holds them whole
    step: int = 0  # columns taken at a time, if not the whole tile
    registers: int = 0  # a cap for each thread, which lets more programs share a processor
    group: int = 0  # columns whose weights a streamed sweep stores before it multiplies them out


# By regime. Numbers are upper bounds on the summed widths of a sweep's operands.
_EXACT = {
    "narrow 4": Shape(512, 64, 4, step=1),
    "narrow 12": Shape(256, 64, 4, step=1),
    "narrow": Shape(128, 64, 4, step=1),
    "block": Shape(32, 32, 4, features=8),  # wide points, few rows, and the tiles that tensor cores gave up
}
# These fit the 99 KB of shared memory that every GPU since compute capability 8.0 has.
_PORTABLE = {
    "resident 32": Shape(64, 64, 4, 3),
    "resident 64": Shape(64, 32, 4, 3),
    "streamed": Shape(128, 64, 8, 3, features=32, group=512),
    "double": Shape(64, 32, 4, 2, features=16, group=256),
}
# Two small programs share a processor, so that one's exponentials overlap the other's products.
_HOPPER = {
    "resident 32": Shape(64, 128, 4, 3),
    "resident 64": Shape(64, 64, 4, 3),
    "resident 128": Shape(64, 64, 4, 2),
    "resident 256": Shape(128, 32, 8, 2),
    "streamed": Shape(128, 128, 8, 3, features=64, group=512),
    "double": Shape(64, 32, 4, 2, features=16, group=256),
}
# Triton 3.6 and 3.7 fail to compile these sweeps for the tensor memory of compute capability 10. They use it only with
# 4 or 8 warps, so these shapes get the older tensor-core instructions.
_WITHOUT_TENSOR_MEMORY = {
    "resident 32": Shape(32, 64, 2, 3),
    "resident 64": Shape(32, 32, 2, 3),
    "streamed": Shape(128, 64, 16, 3, features=32, group=512),
    "double": Shape(32, 32, 2, 2, features=16, group=256),
}


@dataclass(frozen=True, eq=False)
class Hardware:
    table: dict[str, Shape]
    processors: int
    programs: int  # that a launch aims for: so many that the last wave, and a triangle's uneven rows, cost little
    # Multiplications (n m d) below which packing for the tensor cores costs more launches than it saves.
    least_tensor_work: int = 2**28
    few_rows: int = 128


def hardware(capability: tuple[int, int], processors: int) -> Hardware:
    major, _ = capability
    if major < 8:
        tensor = {}
    elif major == 9:
        tensor = _HOPPER
    elif major in (10, 11) and TorchVersion(triton.__version__) < "3.8":
        tensor = _WITHOUT_TENSOR_MEMORY
    else:
        tensor = _PORTABLE
    return Hardware(_EXACT | tensor, processors, 16 * processors)


def smallest_fit(table: dict[str, Shape], family: str, width: int) -> str | None:
    """The regime of this family with the lowest bound that covers the width."""
    bounds = [int(name.split()[1]) for name in table if name.startswith(f"{family} ")]
    return next((f"{family} {bound}" for bound in sorted(bounds) if width <= bound), None)
