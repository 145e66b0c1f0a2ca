"""Exact MMD and HSIC of samples that stay on the host or on disk, one pair of chunks at a time."""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm.auto import tqdm

from torchkme._inputs import ArrayLike, check_count, widest_dtype
from torchkme._out_of_core.medians import resolved_in_parts
from torchkme._out_of_core.rows import Rows, check_alike, spans
from torchkme._progress import progress_bar
from torchkme.gram import LOCAL, Group, LazyGram, centring_offsets, reducer_for
from torchkme.kernels import Kernel
from torchkme.kernels.arguments import frozen, kernel_or_default

_MOST_CPU_ROWS, _MOST_DEVICE_ROWS = 2**15, 2**18  # a pair of chunks then takes about a second or less


@torch.no_grad()
def chunked_mmd2(
    x: ArrayLike,
    y: ArrayLike,
    kernel: Kernel | None = None,
    *,
    unbiased: bool = False,
    device: torch.device | str | None = None,
    chunk_rows: int | None = None,
    progress: bool | None = None,
    distributed: bool = False,
    group: Group = None,
) -> Tensor:
    """The exact :func:`torchkme.mmd2` of samples larger than the device or RAM. Time is quadratic.

    Args:
        x: A tensor, array or ``numpy.memmap`` of shape (n, d), or (n,) for scalars.
        y: The same, of shape (m, d).
        kernel: By default a Gaussian whose bandwidth is the median distance in the pooled sample.
        unbiased: Leaves out the pairs of a point with itself.
        device: Where to compute; by default where the samples are. It holds a few chunks at a time.
        chunk_rows: The rows in a chunk; by default as many as suit the device.
        progress: Whether to show a bar. By default one appears after a few seconds, on a terminal or in a notebook.
        distributed: Splits the work over the ranks of ``group``. Every rank passes the same whole samples, such
            as one shared file, and gets the result.
        group: By default torch's default process group.

    Returns:
        A float64 scalar without gradient.

    Example:
        >>> np.save("x.npy", np.array([0.0, 1.0]))
        >>> chunked_mmd2(np.load("x.npy", mmap_mode="r"), [0.0, 1.0, 2.0], Gaussian(1.0))
        tensor(0.1179, dtype=torch.float64)
    """
    samples = Rows(x, "x", 2 if unbiased else 1), Rows(y, "y", 2 if unbiased else 1)
    check_alike(*samples, axis=1)
    sweep = _Sweep(samples, device, chunk_rows, distributed, group)
    kernel = sweep.fixed(kernel_or_default(kernel), samples)
    total = sweep.zeros(())
    with sweep.bar(sum(map(len, samples)), 1, progress):
        for left, right in (samples[:1] * 2, samples, samples[1:] * 2):
            scale = (1 if left is right else -2) / (len(left) * (len(right) - (unbiased and left is right)))
            for _, _, (rows,), (columns,) in sweep.blocks([left], [right]):
                copies = 2 if left is right and rows is not columns else 1
                gram = kernel(rows, columns)
                gram = gram.off_diagonal() if unbiased and rows is columns else gram
                total += copies * scale * gram.sum().to(total.dtype)
    total = sweep.summed(total)
    return total if unbiased or not kernel.is_conditionally_positive else total.clamp_min(0)


@torch.no_grad()
def chunked_hsic(
    x: ArrayLike,
    y: ArrayLike,
    kernel_x: Kernel | None = None,
    kernel_y: Kernel | None = None,
    *,
    unbiased: bool = False,
    device: torch.device | str | None = None,
    chunk_rows: int | None = None,
    progress: bool | None = None,
    distributed: bool = False,
    group: Group = None,
) -> Tensor:
    """The exact :func:`torchkme.hsic` of samples larger than the device or RAM. Time is quadratic.

    It keeps two numbers per row on the device. For the options, see :func:`chunked_mmd2`.

    Shape:
        x is (n, d) and y is (n, e). The result is a float64 scalar without gradient.

    Example:
        >>> np.save("x.npy", np.array([0.0, 1.0]))
        >>> chunked_hsic(np.load("x.npy", mmap_mode="r"), ["a", "b"], Gaussian(1.0), Delta())
        tensor(0.0984, dtype=torch.float64)
    """
    samples = Rows(x, "x", 4 if unbiased else 1), Rows(y, "y", 4 if unbiased else 1)
    check_alike(*samples, axis=0)
    sweep, n = _Sweep(samples, device, chunk_rows, distributed, group), len(samples[0])
    given = kernel_or_default(kernel_x, "kernel_x"), kernel_or_default(kernel_y, "kernel_y")
    kernels = [sweep.fixed(kernel, [sample]) for kernel, sample in zip(given, samples, strict=True)]

    def grams() -> Iterator[tuple[slice, slice, list[LazyGram]]]:
        for i, j, rows, columns in sweep.blocks(samples, samples):
            yield i, j, [kernel(a, b).centrable() for kernel, a, b in zip(kernels, rows, columns, strict=True)]

    with sweep.bar(n, 2, progress):
        row_sums = sweep.zeros((2, n))
        for i, j, pair in grams():
            for sums, gram in zip(row_sums, pair, strict=True):
                if i == j:
                    sums[i] += (gram.off_diagonal() if unbiased else gram).sum(1)
                else:
                    along_rows, along_columns = gram.margins()
                    sums[i] += along_rows
                    sums[j] += along_columns
        offsets = [centring_offsets(sums[:, None], n, distinct=unbiased) for sums in sweep.summed(row_sums)]
        total = sweep.zeros(())
        for i, j, pair in grams():
            sides = [(part[i],) * 2 if i == j else (part[i], part[j]) for part in offsets]
            product = pair[0].less_offsets(*sides[0]) * pair[1].less_offsets(*sides[1])
            total += 2 * product.sum() if i != j else (product.off_diagonal() if unbiased else product).sum()
    total = sweep.summed(total) / (n * (n - 3 if unbiased else n))
    return total if unbiased or not all(kernel.is_conditionally_positive for kernel in kernels) else total.clamp_min(0)


class _Sweep:
    """Deals pairs of chunks out to the ranks, and brings this rank's to the device."""

    def __init__(
        self,
        samples: Sequence[Rows],
        device: torch.device | str | None,
        chunk_rows: int | None,
        distributed: bool,
        group: Group,
    ) -> None:
        shared = reducer_for(distributed, group) is not LOCAL
        self.device, self.group = samples[0].device if device is None else torch.device(device), group
        self.rank, self.ranks = (dist.get_rank(group), dist.get_world_size(group)) if shared else (0, 1)
        if chunk_rows is None:
            most = _MOST_CPU_ROWS if self.device.type == "cpu" else _MOST_DEVICE_ROWS
            chunk_rows = min(most, *[sample.chunk_rows(self.device) for sample in samples])
        self.size = check_count(chunk_rows, "chunk_rows")

    def fixed(self, kernel: Kernel, samples: Sequence[Rows]) -> Kernel:
        """A copy that treats all chunks alike: with one median, and any encoder in eval mode."""
        return resolved_in_parts(frozen(kernel).to(self.device), samples, self.device)

    def zeros(self, shape: tuple[int, ...]) -> Tensor:
        return torch.zeros(shape, dtype=widest_dtype(self.device), device=self.device)

    def summed(self, values: Tensor) -> Tensor:
        if self.ranks > 1:
            dist.all_reduce(values, group=self.group)
        return values

    def bar(self, rows: int, passes: int, progress: bool | None) -> tqdm:
        """Counts the entries of the square matrix of so many rows, on the first rank."""
        self.counter, self.entries = progress_bar("Pairs", False if self.rank else progress), passes * rows**2
        return self.counter

    def blocks(
        self, left: Sequence[Rows], right: Sequence[Rows]
    ) -> Iterator[tuple[slice, slice, Sequence[Tensor], Sequence[Tensor]]]:
        """Row and column spans, and each variable's chunks there. Of a sample with itself, only one triangle.

        On the diagonal both sides are the very same tensors, which halves the work again.
        """
        same = left[0] is right[0]
        row_spans, column_spans = spans(len(left[0]), self.size), spans(len(right[0]), self.size)
        for index, i in enumerate(row_spans):
            wanted = column_spans[index if same else 0 :]
            ours = wanted[(self.rank + index) % self.ranks :: self.ranks]
            rows = [sample[i].to(self.device) for sample in left] if ours else []
            readers = [sample.read(ours, self.device) for sample in right]
            for j, *columns in zip(ours, *readers, strict=True):
                yield i, j, rows, rows if same and i == j else columns
                self.counter.update(_entries(i, j, same) / self.entries)
            self.counter.update(sum(_entries(i, j, same) for j in wanted if j not in ours) / self.entries)


def _entries(rows: slice, columns: slice, same: bool) -> int:
    """Of a block and its mirror image."""
    entries: int = (rows.stop - rows.start) * (columns.stop - columns.start)
    return entries if same and rows == columns else 2 * entries
