"""The progress bar of long work."""

import sys
from collections.abc import Callable
from typing import TypeAlias

from tqdm.auto import tqdm

Advance: TypeAlias = Callable[[float], object]  # takes the share of the work that was just done

_PATIENCE_SECONDS = 3.0


def progress_bar(description: str, progress: bool | None) -> tqdm:
    """A bar from 0 to 1. With None it appears after a few seconds, on a terminal or in a notebook."""
    is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(
        desc=description,
        total=1 + 1e-9,  # or the rounding of the shares could overshoot it
        bar_format="{l_bar}{bar}| {elapsed}<{remaining}",
        disable=not (is_watched if progress is None else progress),
        delay=0 if progress else _PATIENCE_SECONDS,
        leave=bool(progress),
    )


def part_of(advance: Advance, weight: float) -> Advance:
    """For a step that is ``weight`` of the work, and counts its own progress from 0 to 1."""
    return lambda share: advance(share * weight)
