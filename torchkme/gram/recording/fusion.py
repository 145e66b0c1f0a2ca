"""The decorator that gives a formula its program."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchkme._autograd import is_plain, is_transformed, tracked
from torchkme._backends import choice, use_backend
from torchkme._backends.terms import Terms, encode, pack, plan_of, to_tensors
from torchkme._inputs import working_dtype
from torchkme._numerics import clamp_rounding
from torchkme.gram import _rules
from torchkme.gram._algebra import has_formula
from torchkme.gram._known_gradients import KnownGradients
from torchkme.gram._lazy import LazyGram
from torchkme.gram._reductions import LOCAL, Reducer
from torchkme.gram._total import Total
from torchkme.gram.recording.program import write
from torchkme.gram.recording.recorder import Recorder
from torchkme.gram.recording.symbols import Symbol, Tape

_TENSOR = "tensor"


class _Call(NamedTuple):
    """A call of a formula, without its tensors."""

    formula: Callable[..., Any]
    arguments: tuple[Any, ...]  # (count of terms,) for a matrix, _TENSOR for a tensor, or the setting itself
    terms: tuple[Any, ...]  # of all matrices, packed
    slots: tuple[int, ...]  # of the tensors
    nonnegative: bool

    def on(self, operands: Sequence[Any], reducer: Reducer) -> list[Any]:
        """The arguments again, made of these operands."""
        terms, slots = iter(to_tensors(plan_of(encode(self.terms)).terms, operands)), iter(self.slots)

        def rebuilt(argument: Any) -> Any:
            if isinstance(argument, tuple):
                return LazyGram(tuple([next(terms) for _ in range(argument[0])]), reducer=reducer)
            return operands[next(slots)] if argument == _TENSOR else argument

        return [rebuilt(argument) for argument in self.arguments]


def fused(formula: Callable[..., Any]) -> Callable[..., Tensor]:
    """Makes a scalar formula in lazy matrices cost one autograd node, however many reductions it has.

    The formula takes matrices, (n, 1) tensors, and flags or None, all by position, and returns a scalar or a
    :class:`Total`. Between its reductions it may use arithmetic, ``sum``, ``mean`` and ``masked_fill``. Under
    transforms and across ranks, and for higher derivatives, it simply runs as written.

    The result takes ``nonnegative=True`` for a value that only rounding can make negative, and has the dtype of the
    arguments even if the formula widens them.

    Example:
        >>> hsic = fused(lambda K, L: (K.centered() * L.centered()).mean())
        >>> hsic(Gaussian(1.0)([0.0, 1.0]), Gaussian(1.0)([0.0, 1.0]))
        tensor(0.0387)
    """

    @wraps(formula)
    def call(*arguments: Any, nonnegative: bool = False) -> Tensor:
        if is_transformed():
            return _as_written(formula, arguments, nonnegative)
        terms: Terms = ()
        tensors, described = [], list[Any]()
        for argument in arguments:
            if isinstance(argument, LazyGram):
                if argument.reducer is not LOCAL:
                    return _as_written(formula, arguments, nonnegative)
                terms += argument.terms
                argument = (len(argument.terms),)
            elif isinstance(argument, Tensor):
                tensors.append(argument)
                argument = _TENSOR
            described.append(argument)
        rows, operands, slots = pack(terms, tensors)
        if is_plain(operands):
            key = formula, tuple(described), rows, slots, nonnegative
            run = _recorded(key, tuple([t.dtype for t in operands]), operands[0].device, tuple(tracked(operands)))
            if run is not None:
                return run(operands)
        return _as_written(formula, arguments, nonnegative)

    return call


def _as_written(formula: Callable[..., Any], arguments: Sequence[Any], nonnegative: bool) -> Tensor:
    value, dtype = formula(*arguments), _dtype_of(arguments)
    if isinstance(value, Total):
        return value.value(nonnegative).to(dtype)
    if nonnegative and not any(isinstance(matrix, LazyGram) and has_formula(matrix.terms) for matrix in arguments):
        value = clamp_rounding(value)
    result: Tensor = value.to(dtype)
    return result


def _dtype_of(arguments: Sequence[Any]) -> torch.dtype:
    return working_dtype(*[argument for argument in arguments if isinstance(argument, (LazyGram, Tensor, Symbol))])  # type: ignore[arg-type]


@lru_cache(maxsize=1024)
def _recorded(
    key: tuple[Any, ...], dtypes: tuple[torch.dtype, ...], device: torch.device, wanted: tuple[int, ...]
) -> Callable[[Sequence[Tensor]], Tensor] | None:
    """None for a user's ``Formula``, whose sweeps dwarf what a recording would save."""
    call, tape = _Call(*key), Tape(device)
    if plan_of(encode(call.terms)).has_formula:
        return None
    operands: list[Any] = [
        tape.step(f"operand_{slot}", kind="tensor", dtype=dtype) for slot, dtype in enumerate(dtypes)
    ]
    for slot in wanted:
        operands[slot].pullback = lambda g: []
    arguments = call.on(operands, Recorder(tape))
    value = call.formula(*arguments)
    if isinstance(value, Total):
        rows, used, _ = pack(value.terms)
        if set(used) <= set(operands):  # a lone form is one node already, and has cheaper second derivatives
            return partial(_run_form, encode(rows), call.nonnegative, [operands.index(symbol) for symbol in used])
        value = value.value()
    found = tape.gradients(value)
    gradients = [found.get(operands[slot], operands[slot] * 0).as_tensor() for slot in wanted]
    value = value.as_tensor().to(_dtype_of(arguments))
    if call.nonnegative:
        value = tape.step("{}.clamp_min(0)", value, kind="tensor", dtype=value.dtype)
    return partial(_run_program, call, write(tape, operands, [value, *gradients]).run, wanted)


def _run_form(spec: str, nonnegative: bool, slots: Sequence[int], operands: Sequence[Tensor]) -> Tensor:
    return _rules.form(spec, choice.name, nonnegative, (), *[operands[slot] for slot in slots])


def _run_program(
    call: _Call, program: Callable[..., Sequence[Tensor]], wanted: Sequence[int], operands: Sequence[Tensor]
) -> Tensor:
    compute = partial(program, choice.name, *operands)
    if not wanted:
        return compute()[0]
    differentiable = partial(_differentiable, call, choice.name, wanted)
    value: Tensor = KnownGradients.call_plain((compute, wanted, differentiable), *operands)
    return value


def _differentiable(
    call: _Call, backend: str, wanted: Sequence[int], operands: Sequence[Tensor], known: Sequence[Tensor]
) -> Sequence[Tensor]:
    # One operand may descend from another. Fresh aliases keep autograd from following that path here too.
    aliases = [operand.view_as(operand) for operand in operands]
    with use_backend(backend):
        value = _as_written(call.formula, call.on(aliases, LOCAL), call.nonnegative)
        return torch.autograd.grad(value, [aliases[slot] for slot in wanted], create_graph=True, materialize_grads=True)
