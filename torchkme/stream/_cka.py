"""CKA of all pairs of layers over many batches (Nguyen, Raghu and Kornblith, 2021)."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchkme._conversion import is_loader
from torchkme._inputs import ArrayLike, as_all_paired, as_sample, check_finite
from torchkme._state import DamagedState
from torchkme.gram import InnerProducts
from torchkme.kernels import Kernel
from torchkme.kernels.arguments import frozen, kernel_or_default
from torchkme.statistics import alignments, layer_products, named_layers
from torchkme.stream._stream import Stream


class StreamingCKA(Stream):
    """Minibatch CKA: the unbiased HSICs of all pairs of layers are summed over the batches, and then normalised.

    For shuffled batches it estimates what :func:`torchkme.cka_matrix` does on all their rows, whatever their size.
    Each batch counts the same. It moves, saves and merges across ranks as :class:`StreamingMMD` does.

    Args:
        kernel: The kernel of every layer. It is copied. By default a Gaussian with the median bandwidth of each layer
            in each batch. Most comparisons of networks use ``Linear()``.

    Example:
        >>> stream = StreamingCKA(Linear())
        >>> for x in torch.randn(10, 32, 8):
        ...     stream.update([x, x.relu(), x.sin()])
        >>> stream.compute().shape
        torch.Size([3, 3])
    """

    def __init__(self, kernel: Kernel | None = None) -> None:
        # The totals are [[HSIC(x, y), HSIC(x, x)], [HSIC(y, y), batches]].
        super().__init__({}, None)
        self.kernel = frozen(kernel_or_default(kernel, own=True))

    @torch.no_grad()
    def update(
        self, xs: Sequence[ArrayLike] | Iterable[Sequence[ArrayLike]], ys: Sequence[ArrayLike] | None = None
    ) -> None:
        """Adds one batch, given as the lists that :func:`torchkme.cka_matrix` takes. One without rows is skipped.

        In place of xs alone, it takes anything that yields such lists, such as a ``DataLoader``.

        Raises:
            ValueError: If a batch has 1 to 3 rows, NaN or inf, or other numbers of layers than before. Nothing is
                added.
        """
        totals = self.state["totals"]
        batches: Iterable[Any] = xs if ys is None and is_loader(xs) else [xs]
        for batch in batches:
            layers = named_layers(batch, ys)
            if any(len(as_sample(layer, name, 0)) for name, layer in layers.items()):
                totals = _added(totals, self._totals_of(layers, None if ys is None else len(batch)), "This batch")
        self._commit(totals, {})

    def compute(self) -> Tensor:
        """The (a, b) float64 alignments of the batches so far.

        Raises:
            ValueError: Before the first batch.
        """
        totals = self.state["totals"]
        if not totals[-1, -1]:
            raise ValueError("compute needs at least one batch. Call update first.")
        return alignments(InnerProducts(totals[:-1, :-1], totals[:-1, -1], totals[-1, :-1]))

    def merge(self, other: "StreamingCKA") -> "StreamingCKA":
        """Adds the batches that another stream has seen, and returns this one.

        Raises:
            ValueError: If the kernels or the numbers of layers differ. Nothing is added.
        """
        if type(other) is not type(self) or not _have_equal_state(self.kernel, other.kernel):
            got = other.kernel if type(other) is type(self) else f"a {type(other).__name__}"
            raise ValueError(f"other must be a StreamingCKA with the kernel {self.kernel}, got {got}.")
        if other.state["totals"][-1, -1]:
            self._commit(_added(self.state["totals"], other.state["totals"].to(self.device), "other"), {})
        return self

    def reset(self) -> None:
        """Forgets all batches, and the numbers of layers."""
        self._commit(self.state["totals"].new_zeros(1, 1), {})

    def extra_repr(self) -> str:
        return ""

    def _totals_of(self, layers: dict[str, ArrayLike], split: int | None) -> Tensor:
        samples = as_all_paired(list(layers.values()), list(layers))
        check_finite(**dict(zip(layers, samples, strict=True)))
        if (n := len(samples[0])) < 4:
            raise ValueError(f"A batch needs at least 4 rows, got {n}. Give the DataLoader drop_last=True.")
        products, units = layer_products(samples, split, self.kernel, True)
        self._follow(samples[0].device)
        between, left, right = [part.to(self.device).double() / (n * (n - 3)) for part in products]
        sizes = between.new_tensor([float(unit) for unit in units])
        rows, columns = sizes[:split], sizes[split:]
        totals = between.new_ones(len(rows) + 1, len(columns) + 1)
        totals[:-1, :-1] = between * rows[:, None] * columns
        totals[:-1, -1], totals[-1, :-1] = left * rows.square(), right * columns.square()
        if not totals.isfinite().all():
            raise ValueError("The kernel's values on this batch are not finite. Scale the layers, or call .double().")
        return totals

    def _totals_shape(self) -> tuple[int, ...]:
        return self.state["totals"].shape if self.state else (1, 1)

    def _check(self) -> None:
        if self.state["totals"].ndim != 2 or not self.state["totals"].numel():
            raise DamagedState(f"totals must be a matrix, got shape {tuple(self.state['totals'].shape)}.")


def _added(earlier: Tensor, totals: Tensor, name: str) -> Tensor:
    if not earlier[-1, -1]:
        return totals.clone()
    if earlier.shape != totals.shape:
        got, known = [" and ".join(str(size - 1) for size in table.shape) for table in (totals, earlier)]
        raise ValueError(f"{name} has {got} layers, but earlier batches had {known}. Call reset() to start anew.")
    return earlier.to(totals.device) + totals


def _have_equal_state(first: Kernel, second: Kernel) -> bool:
    ours, theirs = first.state_dict(), second.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[key].cpu(), theirs[key].cpu()) for key in ours)
