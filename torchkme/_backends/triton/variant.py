"""All that a kernel's source depends on, and the names that the source gives to it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from torchkme._backends import profiles
from torchkme._backends.terms import Factor
from torchkme._backends.triton.sweeps import Output, Sweep

_PAIRS = {
    "all": "all pairs",
    "distinct": "the pairs i != j",
    "upper": "the pairs i < j",
    "lower": "the pairs i > j",
    "half": "the pairs i < j, and i == j at half weight",
}
_PARTS = {"value": "{f}({q})", "slope": "{f}'({q})", "argument": "{q}", "cos": "cos({q})", "sin": "sin({q})"}
_ARGUMENTS = {"distance": "|{x}_i - {y}_j|^2", "cross": "({x}_i - {y}_j) . ({u}_i - {v}_j)", "dot": "{x}_i . {y}_j"}
_REDUCTIONS = {
    "total": "sum_ij {w}",
    "rows": "sum_j {w}",
    "product": "sum_j {w} {y}_j",
    "gaps": "sum_j {w} {metric} ({x}_i - {y}_j)",
    "metric": "sum_ij {w} dq / d{metric}",
    "peak": "max_j log2({w})",
    "matrix": "{w}, transposed",
    "new_matrix": "{w}, transposed",
}


@dataclass(frozen=True)
class Variant:
    sweep: Sweep
    widths: tuple[int, ...]  # by slot; 0 for a scalar
    dtype: torch.dtype
    batched: bool

    def output_width(self, output: Output) -> int:
        slot = output.points.metric if output.reduction == "metric" else output.points.y
        return 1 if slot is None else max(1, self.widths[slot])

    def is_per_feature(self, metric: int | None) -> bool:
        return metric is not None and self.widths[metric] > 0

    def for_peaks(self) -> "Variant":
        """With the peaks of the first output's weights as its only output."""
        peak = self.sweep.outputs[0]._replace(reduction="peak")
        return replace(self, sweep=self.sweep._replace(outputs=(peak,)))

    @cached_property
    def operand_names(self) -> list[str]:
        """By slot. An operand is named for the first role that it plays: x, y, metric, x2 and so on."""
        sweep = self.sweep
        uses = [use for factor in sweep.factors for use in factor.roles()]
        uses += [("gain", output.gain) for output in sweep.outputs]
        uses += [("vectors", output.points.y) for output in sweep.outputs]
        uses += [("origin", sweep.origin), ("peaks", sweep.peaks)]
        uses += zip(("row_shift", "column_shift"), sweep.shifts or (), strict=False)
        first_roles = {slot: role for role, slot in reversed(uses)}
        return numbered(first_roles.get(slot, "unused") for slot in range(len(self.widths)))

    @cached_property
    def output_names(self) -> list[str]:
        return numbered(output.reduction for output in self.sweep.outputs)

    @property
    def name(self) -> str:
        """Such as ``exp_distance_to_gaps_total``."""
        factors = [_factor_name(factor) for factor in self.sweep.factors]
        outputs = [output.reduction for output in self.sweep.outputs]
        return "_".join([*dict.fromkeys(factors), "to", *dict.fromkeys(outputs)])

    def formula(self) -> list[str]:
        """What the kernel computes, up to its coefficient, as lines for its docstring."""
        factors, lines = self.sweep.factors, [f"Over {_PAIRS[self.sweep.pairs]}:"]
        symbols = list(zip(numbered("f" for _ in factors), numbered("q" for _ in factors), strict=True))
        for (f, q), factor in zip(symbols, factors, strict=True):
            names = self._names_in(factor)
            argument = _ARGUMENTS[factor.argument].format(**names)
            lines.append(f"{q} = {argument}" if factor.metric is None else f"{q} = {names['metric']} * {argument}")
            offsets = "" if factor.x_offset is None else " - {x_offset}_i - {y_offset}_j".format(**names)
            lines.append(f"{f} = {profiles.decode(factor.profile)}{offsets}")
        for name, output in zip(self.output_names, self.sweep.outputs, strict=True):
            weights = [_PARTS[kind].format(f=symbols[index][0], q=symbols[index][1]) for kind, index in output.parts]
            if output.gain is not None:
                weights.insert(0, self.operand_names[output.gain])
            if output.multiple != 1 or not weights:
                weights.insert(0, str(output.multiple))
            names = {"metric": "", **self._names_in(output.points)}
            if self.sweep.shifts:
                weights.append("2^(-row_shift_i - column_shift_j)")
            if self.sweep.peaks is not None and output.reduction != "peak":
                weights.append("2^-peaks_i")
            verb = "max=" if output.reduction == "peak" else "+="
            lines.append(f"{name}_out {verb} {_REDUCTIONS[output.reduction].format(w=' '.join(weights), **names)}")
        return lines

    def _names_in(self, factor: Factor) -> dict[str, str]:
        return {role: self.operand_names[slot] for role, slot in factor.roles()}


def numbered(names: Iterable[str]) -> list[str]:
    """x, y, x becomes x, y, x2."""
    seen: Counter[str] = Counter()
    distinct = []
    for name in names:
        seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name}{seen[name]}")
    return distinct


def _factor_name(factor: Factor) -> str:
    if factor.profile == profiles.IDENTITY:
        return factor.argument
    return f"{profiles.decode(factor.profile).family}_{factor.argument}"
