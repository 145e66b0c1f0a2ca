"""What a converted tensor remembers: a frame's column names, by which samples are matched, and having had no device."""

from typing import TypeAlias

from torch import Tensor

Columns: TypeAlias = tuple[str, ...] | None


def columns_of(sample: Tensor) -> Columns:
    """None unless the tensor came straight from a frame."""
    return getattr(sample, "column_names", None)


def named(fresh: Tensor, columns: Columns) -> Tensor:
    if columns is not None:
        fresh.column_names = columns  # type: ignore[attr-defined]
    return fresh


def is_portable(values: Tensor) -> bool:
    """Whether it came straight from a list, array or frame, and so may go to the device of the data beside it."""
    return getattr(values, "is_portable", False)


def portable(fresh: Tensor, flag: bool = True) -> Tensor:
    if flag:
        fresh.is_portable = True  # type: ignore[attr-defined]
    return fresh


def settled(values: Tensor) -> Tensor:
    """No longer portable, for a tensor that is kept."""
    if is_portable(values):
        values.is_portable = False  # type: ignore[attr-defined]
    return values


def named_copy(sample: Tensor) -> Tensor:
    """For a result that holds the sample, and must not change if the caller reuses its buffer."""
    return named(sample.clone(), columns_of(sample))


def in_order(sample: Tensor, columns: Columns, name: str, other: str = "the data given before") -> Tensor:
    """The sample with its columns in that order. Without a shared name, they go by position."""
    if columns is None or (places := places_of(columns_of(sample), columns, name, other)) is None:
        return sample
    return portable(named(sample[:, places], columns), is_portable(sample))


def places_of(own: Columns, wanted: Columns, name: str, other: str) -> list[int] | None:
    """Where each wanted column is among one's own; None to leave them as they are."""
    if own is None or wanted is None or own == wanted or not set(own) & set(wanted):
        return None
    if set(own) != set(wanted):
        raise ValueError(
            f"{name} shares only some columns with {other}: it lacks {sorted(set(wanted) - set(own))} and adds "
            f"{sorted(set(own) - set(wanted))}. Select the same columns, or pass arrays to match them by position."
        )
    place = {column: index for index, column in enumerate(own)}
    return [place[column] for column in wanted]
