"""The one place where what users pass becomes tensors of known shape, dtype and device."""

import math
from collections.abc import Sequence
from functools import reduce
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from torchkme._autograd import is_readable
from torchkme._columns import columns_of, in_order, is_portable, named, portable
from torchkme._conversion import converted
from torchkme._text import check_not_text

ArrayLike: TypeAlias = Tensor | np.ndarray | Sequence[Any]  # or a data frame or series
Randomness: TypeAlias = torch.Generator | int | None

DENSE_LIMIT_BYTES = 2**33
_ORIGIN_ROWS = 5


def as_tensor(values: ArrayLike | float, name: str = "An argument", labels: bool = False) -> Tensor:
    """Tensors pass through; arrays, data frames, lists and numbers are converted. Only ``labels`` may be text."""
    if isinstance(values, Tensor):
        return values
    tensor = portable(converted(values, name))
    return tensor if labels else check_not_text(tensor, name)


def as_transposed(vectors: ArrayLike) -> Tensor:
    """The left operand of a matrix product, as a right one."""
    vectors = as_tensor(vectors)
    return portable(vectors.transpose(0, -1), is_portable(vectors))


def as_sample(values: ArrayLike, name: str, min_rows: int = 1) -> Tensor:
    """A sample as an (n, d) tensor. Integers stay integers, so that kernels can compare them exactly."""
    sample = values if isinstance(values, Tensor) else portable(converted(values, name))
    if sample.layout is not torch.strided:
        raise TypeError(f"{name} is sparse, which is not read. Pass {name}.to_dense().")
    if sample.ndim == 1:
        sample = portable(sample[:, None], is_portable(sample))
    if sample.ndim != 2:
        raise ValueError(
            f"{name} must have shape (n, d) or (n,), got {tuple(sample.shape)}. Use {name}.flatten(1) if "
            "each row is one point, such as an image, or torch.vmap for a batch of point sets."
        )
    if sample.shape[0] < min_rows or sample.shape[1] == 0:
        raise ValueError(
            f"{name} needs at least {min_rows} row(s) and one column here, got shape {tuple(sample.shape)}."
        )
    if sample.is_complex():
        raise ValueError(f"{name} must be real, got {sample.dtype}. Use torch.view_as_real({name}).")
    return sample


def check_same_device(first: Tensor, second: Tensor, names: tuple[str, str] = ("x", "y")) -> None:
    if first.device != second.device:
        raise ValueError(f"{names[0]} is on {first.device} but {names[1]} is on {second.device}. Move one with .to().")


def beside(values: Tensor, data: Tensor, names: tuple[str, str]) -> Tensor:
    """The values on the data's device. Lists, arrays and frames are moved there; a user's tensor must be there."""
    if values.device != data.device and is_portable(values):
        return named(values.to(data.device), columns_of(values))
    check_same_device(values, data, names)
    return values


def on_one_device(x: Tensor, y: Tensor, names: tuple[str, str] = ("x", "y")) -> tuple[Tensor, Tensor]:
    """:func:`beside` for two samples, of which either may follow the other."""
    if x.device == y.device:
        return x, y
    return (x, beside(y, x, names[::-1])) if is_portable(y) else (beside(x, y, names), y)


def _check_same_size(x: Tensor, y: Tensor, axis: int, names: tuple[str, str]) -> None:
    if x.shape[axis] != y.shape[axis]:
        raise ValueError(
            f"{names[0]} and {names[1]} must have the same number of {('rows', 'columns')[axis]}, "
            f"got shapes {tuple(x.shape)} and {tuple(y.shape)}."
        )


def as_comparable(
    x: ArrayLike, y: ArrayLike, names: tuple[str, str] = ("x", "y"), min_rows: int = 1
) -> tuple[Tensor, Tensor]:
    """Two samples from one space: the same columns, device and dtype."""
    x, y = on_one_device(as_sample(x, names[0], min_rows), as_sample(y, names[1], min_rows), names)
    if (columns := columns_of(x)) is not None:
        y = in_order(y, columns, names[1], names[0])
    _check_same_size(x, y, 1, names)
    if x.dtype == y.dtype:
        return x, y
    for sample, name in zip((x, y), names, strict=True):
        check_not_text(sample, f"Of {names[0]} and {names[1]}, only {name}")
    dtype = torch.promote_types(x.dtype, y.dtype)
    if dtype.is_floating_point and not (x.is_floating_point() and y.is_floating_point()):
        dtype = torch.promote_types(dtype, _holding(y if x.is_floating_point() else x))
    return _cast(x, dtype), _cast(y, dtype)


def as_all_comparable(samples: Sequence[ArrayLike], name: str) -> list[Tensor]:
    """:func:`as_comparable` for any number of samples, in the column order of the first."""
    pooled = [as_sample(sample, f"{name}[{i}]") for i, sample in enumerate(samples)]
    for i in (*range(1, len(pooled)), *range(1, len(pooled))):  # twice, so that all reach one dtype
        pooled[0], pooled[i] = as_comparable(pooled[0], pooled[i], (f"{name}[0]", f"{name}[{i}]"))
    return pooled


def _cast(sample: Tensor, dtype: torch.dtype) -> Tensor:
    if sample.dtype == dtype:
        return sample
    return portable(named(sample.to(dtype), columns_of(sample)), is_portable(sample))


def as_paired(
    x: ArrayLike, y: ArrayLike, names: tuple[str, str] = ("x", "y"), min_rows: int = 1
) -> tuple[Tensor, Tensor]:
    """Two variables observed together: the same rows and device."""
    x, y = on_one_device(as_sample(x, names[0], min_rows), as_sample(y, names[1], min_rows), names)
    _check_same_size(x, y, 0, names)
    return x, y


def as_all_paired(variables: Sequence[ArrayLike], names: Sequence[str]) -> list[Tensor]:
    """:func:`as_paired` for any number of variables."""
    samples = [as_sample(variable, name) for variable, name in zip(variables, names, strict=True)]
    anchor = ([index for index, sample in enumerate(samples) if not is_portable(sample)] or [0])[0]
    for index, name in enumerate(names):
        samples[index] = beside(samples[index], samples[anchor], (name, names[anchor]))
        _check_same_size(samples[0], samples[index], 0, (names[0], name))
    return samples


def as_floating(values: Tensor) -> Tensor:
    if values.is_floating_point():
        return values
    return portable(values.to(_holding(check_not_text(values))), is_portable(values))


def as_all_floating(samples: Sequence[Tensor]) -> Sequence[Tensor]:
    """Samples of one dtype, as floats of one dtype."""
    if samples[0].is_floating_point():
        return samples
    dtype = reduce(torch.promote_types, [_holding(check_not_text(sample)) for sample in samples])
    return [sample.to(dtype) for sample in samples]


def _holding(integers: Tensor) -> torch.dtype:
    """The default float dtype, or float64 if they are seen to be too large for float32."""
    is_large = (
        integers.itemsize > 2 and integers.numel() and is_readable(integers) and integers.double().abs().max() > 2**24
    )
    return torch.float64 if is_large else torch.get_default_dtype()


def without_half(points: Tensor) -> Tensor:
    """Half precision becomes float32, in which points can be added and joined without rounding or autocast."""
    return _cast(points, working_dtype(points)) if points.is_floating_point() else points


def as_points(samples: Sequence[Tensor]) -> Sequence[Tensor]:
    """Floating points with the same differences. Integers move to the origin first, which keeps their digits."""
    if samples[0].is_floating_point():
        return samples
    wide = [check_not_text(sample).long() for sample in samples]
    if samples[0].itemsize > 2:
        rows = wide[0] if wide[0].shape[0] else wide[-1]
        few = rows[torch.arange(_ORIGIN_ROWS, device=rows.device) * rows.shape[0] // _ORIGIN_ROWS]
        origin = few.sort(0).values[_ORIGIN_ROWS // 2]  # among the bulk, whatever the outliers
        wide = [sample - origin for sample in wide]
    return as_all_floating(wide)


def working_dtype(*tensors: Tensor) -> torch.dtype:
    """The dtype of sums and results: float64 if any input has it, else float32."""
    for tensor in tensors:
        if tensor.dtype == torch.float64:
            return torch.float64
    return torch.float32


def widest_dtype(device: torch.device) -> torch.dtype:
    """The dtype for totals: float64, except on Apple GPUs, which lack it."""
    return torch.float32 if device.type == "mps" else torch.float64


def to_widest(tensor: Tensor) -> Tensor:
    return tensor.to(widest_dtype(tensor.device))


def on_device(parameter: Tensor, device: torch.device) -> Tensor:
    """A kernel parameter beside its data. Nothing waits for a GPU: scalars travel as launch arguments."""
    if parameter.device == device:
        return parameter
    dtype = widest_dtype(device)
    if parameter.ndim == 0 and parameter.is_cpu:
        return torch.ones((), dtype=dtype, device=device) * parameter.to(dtype)
    return parameter.to(device, dtype, non_blocking=parameter.is_cpu)


class Weights(NamedTuple):
    """The weights of a sample's rows, read without waiting for the device."""

    probabilities: Tensor  # (n, 1); NaN if a weight is negative or not finite, as for a bad cell
    present: Tensor  # (n,): whether the weight is not 0
    is_empty: Tensor | None  # too few rows are present; None if that is known not to be so

    def or_nan(self, value: Tensor) -> Tensor:
        """An empty sample gives NaN with gradient 0, which spares the other problems of a batch."""
        return value if self.is_empty is None else value.masked_fill(self.is_empty, torch.nan)


def as_weights(weights: ArrayLike | None, sample: Any, name: str, min_rows: int = 1) -> Weights:
    """None gives all rows the same weight."""
    weights = sample.new_ones(sample.shape[0]) if weights is None else as_tensor(weights, name)
    if weights.shape != sample.shape[:1]:
        raise ValueError(
            f"{name} must hold one weight per row, shape ({sample.shape[0]},), got {tuple(weights.shape)}."
        )
    weights = beside(weights, sample, (name, "its sample")).to(working_dtype(weights, sample))
    present, is_empty = weights.bool(), None
    if not (is_readable(weights) and weights.min().item() > 0):
        is_negative = (weights < 0).any()
        is_empty = present.sum() < min_rows
        weights = (weights + is_empty) * torch.where(is_negative, torch.nan, 1.0)
    return Weights((weights / weights.sum()).unsqueeze(1), present, is_empty)


def check_positive(value: float, name: str) -> float:
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be a positive, finite number, got {value}.")
    return float(value)


def check_finite(**tensors: Tensor) -> None:
    """Refuses NaN and inf. This waits for the device, so losses do not call it."""
    for name, tensor in tensors.items():
        is_inexact = tensor.is_floating_point() or tensor.is_complex()
        if not is_inexact or math.isfinite(tensor.detach().sum().abs()):  # only a sum that overflows needs the count
            continue
        if bad := int((~torch.isfinite(tensor)).sum()):
            columns = columns_of(tensor)
            where = (
                ""
                if columns is None
                else f", first in column {columns[int((~tensor.isfinite()).any(0).int().argmax())]!r}"
            )
            raise ValueError(f"{name} holds {bad} NaN or infinite value(s){where}. Drop or impute those rows.")


def check_fits(what: str, shape: Sequence[int], dtype: torch.dtype, alternative: str) -> None:
    """Refuses a dense result that is too large, before it is allocated."""
    size = math.prod(shape) * dtype.itemsize
    if size > DENSE_LIMIT_BYTES:
        raise ValueError(
            f"{what} of shape {tuple(shape)} would take {size / 2**30:,.1f} GiB, above the limit of "
            f"{DENSE_LIMIT_BYTES // 2**30} GiB. {alternative}"
        )


def check_count(value: int, name: str, least: int = 1) -> int:
    if not isinstance(value, Integral) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}.")
    return int(value)


def check_rank(value: int, name: str, rows: int) -> int:
    """A number of eigenpairs of a matrix with so many rows."""
    if check_count(value, name) > rows:
        raise ValueError(f"{name} can be at most {rows}, the size of the data, got {value}.")
    return int(value)


def as_generator(generator: Randomness) -> torch.Generator | None:
    """An integer is a seed."""
    if isinstance(generator, Integral):
        return torch.Generator().manual_seed(int(generator))
    if not isinstance(generator, torch.Generator | None):
        raise TypeError(f"generator must be a torch.Generator or a whole number as its seed, got {generator!r}.")
    return generator


def numpy_generator(generator: Randomness) -> np.random.Generator:
    """NumPy's samplers, seeded by one draw. Torch has no public gamma sampler that takes a generator."""
    generator = as_generator(generator)
    device = torch.device("cpu") if generator is None else generator.device
    return np.random.default_rng(int(torch.randint(2**62, (), generator=generator, device=device)))
