"""``b'(K + shift I)^-1 b`` for many columns b, as a posterior variance needs it: for half the work of their solves.

With a dense factor L it is ``|L^-1 b|^2``. Otherwise conjugate gradients sum it step by step, and as their
preconditioner M lies below the matrix, what a residual r leaves out is at most ``r'M^-1 r``. That is of second order,
so one or two steps often suffice.
"""

import torch
from torch import Tensor

from torchkme._autograd import carries_gradient, differentiating
from torchkme._state import reusable
from torchkme.solvers._automatic import DENSE_ROWS, Automatic
from torchkme.solvers._base import Matrix, Report, Solver
from torchkme.solvers._cholesky import Cholesky, shifted_cholesky
from torchkme.solvers._inverse import Inverse
from torchkme.solvers._pivoting import pivoted_factor
from torchkme.solvers._woodbury import Woodbury

_MANY_COLUMNS = 32  # from which a large preconditioner pays
_MAX_STEPS = 200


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
        self.lower: Tensor | None = None
        self.low_rank: Woodbury | None = None

    def ready_for(self, columns: int) -> "QuadraticForms":
        """Pays for a factor, once, if so many columns would repay it."""
        if self.lower is None and self.low_rank is None:
            with reusable(self.differentiable):
                self._factorise(columns)
        return self

    def _factorise(self, columns: int) -> None:
        matrix, n = self.matrix, self.matrix.shape[0]
        if isinstance(self.solver.choose(matrix, columns), Cholesky):
            self.lower = self._checked_factor()
        elif self.is_constant and isinstance(self.solver, Automatic) and columns >= _MANY_COLUMNS and self.shift > 0:
            rank, shift = max(min(n // 3, DENSE_ROWS**2 // n, 8 * columns + 512), 1), float(self.shift)
            factor = pivoted_factor(matrix, matrix.diagonal(), rank, enough=lambda _: 0.01 * shift).factor
            low_rank = Woodbury(factor, shift)
            self.low_rank = None if low_rank.is_singular else low_rank

    def diagonal(self, right: Tensor, ceilings: Tensor, accuracy: float) -> Tensor:
        """The form of each column of (n, c), so that ``ceilings - forms`` has this relative accuracy."""
        if self.lower is not None:
            return self._half(self.lower, right).square().sum(0)
        if self.low_rank is not None and not (differentiating() and carries_gradient(right)):
            forms = self._iterated(self.low_rank, right, ceilings.detach(), accuracy)
            if forms is not None:
                return forms
        return (right * self.inverse(right)).sum(0)

    def pairs(self, right: Tensor) -> Tensor:
        """The (c, c) forms between all columns."""
        if self.lower is None:
            return right.mT @ self.inverse(right)
        half = self._half(self.lower, right)
        return half.mT @ half

    def _checked_factor(self) -> Tensor | None:
        """The dense factor, if a solve with it meets the tolerance on a column that mixes all of the matrix's."""
        dense, shift = self.matrix.to_dense(), self.shift.to(self.matrix.device)
        probe = (
            dense.detach() @ torch.arange(len(dense), dtype=dense.dtype, device=dense.device).square().sin()[:, None]
        )
        if self.is_constant:
            lower = shifted_cholesky(dense, shift)
        else:
            lower, failure = torch.linalg.cholesky_ex(dense.diagonal_scatter(dense.diagonal() + shift))
            lower = None if failure else lower
        if lower is None:
            return None
        with torch.no_grad():
            solution = torch.linalg.solve_triangular(lower.mT, self._half(lower, probe), upper=True)
            error = float((probe - self.matrix @ solution - shift * solution).norm() / probe.norm())
        self.solver.report = Report(error, 0)
        return lower if error <= self.solver.goal_and_limit(dense.dtype)[1] else None

    @staticmethod
    def _half(lower: Tensor, right: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(lower, right, upper=False)  # type: ignore[no-any-return]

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
