"""The automatic choice for a sum with formulas in it, whose built-in terms keep their own, much faster backend."""

from collections.abc import Callable, Sequence
from functools import lru_cache, reduce

import torch
from torch import Tensor

from torchkme._backends.terms import Plan, encode, plan_of
from torchkme._backends.tiled import TiledBackend


class MixedBackend(TiledBackend):
    def __init__(self, choose: Callable[[Plan], TiledBackend]) -> None:
        self.choose = choose

    def product(self, plan: Plan, operands: Sequence[Tensor], vectors: Tensor, dtype: torch.dtype) -> Tensor:
        return reduce(torch.add, [self.choose(part).product(part, operands, vectors, dtype) for part in _parts(plan)])

    def form(self, plan: Plan, operands: Sequence[Tensor], wanted: Sequence[int], dtype: torch.dtype) -> list[Tensor]:
        results = [self.choose(part).form(part, operands, wanted, dtype) for part in _parts(plan)]
        return [reduce(torch.add, shares) for shares in zip(*results, strict=True)]


@lru_cache(maxsize=1024)
def _parts(plan: Plan) -> list[Plan]:
    """The terms with a formula, and the others if there are any."""
    formulas = [term for term in plan.terms if Plan((term,)).has_formula]
    return [plan_of(encode(terms)) for terms in (formulas, [t for t in plan.terms if t not in formulas]) if terms]
