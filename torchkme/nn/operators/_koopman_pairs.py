"""Trajectories in their usual forms, as pairs of a state and its successor."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from torchkme._columns import columns_of, in_order, is_portable, named, portable
from torchkme._inputs import ArrayLike, as_comparable, as_paired, as_sample, as_tensor, without_half
from torchkme.features import Transitions

Trajectories: TypeAlias = ArrayLike | Sequence[ArrayLike]


def as_pairs(trajectory: Trajectories, successors: ArrayLike | None, lag: int) -> Transitions:
    if successors is not None:  # each pair is a trajectory of two states
        names = ("trajectory", "successors")
        x, y = map(without_half, as_paired(*as_comparable(trajectory, successors, names), names))
        return Transitions(
            named(torch.stack([x, y], 1).flatten(0, 1), columns_of(x)),
            torch.arange(2 * len(x), device=x.device) % 2 == 0,
            1,
        )
    parts = [without_half(part) for part in as_trajectories(trajectory, "trajectory")]
    for index, part in enumerate(parts):
        as_comparable(parts[0], part, ("trajectory[0]", f"trajectory[{index}]"), min_rows=0)
    if (longest := max(map(len, parts))) <= lag:
        raise ValueError(f"trajectory needs more than lag={lag} states to give a pair, got {longest}.")
    is_start = torch.cat([torch.arange(len(part), device=part.device) < len(part) - lag for part in parts])
    states = portable(named(torch.cat(parts), columns_of(parts[0])), all(map(is_portable, parts)))
    return Transitions(states, is_start, lag)


def as_trajectories(given: Trajectories, name: str) -> list[Tensor]:
    if (
        not isinstance(given, list | tuple)
        or not given
        or np.isscalar(given[0])
        or as_tensor(given[0], name, labels=True).ndim == 0
    ):
        return [as_sample(given, name)]
    shapes = {as_tensor(part, name, labels=True).shape for part in given}
    if len(shapes) == 1 and len(shape := shapes.pop()) == 1 and len(given) > shape[0]:
        if isinstance(given[0], list | tuple):  # nested numbers are one sample, as everywhere else
            return [as_sample(given, name)]
        raise ValueError(
            f"{name} is a list of {len(given)} vectors of length {shape[0]}. If they are successive rows, pass "
            f"torch.stack({name}); if each is a trajectory of scalars, give it the shape (time, 1)."
        )
    parts = [as_sample(part, f"{name}[{index}]", min_rows=0) for index, part in enumerate(given)]
    return [in_order(part, columns_of(parts[0]), f"{name}[{index}]", f"{name}[0]") for index, part in enumerate(parts)]
