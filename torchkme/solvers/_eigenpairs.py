"""Derivatives of the leading eigenpairs of a positive semi-definite matrix, from products with it alone.

With A U = U diag(e) and P = I - U U', upstream gradients (de, dU) give A the gradient C U', where

    C_j = de_j u_j + sum_(i != j) u_i (u_i . dU_j) / (e_j - e_i) + (e_j I - P A P)^-1 P dU_j

The last system is positive definite. Its own rule calls it again, so all orders follow.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from torchkme._autograd import Function
from torchkme.solvers._base import ConvergenceError
from torchkme.solvers._conjugate_gradient import iterate
from torchkme.solvers._krylov import falling_eigh

Multiply: TypeAlias = Callable[..., Tensor]  # (columns, *operands) -> A @ columns

_MOST_ITERATIONS = 1000


def eigenpairs(
    find: Callable[..., tuple[Tensor, Tensor]], multiply: Multiply, operands: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """``find(*operands)``, made differentiable in the operands. Each vector's largest entry becomes positive."""
    values, vectors = _Eigenpairs.call(find, multiply, *operands)
    return values, vectors


def dense_eigenpairs(symmetric: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The leading pairs. Unlike ``eigh``, it has a gradient even if other eigenvalues coincide."""

    def find(matrix: Tensor) -> tuple[Tensor, Tensor]:
        values, vectors = falling_eigh(matrix)
        return values[:rank].clone(), vectors[:, :rank]

    return eigenpairs(find, lambda columns, matrix: matrix @ columns, [symmetric])


def _pull_back(function: Multiply, tensors: Sequence[Tensor], needed: Sequence[bool], upstream: Tensor) -> list[Any]:
    """The gradients of ``function(*tensors)`` in the needed tensors, and None for the others."""

    def restricted(moving: dict[int, Tensor]) -> Tensor:
        return function(*[moving.get(slot, tensor) for slot, tensor in enumerate(tensors)])

    moving = {slot: tensor for slot, tensor in enumerate(tensors) if needed[slot]}
    gradients = torch.func.vjp(restricted, moving)[1](upstream)[0] if moving else {}
    return [gradients.get(slot) for slot in range(len(tensors))]


def _deflated(multiply: Multiply, columns: Tensor, values: Tensor, vectors: Tensor, *operands: Tensor) -> Tensor:
    """``(e_j I - P A P) @ columns[:, j]`` for each j."""
    images = multiply(columns - vectors @ (vectors.T @ columns), *operands)
    return columns * values - images + vectors @ (vectors.T @ images)


class _Eigenpairs(Function):
    @staticmethod
    def forward(
        find: Callable[..., tuple[Tensor, Tensor]], multiply: Multiply, *operands: Tensor
    ) -> tuple[Tensor, ...]:
        values, vectors = find(*operands)
        return values, vectors * vectors.gather(0, vectors.abs().argmax(0, keepdim=True)).sign()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        _, ctx.multiply, *operands = inputs
        Function.save(ctx, [*output, *operands])

    @staticmethod
    def backward(ctx: Any, in_values: Tensor | None, in_vectors: Tensor | None) -> tuple[Tensor | None, ...]:
        values, vectors, *operands = ctx.saved_tensors
        upstream = vectors * (0 if in_values is None else in_values)
        if in_vectors is not None:
            overlaps, gaps = vectors.T @ in_vectors, values - values[:, None]
            outside = in_vectors - vectors @ overlaps
            upstream = upstream + vectors @ (overlaps / gaps.masked_fill(gaps == 0, torch.inf))
            upstream = upstream + _Solve.call(partial(_deflated, ctx.multiply), outside, values, vectors, *operands)
        return None, None, *_pull_back(partial(ctx.multiply, vectors), operands, ctx.needs_input_grad[2:], upstream)


class _Solve(Function):
    """Solves ``multiply(solution, *operands) = right``, a positive definite system for each column."""

    @staticmethod
    def forward(multiply: Multiply, right: Tensor, *operands: Tensor) -> Tensor:
        goal = 1e-11 if right.dtype == torch.float64 else 1e-5
        solution, iterations = iterate(
            lambda v: multiply(v, *operands), lambda v: v, _MOST_ITERATIONS, False, right, goal
        )
        if iterations == _MOST_ITERATIONS:
            raise ConvergenceError(
                "The eigenvectors have no gradient, as the last eigenvalue equals the next one. Change the rank."
            )
        return solution

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.multiply, _, *operands = inputs
        ctx.save_for_backward(output, *operands)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        solution, *operands = ctx.saved_tensors
        adjoint = _Solve.call(ctx.multiply, upstream, *operands)
        return None, adjoint, *_pull_back(partial(ctx.multiply, solution), operands, ctx.needs_input_grad[2:], -adjoint)
