"""The reductions as ``torch.ops.torchkme`` operators, which compilers treat as opaque calls."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchkme._autograd import Operator
from torchkme._backends import backend_for, backend_for_shifts
from torchkme._backends.terms import plan_of
from torchkme._inputs import widest_dtype

library = torch.library.Library("torchkme", "DEF")


def define(schema: str, run: Callable[..., object], fake: Callable[..., object]) -> Operator:
    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"torchkme::{name}", fake, lib=library)
    return Operator(getattr(torch.ops.torchkme, name).default, run)


def _one_batch_axis(batch: torch.Size, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return tensors if len(batch) < 2 else [tensor.flatten(0, len(batch) - 1) for tensor in tensors]


def _all_batch_axes(batch: torch.Size, tensor: Tensor) -> Tensor:
    return tensor if len(batch) < 2 else tensor.unflatten(0, batch)


def _product(spec: str, backend: str, vectors: Tensor, operands: Sequence[Tensor]) -> Tensor:
    plan, batch = plan_of(spec), vectors.shape[:-2]
    vectors, *flat = _one_batch_axis(batch, [vectors, *operands])
    result = backend_for(plan, backend, vectors.device).product(plan, flat, vectors, plan.dtype(flat, vectors))
    return _all_batch_axes(batch, result)


def _fake_product(spec: str, backend: str, vectors: Tensor, operands: Sequence[Tensor]) -> Tensor:
    plan = plan_of(spec)
    shape = (*vectors.shape[:-2], plan.matrix_shape(operands)[0], vectors.shape[-1])
    return vectors.new_empty(shape, dtype=plan.dtype(operands, vectors))


def _softmax(spec: str, backend: str, vectors: Tensor, operands: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    plan, batch = plan_of(spec), vectors.shape[:-2]
    vectors, *flat = _one_batch_axis(batch, [vectors, *operands])
    engine = backend_for_shifts(backend, vectors.device)
    means, log_sums = engine.softmax(plan, flat, vectors, plan.dtype(flat, vectors))
    return _all_batch_axes(batch, means), _all_batch_axes(batch, log_sums)


def _fake_softmax(spec: str, backend: str, vectors: Tensor, operands: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    means = _fake_product(spec, backend, vectors, operands)
    return means, means.new_empty((*means.shape[:-1], 1), dtype=widest_dtype(means.device))


def run_form(
    spec: str, backend: str, wanted: Sequence[int], nonnegative: bool, operands: Sequence[Tensor]
) -> list[Tensor]:
    plan = plan_of(spec)
    batch, dtype = plan.batch_shape(operands), plan.dtype(operands)
    flat = _one_batch_axis(batch, operands)
    results = backend_for(plan, backend, flat[0].device).form(plan, flat, wanted, dtype)
    # Only rounding makes it negative, so the derivatives stay as they are. A formula may be truly indefinite.
    if nonnegative and not plan.has_formula:
        results[0].clamp_min_(0)
    return [_all_batch_axes(batch, result) for result in results] if batch else results


def _fake_form(spec: str, backend: str, wanted: list[int], nonnegative: bool, operands: list[Tensor]) -> list[Tensor]:
    plan = plan_of(spec)
    shapes = [plan.batch_shape(operands), *[operands[slot].shape for slot in wanted]]
    return [operands[0].new_empty(shape, dtype=plan.dtype(operands)) for shape in shapes]


def _dense(spec: str, backend: str, operands: Sequence[Tensor]) -> Tensor:
    plan = plan_of(spec)
    batch = plan.batch_shape(operands)
    flat = _one_batch_axis(batch, operands)
    return _all_batch_axes(batch, backend_for(plan, backend, flat[0].device).dense(plan, flat, plan.dtype(flat)))


def _fake_dense(spec: str, backend: str, operands: Sequence[Tensor]) -> Tensor:
    plan = plan_of(spec)
    shape = (*plan.batch_shape(operands), *plan.matrix_shape(operands))
    return operands[0].new_empty(shape, dtype=plan.dtype(operands))


product_op = define(
    "product(str spec, str backend, Tensor vectors, Tensor[] operands) -> Tensor", _product, _fake_product
)
softmax_op = define(
    "softmax(str spec, str backend, Tensor vectors, Tensor[] operands) -> (Tensor, Tensor)", _softmax, _fake_softmax
)
form_op = define(
    "form(str spec, str backend, int[] wanted, bool nonnegative, Tensor[] operands) -> Tensor[]",
    run_form,
    _fake_form,
)
dense_op = define("dense(str spec, str backend, Tensor[] operands) -> Tensor", _dense, _fake_dense)
