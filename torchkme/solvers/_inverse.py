"""The differentiable solve. Its derivative rules call it again, so all orders follow.

With A = K + shift I and x = A^-1 b:

    reverse  g = A^-1 upstream;  b: g,  shift: -g . x,  K's operands: minus the gradients of g' K x
    forward  dx = A^-1 (db - dshift x - dK x)
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torchkme._autograd import Function, is_plain, saved_primals
from torchkme._backends import choice, use_backend
from torchkme._inputs import ArrayLike, as_tensor, beside, working_dtype
from torchkme.solvers._automatic import exact_solver
from torchkme.solvers._base import Matrix, Solver
from torchkme.solvers._refinement import Refinement


class Inverse:
    """``(K + shift I)^-1`` as a function, which factorises once for all its calls and their backward passes.

    Derivatives are implicit, of any order, in b, the shift, the points and the kernel's parameters. Each
    column's true residual is checked, in backward passes too. Precision rises where float32 cannot meet the
    tolerance, and the result is float64 where no float32 vector does. Failing that, it raises
    :class:`ConvergenceError`. A column of b with NaN or inf gives a column of NaN.

    Args:
        matrix: A symmetric Gram matrix ``k(x)`` of a positive definite kernel.
        shift: A number or scalar tensor, not negative.
        solver: The method and its tolerance; :class:`Automatic` by default.
        keep_wide: Returns float64 whenever float32 arithmetic fell short, even if rounding would keep the
            tolerance. Gram products with such a solution cancel, and are then taken in float64 too.

    Shape:
        b and the result are (n,) or (n, c).

    Example:
        >>> x, b = torch.randn(500, 2), torch.randn(500)
        >>> inverse = Inverse(Gaussian(1.0)(x), shift=0.1)
        >>> twice = inverse(inverse(b))
    """

    def __init__(
        self, matrix: Matrix, shift: Tensor | float = 0.0, solver: Solver | None = None, *, keep_wide: bool = False
    ) -> None:
        if not matrix.is_symmetric:
            raise ValueError(f"A solve needs a symmetric Gram matrix, k(x), but {matrix} has two sets of points.")
        if not matrix.positive_definite:
            raise ValueError("A solve needs a positive definite kernel, such as Gaussian; Energy is not one.")
        solver = exact_solver(solver)
        shift = shift if isinstance(shift, Tensor) else torch.tensor(shift, dtype=torch.float64)
        if shift.numel() != 1:
            raise ValueError(f"shift must be a single number, got shape {tuple(shift.shape)}.")
        # Copies, as the factorisation would not follow a later change in place.
        matrix = matrix.with_operands([operand.clone() for operand in matrix.operands()])
        self.matrix, self.shift = matrix, shift.reshape(()).clone()
        self._operands, self._dtype = matrix.operands(), matrix.dtype
        self._system = _System(matrix, solver, choice.name, keep_wide)

    def __call__(self, b: ArrayLike) -> Tensor:
        if torch.compiler.is_compiling():  # iterations and precision depend on the data
            return torch.compiler.disable(self._apply)(b)
        return self._apply(b)

    @torch.no_grad()
    def again(self, b: Tensor) -> Tensor:
        """For the inner loop of an iteration: (n, c) columns, no gradient, and no check of a factor that has passed."""
        refinement = self._system.refinement
        return self(b) if refinement is None or refinement.proven is None else refinement.proven(b, 0.0)[0]

    def _apply(self, b: ArrayLike) -> Tensor:
        b, n = as_tensor(b, "b"), self.matrix.shape[0]
        if b.ndim not in (1, 2) or b.shape[0] != n or b.is_complex():
            raise ValueError(f"b must be real, of shape ({n},) or ({n}, c), got {b.dtype} of shape {tuple(b.shape)}.")
        b = beside(b, self._operands[0], ("b", "the matrix"))
        dtype = torch.promote_types(self._dtype, working_dtype(b))
        solution = _Solve.call(self._system, dtype, b[:, None] if b.ndim == 1 else b, self.shift, *self._operands)
        return solution[:, 0] if b.ndim == 1 else solution


@dataclass
class _System:
    """What a solve shares with its derivatives. Of the matrix only the formula is used, as transforms swap operands."""

    matrix: Matrix
    solver: Solver
    backend: str
    keep_wide: bool
    refinement: Refinement | None = None

    def afresh(self) -> "_System":
        return replace(self, refinement=None)

    def solve(self, dtype: torch.dtype, right: Tensor, shift: Tensor, operands: Sequence[Tensor]) -> Tensor:
        if self.refinement is None:
            matrix = self.matrix.with_operands([operand.detach() for operand in operands])
            self.refinement = Refinement(matrix, float(shift), self.solver, self.keep_wide)
        with use_backend(self.backend), torch.autocast(right.device.type, enabled=False):
            return self.refinement.solve(right, dtype)

    def gradients(self, left: Tensor, right: Tensor, operands: Sequence[Tensor], slots: Sequence[int]) -> Any:
        """Of ``left' K right``, in the operands at these slots."""

        def bilinear(*moving: Tensor) -> Tensor:
            moved = dict(zip(slots, moving, strict=True))
            matrix = self.matrix.with_operands([moved.get(slot, operand) for slot, operand in enumerate(operands)])
            return matrix.bilinear(left, right)

        differentiable = torch.is_grad_enabled()
        with use_backend(self.backend), torch.enable_grad():
            if is_plain([left, right, *operands]):  # torch.func would spend seconds on importing Dynamo
                aliases = [operands[slot].view_as(operands[slot]) for slot in slots]
                return torch.autograd.grad(bilinear(*aliases), aliases, create_graph=differentiable)
            value, pull_back = torch.func.vjp(bilinear, *[operands[slot] for slot in slots])[:2]
            return pull_back(torch.ones_like(value), create_graph=differentiable)


class _Solve(Function):
    @staticmethod
    def forward(system: _System, dtype: torch.dtype, right: Tensor, shift: Tensor, *operands: Tensor) -> Tensor:
        return system.solve(dtype, right, shift, operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.system, ctx.dtype, _, *tensors = inputs
        Function.save(ctx, [output, *tensors])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if upstream is None:
            return (None,) * len(ctx.needs_input_grad)
        solution, shift, *operands = ctx.saved_tensors
        adjoint = _Solve.call(ctx.system, ctx.dtype, upstream, shift, *operands)
        in_shift = -(adjoint * solution).sum().to(shift.device) if ctx.needs_input_grad[3] else None
        slots = [slot for slot, needed in enumerate(ctx.needs_input_grad[4:]) if needed]
        gradients = ctx.system.gradients(adjoint, -solution, operands, slots) if slots else ()
        by_slot = dict(zip(slots, gradients, strict=True))
        return None, None, adjoint, in_shift, *[by_slot.get(slot) for slot in range(len(operands))]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        _, _, moved_right, moved_shift, *moved = tangents
        with saved_primals(ctx) as (solution, shift, *operands):
            change = zeros = torch.zeros_like(solution)
            if moved_right is not None:
                change = change + moved_right
            if moved_shift is not None:
                change = change - moved_shift * solution
            if slots := [slot for slot, tangent in enumerate(moved) if tangent is not None]:
                # dK x, as the transpose of a linear map: forward mode cannot always be nested.
                transpose = torch.func.vjp(lambda left: ctx.system.gradients(left, solution, operands, slots), zeros)[1]
                change = change - transpose(tuple([moved[slot] for slot in slots]))[0]
            result: Tensor = _Solve.call(ctx.system, ctx.dtype, change, shift, *operands)
            return result

    @staticmethod
    def vmap(info: Any, axes: Any, system: _System, dtype: torch.dtype, *tensors: Tensor) -> tuple[Tensor, int]:
        if all(axis is None for axis in axes[3:]):  # one matrix, so the batch becomes more columns
            right = tensors[0].movedim(axes[2], 1)
            return _Solve.call(system, dtype, right.flatten(1), *tensors[1:]).reshape(right.shape), 1
        members = [
            [tensor] * info.batch_size if axis is None else tensor.unbind(axis)
            for tensor, axis in zip(tensors, axes[2:], strict=True)
        ]
        return torch.stack([_Solve.call(system.afresh(), dtype, *member) for member in zip(*members, strict=True)]), 0
