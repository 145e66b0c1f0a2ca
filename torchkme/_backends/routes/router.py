"""Gives each bundle of a plan to its routes if they cost less, and all other terms to the sweep."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from typing import Any, TypeAlias

import numpy as np

from torchkme._backends import profiles
from torchkme._backends.routes import costs, reductions
from torchkme._backends.routes.grid import MOST_AXES
from torchkme._backends.routes.operands import Array, Operands
from torchkme._backends.routes.pieces import bundles_of
from torchkme._backends.terms import Plan, Term, encode, plan_of

_NUMBERS_AT_ONCE = 2**17  # of any one operand

# The reduction's name, the plan, the wanted slots, whether it is float64, the size of any batch, and the arrays.
Reduction: TypeAlias = Callable[[str, Plan, tuple[int, ...], bool, int | None, list[Array]], Any]


@lru_cache(maxsize=1024)
def gate(plan: Plan) -> Callable[[Sequence[Array], int], bool] | None:
    """Whether a route is worth a thought, for some arrays and the size of their batch. Small calls pay only this."""
    sides = set()
    for term in (term for bundle in bundles_of(plan) for term in bundle.terms):
        radial = [f for f in term.factors if f.argument == "distance" and f.profile != profiles.INDICATOR]
        first = radial[0] if radial else term.factors[0]
        sides.add((first.x, first.y, MOST_AXES if radial else math.inf, costs.dearness(term)))

    def is_open(arrays: Sequence[Array], batch: int) -> bool:
        for x, y, widest, dearness in sides:
            left = arrays[x]
            if left.shape[-1] <= widest:
                pairs = batch * left.shape[-2] * arrays[y].shape[-2]
                if pairs * dearness * (2.6 if left.itemsize == 8 else 1) >= costs.FEWEST_PAIRS:
                    return True
        return False

    return is_open if sides and not plan.has_formula and "matrix" not in plan.arguments else None


class Router:
    """Takes the arguments of ``sweep``, and gives the same results."""

    def __init__(self, core: Any, sweep: Reduction) -> None:
        self.core, self.sweep = core, sweep

    def __call__(
        self, name: str, plan: Plan, wanted: tuple[int, ...], is_double: bool, batch: int | None, arrays: list[Array]
    ) -> Any:
        if batch is not None and batch > (step := max(1, _NUMBERS_AT_ONCE // max(array[0].size for array in arrays))):
            return self._in_parts(name, plan, wanted, is_double, batch, arrays, step)
        batched = [np.asarray(array)[None] for array in arrays] if batch is None else arrays
        parts, rest, is_half = [], plan.terms, name == "half_product"
        with np.errstate(all="ignore"):  # NaN and inf pass silently, as in a sweep
            for bundle in bundles_of(plan):
                operands = Operands(self.core, self._form, bundle, batched, batch or 1, is_double)
                part: Any
                if name == "form":
                    part = reductions.form(operands, wanted)
                else:
                    part = reductions.product(operands, None if name == "row_sums" else batched[-1], is_half)
                if part is not None:
                    parts.append(part if name == "form" else {None: part})
                    rest = tuple([term for term in rest if term not in bundle.terms])
            if not parts or (is_half and rest):
                return self.sweep(name, plan, wanted, is_double, batch, arrays)
            if rest:
                swept = self.sweep(name, plan_of(encode(rest)), wanted, is_double, batch, arrays)
                parts.append(dict(zip((None, *wanted), swept, strict=True)) if name == "form" else {None: swept})
            shapes: dict[int | None, tuple[int, ...]] = {slot: batched[slot].shape[1:] for slot in wanted}
            shapes[None] = () if name == "form" else parts[0][None].shape[1:]
            results = [
                _result([part[key] for part in parts if key in part], batch, shapes[key], is_double)
                for key in (None, *wanted)
            ]
        return results if name == "form" else results[0]

    def _in_parts(
        self,
        name: str,
        plan: Plan,
        wanted: tuple[int, ...],
        is_double: bool,
        batch: int,
        arrays: list[Array],
        step: int,
    ) -> Any:
        """A few problems at a time, so that their scratch is bounded."""
        parts = []
        for start in range(0, batch, step):
            own = [array if len(array) == 1 else array[start : start + step] for array in arrays]
            parts.append(self(name, plan, wanted, is_double, min(step, batch - start), own))
        return list(map(np.concatenate, zip(*parts, strict=True))) if name == "form" else np.concatenate(parts)

    def has_cheap_products(self, plan: Plan, is_double: bool, arrays: list[Array]) -> bool:
        """For arrays without a batch axis."""
        bundles, batched = bundles_of(plan), [array[None] for array in arrays]
        with np.errstate(all="ignore"):
            return sum(len(bundle.terms) for bundle in bundles) == len(plan.terms) and all(
                reductions.is_far_cheaper(Operands(self.core, self._form, bundle, batched, 1, is_double))
                for bundle in bundles
            )

    def _form(self, term: Term, arrays: list[Array], wanted: tuple[int, ...], is_double: bool) -> list[Array]:
        results: list[Array] = self.sweep("form", plan_of(encode([term])), wanted, is_double, None, arrays)
        return results


def _result(parts: Sequence[Array], batch: int | None, shape: tuple[int, ...], is_double: bool) -> Array:
    """The sum of the parts as a contiguous array, with a batch axis only if the call has one."""
    full, dtype = (batch or 1, *shape), np.float64 if is_double else np.float32
    total = reduce(np.add, parts) if parts else np.zeros(full, dtype)
    total = (
        np.ascontiguousarray(total, dtype) if total.shape == full else np.broadcast_to(total, full).astype(dtype, "C")
    )
    return total[0, ...] if batch is None else total
