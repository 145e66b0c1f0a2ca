"""The ``cpu`` backend: hands NumPy views of the tensors to the SIMD core in ``csrc/``."""

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from torchkme._backends.cpu_programs import program_of, simd
from torchkme._backends.routes import Router, gate
from torchkme._backends.terms import Plan
from torchkme._backends.tiled import TiledBackend
from torchkme._numerics import is_moderate

_READ = (torch.float32, torch.float64)
INSTRUCTION_SETS: tuple[str, ...] = ("DEFAULT", "AVX2", "AVX512")


class CpuBackend(TiledBackend):
    takes_arrays = True

    def __init__(self, instruction_set: str) -> None:
        self.instruction_set = instruction_set
        # Torch's own pool obeys torch.set_num_threads and avoids a second OpenMP runtime.
        parallel_for = ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p).value
        self.core = simd.Core(instruction_set, parallel_for, torch.get_num_threads, _may_round)
        self.router = Router(simd.Routes(instruction_set, parallel_for, torch.get_num_threads), self._sweep)

    def describe(self) -> str:
        return f"available, {self.instruction_set} instructions"

    @staticmethod
    def array_of(tensor: Tensor) -> np.ndarray:
        """The same memory, or for half precision a float32 copy."""
        array: np.ndarray = simd.view_of(to_dlpack(tensor if tensor.dtype in _READ else tensor.float()))
        return array

    def on_arrays(self, reduction: str, plan: Plan, dtype: torch.dtype, wanted: tuple[int, ...]) -> Callable[..., Any]:
        """That reduction as a function of a list of arrays without a batch axis, with little Python in between."""
        is_double, is_open = dtype is torch.float64, gate(plan)
        sweep = partial(getattr(self.core, reduction), program_of(reduction, plan, wanted), is_double, simd.UNBATCHED)
        if is_open is None:
            return sweep
        route = partial(self.router, reduction, plan, wanted, is_double, None)
        return lambda arrays: route(arrays) if is_open(arrays, 1) else sweep(arrays)

    def product(self, plan: Plan, operands: Sequence[Tensor], vectors: Tensor, dtype: torch.dtype) -> Tensor:
        result = self._reduce("product", plan, [*operands, vectors], dtype)
        return super().product(plan, operands, vectors, dtype) if result is None else torch.from_numpy(result)

    def half_product(self, plan: Plan, operands: Sequence[Tensor], vectors: Tensor, dtype: torch.dtype) -> Tensor:
        result = self._reduce("half_product", plan, [*operands, vectors], dtype)
        return super().half_product(plan, operands, vectors, dtype) if result is None else torch.from_numpy(result)

    def has_cheap_products(self, plan: Plan, operands: Sequence[Tensor], dtype: torch.dtype) -> bool:
        arrays, is_open = list(map(self.array_of, operands)), gate(plan)
        return bool(
            is_open and is_open(arrays, 1) and self.router.has_cheap_products(plan, dtype is torch.float64, arrays)
        )

    def row_sums(self, plan: Plan, operands: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        result = self._reduce("row_sums", plan, operands, dtype)
        return super().row_sums(plan, operands, dtype) if result is None else torch.from_numpy(result)

    def softmax(self, plan: Plan, operands: Sequence[Tensor], vectors: Tensor, dtype: torch.dtype) -> list[Tensor]:
        return list(map(torch.from_numpy, self._reduce("softmax", plan, [*operands, vectors], dtype)))

    def form(self, plan: Plan, operands: Sequence[Tensor], wanted: Sequence[int], dtype: torch.dtype) -> list[Tensor]:
        results = self._reduce("form", plan, operands, dtype, tuple(wanted))
        return super().form(plan, operands, wanted, dtype) if results is None else list(map(torch.from_numpy, results))

    def dense(self, plan: Plan, operands: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        result = self._reduce("dense", plan, operands, dtype)
        return super().dense(plan, operands, dtype) if result is None else torch.from_numpy(result)

    def median_pair(self, points: Tensor, present: Tensor | None) -> Tensor:
        n, width = points.shape[-2:]
        if width == 1:
            return self._median_pair_of_scalars(points, present)
        pairs = []
        # NumPy's vectorised selection is ten times faster than torch's.
        for squared in self.squared_distances(points, present).numpy().reshape(-1, n * n):
            positive = squared[squared > 0]
            rank = (len(positive) - 1) // 2
            if len(positive):
                positive.partition(rank)
            if not (len(positive) and is_moderate(float(positive[rank]) ** 0.25)):  # squares may have left the range
                return super().median_pair(points, present)
            pairs.append(divmod(int((squared == positive[rank]).argmax()), n))
        return torch.from_numpy(np.array(pairs, np.int64).reshape(*points.shape[:-2], 2))

    def _median_pair_of_scalars(self, points: Tensor, present: Tensor | None) -> Tensor:
        values = self.array_of(points if present is None else points.masked_fill(~present[..., None], torch.inf))
        values = np.ascontiguousarray(values.reshape(-1, points.shape[-2]))
        order, problems = values.argsort(), np.arange(len(values))[:, None]
        pairs = order[problems, self.core.median_gaps(values[problems, order])]
        return torch.from_numpy(pairs.reshape(*points.shape[:-2], 2))

    def argsort(self, keys: Tensor) -> Tensor:
        return torch.from_numpy(self.array_of(keys).argsort())  # vectorised, unlike torch's

    def fourier_sums(
        self, points: Tensor, origin: Tensor, frequencies: Tensor, weights: Tensor | None = None
    ) -> Tensor:
        arrays = [None if given is None else self.array_of(given) for given in (points, origin, frequencies, weights)]
        return torch.from_numpy(self.core.fourier_sums(*arrays, points.dtype is torch.float64))

    def _reduce(
        self, reduction: str, plan: Plan, operands: Sequence[Tensor], dtype: torch.dtype, wanted: tuple[int, ...] = ()
    ) -> Any:
        (batch,) = plan.batch_shape(operands) or (None,)
        if batch is not None:  # what the whole batch shares stays one copy
            operands = [operand[:1] if operand.stride(0) == 0 else operand for operand in operands]
        arrays, is_open = list(map(self.array_of, operands)), reduction not in ("dense", "softmax") and gate(plan)
        run = self.router if is_open and is_open(arrays, 1 if batch is None else batch) else self._sweep
        return run(reduction, plan, wanted, dtype is torch.float64, batch, arrays)

    def _sweep(
        self, reduction: str, plan: Plan, wanted: tuple[int, ...], is_double: bool, batch: int | None, arrays: list[Any]
    ) -> Any:
        """None if the core has no program for it."""
        if reduction == "half_product":
            return None
        widths = (
            tuple([math.prod(array.shape[batch is not None :][-1:]) for array in arrays]) if plan.has_formula else ()
        )
        program, size = program_of(reduction, plan, wanted, widths), simd.UNBATCHED if batch is None else batch
        return None if program is None else getattr(self.core, reduction)(program, is_double, size, arrays)


def _may_round() -> bool:
    """Whether torch's own float32 products may use bfloat16, as under ``set_float32_matmul_precision("medium")``."""
    return bool(torch.backends.mkldnn.matmul.fp32_precision == "bf16")  # type: ignore[attr-defined]


def load(device: torch.device) -> CpuBackend:
    if device.type != "cpu":
        raise RuntimeError("it takes CPU tensors only")
    capability = torch.backends.cpu.get_cpu_capability()
    return CpuBackend(capability if capability in INSTRUCTION_SETS else "DEFAULT")
