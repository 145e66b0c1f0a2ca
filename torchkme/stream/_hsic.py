"""HSIC of a stream of pairs, from the cross-covariance of their features."""

import torch
from torch import Tensor

from torchkme._conversion import is_loader
from torchkme._inputs import ArrayLike
from torchkme._out_of_core.rows import Batches, Rows, check_alike, spans
from torchkme._out_of_core.sketches import Sketch, check_sums, sketch_of
from torchkme.kernels import Kernel
from torchkme.stream._stream import Estimate, Stream


class StreamingHSIC(Stream):
    """The HSIC of all pairs of rows seen, in constant memory and linear time.

    It updates, merges, moves and saves as :class:`StreamingMMD` does.

    Args:
        kernel_x: A radial kernel with a fixed bandwidth, or sums, multiples and products of such. It is copied.
        kernel_y: The same for y.
        features: The number of random Fourier features on each side. Memory, and time per row, grow as its square.
        seed: Chooses the features. Streams can be merged only if it is the same.
        landmarks_x: Uses Nystrom features on these points for x, with any positive definite kernel.
        landmarks_y: The same for y. For labels, pass ``Delta()`` and one landmark per class, which is exact.
        half_life: A pair's weight halves each time that so many pairs follow it. None forgets nothing.

    Shape:
        x is (n, d) and y is (n, e), or (n,) for scalars.

    Example:
        >>> stream = StreamingHSIC(Gaussian(1.0), Gaussian(1.0))
        >>> x = torch.randn(1000, 3)
        >>> stream.update(x, x[:, 0].abs())
        >>> value, stderr = stream.compute()
    """

    def __init__(
        self,
        kernel_x: Kernel,
        kernel_y: Kernel,
        features: int = 512,
        seed: int = 0,
        *,
        landmarks_x: ArrayLike | None = None,
        landmarks_y: ArrayLike | None = None,
        half_life: float | None = None,
    ) -> None:
        # The two sides need independent frequencies, or the estimate would be biased.
        left = sketch_of(kernel_x, features, 2 * seed, landmarks_x, "kernel_x")
        right = sketch_of(kernel_y, features, 2 * seed + 1, landmarks_y, "kernel_y")
        super().__init__({"x": left, "y": right}, half_life)

    @torch.no_grad()
    def update(self, x: Batches, y: ArrayLike | None = None) -> None:
        """Adds pairs of rows. If a row is NaN or infinite, it raises and adds none.

        In place of x and y, it takes anything that yields ``(x, y)`` batches, such as a ``DataLoader``.
        """
        if is_loader(x) != (y is None):
            raise TypeError(
                "update takes two samples x and y, or one loader of (x, y) batches, which keeps them paired."
            )
        sketches, totals = {name: self._sketch(name) for name in "xy"}, self.state["totals"].clone()
        for batch in x if y is None else [(x, y)]:
            if not isinstance(batch, list | tuple) or len(batch) != 2:
                raise ValueError(f"Each batch must be a pair (x, y), got a {type(batch).__name__} of {len(batch)}.")
            left, right = Rows(batch[0], "x", 0), Rows(batch[1], "y", 0)
            check_alike(left, right, axis=0)
            if len(left):
                self._follow(left.device)
                sketches = {rows.name: sketches[rows.name].for_rows(rows) for rows in (left, right)}
                totals = self._added(totals.to(self.device), sketches, left, right)
        self._commit(totals, sketches)

    def _added(self, totals: Tensor, sketches: dict[str, Sketch], left: Rows, right: Rows) -> Tensor:
        size, half_life = min(left.chunk_rows(self.device), right.chunk_rows(self.device)), self._half_life()
        batch_rows = 2 * min(sketch.batch_rows for sketch in sketches.values())
        for xs, ys in zip(left.chunks(self.device, size), right.chunks(self.device, size), strict=True):
            for span in spans(len(xs), batch_rows):
                count, weights = span.stop - span.start, None
                if half_life is not None:
                    totals *= 0.5 ** (count / half_life)
                    weights = self._weights(count, half_life)
                _add_products(totals, _extended(sketches["x"], xs[span]), _extended(sketches["y"], ys[span]), weights)
        check_sums(totals, left, right)
        return totals

    def _totals_shape(self) -> tuple[int, ...]:
        return self._sketch("x").width + 2, self._sketch("y").width + 2

    def compute(self, *, unbiased: bool = False) -> Estimate:
        """The estimate of :func:`torchkme.hsic` on the pairs so far, and its standard error over the features."""
        totals = self.state["totals"]
        n, least = totals[-1, -1].item(), 4 if unbiased else 1
        if unbiased and self._half_life() is not None:
            raise ValueError(f"unbiased=True needs equal weights, got half_life={self._half_life()}. Drop either.")
        if n < least:
            raise ValueError(f"compute needs at least {least} pair(s) of rows, got {n:g}. Call update first.")
        covariance = (totals[:-2, :-2] - totals[:-2, -1:] * totals[-1:, :-2] / n) / n
        parts = covariance.square()
        variance = self._sketch("x").variance(parts.sum(1)) + self._sketch("y").variance(parts.sum(0))
        return Estimate(_unbiased(totals, n) if unbiased else parts.sum(), variance.sqrt())

    def reset(self) -> None:
        """Forgets all rows. The features stay."""
        self._commit(torch.zeros_like(self.state["totals"]), {})


def _extended(sketch: Sketch, points: Tensor) -> Tensor:
    """The features, then their squared norm, which is the Gram matrix's diagonal, then 1."""
    table = sketch.features(points, spare=2)
    table[:, -2], table[:, -1] = sketch.squared_norms(table[:, :-2]), 1
    return table


def _add_products(totals: Tensor, left: Tensor, right: Tensor, weights: Tensor | None) -> None:
    """``totals += sum_i w_i left_i right_i'``. Only deviations from the means meet in float32, as the rest cancels."""
    dtype = torch.promote_types(left.dtype, right.dtype)
    centres = left.mean(0), right.mean(0)
    left, right = left.sub_(centres[0]).to(dtype), right.sub_(centres[1]).to(dtype)
    left[:, -1] = right[:, -1] = 1
    if weights is not None:
        left *= weights[:, None].to(dtype)
    with torch.autocast(left.device.type, enabled=False):
        products = (left.T @ right).double()
    if weights is not None:
        products[-1, -1] = weights.sum()
    products[:-1].addr_(centres[0][:-1].double(), products[-1].clone())
    products[:, :-1].addr_(products[:, -1].clone(), centres[1][:-1].double())
    totals += products


def _unbiased(totals: Tensor, n: float) -> Tensor:
    """The U-statistic, from sums of K and L without their diagonals."""
    products, left, right = totals[:-2, :-2], totals[:-2, -1], totals[-1, :-2]
    diagonals = totals[-2, -2]
    joint = products.square().sum() - diagonals
    rows = left @ products @ right - left @ totals[:-2, -2] - right @ totals[-2, :-2] + diagonals
    apart = (left @ left - totals[-2, -1]) * (right @ right - totals[-1, -2])
    return (joint - 2 * rows / (n - 2) + apart / ((n - 1) * (n - 2))) / (n * (n - 3))
