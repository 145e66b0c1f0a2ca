"""Many distributions at once: their matrix of MMDs, and their principal components."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from torchkme._inputs import (
    ArrayLike,
    as_all_comparable,
    as_comparable,
    check_finite,
    check_fits,
    check_rank,
    to_widest,
    widest_dtype,
    without_half,
    working_dtype,
)
from torchkme._numerics import safe_sqrt
from torchkme.embedding._element import Element
from torchkme.embedding._embedding import Embedding
from torchkme.gram import centring_offsets
from torchkme.kernels import Kernel
from torchkme.kernels.arguments import kernel_or_default, resolved
from torchkme.solvers import dense_eigenpairs

Distributions: TypeAlias = Embedding | Sequence[Element | ArrayLike] | Tensor

_PAIRS_PER_CALL = 2**22  # small distributions share a Gram product until it has so many pairs


class DistributionPCA(NamedTuple):
    """Coordinates for distributions. At full rank, the distances between their rows are the MMDs.

    Attributes:
        eigenvalues: (rank,), the variance along each axis, falling.
        scores: (m, rank), one row for each distribution.
    """

    eigenvalues: Tensor
    scores: Tensor


def mmd_matrix(distributions: Distributions, kernel: Kernel | None = None) -> Tensor:
    """The (m, m) matrix of the MMDs between m distributions.

    Args:
        distributions: A batch of embeddings, or a sequence of embeddings or of samples, which may differ in size.
        kernel: For samples; embeddings bring their own. A median is taken on all samples, pooled.

    Returns:
        A symmetric (m, m) tensor.

    Raises:
        ValueError: If the samples differ in their columns, or the matrix would not fit in memory.

    Example:
        >>> mmd_matrix([[0.0, 1.0], [0.0, 1.0, 2.0]], Gaussian(1.0))
        tensor([[0.0000, 0.3434],
                [0.3434, 0.0000]])
    """
    inner, dtype = _inner_products(distributions, kernel)
    squares = inner.diagonal()
    return safe_sqrt(squares[:, None] + squares - 2 * inner).to(dtype)


def distribution_pca(distributions: Distributions, rank: int, kernel: Kernel | None = None) -> DistributionPCA:
    """The ``rank`` principal components of m distributions. For the other arguments, see :func:`mmd_matrix`.

    Returns:
        A :class:`DistributionPCA`, with the scores of the distributions.

    Raises:
        ValueError: If the rank is out of range, or a cell is NaN or infinite.

    Example:
        >>> distribution_pca([torch.randn(100, 2) + shift for shift in range(5)], rank=2).scores.shape
        torch.Size([5, 2])
    """
    inner, dtype = _inner_products(distributions, kernel)
    check_finite(distributions=inner)
    offsets = centring_offsets(inner.sum(1, keepdim=True), len(inner))
    values, vectors = dense_eigenpairs(inner - offsets - offsets.T, check_rank(rank, "rank", len(inner)))
    values = values.where(values > len(inner) * torch.finfo(values.dtype).eps * inner.abs().max(), 0)
    return DistributionPCA((values / len(inner)).to(dtype), (vectors * safe_sqrt(values)).to(dtype))


def _inner_products(distributions: Distributions, kernel: Kernel | None) -> tuple[Tensor, torch.dtype]:
    """The symmetric matrix of inner products in the widest dtype, and the dtype for results."""
    distributions = distributions if hasattr(distributions, "__len__") else list(distributions)
    # With its symmetrised copy and the distances.
    check_fits("The inner products", (3, *[len(distributions)] * 2), torch.float64, "Compare fewer, or use features.")
    members = [distributions] if isinstance(distributions, Embedding) else _as_elements(distributions, kernel)
    if kernel is not None and any(isinstance(given, Element) for given in distributions):
        raise TypeError(f"Embeddings bring their own kernel, so leave kernel out; got {kernel}.")
    for member in members:
        members[0]._check_same_space(member)
    if isinstance(distributions, Embedding):
        # Differences from the first member have the same distances, and cancel less.
        differences = distributions - distributions[0]
        inner, dtype = differences.inner(differences), distributions.weights.dtype
    elif all(isinstance(member, Embedding) for member in members):
        inner, dtype = _pooled_inner_products(members)  # type: ignore[arg-type]
    else:
        inner = torch.stack([torch.stack([left.inner(right) for right in members]) for left in members])
        dtype = inner.dtype
    inner = to_widest(inner)
    return (inner + inner.T) / 2, dtype


def _as_elements(distributions: Sequence[Element | ArrayLike] | Tensor, kernel: Kernel | None) -> list[Element]:
    given: list[Any] = list(distributions)
    elements = [member for member in given if isinstance(member, Element)]
    if not given or len(elements) not in (0, len(given)) or any(getattr(e, "batch_shape", ()) for e in elements):
        raise ValueError(f"distributions must be one batch, or single embeddings only, or samples only; got {given}.")
    if elements:
        return elements
    kernel = kernel_or_default(kernel)
    samples = as_all_comparable([kernel.ordered(given[0], "distributions[0]"), *given[1:]], "distributions")
    samples = list(map(without_half, samples))
    kernel = resolved(kernel, *samples)
    return [Embedding(kernel, sample) for sample in samples]


def _pooled_inner_products(members: list[Embedding]) -> tuple[Tensor, torch.dtype]:
    """Each Gram product takes a few members against themselves and all later ones."""
    members = [member.ordered_as(members[0].kernel, "distributions") for member in members]
    for index, member in enumerate(members):
        as_comparable(members[0].atoms, member.atoms, ("distributions[0]", f"distributions[{index}]"))
    atoms, weights = torch.cat([m.atoms for m in members]), torch.cat([m.weights for m in members])
    sizes, count, wide = [len(member.atoms) for member in members], len(members), widest_dtype(atoms.device)
    owners = torch.repeat_interleave(torch.tensor(sizes, device=atoms.device), output_size=len(atoms))
    starts, gram, columns = [0, *accumulate(sizes)], members[0].kernel(atoms), []
    step = min(16, 1 + _PAIRS_PER_CALL * count // len(atoms) ** 2)
    for first in range(0, count, step):
        last = min(first + step, count)
        own, later = slice(starts[first], starts[last]), slice(starts[last], None)
        mixtures = weights[own, None] * (owners[own, None] == torch.arange(first, last, device=atoms.device))
        values = [gram[own, own] @ mixtures] + ([2 * (gram[later, own] @ mixtures)] if last < count else [])
        rest = slice(starts[first], None)
        totals = weights.new_zeros((count, last - first), dtype=wide)
        columns.append(totals.index_add(0, owners[rest], torch.cat(values) * weights[rest, None].to(wide)))
    return torch.cat(columns, 1), working_dtype(weights)  # later members count twice, for the caller's symmetrising
