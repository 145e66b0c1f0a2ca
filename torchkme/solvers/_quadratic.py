"""``b'(K + shift I)^-1 b`` for many columns b, as a posterior variance needs it: for half the work of their solves.

With a dense factor L it is ``|L^-1 b|^2``. Otherwise conjugate gradients sum it step by step, and as their
preconditioner M lies below the matrix, what a residual r leaves out is at most ``r'M^-1 r``. That is of second order,
so one or two steps often suffice.
"""

import torch
from torch import Tensor

from torchkme._autograd import carries_gradient, differentiating
from torchkme._inputs import check_fits
from torchkme._state import reusable
from torchkme.solvers._automatic import DENSE_ROWS, Automatic
from torchkme.solvers._base import Matrix, Report, Solver
from torchkme.solvers._cholesky import Cholesky, shifted_cholesky
from torchkme.solvers._inverse import Inverse
from torchkme.solvers._pivoting import pivoted_factor
from torchkme.solvers._woodbury import Woodbury

_MANY_COLUMNS = 32  # from which a large preconditioner pays
_MAX_STEPS = 200
_BAND, _TRIANGLE_ROWS = 512, 7900  # one triangle in such bands takes as much memory as a square of DENSE_ROWS


def dense_factor(symmetric: Tensor, shift: Tensor) -> Tensor | None:
    """The lower factor of ``symmetric + shift I``, or None. It overwrites the matrix unless that has gradients."""
    if not (differentiating() and (carries_gradient(symmetric) or carries_gradient(shift))):
        return shifted_cholesky(symmetric, shift)
    lower, failure = torch.linalg.cholesky_ex(symmetric.diagonal_scatter(symmetric.diagonal() + shift))
    return None if failure else lower


class _Triangle:
    """A lower Cholesky factor L, as bands of rows that each end at the diagonal."""

    def __init__(self) -> None:
        self.bands: list[tuple[Tensor, Tensor]] = []  # the part left of the diagonal block, and that block

    def extend(self, rows: Tensor, shift: Tensor) -> bool:
        """Adds the matrix's next rows, up to the diagonal. False if it is not positive definite."""
        start = rows.shape[1] - len(rows)
        left, block = self.solve(rows[:, :start].mT).mT, rows[:, start:]
        block = torch.addmm(block, left, left.mT, alpha=-1) if start else block
        lower = dense_factor(block, shift)
        if lower is not None:
            self.bands.append((left, lower))
        return lower is not None

    def solve(self, right: Tensor) -> Tensor:
        """``L^-1 right``."""
        solution = right[:0]
        for left, lower in self.bands:
            rest = torch.addmm(right[len(solution) : len(solution) + len(lower)], left, solution, alpha=-1)
            solution = torch.cat([solution, torch.linalg.solve_triangular(lower, rest, upper=False)])
        return solution

    def solve_transposed(self, right: Tensor) -> Tensor:
        """``L'^-1 right``, in place."""
        for left, lower in reversed(self.bands):
            rows = slice(left.shape[1], left.shape[1] + len(lower))
            right[rows] = torch.linalg.solve_triangular(lower.mT, right[rows], upper=True)
            right[: rows.start] -= left.mT @ right[rows]
        return right


class QuadraticForms:
    """The forms in float64, with every derivative. Whatever a shortcut cannot vouch for goes to :class:`Inverse`.

    Args:
        matrix: A symmetric Gram matrix of a positive definite kernel.
        shift: A scalar tensor.
        solver: The method and its tolerance.
    """

    def __init__(self, matrix: Matrix, shift: Tensor, solver: Solver) -> None:
        self.matrix, self.shift, self.solver = matrix.widened(), shift, solver
        self.inverse = Inverse(self.matrix, shift, solver)
        self.differentiable = torch.is_grad_enabled()
        self.is_constant = not (differentiating() and any(map(carries_gradient, [shift, *matrix.operands()])))
        self.lower: _Triangle | None = None
        self.low_rank: Woodbury | None = None

    def ready_for(self, columns: int) -> "QuadraticForms":
        """Pays for a factor, once, if so many columns would repay it."""
        if self.lower is None and self.low_rank is None:
            with reusable(self.differentiable):
                self._factorise(columns)
        return self

    def _factorise(self, columns: int) -> None:
        matrix, n = self.matrix, self.matrix.shape[0]
        is_free = self.is_constant and isinstance(self.solver, Automatic)
        if isinstance(self.solver.choose(matrix, columns), Cholesky) or (
            is_free and DENSE_ROWS < n <= min(_TRIANGLE_ROWS, _MANY_COLUMNS * columns)
        ):
            check_fits("A Cholesky factor", matrix.shape, matrix.dtype, "Use the default solver.")
            self.lower = self._checked_factor()
        elif is_free and columns >= _MANY_COLUMNS and self.shift > 0:
            rank, shift = max(min(n // 3, DENSE_ROWS**2 // n, 8 * columns + 512), 1), float(self.shift)
            factor = pivoted_factor(matrix, matrix.diagonal(), rank, enough=lambda _: 0.01 * shift).factor
            low_rank = Woodbury(factor, shift)
            self.low_rank = None if low_rank.is_singular else low_rank

    def diagonal(self, right: Tensor, ceilings: Tensor, accuracy: float) -> Tensor:
        """The form of each column of (n, c), so that ``ceilings - forms`` has this relative accuracy."""
        if self.lower is not None:
            return self.lower.solve(right).square().sum(0)
        if self.low_rank is not None and not (differentiating() and carries_gradient(right)):
            forms = self._iterated(self.low_rank, right, ceilings.detach(), accuracy)
            if forms is not None:
                return forms
        return (right * self.inverse(right)).sum(0)

    def pairs(self, right: Tensor) -> Tensor:
        """The (c, c) forms between all columns."""
        if self.lower is None:
            return right.mT @ self.inverse(right)
        half = self.lower.solve(right)
        return half.mT @ half

    def _checked_factor(self) -> _Triangle | None:
        """The dense factor, if a solve with it meets the tolerance on a column that mixes some of the matrix's."""
        matrix, n, lower = self.matrix, self.matrix.shape[0], _Triangle()
        shift, band = self.shift.to(matrix.device), _BAND if n > DENSE_ROWS else n
        for start in range(0, n, band):
            rows = (matrix if band == n else matrix[start : start + band, : start + band]).to_dense()
            probe = rows.detach()[:: len(rows) // 16 + 1].sum(0)[:, None]  # whole from the last band
            if not lower.extend(rows, shift):
                return None
        with torch.no_grad():
            solution = lower.solve_transposed(lower.solve(probe))
            error = float((probe - matrix @ solution - shift * solution).norm() / probe.norm())
        self.solver.report = Report(error, 0)
        return lower if error <= self.solver.goal_and_limit(matrix.dtype)[1] else None

    def _iterated(self, low_rank: Woodbury, residual: Tensor, ceilings: Tensor, accuracy: float) -> Tensor | None:
        shift, forms = float(self.shift), torch.zeros_like(ceilings)
        direction, previous = torch.zeros_like(residual), torch.ones_like(ceilings)
        open_columns = torch.arange(len(forms), device=forms.device)
        for _ in range(_MAX_STEPS):
            preconditioned = low_rank(residual) / shift
            bound = (residual * preconditioned).sum(0)
            left = (ceilings - forms)[open_columns]
            is_open = bound > accuracy * left + 1e-13 * ceilings[open_columns]
            forms.index_add_(0, open_columns, bound.clamp_min(0) * ~is_open)
            if not is_open.any():
                return forms
            direction = preconditioned.addcmul_(direction, bound / previous)[:, is_open]
            open_columns, residual, previous = open_columns[is_open], residual[:, is_open], bound[is_open]
            image = (self.matrix @ direction).add_(direction, alpha=shift)
            length = previous / (direction * image).sum(0)
            forms.index_add_(0, open_columns, length * previous)
            residual.addcmul_(image, length, value=-1)
        return None
