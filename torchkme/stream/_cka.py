"""CKA of all pairs of layers over many batches (Nguyen, Raghu and Kornblith, 2021)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchkme._inputs import ArrayLike, as_all_paired, as_sample, check_finite
from torchkme._state import DamagedState
from torchkme.gram import InnerProducts
from torchkme.kernels import Kernel
from torchkme.kernels._arguments import frozen, kernel_or_default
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
    def update(self, xs: Sequence[ArrayLike], ys: Sequence[ArrayLike] | None = None) -> None:
        """Adds one batch, given as the lists that :func:`torchkme.cka_matrix` takes. One without rows is skipped.

        Raises:
            ValueError: If it has 1 to 3 rows, NaN or inf, or other numbers of layers than before. Nothing is added.
        """
        layers = named_layers(xs, ys)
        if not any(len(as_sample(layer, name, 0)) for name, layer in layers.items()):
            return
        samples = as_all_paired(list(layers.values()), list(layers))
        check_finite(**dict(zip(layers, samples, strict=True)))
        split, n = None if ys is None else len(xs), len(samples[0])
        if n < 4:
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
        self._add(totals, "This batch")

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
            raise ValueError(f"other must be a StreamingCKA with the kernel {self.kernel}, got {other}.")
        if other.state["totals"][-1, -1]:
            self._add(other.state["totals"].to(self.device), "other")
        return self

    def reset(self) -> None:
        """Forgets all batches, and the numbers of layers."""
        self._commit(self.state["totals"].new_zeros(1, 1), {})

    def extra_repr(self) -> str:
        return ""

    def _add(self, totals: Tensor, name: str) -> None:
        earlier = self.state["totals"]
        if earlier[-1, -1] and earlier.shape != totals.shape:
            got, known = [" and ".join(str(size - 1) for size in table.shape) for table in (totals, earlier)]
            raise ValueError(f"{name} has {got} layers, but earlier batches had {known}. Call reset() to start anew.")
        self._commit(earlier + totals if earlier[-1, -1] else totals.clone(), {})

    def _totals_shape(self) -> tuple[int, ...]:
        return self.state["totals"].shape if self.state else (1, 1)

    def _check(self) -> None:
        if self.state["totals"].ndim != 2 or not self.state["totals"].numel():
            raise DamagedState(f"totals must be a matrix, got shape {tuple(self.state['totals'].shape)}.")


def _have_equal_state(first: Kernel, second: Kernel) -> bool:
    ours, theirs = first.state_dict(), second.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[key].cpu(), theirs[key].cpu()) for key in ours)
