"""Terms as sweeps. In a sweep each program owns a block of rows, walks along the columns and keeps row-wise sums.

Sums along the other axis would cross threads, so a gradient on the y side is a sweep of the transposed term.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Literal, NamedTuple, TypeAlias

from torchkme._backends.profiles import IDENTITY
from torchkme._backends.terms import Factor, Pairs, Plan, Term

_VALUE = -1  # among the slots that a form is differentiated in, stands for the form itself

# A tile that belongs to a factor, and that factor's index. "argument" is q before a scalar metric.
Part: TypeAlias = tuple[Literal["value", "slope", "argument", "cos", "sin"], int]


class Output(NamedTuple):
    """A reduction of the weights ``w = multiple * gain * (product of the parts)``, with the operands of ``points``:

    - ``total``: ``sum_ij w_ij``
    - ``rows``: ``sum_j w_ij``
    - ``product``: ``sum_j w_ij y_jk``
    - ``gaps``: ``sum_j w_ij metric_k (x_ik - y_jk)``
    - ``metric``: ``sum_ij w_ij (x_ik - y_jk) (u_ik - v_jk)``, also summed over k if the metric is a scalar
    - ``peak``: ``max_j log2(w_ij)``, to within 1, to which the target is raised
    - ``matrix``: ``w`` transposed, added to the target; ``new_matrix`` overwrites the target
    """

    reduction: Literal["total", "rows", "product", "gaps", "metric", "peak", "matrix", "new_matrix"]
    parts: tuple[Part, ...]
    gain: int | None = None
    multiple: int = 1
    points: Factor = Factor("dot", IDENTITY, None)

    @property
    def is_matrix(self) -> bool:
        return self.reduction in ("matrix", "new_matrix")


class Sweep(NamedTuple):
    """What one kernel computes. Slots count from 0 in order of use, so that like terms share a kernel.

    With shifts or peaks, every weight has the *envelope* ``2 ** (-shift_i - shift_j - peak_i)`` as a last factor. The
    factors that decay put their tails into its exponent, so that nothing underflows before it is scaled.
    """

    factors: tuple[Factor, ...]
    outputs: tuple[Output, ...]
    pairs: Pairs | Literal["half"]  # half: i < j, and i == j with weight 1/2
    mean: int | None
    origin: int | None = None  # (d,), subtracted from y in dot products
    shifts: tuple[int, int] | None = None  # (n, 2) and (m, 2): each is the sum of a large and a small part
    peaks: int | None = None  # (n, 1)

    @property
    def has_envelope(self) -> bool:
        return self.shifts is not None or self.peaks is not None


@dataclass(frozen=True, eq=False)
class Job:
    """A sweep in its place in a plan."""

    sweep: Sweep
    slots: tuple[int, ...]  # the plan's slot for each of the sweep's
    targets: tuple[int, ...]  # for each output, its position among the results
    coefficient: int
    # For each of the sweep's two shifts, which follow ``slots``, the plan's slots whose sum it is.
    shifts: tuple[tuple[int, ...], ...] = ()
    finds_peaks: bool = False  # in place of the sweep's outputs


@lru_cache(maxsize=1024)
def product_jobs(plan: Plan, vectors: int) -> tuple[Job, ...]:
    points = Factor("dot", IDENTITY, None, vectors)
    return tuple([_job(term, [(0, Output("product", _values(term), term.gain, 1, points))]) for term in _terms(plan)])


@lru_cache(maxsize=1024)
def row_sum_jobs(plan: Plan) -> tuple[Job, ...]:
    return tuple([_job(term, [(0, Output("rows", _values(term), term.gain))]) for term in _terms(plan)])


@lru_cache(maxsize=1024)
def softmax_jobs(plan: Plan, peaks: int, vectors: int | None) -> tuple[tuple[Job, ...], tuple[Job, ...]]:
    """The jobs that find each row's peak; then those for the row sums and any product, in units of the peaks.

    A running peak would save the first sweep. But programs share a row's targets, and so must agree on its unit.
    """
    jobs = []
    for term in _terms(plan):
        outputs = [Output("rows", _values(term), term.gain)]
        if vectors is not None:
            outputs.append(Output("product", _values(term), term.gain, 1, Factor("dot", IDENTITY, None, vectors)))
        jobs.append(_job(term, list(enumerate(outputs)), peaks=peaks))
    return tuple([replace(job, targets=(0,), finds_peaks=True) for job in jobs]), tuple(jobs)


@lru_cache(maxsize=1024)
def dense_jobs(plan: Plan) -> tuple[Job, ...]:
    """Threads lie along a sweep's rows, so the transposed terms write memory in order."""
    jobs: list[Job] = []
    for term in _terms(plan):
        is_new = not jobs and term.pairs in ("all", "distinct")  # a triangle skips tiles
        output = Output("new_matrix" if is_new else "matrix", _values(term), term.gain)
        jobs.append(_job(term.transposed(), [(0, output)]))
    return tuple(jobs)


@lru_cache(maxsize=1024)
def form_jobs(plan: Plan, wanted: tuple[int, ...]) -> tuple[Job, ...]:
    targets: dict[int | None, int] = {slot: index for index, slot in enumerate((_VALUE, *wanted))}
    jobs = []
    for term in _terms(plan):
        symmetric = term.is_symmetric()
        sides = []
        for side in [term] if symmetric else [term, term.transposed()]:
            gradients = _row_gradients(side, 2 if symmetric else 1)
            if outputs := [(targets[slot], output) for slot, output in gradients if slot in targets]:
                sides.append((side, outputs))
        first, outputs = sides[0] if sides else (term, [])
        outputs += [(targets[slot], output) for slot, output in _totals(first) if slot in targets]
        jobs.append(_job(first, outputs, halved=symmetric and not sides))
        jobs += [_job(*side) for side in sides[1:]]
    return tuple(jobs)


@cache
def fourier_jobs(weighted: bool) -> tuple[Job, ...]:
    """The operands are the frequencies, the points, the origin and any weights; the targets the cosines and sines."""
    total = Output("product", (), points=Factor("dot", IDENTITY, None, 3)) if weighted else Output("rows", ())
    outputs = total._replace(parts=(("cos", 0),)), total._replace(parts=(("sin", 0),))
    sweep = Sweep((Factor("dot", IDENTITY, 0, 1),), outputs, "all", None, origin=2)
    return (Job(sweep, tuple(range(3 + weighted)), (0, 1), 1),)


def _terms(plan: Plan) -> list[Term]:
    """With their shifts last, so that the other factors keep their indices in a sweep, which has none."""
    return [term._replace(factors=tuple(sorted(term.factors, key=_is_shift))) for term in plan.terms]


def _is_shift(factor: Factor) -> bool:
    return factor.argument == "shift"


def _values(term: Term, without: int | None = None) -> tuple[Part, ...]:
    indices = [index for index, factor in enumerate(term.factors) if index != without and not _is_shift(factor)]
    return tuple([("value", index) for index in indices])


def _totals(term: Term) -> Iterator[tuple[int | None, Output]]:
    yield _VALUE, Output("total", _values(term), term.gain)
    yield term.gain, Output("total", _values(term))
    for index, factor in enumerate(term.factors):
        yield factor.metric, Output("metric", (("slope", index), *_values(term, index)), term.gain, 1, factor)


def _row_gradients(term: Term, sides: int) -> Iterator[tuple[int | None, Output]]:
    for factor, repeats in Counter(term.factors).items():
        index, copies = term.factors.index(factor), sides * repeats
        if _is_shift(factor):
            yield factor.x, Output("rows", _values(term), term.gain, -copies)
            continue
        yield factor.x_offset, Output("rows", _values(term, index), term.gain, -copies)
        pull = Output("gaps", (("slope", index), *_values(term, index)), term.gain, copies, factor)
        if factor.argument == "dot":
            yield factor.x, pull._replace(reduction="product")
        elif factor.argument == "distance":
            yield factor.x, pull._replace(multiple=2 * copies)
        else:
            yield factor.x, pull._replace(points=factor._replace(x=factor.u, y=factor.v))
            yield factor.u, pull


def _job(term: Term, outputs: Sequence[tuple[int, Output]], halved: bool = False, peaks: int | None = None) -> Job:
    slots: dict[int, int] = {}

    def own(slot: int) -> int:
        return slots.setdefault(slot, len(slots))

    shifts = list(filter(_is_shift, term.factors))
    term = term._replace(factors=term.factors[: len(term.factors) - len(shifts)]).map(own)
    renumbered = [
        output._replace(gain=None if output.gain is None else own(output.gain), points=output.points.map(own))
        for _, output in outputs
    ]
    sweep = Sweep(term.factors, tuple(renumbered), term.pairs, term.mean, peaks=None if peaks is None else own(peaks))
    if halved:
        sweep = sweep._replace(pairs="half" if term.pairs == "all" else "upper")
    targets = tuple([target for target, _ in outputs])
    job = Job(sweep, tuple(slots), targets, term.coefficient * (2 if halved else 1))
    if not shifts:
        return job
    sides = tuple([shift.x for shift in shifts]), tuple([shift.y for shift in shifts])
    return replace(job, sweep=sweep._replace(shifts=(len(slots), len(slots) + 1)), shifts=sides)
