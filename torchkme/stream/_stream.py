"""What the streaming estimators share: totals that add up, forget and merge."""

import copy
import math
from typing import NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchkme._inputs import check_fits, check_positive
from torchkme._out_of_core.sketches import Sketch
from torchkme._state import DamagedState, LocalState, check_shapes, off_meta
from torchkme.gram import Group

_Self = TypeVar("_Self", bound="Stream")
_OLDEST_HALF_LIVES = 50  # older rows weigh nothing in float64 totals; the cap avoids slow denormals


class Estimate(NamedTuple):
    """A sketched statistic, as float64 scalars.

    Attributes:
        value: The estimate.
        stderr: Its standard error over the draw of the random frequencies: how far it is from the exact statistic
            of the same rows. It does not cover the sampling of the rows, so it is no test of a difference.
            NaN with landmarks, whose error is not random.
    """

    value: Tensor
    stderr: Tensor


class Stream(LocalState):
    """Float64 totals of sketched rows."""

    @off_meta()
    def __init__(self, sketches: dict[str, Sketch], half_life: float | None) -> None:
        half_life = math.inf if half_life is None else check_positive(half_life, "half_life")
        super().__init__()
        self.sketches = nn.ModuleDict(sketches)
        check_fits("The totals", self._totals_shape(), torch.float64, "Use fewer features.")
        totals = torch.zeros(self._totals_shape(), dtype=torch.float64)
        self.state = {"totals": totals, "half_life": totals.new_tensor(half_life)}
        for sketch in sketches.values():  # landmarks bring their device
            self._follow(sketch.device)
        self.sketches.to(self.device)

    def merge(self: _Self, other: _Self) -> _Self:
        """Adds the rows that another stream has seen, and returns this one.

        Both need the same kernel, features, seed and half-life; if not, this raises and changes nothing. With
        forgetting, the newest rows of both count as equally recent.
        """
        if type(other) is not type(self) or other._half_life() != self._half_life():
            raise ValueError(f"other must be a {type(self).__name__} with half_life={self._half_life()}, got {other}.")
        sketches = {}
        for name in self.sketches:
            pair = self._sketch(name), other._sketch(name)
            dimension, columns = pair[0].dimension or pair[1].dimension, pair[0].columns or pair[1].columns
            ours, theirs = [sketch.for_points(dimension, columns, "other") for sketch in pair]
            if not ours.matches(theirs):
                raise ValueError(
                    "other has different features. Build both streams from the same kernel, features, seed, "
                    f"landmarks and order of columns; got {self} and {other}."
                )
            sketches[name] = ours
        self._commit(self.state["totals"] + other.state["totals"].to(self.device), sketches)
        return self

    def across_ranks(self: _Self, group: Group = None) -> _Self:
        """A new stream that merges those of all ranks. Every rank must call it; no other method communicates.

        This stream keeps only its own rows, so it can go on and be reduced again without counting any twice.
        """
        states: list[dict[str, Tensor]] = [{}] * dist.get_world_size(group)
        dist.all_gather_object(states, {name: tensor.cpu() for name, tensor in self.state_dict().items()}, group)
        merged, other = copy.deepcopy(self), copy.deepcopy(self)
        merged._commit(torch.zeros_like(self.state["totals"]), {})
        for state in states:
            other.load_state_dict(state)
            merged.merge(other)
        return merged

    def extra_repr(self) -> str:
        widths = ", ".join(str(self._sketch(name).width) for name in self.sketches)
        return f"features=({widths}), half_life={self._half_life()}"

    def _check(self) -> None:
        axes = " ".join(map(str, self._totals_shape()))
        check_shapes({"totals": (self.state["totals"], axes), "half_life": (self.state["half_life"], "")})
        if self.state["totals"].any() and not all(self._sketch(name).dimension for name in self.sketches):
            raise DamagedState("Missing key(s): the frequencies of its sums.")

    def _totals_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def _sketch(self, name: str) -> Sketch:
        return cast(Sketch, self.sketches[name])

    def _half_life(self) -> float | None:
        half_life = self.state["half_life"].item()
        return None if half_life == math.inf else half_life

    def _weights(self, count: int, half_life: float) -> Tensor:
        """Of the newest ``count`` rows, the oldest first."""
        ages = torch.arange(count - 1, -1, -1, dtype=torch.float64, device=self.device)
        return ages.div_(-half_life).clamp_min_(-_OLDEST_HALF_LIVES).exp2_()

    def _commit(self, totals: Tensor, sketches: dict[str, Sketch]) -> None:
        self.state["totals"] = totals
        self.sketches.update(sketches)
