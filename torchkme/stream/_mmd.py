"""MMD between two streams, from the means of their features."""

from typing import Literal

import torch

from torchkme._inputs import ArrayLike
from torchkme._out_of_core.rows import Batches, batches_of
from torchkme._out_of_core.sketches import check_sums, sketch_of
from torchkme.kernels import Kernel
from torchkme.stream._stream import Estimate, Stream

_SIDES = ("x", "y")


class StreamingMMD(Stream):
    """The squared MMD between all rows seen of x and of y, in constant memory and linear time.

    The result does not depend on how the rows are cut into chunks. A stream on the CPU follows its data to a
    GPU; one on a GPU also takes chunks from the host.

    Args:
        kernel: A radial kernel with a fixed bandwidth, or sums, multiples and products of such. It is copied.
        features: The number of random Fourier features. The error falls as ``1 / sqrt(features)``.
        seed: Chooses the features. Streams can be merged only if it is the same.
        landmarks: Uses Nystrom features on these points instead, for any positive definite kernel.
        half_life: A row's weight halves each time that so many rows follow it on its side. None forgets nothing.

    Shape:
        x is (n, d) and y is (m, d), or (n,) and (m,) for scalars. Either may have no rows.

    Example:
        >>> stream = StreamingMMD(Gaussian(1.0))
        >>> for _ in range(10):
        ...     stream.update(torch.randn(1000, 3), torch.randn(500, 3) + 0.5)
        >>> value, stderr = stream.compute()
    """

    def __init__(
        self,
        kernel: Kernel,
        features: int = 2048,
        seed: int = 0,
        *,
        landmarks: ArrayLike | None = None,
        half_life: float | None = None,
    ) -> None:
        super().__init__({"both": sketch_of(kernel, features, seed, landmarks)}, half_life)

    @torch.no_grad()
    def update(self, x: Batches | None = None, y: Batches | None = None) -> None:
        """Adds rows to either side, or both. If a row is NaN or infinite, it raises and adds none.

        A side is a sample, or anything that yields batches of rows, such as a ``DataLoader``.
        """
        sketch, totals, half_life = self._sketch("both"), self.state["totals"].clone(), self._half_life()
        for side, values in enumerate((x, y)):
            for rows in () if values is None else batches_of(values, _SIDES[side]):
                self._follow(rows.device)
                sketch = (sketch if sketch.device == self.device else sketch.to(self.device)).for_rows(rows)
                totals = totals.to(self.device)
                for chunk in rows.chunks(self.device):
                    if half_life is None:
                        totals[side] += sketch.moments(chunk)
                    else:
                        decay = 0.5 ** (len(chunk) / half_life)
                        totals[side, 0] *= decay
                        totals[side, 1] *= decay**2
                        totals[side] += sketch.moments(chunk, self._weights(len(chunk), half_life))
                check_sums(totals, rows)
        self._commit(totals, {"both": sketch})

    def compute(self, *, unbiased: bool = False) -> Estimate:
        """The estimate of :func:`torchkme.mmd2` on the rows so far, and its standard error over the features."""
        sums, squares = self.state["totals"].unbind(1)
        mass, squared_mass = sums[:, -1:], squares[:, -1:]
        if not (mass > int(unbiased)).all():
            raise ValueError(
                f"compute needs at least {2 if unbiased else 1} row(s) of both x and y, got {mass.flatten().tolist()}. "
                "Call update first."
            )
        means = sums[:, :-1] / mass
        contributions = (means[0] - means[1]).square()
        if unbiased:  # takes out each row's pair with itself
            contributions -= ((squares[:, :-1] - squared_mass * means**2) / (mass**2 - squared_mass)).sum(0)
        return Estimate(contributions.sum(), self._sketch("both").variance(contributions).sqrt())

    def reset(self, side: Literal["x", "y"] | None = None) -> None:
        """Forgets the rows of one side, or of both. The features stay."""
        if side is not None and side not in _SIDES:
            raise ValueError(f"side must be 'x', 'y' or None, got {side!r}.")
        totals = self.state["totals"].clone()
        totals[slice(None) if side is None else _SIDES.index(side)] = 0
        self._commit(totals, {})

    def _totals_shape(self) -> tuple[int, ...]:
        return len(_SIDES), 2, self._sketch("both").width + 1  # each side's moments
