"""The iterative solver."""

import math
from collections.abc import Callable
from functools import cache, partial
from itertools import count

import torch
from torch import Tensor

from torchkme._inputs import widest_dtype
from torchkme._progress import progress_bar
from torchkme.solvers._base import Attempt, Matrix, Solver
from torchkme.solvers._preconditioner import low_rank_preconditioner

_Map = Callable[[Tensor], Tensor]

_FEW_COLUMNS, _PLAIN_CONDITION = 8, 2e6  # up to this trace over the shift, plain iterations number under a thousand
_MARGIN = 0.7  # the recurrence's residual drifts from the true one


class ConjugateGradient(Solver):
    """Conjugate gradients with a low-rank preconditioner, in linear memory. All columns share each Gram product.

    Args:
        tolerance: See :class:`Solver`.
        max_iterations: The most Gram products to spend at one precision.
        rank: The largest rank of the preconditioner, which takes ``n * rank`` numbers. It stops growing
            earlier once more would not pay, and is left out where products take linear time and suffice.
        progress: Whether to show a bar. By default one appears after a few seconds, on a terminal or in a notebook.

    Example:
        >>> x, b = torch.randn(500, 2), torch.randn(500)
        >>> solver = ConjugateGradient(tolerance=1e-6)
        >>> solution = Gaussian(1.0)(x).solve(b, shift=0.1, solver=solver)
        >>> solver.report.residual < 1e-6
        True
    """

    def __init__(
        self,
        tolerance: float | None = None,
        *,
        max_iterations: int = 1000,
        rank: int = 1024,
        progress: bool | None = None,
    ) -> None:
        super().__init__(tolerance)
        if max_iterations < 1 or rank < 0:
            raise ValueError(f"max_iterations must be at least 1 and rank at least 0, got {max_iterations} and {rank}.")
        self.max_iterations, self.rank, self.progress = max_iterations, rank, progress

    def prepare(self, matrix: Matrix, shift: float) -> Attempt | None:
        def multiply(vectors: Tensor) -> Tensor:
            return (matrix @ vectors).add_(vectors, alpha=shift)

        @cache
        def preconditioner() -> _Map | None:
            return low_rank_preconditioner(matrix, shift, self.rank)

        def run(precondition: _Map, right: Tensor, goal: float) -> tuple[Tensor, int]:
            return iterate(multiply, precondition, self.max_iterations, self.progress, right, goal)

        def plain_first(right: Tensor, goal: float) -> tuple[Tensor, int]:
            """A factor of many rows costs more than hundreds of cheap products, unless many columns share it."""
            solution, spent = torch.zeros_like(right), 0
            if right.shape[1] <= _FEW_COLUMNS and not preconditioner.cache_info().currsize:
                solution, spent = run(lambda same: same, right, goal)
                if spent < self.max_iterations:
                    return solution, spent
            if (precondition := preconditioner()) is None:
                return solution, spent
            solution, more = run(precondition, right, goal)
            return solution, spent + more

        if matrix.has_cheap_products() and (trace := float(matrix.diagonal().sum())) <= _PLAIN_CONDITION * shift:
            is_lost = 100 * torch.finfo(matrix.dtype).eps * trace > shift
            return None if is_lost and matrix.dtype != widest_dtype(matrix.device) else plain_first
        return None if (precondition := preconditioner()) is None else partial(run, precondition)


def iterate(
    multiply: _Map,
    precondition: _Map,
    max_iterations: int,
    progress: bool | None,
    right: Tensor,
    goal: float,
) -> tuple[Tensor, int]:
    """The iteration itself, from 0 until the recurrence's relative residual meets the goal in every column."""
    scale = right.abs().amax(0).clamp_min(torch.finfo(right.dtype).tiny)  # keeps the squares in range
    residual = right / scale
    target = residual.square().sum(0) * (_MARGIN * goal) ** 2
    solution, direction, previous = torch.zeros_like(right), torch.zeros_like(right), torch.ones_like(scale)
    with progress_bar("Conjugate gradients", progress) as bar:
        for iteration in count():
            squares = residual.square().sum(0)
            unfinished = (squares > target) & (previous > 0)  # past a negative energy lies only rounding
            if iteration == max_iterations or not unfinished.any():
                break
            if not bar.disable:  # by the digits gained
                left = math.log(float((squares / target)[unfinished].max())) / (-2 * math.log(_MARGIN * goal))
                bar.update(max(0, 1 - left - bar.n))
            preconditioned = precondition(residual)
            energy = (residual * preconditioned).sum(0)
            direction = preconditioned.addcmul(direction, _ratio(energy, previous))
            image = multiply(direction)
            length = _ratio(energy, (direction * image).sum(0))
            solution.addcmul_(direction, length)
            residual.addcmul_(image, length, value=-1)
            previous = energy
        if not bar.disable:
            bar.update(1 - bar.n)
    return solution * scale, iteration


def _ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    """0 for a column that is already solved exactly."""
    return (numerator / denominator).nan_to_num_(0, 0, 0)
