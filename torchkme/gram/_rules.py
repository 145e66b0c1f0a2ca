"""Derivative and batching rules of the reductions. Each rule calls the reductions again, so all orders follow.

With P the sum of the terms and dP its derivative along the tangents t:

    product  P V      reverse: the gradients of the form of P * (G V')     forward: dP V + P dV
    dense    P        reverse: the gradients of the form of P * G          forward: dP
    form     S, dS    reverse: g dS + (Hessian) G                          forward: dS . t, (Hessian) t
    softmax  Y, L     reverse: the gradients of the form of N * (G V' - r)  forward: dN V + N dV - Y dL, dL = dN 1

where (Hessian) t is the gradient of the form of dP. A softmax gives L = log(P 1) and Y = N V, for N = exp(-L) P; in its
rules L is held still, and r_i is G_i . Y_i less the upstream gradient of L_i.

In a form's *stationary* operands dS is known to be 0, and is left out; the Hessian still follows them.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from torchkme._autograd import Function, batch_first, by_problem, is_plain, is_transformed, saved_primals, tracked
from torchkme._backends.profiles import IDENTITY
from torchkme._backends.terms import Factor, Term, encode, plan_of
from torchkme.gram._known_gradients import KnownGradients, Recipe
from torchkme.gram._ops import dense_op, form_op, library, product_op, run_form, softmax_op
from torchkme.gram._tangents import differentiate

_FEATURES_PER_TRANSPOSE = 64  # a sweep of so many costs more than transposing its matrix


def product(spec: str, backend: str, *vectors_and_operands: Tensor) -> Tensor:
    result: Tensor = _Product.on(vectors_and_operands, spec, backend)
    return result


def softmax(spec: str, backend: str, *vectors_and_operands: Tensor) -> tuple[Tensor, Tensor]:
    results: tuple[Tensor, Tensor] = _Softmax.on(vectors_and_operands, spec, backend)
    return results


def dense(spec: str, backend: str, *operands: Tensor) -> Tensor:
    result: Tensor = _Dense.on(operands, spec, backend)
    return result


def form(spec: str, backend: str, nonnegative: bool, stationary: Sequence[int], *operands: Tensor) -> Tensor:
    """The gradients that autograd will ask for are computed now, in the same sweep."""
    wanted = _without(tracked(operands), stationary)
    if not wanted or is_transformed() or not is_plain(operands):
        value: Tensor = _Form.on(operands, spec, backend, wanted, nonnegative, _Slots(stationary))[0]
        return value
    compute = partial(run_form, spec, backend, wanted, nonnegative)
    value = KnownGradients.call_plain(
        Recipe(compute, wanted, partial(differentiable_form, spec, backend, wanted)), *operands
    )
    return value


class _Slots(tuple[int, ...]):
    """A tuple that torch.func does not take for a container of tensors."""


def _without(slots: Sequence[int], others: Sequence[int]) -> _Slots:
    return _Slots([slot for slot in slots if slot not in others] if others else slots)


def differentiable_form(
    spec: str, backend: str, wanted: Sequence[int], operands: Sequence[Tensor], known: Sequence[Tensor]
) -> Any:
    return _KnownForm.call(spec, backend, _Slots(wanted), known, _Slots(), *operands)[1:]


def _by_slot(values: Sequence[Any]) -> dict[int, Any]:
    """The entries that are present: tangents that are not None, flags that are true."""
    return {slot: value for slot, value in enumerate(values) if value is not None and value is not False}


def _gradients(
    terms: Sequence[Term], backend: str, wanted: Sequence[int], operands: Sequence[Tensor]
) -> dict[int, Tensor]:
    if not terms or not wanted:
        return {slot: torch.zeros_like(operands[slot]) for slot in wanted}
    _, *gradients = _Form.on(operands, encode(terms), backend, _Slots(wanted), False, _Slots())
    return dict(zip(wanted, gradients, strict=True))


def _hessian_product(
    spec: str, backend: str, wanted: Sequence[int], operands: Sequence[Tensor], tangents: Mapping[int, Tensor]
) -> dict[int, Tensor]:
    derivative, needed = differentiate(plan_of(spec).terms, operands, tangents)
    return _gradients(derivative, backend, wanted, needed)


class _Product(Function):
    @staticmethod
    def forward(spec: str, backend: str, vectors: Tensor, *operands: Tensor) -> Tensor:
        return product_op.run((vectors, *operands), spec, backend, vectors, operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.spec, ctx.backend, *tensors = inputs
        Function.save(ctx, tensors)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        vectors, *operands = ctx.saved_tensors
        terms, count = plan_of(ctx.spec).terms, len(operands)
        wanted = list(_by_slot([*ctx.needs_input_grad[3:], ctx.needs_input_grad[2]]))
        if upstream is None:
            gradients = {}
        elif wanted == [count]:
            transposed = encode([term.transposed() for term in terms])
            gradients = {count: product(transposed, ctx.backend, upstream, *operands)}
        else:
            weighted = [term.times(Factor("dot", IDENTITY, count + 1, count)) for term in terms]
            gradients = _gradients(weighted, ctx.backend, wanted, [*operands, vectors, upstream])
        return None, None, gradients.get(count), *[gradients.get(slot) for slot in range(count)]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        with saved_primals(ctx) as (vectors, *operands):
            derivative, needed = differentiate(plan_of(ctx.spec).terms, operands, _by_slot(tangents[3:]))
            parts = [product(encode(derivative), ctx.backend, vectors, *needed)] if derivative else []
            if tangents[2] is not None or not parts:
                moved = torch.zeros_like(vectors) if tangents[2] is None else tangents[2]
                parts.append(product(ctx.spec, ctx.backend, moved, *operands))
            return sum(parts[1:], parts[0])

    @staticmethod
    def vmap(info: Any, axes: Any, spec: str, backend: str, *tensors: Tensor) -> tuple[Tensor, int]:
        return product(spec, backend, *batch_first(info, axes[2:], tensors)), 0


@lru_cache(maxsize=1024)
def _normalised(spec: str, count: int, *more: Factor) -> tuple[Term, ...]:
    """The terms of ``count`` operands over their row sums, whose logarithms follow them, and then (m, 1) zeros."""
    return tuple([term.times(Factor("shift", IDENTITY, count, count + 1), *more) for term in plan_of(spec).terms])


class _Softmax(Function):
    @staticmethod
    def forward(spec: str, backend: str, vectors: Tensor, *operands: Tensor) -> tuple[Tensor, Tensor]:
        return softmax_op.run((vectors, *operands), spec, backend, vectors, operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.spec, ctx.backend, *tensors = inputs
        Function.save(ctx, [*output, *tensors])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, of_logs: Tensor | None) -> tuple[Tensor | None, ...]:
        means, log_sums, vectors, *operands = ctx.saved_tensors
        count, column = len(operands), (*vectors.shape[:-1], 1)
        wanted = list(_by_slot(ctx.needs_input_grad[3:]))
        operands += [log_sums, log_sums.new_zeros(column)]
        if upstream is not None and vectors.shape[-1]:
            offsets = (upstream * means).sum(-1, keepdim=True)
            offsets = offsets if of_logs is None else offsets - of_logs.to(means.dtype)
            operands += [upstream, vectors, offsets, means.new_zeros(column)]
            weights = Factor("dot", IDENTITY, count + 2, count + 3, x_offset=count + 4, y_offset=count + 5)
            wanted += [count + 3] if ctx.needs_input_grad[2] else []
        elif of_logs is not None:
            operands += [of_logs.to(means.dtype), means.new_ones(column)]
            weights = Factor("dot", IDENTITY, count + 2, count + 3)
        else:
            return (None,) * (3 + count)
        gradients = _gradients(_normalised(ctx.spec, count, weights), ctx.backend, wanted, operands)
        return None, None, gradients.get(count + 3), *[gradients.get(slot) for slot in range(count)]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor, Tensor]:
        with saved_primals(ctx) as (means, log_sums, vectors, *operands):
            terms, column = _normalised(ctx.spec, len(operands)), (*vectors.shape[:-1], 1)
            operands += [log_sums, log_sums.new_zeros(column)]
            derivative, needed = differentiate(terms, operands, _by_slot(tangents[3:]))
            of_means, of_logs = torch.zeros_like(means), torch.zeros_like(log_sums)
            if derivative:
                extended = torch.cat([vectors.to(means.dtype), means.new_ones(column)], -1)
                moved = product(encode(derivative), ctx.backend, extended, *needed).to(means.dtype)
                of_means, of_logs = moved[..., :-1] - means * moved[..., -1:], moved[..., -1:].to(log_sums.dtype)
            if tangents[2] is not None:
                of_means = of_means + product(encode(terms), ctx.backend, tangents[2], *operands)
            return of_means, of_logs

    @staticmethod
    def vmap(info: Any, axes: Any, spec: str, backend: str, *tensors: Tensor) -> tuple[tuple[Tensor, Tensor], int]:
        return softmax(spec, backend, *batch_first(info, axes[2:], tensors)), 0


def _one_triangle_pays(terms: Sequence[Term], operands: Sequence[Tensor]) -> bool:
    """Whether to make an upstream matrix symmetric, as the terms are. Such a factor has no derivative rule."""
    is_wide = operands[terms[0].factors[0].x].shape[-1] >= _FEATURES_PER_TRANSPOSE
    return is_wide and not (torch.is_grad_enabled() or is_transformed()) and all(term.is_symmetric() for term in terms)


class _Dense(Function):
    @staticmethod
    def forward(spec: str, backend: str, *operands: Tensor) -> Tensor:
        return dense_op.run(operands, spec, backend, operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.spec, ctx.backend, *operands = inputs
        Function.save(ctx, operands)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        operands, gradients = ctx.saved_tensors, {}
        if upstream is not None:
            terms, weights = plan_of(ctx.spec).terms, Factor("matrix", IDENTITY, len(operands))
            if _one_triangle_pays(terms, operands):
                upstream, weights = (upstream + upstream.mT).mul_(0.5), weights._replace(y=weights.x)
            weighted = [term.times(weights) for term in terms]
            wanted = list(_by_slot(ctx.needs_input_grad[2:]))
            gradients = _gradients(weighted, ctx.backend, wanted, [*operands, upstream])
        return None, None, *[gradients.get(slot) for slot in range(len(operands))]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        with saved_primals(ctx) as operands:
            derivative, needed = differentiate(plan_of(ctx.spec).terms, operands, _by_slot(tangents[2:]))
            if not derivative:
                return torch.zeros_like(dense(ctx.spec, ctx.backend, *operands))
            return dense(encode(derivative), ctx.backend, *needed)

    @staticmethod
    def vmap(info: Any, axes: Any, spec: str, backend: str, *operands: Tensor) -> tuple[Tensor, int]:
        return dense(spec, backend, *batch_first(info, axes[2:], operands)), 0


class _Form(Function):
    """Returns the value and the wanted gradients. As outputs, the gradients stay differentiable."""

    @staticmethod
    def forward(
        spec: str, backend: str, wanted: _Slots, nonnegative: bool, stationary: _Slots, *operands: Tensor
    ) -> tuple[Tensor, ...]:
        return tuple(form_op.run(operands, spec, backend, wanted, nonnegative, operands))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.spec, ctx.backend, ctx.wanted, _, ctx.stationary, *operands = inputs
        ctx.count = len(operands)
        Function.save(ctx, [*operands, *output[1:]])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *second: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        operands, needed = saved[: ctx.count], tuple(compress(range(ctx.count), ctx.needs_input_grad[5:]))
        results: list[Any] = [None] * ctx.count
        if upstream is not None:
            gradients, sloped = saved[ctx.count :], _without(needed, ctx.stationary)
            if sloped != ctx.wanted:
                gradients = _gradients(plan_of(ctx.spec).terms, ctx.backend, sloped, operands).values()
            for slot, gradient in zip(sloped, gradients, strict=True):
                results[slot] = by_problem(gradient, upstream)
        if any(tangent is not None for tangent in second):
            tangents = {ctx.wanted[index]: tangent for index, tangent in _by_slot(second).items()}
            for slot, part in _hessian_product(ctx.spec, ctx.backend, needed, operands, tangents).items():
                results[slot] = part if results[slot] is None else part + results[slot]
        return None, None, None, None, None, *results

    @staticmethod
    def jvp(ctx: Any, *all_tangents: Any) -> tuple[Tensor, ...]:
        with saved_primals(ctx) as saved:
            plan, operands, tangents = plan_of(ctx.spec), saved[: ctx.count], _by_slot(all_tangents[5:])
            batch, dtype = plan.batch_shape(operands), plan.dtype(operands)
            gradients = _gradients(plan.terms, ctx.backend, _without(list(tangents), ctx.stationary), operands)
            parts = [(gradients[slot] * tangents[slot]).reshape(*batch, -1).sum(-1) for slot in gradients]
            moved = _hessian_product(ctx.spec, ctx.backend, ctx.wanted, operands, tangents)
            return sum(parts, operands[0].new_zeros(batch, dtype=dtype)).to(dtype), *[
                moved[slot].to(dtype) for slot in ctx.wanted
            ]

    @staticmethod
    def vmap(
        info: Any,
        axes: Any,
        spec: str,
        backend: str,
        wanted: _Slots,
        nonnegative: bool,
        stationary: _Slots,
        *operands: Tensor,
    ) -> tuple[tuple[Tensor, ...], int]:
        batched = batch_first(info, axes[5:], operands)
        # A batched tensor hides that it requires grad, which shows only now.
        more = _without(sorted({*wanted, *tracked(batched)}), stationary)
        value, *gradients = _Form.call(spec, backend, more, nonnegative, stationary, *batched)
        return (value, *[gradients[more.index(slot)] for slot in wanted]), 0


class _KnownForm(_Form):
    """Makes gradients that are already known differentiable, without another sweep. Its value is a placeholder."""

    @staticmethod
    def forward(
        spec: str, backend: str, wanted: _Slots, gradients: Any, stationary: _Slots, *operands: Tensor
    ) -> tuple[Tensor, ...]:
        value = gradients[0].new_zeros(plan_of(spec).batch_shape(operands))
        return value, *[gradient.detach() for gradient in gradients]


# Exported graphs call the operators directly, and get the same rules.
library.impl("product", lambda *args: product(*args[:-1], *args[-1]), "Autograd")
library.impl("softmax", lambda *args: softmax(*args[:-1], *args[-1]), "Autograd")
library.impl("dense", lambda *args: dense(*args[:-1], *args[-1]), "Autograd")
library.impl(
    "form", lambda *args: list(_Form.call(*args[:2], _Slots(args[2]), args[3], _Slots(), *args[4])), "Autograd"
)
