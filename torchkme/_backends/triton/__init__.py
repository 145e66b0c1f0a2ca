"""The ``triton`` backend: fused kernels for NVIDIA GPUs, written for each kind of term when it is first met.

``sweeps`` turns terms into jobs, ``kernels`` picks a job's regime, ``exact`` and ``tensor`` write its source, and
``launch`` runs it.
"""

from collections.abc import Mapping, Sequence

import torch
import triton
from torch import Tensor

from torchkme._backends.terms import Plan
from torchkme._backends.tiled import TiledBackend
from torchkme._backends.triton import launch, shapes
from torchkme._backends.triton.sweeps import FOURIER_JOB, RESULT, Job, dense_jobs, form_jobs, product_jobs
from torchkme._inputs import working_dtype

_FUSED = frozenset({"distance", "cross", "dot"})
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
            self._run(product_jobs(plan, len(operands)), [*operands, vectors], {RESULT: result}, dtype)
        return result

    def form(self, plan: Plan, operands: Sequence[Tensor], wanted: Sequence[int], dtype: torch.dtype) -> list[Tensor]:
        if not plan.arguments <= _FUSED:
            return super().form(plan, operands, wanted, dtype)
        results = {RESULT: operands[0].new_zeros(plan.batch_shape(operands), dtype=torch.float64)}
        for slot in wanted:
            is_total = slot not in plan.data_slots
            results[slot] = operands[slot].new_zeros(operands[slot].shape, dtype=torch.float64 if is_total else dtype)
        self._run(form_jobs(plan, tuple(wanted)), operands, results, dtype)
        return [results[slot].to(dtype) for slot in (RESULT, *wanted)]

    def dense(self, plan: Plan, operands: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        if not plan.arguments <= _FUSED:
            return super().dense(plan, operands, dtype)
        jobs = dense_jobs(plan)
        allocate = (
            operands[0].new_empty if jobs[0].sweep.outputs[0].reduction == "new_matrix" else operands[0].new_zeros
        )
        matrix = allocate((*plan.batch_shape(operands), *plan.matrix_shape(operands)), dtype=dtype)
        self._run(jobs, operands, {RESULT: matrix}, dtype)
        return matrix

    def fourier_sums(self, points: Tensor, origin: Tensor, frequencies: Tensor) -> Tensor:
        dtype = working_dtype(points)
        totals = points.new_zeros((2, len(frequencies)), dtype=torch.float64)
        for chunk in points.split(max(1, _FOURIER_BYTES // (max(16, points.shape[1]) * dtype.itemsize))):
            self._run([FOURIER_JOB], [frequencies, chunk, origin], dict(enumerate(totals)), dtype)
        return totals

    def _run(
        self, jobs: Sequence[Job], operands: Sequence[Tensor], results: Mapping[int, Tensor], dtype: torch.dtype
    ) -> None:
        batched = operands[jobs[0].slots[0]].ndim == 3
        operands = [_contiguous_problems(operand) if batched else operand.contiguous() for operand in operands]
        # Triton launches on the current device, and on that device's current stream. The CPU's index, -1, is ignored.
        with torch.cuda.device(operands[0].get_device()):
            for job in jobs:
                launch.run(job, operands, results, dtype, self.hardware)


def _contiguous_problems(operand: Tensor) -> Tensor:
    if operand.stride(0) == 0:  # shared by the batch: keep one copy
        return operand[:1].contiguous().expand(operand.shape)
    return operand.contiguous()


def load(device: torch.device) -> TritonBackend:
    if triton.knobs.runtime.interpret:
        return TritonBackend(shapes.hardware((9, 0), processors=1), "in Triton's interpreter")
    if device.type != "cuda" or torch.version.hip:
        raise RuntimeError("it takes tensors on an NVIDIA GPU, or any tensors with TRITON_INTERPRET=1")
    properties = torch.cuda.get_device_properties(device)
    capability = properties.major, properties.minor
    if capability < (7, 0):
        raise RuntimeError("Triton needs compute capability 7.0, got {}.{}".format(*capability))
    with torch.cuda.device(device):
        triton.runtime.driver.active.get_current_target()  # raises now if the C compiler that Triton needs is missing
    hardware = shapes.hardware(capability, properties.multi_processor_count)
    return TritonBackend(hardware, "compute capability {}.{}".format(*capability))
