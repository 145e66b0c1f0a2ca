"""Terms as sums of pieces, the one shape that the routes reduce: ``(a_i . b_j) [class_i = class_j] R(x_i, y_j)``.

R is a product of profiles of distances, and may be empty. Row and column offsets are multiplied out.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product
from typing import NamedTuple, TypeAlias

from torchkme._backends import profiles
from torchkme._backends.terms import Factor, Plan, Term


class Radial(NamedTuple):
    profile: str
    metric: int | None
    place: int  # in its term, which tells apart two variables under one kernel


class Cloud(NamedTuple):
    """One side of a piece, as slots. Its weights are the product of those listed, of which at most one is wide."""

    anchor: int = -1  # any slot with a row for each of its points
    points: tuple[int, ...] = ()  # one for each radial factor
    labels: tuple[int, ...] = ()
    weights: tuple[int, ...] = ()

    def times(self, other: "Cloud") -> "Cloud":
        weights = tuple(sorted(self.weights + other.weights))
        return Cloud(self.anchor, self.points + other.points, self.labels + other.labels, weights)

    @property
    def site(self) -> "Cloud":
        return Cloud(self.anchor, self.points, self.labels)


Radials: TypeAlias = tuple[Radial, ...]


class Piece(NamedTuple):
    term: Term  # for its multiplier and its pairs
    sign: int = 1
    radials: Radials = ()
    left: Cloud = Cloud()
    right: Cloud = Cloud()


@dataclass(frozen=True, eq=False)
class Bundle:
    """Terms with the same radial factors. They share their grids or their order, so they go one way together."""

    terms: tuple[Term, ...]
    groups: list[list[Piece]]  # alike in their radial factors, and in whether they have labels
    cancels: bool  # whether offsets were multiplied out, so that its pieces need float64

    @cached_property
    def clouds(self) -> list[Cloud]:
        return clouds_of([piece for group in self.groups for piece in group])


def clouds_of(pieces: Sequence[Piece]) -> list[Cloud]:
    return list(dict.fromkeys([cloud for piece in pieces for cloud in (piece.left, piece.right)]))


@lru_cache(maxsize=1024)
def bundles_of(plan: Plan) -> list[Bundle]:
    """The terms that can be written as pieces."""
    found: dict[Radials, dict[Term, list[Piece]]] = {}
    for term in plan.terms:
        if pieces := _pieces_of(term):
            found.setdefault(pieces[0].radials, {}).setdefault(term, []).extend(pieces)
    bundles = []
    for terms in found.values():
        groups: dict[tuple[Radials, int], list[Piece]] = {}
        for piece in (piece for pieces in terms.values() for piece in pieces):
            groups.setdefault((piece.radials, len(piece.left.labels)), []).append(piece)
        cancels = any(factor.x_offset is not None for term in terms for factor in term.factors)
        bundles.append(Bundle(tuple([term for term in plan.terms if term in terms]), list(groups.values()), cancels))
    return bundles


def _pieces_of(term: Term) -> list[Piece]:
    """Nothing if the term has no distance in it, or a factor or a shape that no route takes."""
    distances = [factor for factor in term.factors if factor.argument == "distance"]
    has_known_diagonal = term.pairs == "distinct" and all(factor.x == factor.y for factor in distances)
    if not distances or not (term.pairs == "all" or has_known_diagonal):
        return []
    pieces = []
    for parts in product(*[_summands(term, *factor) for factor in enumerate(term.factors)]):
        piece = Piece(term, left=Cloud(term.factors[0].x), right=Cloud(term.factors[0].y))
        for _, sign, radials, left, right in parts:
            piece = Piece(
                term, piece.sign * sign, piece.radials + radials, piece.left.times(left), piece.right.times(right)
            )
        pieces.append(piece)
    return pieces


def _summands(term: Term, place: int, factor: Factor) -> list[Piece]:
    x, y = (factor.x,), (factor.y,)
    if factor.argument == "distance" and factor.profile == profiles.INDICATOR and factor.metric is None:
        summands = [Piece(term, left=Cloud(labels=x), right=Cloud(labels=y))]
    elif factor.argument == "distance":
        summands = [Piece(term, 1, (Radial(factor.profile, factor.metric, place),), Cloud(points=x), Cloud(points=y))]
    elif factor.argument == "dot" and factor.profile == profiles.IDENTITY:
        summands = [Piece(term, left=Cloud(weights=x), right=Cloud(weights=y))]
    elif factor.argument == "dot" and factor.profile == profiles.ZERO:
        summands = []
    else:
        return []
    if factor.x_offset is not None:
        summands.append(Piece(term, -1, left=Cloud(weights=(factor.x_offset,))))
        summands.append(Piece(term, -1, right=Cloud(weights=(factor.y_offset,))))
    return summands
