"""Turns a method's attempts into a checked solution, by iterative refinement at rising precision."""

import math

import torch
from torch import Tensor

from torchkme._inputs import check_finite, widest_dtype
from torchkme.solvers._base import Attempt, ConvergenceError, Matrix, Report, Solver

_PROGRESS = 0.1  # a round that leaves more of the residual than this is the last at its precision


class Refinement:
    """Solves ``(matrix + shift I) x = b`` on plain tensors, and keeps its factorisation for the next b."""

    def __init__(self, matrix: Matrix, shift: float, solver: Solver, keep_wide: bool) -> None:
        if not 0 <= shift < math.inf:
            raise ValueError(f"shift must be finite and not negative, got {shift}.")
        self.matrix, self.shift, self.solver, self.keep_wide = matrix, shift, solver, keep_wide
        self.wide = widest_dtype(matrix.device)
        self.precision = matrix.dtype  # only ever rises
        self.most_columns = 0  # likewise, so that a dense factor, once paid for, is kept
        # A float64 factor that met the goal at once. It is backward stable, so it will for other columns too.
        self.proven: Attempt | None = None
        self.prepared: tuple[Solver, torch.dtype, Attempt | None] | None = None

    def solve(self, right: Tensor, dtype: torch.dtype) -> Tensor:
        """For (n, c) right-hand sides. The result has ``dtype``, unless only float64 meets the tolerance."""
        goal, limit = self.solver.goal_and_limit(dtype)
        self.precision = torch.promote_types(self.precision, dtype)
        right = right.to(self.wide)
        norms = torch.linalg.vector_norm(right, dim=0)
        if not math.isfinite(norms.sum()):  # an overflowing gradient must reach GradScaler
            finite = norms.isfinite()
            return self.solve(right.where(finite, 0), dtype).where(finite, math.nan)
        norms.clamp_min_(torch.finfo(self.wide).tiny)

        def worst(residual: Tensor) -> float:
            return float((torch.linalg.vector_norm(residual, dim=0) / norms).max())

        solution, residual, iterations = torch.zeros_like(right, dtype=dtype), right, 0
        error = 1.0 if right.any() else 0.0
        while error > goal:
            previous, attempt = error, self._attempt(right.shape[1])
            if attempt is not None:
                correction, spent = attempt(residual.to(self.precision), goal / error)
                candidate = correction if residual is right else solution.to(self.wide) + correction
                iterations += spent
                for version, left_over in self._with_residuals(candidate, right, dtype):
                    if error > goal and (reached := worst(left_over)) < error:
                        solution, residual, error = version, left_over, reached
                if previous == 1 and error <= goal and not spent and correction.dtype == torch.float64:
                    self.proven = attempt
            if error > max(goal, _PROGRESS * previous):
                if self.precision == self.wide:
                    break
                self.precision = self.wide
        self.solver.report = Report(error, iterations)
        if error > limit:
            self._fail(error, limit, iterations)
        return solution

    def _attempt(self, columns: int) -> Attempt | None:
        self.most_columns = max(self.most_columns, columns)
        method = self.solver.choose(self.matrix, self.most_columns)
        if self.prepared is None or self.prepared[:2] != (method, self.precision):
            self.prepared = self.proven = None  # frees the last factorisation first
            matrix = self.matrix if self.precision == self.matrix.dtype else self.matrix.widened()
            self.prepared = method, self.precision, method.prepare(matrix, self.shift)
        return self.prepared[2]

    def _with_residuals(self, solution: Tensor, right: Tensor, dtype: torch.dtype) -> list[tuple[Tensor, Tensor]]:
        """The solution rounded to ``dtype``, then as it is, each with its true residual. They share one product."""
        versions = [solution] if self.keep_wide or solution.dtype == dtype else [solution.to(dtype), solution]
        columns = torch.cat(versions, 1).to(self.wide)
        images = (self.matrix @ columns).add_(columns, alpha=self.shift).split(right.shape[1], 1)
        return [(version, right - image) for version, image in zip(versions, images, strict=True)]

    def _fail(self, error: float, limit: float, iterations: int) -> None:
        for operand in self.matrix.operands():
            check_finite(**{"The Gram matrix's input": operand})
        effort = f" after {iterations} iterations" if iterations else ""
        other = "allow ConjugateGradient a higher rank or max_iterations" if iterations else "drop duplicate rows"
        raise ConvergenceError(
            f"The relative residual is {error:.2g}{effort}, above the tolerance of {limit:.2g}, for "
            f"{self.matrix.shape[0]} rows and a shift of {self.shift:.3g}. Raise the shift (in a layer, the ridge), "
            f"narrow the bandwidth, {other}, or give the solver a larger tolerance."
        )
