"""The sum of an expression over j, as a LazyTensor reduction."""

import math
import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from torchkme._backends.formulas.evaluation import FUNCTIONS, evaluate
from torchkme._backends.formulas.expressions import Expression, ordered
from torchkme._backends.keops import runtime


def _log1p(a: Any) -> Any:
    """The logarithm, corrected for the rounding of 1 + a. The abs stops KeOps from cancelling the correction."""
    return (1 + a).log() + (a - ((1 + a).abs() - 1)) / (1 + a)


_PRIMITIVES: dict[str, Callable[..., Any]] = {
    **{name: operator.methodcaller(name) for name in (*FUNCTIONS, "rsqrt", "sum", "max")},
    "add": operator.add,
    "multiply": operator.mul,
    "negate": operator.neg,
    "reciprocal": lambda a: 1 / a,
    "log1p": _log1p,
    "tanh": lambda a: 1 - 2 * (1 / ((2 * a).exp() + 1)),
    "maximum": lambda a, b: (a - b).ifelse(a, b),
    "less": operator.lt,
    "equal": operator.eq,
    "where": lambda mask, a, b: (-mask.abs()).ifelse(b, a),
    "concat": lambda a, b: a.concat(b),
    "outer": lambda a, b: a.tensorprod(b),
    "matvec": lambda a, b: a.matvecmult(b),
    "vecmat": lambda a, b: b.vecmatmult(a),
}
# KeOps computes a repeated part again at each use, unless told not to. For these that is no loss.
_CHEAP = ("add", "multiply", "negate", "square", "abs", "sign", "less", "equal", "where", "slice", "concat", "outer")
# KeOps holds the interpreter while it runs, so on the CPU it gets strips of rows, between which Ctrl-C can act.
_PAIRS_PER_CALL = 2**26
_FEWEST_ROWS = 256
_MOST_STEPS = 3000  # beyond this KeOps takes minutes to write and compile its code
_DEEPEST = 150  # it parses a formula as Python, which allows 200 nested brackets


@lru_cache(maxsize=1024)
def is_compilable(output: Expression) -> bool:
    """KeOps spells out a shared part at each use, so the text of a high derivative can be enormous."""
    pairwise = [part for part in ordered(output) if _is_pairwise(part)]
    steps: dict[Expression, int] = {}
    depths: dict[Expression, int] = {}
    for part in pairwise:
        steps[part] = 1 + sum([steps.get(source, 1) for source in part.inputs])
        depths[part] = 1 + max([depths.get(source, 1) for source in part.inputs])
    factorised = sum([part.operation not in _CHEAP for part in pairwise])
    return steps.get(output, 1) <= _MOST_STEPS and depths.get(output, 1) + factorised <= _DEEPEST


def row_sums(output: Expression, known: dict[Expression, Tensor], shape: tuple[int, ...]) -> Tensor:
    """The sums along the last axis of ``shape``, which is (..., n, m), with shape (..., n, width)."""
    *batch, n, m = shape
    like = next(iter(known.values()))
    if 0 in shape:
        return like.new_zeros((*batch, n, output.width))
    if not _is_pairwise(output):  # KeOps would not learn both n and m from its arguments
        values = evaluate(output, known)
        return (values.sum(-2) * (m // values.shape[-2])).expand(*batch, n, -1)
    reduction, inputs = _compile(output, like.dtype, like.device, len(batch))
    arguments = {}
    for part in inputs:
        points = [n] if "x" in part.sides else [m] if "y" in part.sides else []
        values = evaluate(part, known).flatten(-3, -2).expand(*batch, -1, -1)
        arguments[part] = values.reshape(*batch, *points, part.width).contiguous()
    step = max(_FEWEST_ROWS, _PAIRS_PER_CALL * n // math.prod(shape)) if like.is_cpu else n
    strips = []
    for start in range(0, n, step):
        rows = {
            part: arguments[part][..., start : start + step, :].contiguous() for part in inputs if "x" in part.sides
        }
        strips.append(runtime.run(reduction, [*(arguments | rows).values()]))
    return torch.cat(strips, -2)


def _is_pairwise(part: Expression) -> bool:
    return part.sides >= {"x", "y"}


@lru_cache(maxsize=1024)
def _compile(
    output: Expression, dtype: torch.dtype, device: torch.device, batch_axes: int
) -> tuple[Any, list[Expression]]:
    """The reduction, and the expressions of its arguments.

    All that does not involve both points is left to torch, which does it once for each point instead of each pair.
    That includes numbers: KeOps would round them to float32, and compile anew for each value.
    """
    pairwise = [part for part in ordered(output) if _is_pairwise(part)]
    inputs = list(dict.fromkeys([source for part in pairwise for source in part.inputs if not _is_pairwise(source)]))
    lazy, examples = {}, []
    for position, part in enumerate(inputs):
        category = 0 if "x" in part.sides else 1 if "y" in part.sides else 2
        lazy[part] = runtime.LazyTensor((position, part.width, category))
        examples.append(torch.ones((1,) * (batch_axes + (category < 2)) + (part.width,), dtype=dtype, device=device))
    for part in pairwise:
        sources = [lazy[source] for source in part.inputs]
        if part.operation == "slice":
            lazy[part] = sources[0].extract(part.span.start, part.width)
        else:
            lazy[part] = _PRIMITIVES[part.operation](*sources)
    whole = lazy[output]
    for part in reversed(pairwise[:-1]):
        if part.operation not in _CHEAP:
            whole = whole.factorize(lazy[part])
    return runtime.compile_row_sums(whole, examples), inputs
