"""Arrays, lists, data frames and series as tensors."""

import datetime
from collections.abc import Iterable
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchkme._columns import named
from torchkme._text import text_codes

# A list of floats becomes float32 only if that moves no value by more than this, nor by such a share of the range.
_LARGEST_ROUNDING, _LARGEST_SHARE = 1e-3, 1e-5


def converted(values: Any, name: str) -> Tensor:
    """Missing values become NaN, times seconds, and text its codes. A frame's tensor keeps the column names."""
    if torch.compiler.is_compiling() and isinstance(values, (np.ndarray, list, tuple, Number)):
        return torch.as_tensor(values)
    if isinstance(values, np.ndarray | np.generic):
        return _tensor(_numeric(values, name))
    if isinstance(values, list | tuple | range | Number):
        return _from_python(values, name)
    return _from_other(values, name)


def is_loader(values: Any) -> bool:
    """Whether the values come in batches, as from a ``DataLoader`` or a generator."""
    is_whole = hasattr(values, "shape") or hasattr(values, "__array__") or hasattr(values, "collect")
    return (
        isinstance(values, Iterable)
        and not is_whole
        and not isinstance(values, list | tuple | range | str | dict | set)
    )


@torch._disable_dynamo
def _from_other(values: Any, name: str) -> Tensor:
    import narwhals  # takes a third of this library's own import

    try:
        table = narwhals.from_native(values, pass_through=True, allow_series=True)
    except narwhals.exceptions.DuplicateError as error:
        raise ValueError(f"{name} has columns of the same name. Rename them, or pass {name}.to_numpy().") from error
    if isinstance(table, narwhals.Series):
        return _tensor(_column(table, name))
    if isinstance(table, narwhals.DataFrame):
        columns = {
            str(column.name): _column(column, f"Column {column.name!r} of {name}") for column in table.iter_columns()
        }
        return named(_tensor(_joined(columns, len(table), name)), tuple(columns))
    if hasattr(values, "__array__") and not isinstance(table, narwhals.LazyFrame):
        return _tensor(_numeric(np.asarray(values), name))
    remedy = "Pass a tensor, an array, a list of rows or a data frame."
    if isinstance(table, narwhals.LazyFrame):
        remedy = f"Pass {name}.collect()."
    elif hasattr(values, "toarray"):
        remedy = f"Sparse input is not read; pass {name}.toarray()."
    elif is_loader(values):
        remedy = "Join its batches with torch.cat, or give it to one of torchkme.stream's estimators."
    raise TypeError(f"{name} cannot be a {type(values).__name__}. {remedy}")


def _column(series: Any, name: str) -> np.ndarray:
    array = series.to_numpy()
    if array.ndim > 1:
        raise ValueError(f"{name} holds {series.dtype} values. Give each number a column of its own.")
    if array.dtype == object:  # each library has its own object for a missing value
        array = np.where(series.is_null().to_numpy(), None, array)
    return _numeric(array, name)


def _joined(columns: dict[str, np.ndarray], rows: int, name: str) -> np.ndarray:
    text = [column for column, values in columns.items() if values.dtype == np.uint64]
    if 0 < len(text) < len(columns):
        raise ValueError(
            f"Column {text[0]!r} of {name} holds text, beside columns of numbers. Drop it, encode it as numbers, or "
            "pass it as a variable of its own."
        )
    return np.stack(list(columns.values()), 1) if columns else np.empty((rows, 0))


def _from_python(values: Any, name: str) -> Tensor:
    leaf = values
    while isinstance(leaf, list | tuple) and leaf:
        leaf = leaf[0]
    if isinstance(leaf, Tensor):
        return _stacked(values)
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"The rows of {name} differ in length. Give each the same number of columns.") from error
    if array.dtype.kind in "US":  # NumPy has turned any numbers among the text into text too
        array = np.asarray(values, dtype=object)
    array = _numeric(array, name)
    if array.dtype == np.float64 and not isinstance(leaf, np.ndarray | np.generic) and _survives_float32(array):
        return torch.as_tensor(array, dtype=torch.get_default_dtype())
    return _tensor(array)


def _stacked(values: Any) -> Tensor:
    return (
        torch.stack([_stacked(part) for part in values])
        if isinstance(values, list | tuple)
        else torch.as_tensor(values)
    )


def _survives_float32(array: np.ndarray) -> bool:
    if not array.size:
        return True
    rows = np.atleast_1d(array)
    with np.errstate(all="ignore"):
        rounding = np.where(np.isfinite(rows), np.abs(rows.astype(np.float32) - rows), 0).max(0)
        spread = np.fmax.reduce(rows) - np.fmin.reduce(rows)
        scale = np.where(spread > 0, spread, np.fmax.reduce(np.abs(rows)))
        return not ((rounding > _LARGEST_ROUNDING) | (rounding > _LARGEST_SHARE * scale)).any()


def _numeric(values: Any, name: str) -> np.ndarray:
    """An array of a dtype that torch computes with, or of uint64 for text."""
    array = np.asarray(values)
    if np.ma.is_masked(values):
        array = np.where(np.ma.getmaskarray(values), np.array(None), array) if array.dtype.kind in "OUST" else array
        array = _numeric(array, name)
        return np.where(np.ma.getmaskarray(values), np.nan, array if array.itemsize > 2 else array.astype(np.float32))
    kind = array.dtype.kind
    if kind == "O":
        return _from_objects(array, name)
    if kind in "UST":
        return text_codes(array)
    if kind in "Mm":
        elapsed = array - np.datetime64(0, "s") if kind == "M" else array
        return np.asarray(elapsed / np.timedelta64(1, "s"))
    if kind == "V":
        raise ValueError(
            f"{name} is a record array with the fields {array.dtype.names}. Pass one field, or "
            f"numpy.lib.recfunctions.structured_to_unstructured({name})."
        )
    if kind == "u" and array.itemsize > 1:  # torch has few operations for these
        return array.astype(np.int64 if array.itemsize < 8 or array.max(initial=0) < 2**63 else np.float64)
    return array.astype(np.float64 if array.dtype == np.longdouble else array.dtype.newbyteorder("="), copy=False)


def _from_objects(array: np.ndarray, name: str) -> np.ndarray:
    cells = array.ravel().tolist()
    is_text = np.array([isinstance(cell, str | bytes) for cell in cells], bool).reshape(array.shape)
    if is_text.all() and cells:
        return text_codes(np.array(cells).reshape(array.shape))
    if is_text.any():
        where = f"Column {is_text.any(0).argmax()} of {name}" if array.ndim == 2 and array.shape[1] > 1 else name
        raise ValueError(
            f"{where} holds text such as {array[is_text][0]!r}, beside numbers or missing values. Make all of {name} "
            "numbers, or all of it labels, with one for the missing ones."
        )
    first = next((cell for cell in cells if cell is not None), 0)
    try:
        if isinstance(first, datetime.date | datetime.timedelta):
            unit = "datetime64[us]" if isinstance(first, datetime.date) else "timedelta64[us]"
            return _numeric(np.array(cells, unit).reshape(array.shape), name)
        numbers = np.array([np.nan if cell is None else cell for cell in cells]).reshape(array.shape)
        return _numeric(numbers.astype(np.float64) if numbers.dtype == object else numbers, name)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} holds objects such as {first!r}. Give one number, time or label in each cell."
        ) from error


def _tensor(array: np.ndarray) -> Tensor:
    # Torch warns of a read-only array, and refuses strides that are negative or split an entry.
    is_shareable = array.flags.writeable and all(
        stride >= 0 and not stride % array.itemsize for stride in array.strides
    )
    return torch.as_tensor(array if is_shareable and array.flags.aligned else array.copy())
