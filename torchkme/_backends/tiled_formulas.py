"""One tile of a formula in plain torch, and the pull-back of a gradient in it to the operands."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from torchkme._backends.formulas.evaluation import broadcastable, evaluate
from torchkme._backends.formulas.expressions import variable
from torchkme._backends.formulas.factors import formula_expression, side_of, with_variables
from torchkme._backends.formulas.gradients import gradient
from torchkme._backends.terms import Factor

_WEIGHT = variable("shared", -1, 1)
_OTHER_AXES = {"x": [-2], "y": [-3], "shared": [-3, -2]}
_gradient = lru_cache(maxsize=1024)(gradient)


class FormulaTile:
    """``group`` is a formula and its directions; ``parts`` has the tile's rows of each operand, by role and slot."""

    def __init__(
        self, group: Sequence[Factor], operands: Sequence[Tensor], parts: Mapping[tuple[str, int], Tensor]
    ) -> None:
        x, y = parts["x", group[0].x], parts["y", group[0].y]
        batch = x.shape[:-2]
        factors = with_variables(group, operands, len(batch))
        self.output = formula_expression(*factors)
        self.variables = {(role, part.settings[1]): part for factor in factors for role, part in factor.roles()}
        self.known = {
            self.variables[role, slot]: broadcastable(_features_outermost(part), side_of(role), batch)
            for (role, slot), part in parts.items()
        }
        self.q = evaluate(self.output, self.known)[..., 0].expand(*batch, x.shape[-2], y.shape[-2])

    def pull(self, role: str, slot: int, weights: Tensor) -> Tensor:
        self.known[_WEIGHT] = weights[..., None]
        shares = evaluate(_gradient(self.output, self.variables[role, slot], _WEIGHT), self.known)
        # A formula may be infinite on pairs that the term leaves out.
        shares = torch.where(weights[..., None] == 0, 0, shares)
        return shares.sum(_OTHER_AXES[side_of(role)])


def _features_outermost(part: Tensor) -> Tensor:
    """Results inherit this layout, in which torch vectorises along the points however few features there are."""
    return part.mT.contiguous().mT if part.ndim > 1 else part
