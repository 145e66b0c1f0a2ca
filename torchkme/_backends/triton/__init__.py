"""The ``triton`` backend: fused kernels for NVIDIA GPUs, written for each kind of term when it is first met.

``sweeps`` turns terms into jobs, ``kernels`` picks a job's regime, ``exact``, ``resident`` or ``streamed`` writes
its source, ``launch`` cuts it into programs, and ``schedule`` runs them.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
import triton
from torch import Tensor

from torchkme._backends.terms import Plan
from torchkme._backends.tiled import TiledBackend, contiguous_problems, softmax_results
from torchkme._backends.triton import shapes
from torchkme._backends.triton.launch import Settings, add_job, total_shift
from torchkme._backends.triton.schedule import Buffer, Schedule
from torchkme._backends.triton.sweeps import (
    Job,
    dense_jobs,
    form_jobs,
    fourier_jobs,
    product_jobs,
    row_sum_jobs,
    softmax_jobs,
)
from torchkme._inputs import working_dtype

_FUSED = frozenset({"distance", "cross", "dot", "shift"})
_FOURIER_BYTES = 2**27  # of points at a time, which bounds their packed copy


class TritonBackend(TiledBackend):
    def __init__(self, hardware: shapes.Hardware, description: str) -> None:
        self.hardware, self.description = hardware, description

    def describe(self) -> str:
        return f"available, {self.description}"

    def product(self, plan: Plan, operands: Sequence[Tensor], vectors: Tensor, dtype: torch.dtype) -> Tensor:
        if not plan.arguments <= _FUSED:
            return super().product(plan, operands, vectors, dtype)
        n, _ = plan.matrix_shape(operands)
        result = vectors.new_zeros((*vectors.shape[:-2], n, vectors.shape[-1]), dtype=dtype)
        if result.numel():
            self._run(product_jobs(plan, len(operands)), [*operands, vectors], [result], dtype)
        return result

    def softmax(self, plan: Plan, operands: Sequence[Tensor], vectors: Tensor, dtype: torch.dtype) -> list[Tensor]:
        if not plan.arguments <= _FUSED:
            return super().softmax(plan, operands, vectors, dtype)
        rows, columns = (*vectors.shape[:-2], plan.matrix_shape(operands)[0]), vectors.shape[-1]
        peaks = vectors.new_full((*rows, 1), torch.finfo(dtype).min, dtype=dtype)
        sums = vectors.new_zeros((*rows, 1), dtype=torch.float64)
        products = vectors.new_zeros((*rows, columns), dtype=dtype)
        peak_jobs, sum_jobs = softmax_jobs(plan, len(operands), len(operands) + 1 if columns else None)
        self._run(peak_jobs, [*operands, peaks, vectors], [peaks], dtype)
        self._run(sum_jobs, [*operands, peaks, vectors], [sums, products], dtype)
        return softmax_results(plan, operands, products, sums, peaks.double() * math.log(2), dtype)

    def row_sums(self, plan: Plan, operands: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        if not plan.arguments <= _FUSED:
            return super().row_sums(plan, operands, dtype)
        sums = operands[0].new_zeros((plan.matrix_shape(operands)[0], 1), dtype=dtype)
        self._run(row_sum_jobs(plan), operands, [sums], dtype)
        return sums

    def form(self, plan: Plan, operands: Sequence[Tensor], wanted: Sequence[int], dtype: torch.dtype) -> list[Tensor]:
        if not plan.arguments <= _FUSED:
            return super().form(plan, operands, wanted, dtype)
        first = operands[0]
        results = [first.new_zeros(plan.batch_shape(operands), dtype=torch.float64)]
        for slot in wanted:
            is_total = slot not in plan.data_slots
            results.append(first.new_zeros(operands[slot].shape, dtype=torch.float64 if is_total else dtype))
        self._run(form_jobs(plan, tuple(wanted)), operands, results, dtype)
        return [result if result.dtype is dtype else result.to(dtype) for result in results]

    def dense(self, plan: Plan, operands: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        if not plan.arguments <= _FUSED:
            return super().dense(plan, operands, dtype)
        jobs = dense_jobs(plan)
        allocate = (
            operands[0].new_empty if jobs[0].sweep.outputs[0].reduction == "new_matrix" else operands[0].new_zeros
        )
        matrix = allocate((*plan.batch_shape(operands), *plan.matrix_shape(operands)), dtype=dtype)
        self._run(jobs, operands, [matrix], dtype)
        return matrix

    def fourier_sums(
        self, points: Tensor, origin: Tensor, frequencies: Tensor, weights: Tensor | None = None
    ) -> Tensor:
        dtype = working_dtype(points)
        totals = points.new_zeros((2, len(frequencies)), dtype=torch.float64)
        rows = max(1, _FOURIER_BYTES // (max(16, points.shape[1]) * dtype.itemsize))
        for start in range(0, len(points), rows):
            operands = [frequencies, points[start : start + rows], origin]
            operands += [] if weights is None else [weights[start : start + rows, None]]
            self._run(fourier_jobs(weights is not None), operands, [totals], dtype, stacked=True)
        return totals

    def _run(
        self,
        jobs: tuple[Job, ...],
        operands: Sequence[Tensor],
        results: Sequence[Tensor],
        dtype: torch.dtype,
        stacked: bool = False,
    ) -> None:
        """Adds each output of the jobs to its target: one of the results, or of the rows of one ``stacked`` result."""
        batched, device = operands[jobs[0].slots[0]].ndim == 3, operands[0].get_device()
        tensors = [contiguous_problems(operand) if batched else operand.contiguous() for operand in operands]
        tensors += results
        layouts = tuple([(tensor.shape, tensor.dtype, tensor.stride(0) if batched else 0) for tensor in tensors])
        pieces = 1 if torch.backends.cuda.matmul.fp32_precision == "tf32" else 2
        settings = Settings(dtype, batched, self.hardware, pieces, torch.are_deterministic_algorithms_enabled())
        schedule = _schedule(jobs, layouts, len(operands), stacked, settings)
        if device < 0:  # interpreted
            return schedule.run(tensors, 0)
        with torch.cuda.device(device):  # Triton launches on the current device
            schedule.run(tensors, triton.runtime.driver.active.get_current_stream(device))


@lru_cache(maxsize=1024)
def _schedule(
    jobs: tuple[Job, ...],
    layouts: tuple[tuple[torch.Size, torch.dtype, int], ...],
    operands: int,
    stacked: bool,
    settings: Settings,
) -> Schedule:
    schedule = Schedule()
    buffers = [
        Buffer(index, (*shape,) if settings.batched or (stacked and index == operands) else (1, *shape), dtype, stride)
        for index, (shape, dtype, stride) in enumerate(layouts)
    ]
    for job in jobs:
        targets = [buffers[operands].part(target) if stacked else buffers[operands + target] for target in job.targets]
        with schedule.borrowing():
            inputs = [buffers[slot] for slot in job.slots]
            inputs += [total_shift(schedule, [buffers[slot] for slot in side], settings.dtype) for side in job.shifts]
            add_job(schedule, job, inputs, targets, settings)
    return schedule


def load(device: torch.device) -> TritonBackend:
    if triton.knobs.runtime.interpret:
        return TritonBackend(shapes.hardware((9, 0), processors=1), "in Triton's interpreter")
    if device.type != "cuda" or torch.version.hip:
        raise RuntimeError("it takes tensors on an NVIDIA GPU, or any tensors with TRITON_INTERPRET=1")
    properties = torch.cuda.get_device_properties(device)
    capability = properties.major, properties.minor
    if capability < (7, 0):
        raise RuntimeError("Triton needs compute capability 7.0, got {}.{}".format(*capability))
    try:
        with torch.cuda.device(device):
            triton.runtime.driver.active.get_current_target()  # builds Triton's link to the driver
    except Exception as error:  # each missing part has its own class
        raise RuntimeError(
            f"Triton needs a C compiler, Python's headers, libcuda and a writable TRITON_CACHE_DIR, and got {error!r}"
        ) from error
    hardware = shapes.hardware(capability, properties.multi_processor_count)
    return TritonBackend(hardware, "compute capability {}.{}".format(*capability))
