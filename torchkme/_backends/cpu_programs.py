"""Plans as the plain data that the C++ core reads."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from importlib import import_module
from typing import Any

from torchkme._backends.formulas.factors import as_variables, grouped, profile_of
from torchkme._backends.formulas.instructions import Listing, instructions
from torchkme._backends.terms import Factor, Plan, Term

try:
    simd = import_module("torchkme._backends._simd")
except ImportError as error:
    raise ImportError("its C++ core was not built; reinstall torchkme with GCC or Clang present") from error


@lru_cache(maxsize=1024)
def program_of(reduction: str, plan: Plan, wanted: tuple[int, ...] = (), widths: tuple[int, ...] = ()) -> Any:
    """None for a very long formula, and for the gradient in an explicit matrix. Only formulas need the ``widths``."""
    matrices = {factor.x for term in plan.terms for factor in term.factors if factor.argument == "matrix"}
    if matrices.intersection(wanted):
        return None
    terms = []
    for term in plan.terms:
        # The core's vector lanes run along x, so a gradient on that side alone needs no transposed tiles.
        sides = [any(getattr(factor, side) in wanted for factor in term.factors) for side in "xy"]
        oriented = term.transposed() if reduction == "dense" or (sides == [False, True] and not matrices) else term
        terms.append(_term(oriented, reduction != "softmax" and term.is_symmetric(), wanted, widths))
    if None in terms:
        return None
    return simd.Program(terms, wanted, plan.data_slots, sorted(plan.parameter_slots | plan.shift_slots))


def _term(term: Term, symmetric: bool, wanted: Sequence[int], widths: Sequence[int]) -> Any:
    factors = []
    for group, repeats in Counter(grouped([factor for factor in term.factors if factor.argument != "shift"])).items():
        formula = None
        if group[0].argument == "formula":
            if (code := instructions(as_variables(group, widths), wanted)) is None:
                return None
            formula = _formula(code)
        factors.append(_factor(group[0], repeats, formula))
    shifts = [simd.Shift(factor.x, factor.y) for factor in term.factors if factor.argument == "shift"]
    pairs = getattr(simd.Pairs, term.pairs)
    return simd.Term(factors, _slot(term.gain), term.coefficient, pairs, _slot(term.mean), symmetric, shifts)


def _factor(factor: Factor, repeats: int, formula: Any) -> Any:
    profile = profile_of(factor)
    forms = [simd.MaternForm(*part.matern_form()) for part in (profile, profile.derivative())]
    compiled = simd.Profile(getattr(simd.Family, profile.family), *profile[1:], *forms)
    slots = map(_slot, (factor._replace(metric=None) if formula else factor)[2:])
    return simd.Factor(getattr(simd.Argument, factor.argument), compiled, *slots, repeats, factor.decays(), formula)


def _formula(code: Listing) -> Any:
    extents, operations = simd.Extent.__members__, simd.Operation.__members__
    variables = [simd.Variable(extents[side], *rest) for side, *rest in code.variables]
    programs = [[simd.Instruction(operations[name], *rest) for name, *rest in lines] for lines in code[3:]]
    return simd.Formula([extents[name] for name in code.registers], variables, code.constants, *programs)


def _slot(slot: int | None) -> int:
    return -1 if slot is None else slot
