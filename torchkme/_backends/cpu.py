"""The ``cpu`` backend: hands raw pointers to the SIMD core in ``csrc/``."""

import ctypes
from collections.abc import Sequence
from functools import lru_cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchkme._backends import profiles
from torchkme._backends.terms import Factor, Plan, Term
from torchkme._backends.tiled import TiledBackend, contiguous_problems
from torchkme._inputs import working_dtype
from torchkme._numerics import is_moderate

try:
    _simd = import_module("torchkme._backends._simd")
except ImportError as error:
    raise ImportError("its C++ core was not built; reinstall torchkme with GCC or Clang present") from error

_CPU = torch.device("cpu")
INSTRUCTION_SETS: tuple[str, ...] = ("DEFAULT", "AVX2", "AVX512")


class CpuBackend(TiledBackend):
    def __init__(self, instruction_set: str) -> None:
        self.instruction_set = instruction_set
        # Torch's own pool obeys torch.set_num_threads and avoids a second OpenMP runtime.
        parallel_for = ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p).value
        self.core = _simd.Core(instruction_set, parallel_for)

    def describe(self) -> str:
        return f"available, {self.instruction_set} instructions"

    def product(self, plan: Plan, operands: Sequence[Tensor], vectors: Tensor, dtype: torch.dtype) -> Tensor:
        if plan.has_formula:
            return super().product(plan, operands, vectors, dtype)
        batch, (n, _) = vectors.shape[:-2], plan.matrix_shape(operands)
        result = torch.empty((*batch, n, vectors.shape[-1]), dtype=dtype, device=_CPU)
        inputs = [*_prepared(plan, operands, dtype, batch), _contiguous(vectors, dtype, batch)]
        _call(self.core.product, _compile(plan), batch, inputs, [result])
        return result

    def form(self, plan: Plan, operands: Sequence[Tensor], wanted: Sequence[int], dtype: torch.dtype) -> list[Tensor]:
        program = _compile(plan, tuple(wanted))
        if program is None:
            return super().form(plan, operands, wanted, dtype)
        batch = plan.batch_shape(operands)
        results = [torch.empty(batch or (), dtype=dtype, device=_CPU)]
        for slot in wanted:
            results.append(torch.empty_like(operands[slot], dtype=dtype, memory_format=torch.contiguous_format))
        _call(self.core.form, program, batch, _prepared(plan, operands, dtype, batch), results)
        return results

    def dense(self, plan: Plan, operands: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        if plan.has_formula:
            return super().dense(plan, operands, dtype)
        batch = plan.batch_shape(operands)
        result = torch.empty((*batch, *plan.matrix_shape(operands)), dtype=dtype, device=_CPU)
        _call(self.core.dense, _compile(plan, transpose=True), batch, _prepared(plan, operands, dtype, batch), [result])
        return result

    def median_pair(self, points: Tensor, present: Tensor | None) -> Tensor:
        n, width = points.shape[-2:]
        if width == 1:
            return self._median_pair_of_scalars(points[..., 0], present)
        pairs = []
        # NumPy's vectorised selection is ten times faster than torch's.
        for squared in self.squared_distances(points, present).numpy().reshape(-1, n * n):
            positive = squared[squared > 0]
            middle = (len(positive) - 1) // 2
            if len(positive):
                positive.partition(middle)
            if not (len(positive) and is_moderate(positive[middle] ** 0.25)):  # the squares may have left the range
                return super().median_pair(points, present)
            pairs.append(divmod((squared == positive[middle]).argmax(), n))
        return torch.from_numpy(np.array(pairs, np.int64).reshape(*points.shape[:-2], 2))

    def _median_pair_of_scalars(self, scalars: Tensor, present: Tensor | None) -> Tensor:
        values = scalars.double() if present is None else scalars.double().masked_fill(~present, torch.inf)
        order = self.argsort(values)
        ranked = values.gather(-1, order).reshape(-1, order.shape[-1]).contiguous()
        pairs = order.new_empty((*order.shape[:-1], 2))
        self.core.median_gaps(_describe([ranked, pairs.view(-1, 2)]), torch.get_num_threads())
        return order.gather(-1, pairs)

    def argsort(self, keys: Tensor) -> Tensor:
        return torch.from_numpy(keys.numpy().argsort())  # vectorised, unlike torch's

    def fourier_sums(
        self, points: Tensor, origin: Tensor, frequencies: Tensor, weights: Tensor | None = None
    ) -> Tensor:
        dtype = working_dtype(points)
        given = [t.to(dtype).contiguous() for t in (points, origin, frequencies, weights) if t is not None]
        totals = points.new_zeros((2, len(frequencies)), dtype=torch.float64)
        self.core.fourier_sums(_describe([totals, *given]), dtype == torch.float64, torch.get_num_threads())
        return totals


def load(device: torch.device) -> CpuBackend:
    if device.type != "cpu":
        raise RuntimeError("it takes CPU tensors only")
    capability = torch.backends.cpu.get_cpu_capability()
    return CpuBackend(capability if capability in INSTRUCTION_SETS else "DEFAULT")


def _call(reduction: Any, program: Any, batch: torch.Size, inputs: list[Tensor], results: Sequence[Tensor]) -> None:
    strides = [tensor.stride(0) for tensor in inputs] if batch else ()
    is_double = results[0].dtype is torch.float64
    reduction(program, _describe(inputs), _describe(results), strides, is_double, torch.get_num_threads())


def _prepared(plan: Plan, operands: Sequence[Tensor], dtype: torch.dtype, batch: torch.Size) -> list[Tensor]:
    """The operands as the core reads them: points in ``dtype``, metrics and gains in float64."""
    prepared = list(operands)
    for slot in plan.data_slots:
        prepared[slot] = _contiguous(operands[slot], dtype, batch)
    for slot in plan.parameter_slots:
        prepared[slot] = _contiguous(operands[slot], torch.float64, batch)
    return prepared


def _contiguous(tensor: Tensor, dtype: torch.dtype, batch: torch.Size) -> Tensor:
    if batch:
        return contiguous_problems(tensor, dtype)
    return (tensor if tensor.dtype is dtype else tensor.to(dtype)).contiguous()


def _describe(tensors: Sequence[Tensor]) -> list[tuple[int, torch.Size]]:
    return [(tensor.data_ptr(), tensor.shape) for tensor in tensors]


@lru_cache(maxsize=1024)
def _compile(plan: Plan, wanted: tuple[int, ...] = (), transpose: bool = False) -> Any:
    """The core's program; None for formulas, and for the gradient in an explicit matrix."""
    matrices = {factor.x for term in plan.terms for factor in term.factors if factor.argument == "matrix"}
    if plan.has_formula or matrices.intersection(wanted):
        return None
    terms = []
    for term in plan.terms:
        # The core's vector lanes run along x, so a gradient on that side alone needs no transposed tiles.
        sides = [any(getattr(factor, side) in wanted for factor in term.factors) for side in "xy"]
        terms.append(
            _compile_term(term.transposed() if transpose or (sides == [False, True] and not matrices) else term)
        )
    return _simd.Program(terms, wanted, plan.data_slots)


def _compile_term(term: Term) -> Any:
    factors = [_compile_factor(factor) for factor in term.factors]
    pairs = getattr(_simd.Pairs, term.pairs)
    return _simd.Term(factors, _slot(term.gain), term.coefficient, pairs, _slot(term.mean), term.is_symmetric())


def _compile_factor(factor: Factor) -> Any:
    profile = profiles.decode(factor.profile)
    forms = [_simd.MaternForm(*part.matern_form()) for part in (profile, profile.derivative())]
    compiled = _simd.Profile(getattr(_simd.Family, profile.family), *profile[1:], *forms)
    return _simd.Factor(getattr(_simd.Argument, factor.argument), compiled, *map(_slot, factor[2:]))


def _slot(slot: int | None) -> int:
    return -1 if slot is None else slot
