"""A formula and its gradients as the straight-line code that ``csrc/formula.h`` describes."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

from torchkme._backends.formulas.expressions import Expression, ordered, variable
from torchkme._backends.formulas.factors import formula_expression
from torchkme._backends.formulas.gradients import gradient
from torchkme._backends.formulas.scalars import Graph, Node
from torchkme._backends.terms import Factor

_WEIGHT = variable("shared", -1, 1)
_VALUES, _WEIGHTS = 0, 1  # the two registers that the core provides
_MOST_SCALARS = 100_000  # beyond these, writing the code would take longer than torch's tiles


class Assignment(NamedTuple):
    operation: str
    target: Node
    inputs: tuple[Node, ...]


class Listing(NamedTuple):
    registers: list[str]
    variables: list[tuple[str, int, int, int]]  # the side, the slot, the first register and the width
    constants: list[tuple[int, float]]
    prelude: list[tuple[Any, ...]]  # the operation, the target, and three inputs
    value: list[tuple[Any, ...]]
    gradients: list[tuple[Any, ...]]


def instructions(group: Sequence[Factor], wanted: Container[int]) -> Listing | None:
    """For a formula and its directions, as factors of variables. None if it is too long."""
    output = formula_expression(*group)
    variables = list(dict.fromkeys([part for factor in group for _, part in factor.roles()]))
    slopes = {part: gradient(output, part, _WEIGHT) for part in variables if part.settings[1] in wanted}
    parts = {part for root in (output, *slopes.values()) for part in ordered(root)}
    if sum(max(source.width for source in (part, *part.inputs)) for part in parts) > _MOST_SCALARS:
        return None

    graph = Graph(_WEIGHT)
    value = _for_each_pair(graph, graph.signed(graph.of(output)[0]))
    value_steps = _steps([Assignment("pull", value, (value,))], ())[:-1]
    # Scalars of the whole pair are few and dear, so the gradients reuse them. Those of each feature are redone.
    computed = {step.target for step in value_steps}
    reusable = {own[0].node for own in graph.entries.values() if len(own) == 1} & computed
    pulls = [
        (column, _pull(graph, target.node, share.node, share.is_negated))
        for part, slope in slopes.items()
        for column, (target, share) in enumerate(zip(graph.of(part), graph.of(slope), strict=True))
        if share.node is not graph.zero.node
    ]
    gradient_steps = _steps([pull for _, pull in sorted(pulls, key=lambda pull: pull[0])], reusable)
    kept = {source for step in gradient_steps for source in step.inputs if source in reusable} | {value}
    return _Allocator(graph, variables, value, kept).code(value_steps, gradient_steps)


def _for_each_pair(graph: Graph, node: Node) -> Node:
    return node if node.is_pairwise else graph.node("copy", node, sides=("x", "y"))


def _pull(graph: Graph, target: Node, share: Node, is_negated: bool) -> Assignment:
    factors = share.inputs if share.operation == "multiply" else (share, graph.one.node)
    factors = tuple([_for_each_pair(graph, node) if node.sides == {"y"} else node for node in factors])
    return Assignment("pull_negated" if is_negated else "pull", target, factors)


def _steps(pulls: Iterable[Assignment], known: Container[Node]) -> list[Assignment]:
    """Depth first, so that one feature is finished before the next begins and few registers are live."""
    steps, done = [], set[Node]()
    for pull in pulls:
        pending = list(pull.inputs[::-1])
        while pending:
            node = pending[-1]
            if node in done or node in known or not node.inputs:
                pending.pop()
            elif missing := [own for own in node.inputs if own.inputs and own not in done and own not in known]:
                pending.append(missing[0])
            else:
                done.add(node)
                steps.append(Assignment(node.operation, node, node.inputs))
        steps.append(pull)
    return steps


def _fused(steps: Sequence[Assignment], kept: Container[Node]) -> list[Assignment]:
    """A product or a magnitude that only the next step adds never goes through memory."""
    uses, result = Counter([source for step in steps for source in step.inputs]), list[Assignment]()
    for step in steps:
        last = result[-1] if result else step
        is_private = last.target in step.inputs and uses[last.target] == 1 and last.target not in kept
        if step.operation == "add" and last.operation in ("multiply", "abs") and is_private:
            (other,) = [source for source in step.inputs if source is not last.target]
            result[-1] = Assignment(
                "add_abs" if last.operation == "abs" else "multiply_add", step.target, (*last.inputs, other)
            )
        else:
            result.append(step)
    return result


class _Allocator:
    """Gives each node a register. A strip is free again after the last step that reads it."""

    def __init__(self, graph: Graph, variables: Sequence[Expression], value: Node, kept: Container[Node]) -> None:
        self.kept, self.places = kept, {value: _VALUES, graph.weight: _WEIGHTS}
        self.result, self.free = Listing(["tile", "tile"], [], [], [], [], []), list[int]()
        for part in variables:
            side, slot, width = part.settings
            self.result.variables.append((side, slot, len(self.result.registers), width))
            self.places |= {scalar.node: self._new(side) for scalar in graph.of(part)}

    def code(self, value: Sequence[Assignment], gradients: Sequence[Assignment]) -> Listing:
        def is_hoisted(step: Assignment) -> bool:
            return not step.target.is_pairwise and not step.operation.startswith("pull")

        prelude = list({step.target: step for step in (*value, *gradients) if is_hoisted(step)}.values())
        self._write(prelude, self.result.prelude)
        self._write(_fused([step for step in value if not is_hoisted(step)], self.kept), self.result.value)
        self._write(_fused([step for step in gradients if not is_hoisted(step)], ()), self.result.gradients)
        return self.result

    def _write(self, steps: Sequence[Assignment], lines: list[tuple[Any, ...]]) -> None:
        registers, last_read = self.result.registers, {source: step for step in steps for source in step.inputs}
        for step in steps:
            inputs = [self._place(source) for source in step.inputs]
            spent = {self.places[source] for source in step.inputs if last_read[source] is step}
            spent = {place for place in spent if registers[place] == "strip"}
            if step.operation == "copy":
                inputs = [_VALUES, *inputs]
            for position, place in enumerate(inputs):
                if step.target.is_pairwise and registers[place] == "y" and position != 1:
                    inputs[position] = self._strip()
                    lines.append(("copy", inputs[position], place, place, place))
                    spent.add(inputs[position])
            self.free += sorted(spent)
            if step.target.is_pairwise and step.target not in self.kept:
                self.places[step.target] = self._strip()
            lines.append((step.operation, self._place(step.target), *(inputs + inputs[:1] * 2)[:3]))

    def _place(self, node: Node) -> int:
        if node not in self.places:
            self.places[node] = self._new("tile" if node.is_pairwise else next(iter(node.sides), "shared"))
            if node.operation == "constant":
                self.result.constants.append((self.places[node], node.settings))
        return self.places[node]

    def _strip(self) -> int:
        return self.free.pop() if self.free else self._new("strip")

    def _new(self, extent: str) -> int:
        self.result.registers.append(extent)
        return len(self.result.registers) - 1
