"""The default solver."""

from torchkme.solvers._base import Matrix, Solver
from torchkme.solvers._cholesky import Cholesky
from torchkme.solvers._conjugate_gradient import ConjugateGradient

DENSE_ROWS = 5792  # the float64 factor then takes 256 MiB


class Automatic(Solver):
    """The default: :class:`Cholesky` where that is small and quicker, else :class:`ConjugateGradient`. Always exact.

    Args:
        tolerance: See :class:`Solver`.
        progress: Whether to show a bar. By default one appears after a few seconds, on a terminal or in a notebook.
    """

    def __init__(self, tolerance: float | None = None, *, progress: bool | None = None) -> None:
        super().__init__(tolerance)
        self._direct, self._iterative = Cholesky(), ConjugateGradient(progress=progress)

    def choose(self, matrix: Matrix, columns: int) -> Solver:
        # Iterations cost in proportion to the columns, and on a GPU each one also waits for the device.
        quicker_below = 1280 + 32 * columns if matrix.device.type == "cpu" else DENSE_ROWS
        return self._direct if matrix.shape[0] <= min(quicker_below, DENSE_ROWS) else self._iterative


def exact_solver(solver: Solver | None) -> Solver:
    if not isinstance(solver, Solver | None):
        raise TypeError(f"solver must be Automatic(), Cholesky() or ConjugateGradient() here, got {solver!r}.")
    return solver or Automatic()
