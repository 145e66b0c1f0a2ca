"""A device that stands in for a GPU. Importing this makes it the process's accelerator, for good.

Its tensors lie in ordinary memory under another label, and each operator runs on the CPU. As on CUDA, an operator
refuses a mix of devices, and the calls that would wait for the device are noted in `waits`.
"""

import ctypes
import traceback
from functools import partial
from numbers import Number

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend
from torch.utils.dlpack import from_dlpack, to_dlpack

_setup_privateuseone_for_python_backend("standin")
torch.standin.get_amp_supported_dtype = lambda: [torch.bfloat16]
torch.autograd.set_multithreading_enabled(False)

DEVICE, CPU = torch.device("standin", 0), torch.device("cpu")
waits: list[traceback.StackSummary] = []

aten = torch.ops.aten
_generators = {}  # those of the device, which an operator receives as plain ones
_DLPACK_TYPES = {CPU: 1, DEVICE: 12}
_CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def relabelled(tensor, device):
    """The same memory on the other device. In a DLPack record, the device's type follows the data pointer."""
    plain = tensor.detach()
    torch._C._set_conj(plain, False)
    torch._C._set_neg(plain, False)
    capsule = to_dlpack(plain)
    field = _contents(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
    (ctypes.c_int32 * 2).from_address(field)[:] = _DLPACK_TYPES[device], 0
    result = from_dlpack(capsule)
    torch._C._set_conj(result, tensor.is_conj())
    torch._C._set_neg(result, tensor.is_neg())
    return result


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def _is_indexing(operator):
    return any(argument.name == "indices" and "List" in str(argument.type) for argument in operator._schema.arguments)


def _check_devices(operator, args, kwargs):
    """CUDA takes a CPU scalar as a number, and copies CPU indices, for which it waits."""
    strangers = [tensor for tensor in _tensors((args, kwargs)) if tensor.is_cpu and tensor.ndim]
    if _is_indexing(operator):
        indices = _tensors(args[1])
        if any(index.is_cpu or index.dtype is torch.bool for index in indices):
            waits.append(traceback.extract_stack())
        strangers = [tensor for tensor in strangers if not any(tensor is index for index in indices)]
    elif {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags):
        waits.append(traceback.extract_stack())
    generator = kwargs.get("generator")
    if strangers or (generator is not None and generator._cdata not in _generators):
        raise RuntimeError(f"{operator} got tensors or a generator on both {DEVICE} and the CPU.")


def _with_numbers_as_tensors(operator, args):
    """The dispatcher hands a wrapped number over as a number, which the operator would not take back."""
    return [
        torch.tensor(value, dtype=torch.result_type(_tensors(args)[0], value))
        if isinstance(value, Number) and isinstance(declared.type, torch.TensorType)
        else value
        for value, declared in zip(args, operator._schema.arguments, strict=False)
    ]


def _run_on_cpu(operator, *args, **kwargs):
    if operator is aten._copy_from.default:
        return _copy(*args)
    _check_devices(operator, args, kwargs)
    originals = {}

    def to_cpu(value):
        if not isinstance(value, torch.Tensor) or value.is_cpu:
            return CPU if isinstance(value, torch.device) else value
        twin = relabelled(value, CPU)
        twin = twin if twin.numel() else twin.clone()  # an empty output must be able to grow
        originals[twin] = value
        return twin

    def to_device(value):
        if not isinstance(value, torch.Tensor):
            return value
        return originals[value] if value in originals else relabelled(value, DEVICE)

    args, kwargs = tree_map(to_cpu, (args, kwargs))
    results = operator(*_with_numbers_as_tensors(operator, args), **kwargs)
    for twin, original in originals.items():
        if (twin.shape, twin.stride()) != (original.shape, original.stride()):
            layout = relabelled(twin, DEVICE).untyped_storage(), 0, twin.shape, twin.stride()
            aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNELS, original, *layout)
    return tree_map(to_device, results)


def _copy(source, target, non_blocking=False):
    if source.device != target.device and (target.is_cpu or not non_blocking):
        waits.append(traceback.extract_stack())
    relabelled(target, CPU).copy_(relabelled(source, CPU))
    return target


def _without_autograd(*args, **kwargs):
    with torch.no_grad(), torch._C._DisableAutocast():
        return _run_on_cpu(*args, **kwargs)


class _DeviceGenerator(torch.Generator):
    device = DEVICE

    def __init__(self):
        _generators[self._cdata] = self


class _AnyGenerator(type):
    """In place of ``torch.Generator``, which only C++ can extend to a new device."""

    def __call__(cls, device=CPU):
        return _DeviceGenerator() if torch.device(device).type == DEVICE.type else torch._C.Generator(device)

    def __instancecheck__(cls, value):
        return isinstance(value, torch._C.Generator)


torch.Generator = _AnyGenerator("Generator", (), {})
_everything, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_everything.fallback(_without_autograd, "PrivateUse1")
for _name in ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"):  # read no memory
    _aten.impl(_name, partial(getattr(aten, _name).default.redispatch, _CPU_KERNELS), "PrivateUse1")
for _key in ("Conjugate", "Negative"):  # which would resolve the source by another copy, without end
    _aten.impl("_copy_from", torch.library.fallthrough_kernel, _key)
