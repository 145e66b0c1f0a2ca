"""What solvers share: the matrix that they take, their tolerance, and their report."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from torchkme._inputs import check_positive


class Matrix(Protocol):
    """The part of :class:`~torchkme.LazyGram` that solvers use."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def device(self) -> torch.device: ...
    @property
    def is_symmetric(self) -> bool: ...
    @property
    def positive_definite(self) -> bool: ...
    def __matmul__(self, vectors: Tensor, /) -> Tensor: ...
    def __getitem__(self, index: Any, /) -> "Matrix": ...
    def bilinear(self, left: Tensor, right: Tensor, /) -> Tensor: ...
    def has_cheap_products(self) -> bool: ...
    def diagonal(self) -> Tensor: ...
    def to_dense(self) -> Tensor: ...
    def widened(self) -> "Matrix": ...
    def operands(self) -> list[Tensor]: ...
    def with_operands(self, operands: Sequence[Tensor], /) -> "Matrix": ...


# (right-hand sides, the relative residual to aim for) -> (an unchecked solution, the iterations spent)
Attempt: TypeAlias = Callable[[Tensor, float], tuple[Tensor, int]]


class Report(NamedTuple):
    """How a solve went."""

    residual: float  # the largest |b - A x| / |b| of any column, evaluated in float64
    iterations: int  # of conjugate gradients; 0 for a direct method


class ConvergenceError(RuntimeError):
    """A solver could not meet its tolerance."""


class Method:
    """What exact and approximate solvers share: a tolerance, and a report of the latest solve."""

    def __init__(self, tolerance: float | None = None) -> None:
        self.tolerance = None if tolerance is None else check_positive(tolerance, "tolerance")
        self.report: Report | None = None

    def goal_and_limit(self, dtype: torch.dtype) -> tuple[float, float]:
        """The residual to aim for, and the largest to accept."""
        if self.tolerance is not None:
            return self.tolerance, self.tolerance
        return (1e-10, 1e-6) if dtype == torch.float64 else (1e-4, 1e-4)

    def __repr__(self) -> str:
        shown = {name: value for name, value in vars(self).items() if name != "report" and name[0] != "_"}
        settings = [f"{name}={getattr(value, 'shape', value)}" for name, value in shown.items()]
        return f"{type(self).__name__}({', '.join(settings)})"


class Solver(Method):
    """An exact method for ``(K + shift I) x = b``. Whatever the method, its true residual is checked.

    Args:
        tolerance: The largest ``|b - A x| / |b|`` accepted in any column. The default is 1e-4 for float32
            input. For float64 it aims at 1e-10, and accepts 1e-6 where rounding allows no better.

    Attributes:
        report: The ``residual`` and ``iterations`` of the latest solve, be it in a backward pass; None before.
    """

    def choose(self, matrix: Matrix, columns: int) -> "Solver":
        """The solver that does the work for so many right-hand sides."""
        return self

    def prepare(self, matrix: Matrix, shift: float) -> Attempt | None:
        """Factorises in the matrix's dtype, or returns None if the system is singular in that dtype."""
        raise NotImplementedError
