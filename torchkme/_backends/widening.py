"""A rounding error in an exponent is a relative error in the entry, so large exponents need float64.

Only the values of the shifts tell how large they are, and only on the CPU can those be read without a wait.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchkme._backends.terms import Plan
from torchkme._backends.tiled import TiledBackend

_LARGEST_SHIFT = 256  # where float32 leaves an entry four digits


class WideningBackend(TiledBackend):
    """Has ``sweeps`` work in float64 where the shifts are too large for the dtype of the results."""

    def __init__(self, sweeps: TiledBackend) -> None:
        self.sweeps = sweeps

    def product(self, plan: Plan, operands: Sequence[Tensor], vectors: Tensor, dtype: torch.dtype) -> Tensor:
        return self.sweeps.product(plan, operands, vectors, _precision(plan, operands, dtype)).to(dtype)

    def form(self, plan: Plan, operands: Sequence[Tensor], wanted: Sequence[int], dtype: torch.dtype) -> list[Tensor]:
        results = self.sweeps.form(plan, operands, wanted, _precision(plan, operands, dtype))
        return [result.to(dtype) for result in results]

    def dense(self, plan: Plan, operands: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        return self.sweeps.dense(plan, operands, _precision(plan, operands, dtype)).to(dtype)

    def softmax(self, plan: Plan, operands: Sequence[Tensor], vectors: Tensor, dtype: torch.dtype) -> list[Tensor]:
        precision = _precision(plan, operands, dtype)
        means, log_sums = self.sweeps.softmax(plan, operands, vectors, precision)
        # A row that seems empty may only have distances whose squares overflow.
        if precision is not torch.float64 and _is_large(log_sums, infinity=torch.inf):
            means, log_sums = self.sweeps.softmax(plan, operands, vectors, torch.float64)
        return [means.to(dtype), log_sums]


def _precision(plan: Plan, operands: Sequence[Tensor], dtype: torch.dtype) -> torch.dtype:
    if dtype is torch.float64 or any(_is_large(operands[slot], infinity=0) for slot in plan.shift_slots):
        return torch.float64
    return dtype


def _is_large(shifts: Tensor, infinity: float) -> bool:
    """An infinite shift counts as ``infinity``, and NaN as 0. The usual case takes one operation."""
    if not shifts.numel() or torch.linalg.vector_norm(shifts, torch.inf).item() <= _LARGEST_SHIFT:
        return False
    return shifts.abs().nan_to_num_(0, infinity).amax().item() > _LARGEST_SHIFT
