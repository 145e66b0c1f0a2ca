"""The decorator that gives a formula its program."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial, wraps
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchkme._autograd import is_plain, is_transformed
from torchkme._backends import choice, use_backend
from torchkme._backends.terms import Terms, encode, pack, plan_of, to_tensors
from torchkme._inputs import working_dtype
from torchkme._numerics import clamp_rounding
from torchkme.gram import _rules
from torchkme.gram._algebra import has_formula
from torchkme.gram._known_gradients import KnownGradients, Recipe
from torchkme.gram._lazy import LazyGram
from torchkme.gram._reductions import LOCAL, Reducer
from torchkme.gram._total import Total
from torchkme.gram.recording.program import write
from torchkme.gram.recording.recorder import FORM_VALUE, Recorder
from torchkme.gram.recording.symbols import Tape

_KIND_OF = attrgetter("dtype", "ndim", "requires_grad")
_TENSOR = "tensor"
_SMALL = 2**16  # entries, below which an operation costs less than torch takes to start it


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
            if type(argument) is LazyGram:
                if argument.reducer is not LOCAL:
                    return _as_written(formula, arguments, nonnegative)
                terms += argument.terms
                argument = (len(argument.terms),)
            elif isinstance(argument, Tensor):
                tensors.append(argument)
                argument = _TENSOR
            described.append(argument)
        rows, operands, slots = pack(terms, tensors)
        if not is_plain(operands):
            return _as_written(formula, arguments, nonnegative)
        key = formula, tuple(described), rows, slots, nonnegative
        kinds, first = tuple(map(_KIND_OF, operands)), operands[0]
        recording = _recorded(key, kinds, torch.is_grad_enabled(), first.device, choice.name, first.numel() < _SMALL)
        if recording is None:
            return _as_written(formula, arguments, nonnegative)
        value: Tensor = (
            KnownGradients.call_plain(recording, *operands) if recording.wanted else recording.compute(operands)[0]
        )
        return value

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
    """As in torch, scalars do not count."""
    return working_dtype(*[part for part in arguments if isinstance(part, LazyGram) or getattr(part, "ndim", 0)])  # type: ignore[arg-type]


@lru_cache(maxsize=1024)
def _recorded(
    key: tuple[Any, ...],
    kinds: tuple[tuple[torch.dtype, int, bool], ...],
    tracking: bool,
    device: torch.device,
    backend: str,
    is_small: bool,
) -> Recipe | None:
    """None for a user's ``Formula``, whose sweeps dwarf what a recording would save."""
    call, tape = _Call(*key), Tape(device)
    if plan_of(encode(call.terms)).has_formula:
        return None
    operands: list[Any] = [
        tape.step(f"operand_{slot}", kind="array" if ndim else "scalar", dtype=dtype)
        for slot, (dtype, ndim, _) in enumerate(kinds)
    ]
    wanted = tuple([slot for slot, (_, _, requires_grad) in enumerate(kinds) if requires_grad and tracking])
    for slot in wanted:
        operands[slot].pullback = lambda g: []
    arguments = call.on(operands, Recorder(tape))
    value, differentiable = call.formula(*arguments), partial(_differentiable, call, backend, wanted)
    if isinstance(value, Total):
        if set(pack(value.terms)[1]) == set(operands):  # a lone form needs no second sweep for second derivatives
            spec = encode([term.map(operands.index) for term in value.terms])
            differentiable = partial(_rules.differentiable_form, spec, backend, wanted)
        value = value.value()
    found, dtype = tape.gradients(value), _dtype_of(arguments)
    gradients = [found.get(operands[slot], operands[slot].filled(0)).to(dtype) for slot in wanted]
    if value.code != FORM_VALUE or value.dtype != dtype:  # NumPy promotes by other rules than torch
        value = value.cast(dtype)
    if call.nonnegative:
        value = value.masked_fill(value <= 0, 0)
    return Recipe(write(tape, operands, [value, *gradients], backend, is_small), wanted, differentiable)


def _differentiable(
    call: _Call, backend: str, wanted: Sequence[int], operands: Sequence[Tensor], known: Sequence[Tensor]
) -> Sequence[Tensor]:
    # One operand may descend from another. Fresh aliases keep autograd from following that path here too.
    aliases = [operand.view_as(operand) for operand in operands]
    with use_backend(backend):
        value = _as_written(call.formula, call.on(aliases, LOCAL), call.nonnegative)
        return torch.autograd.grad(value, [aliases[slot] for slot in wanted], create_graph=True, materialize_grads=True)
