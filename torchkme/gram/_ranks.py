"""Reductions over a batch that is spread across the ranks of a process group.

Every rank gathers all points, which is linear, and reduces its own share of the pairs, which is quadratic.
The one collective is a sum over ranks, which is its own adjoint. So backward yields, to any order, the gradient
of the sum of all ranks' objectives, and DDP's averaging turns that into the gradient of a single process.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from torchkme._backends.terms import Term, Terms
from torchkme._columns import columns_of, named
from torchkme._inputs import ArrayLike, as_sample, as_tensor, to_widest, working_dtype
from torchkme._numerics import clamp_rounding
from torchkme.gram._algebra import has_formula, mapped, restricted
from torchkme.gram._lazy import LazyGram
from torchkme.gram._reductions import LOCAL, Reducer

Group: TypeAlias = "dist.ProcessGroup | None"


def reducer_for(distributed: bool, group: Group) -> Reducer:
    """For the matrices of one call of a loss: ``gather`` its samples, then give it to ``Kernel.grams``."""
    if not distributed:
        if group is not None:
            raise ValueError(f"group is {group}, but distributed is False. Pass distributed=True to use it.")
        return LOCAL
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(
            "distributed=True needs a process group. Call torch.distributed.init_process_group() first, "
            "or pass distributed=False."
        )
    return _SharedReducer(group)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group) -> Tensor:
        ctx.group = group
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(upstream, ctx.group), None


class _SharedReducer(Reducer):
    """Each rank builds a graph of the same shape, so that the collectives of backward match too."""

    def __init__(self, group: Group) -> None:
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("This process is not a member of group. Call the loss on the group's ranks only.")
        self.gathered: list[Tensor] = []

    # Row counts differ from step to step and are known only after a collective, so compilers stay out.
    @torch._disable_dynamo
    def gather(self, **paired: ArrayLike | None) -> Sequence[Tensor | None]:
        parts = {name: as_tensor(part, name, labels=True) for name, part in paired.items() if part is not None}
        rows = self._row_counts({name: as_sample(part, name, min_rows=0) for name, part in parts.items()})
        whole = {}
        for name, part in parts.items():
            # Every backend can sum these dtypes, and they hold the values exactly.
            sent = part.to(working_dtype(part) if part.is_floating_point() else torch.int64)
            whole[name] = named(self._joined(sent, sum(rows[: self.rank]), sum(rows)).to(part.dtype), columns_of(part))
        self.gathered += whole.values()
        return [whole.get(name) for name in paired]

    @torch._disable_dynamo
    def form(self, terms: Terms, nonnegative: bool = False, stationary: Sequence[Tensor] = ()) -> Tensor:
        # Only the sum over ranks is stationary, and no rank's share.
        value = self._sum(LOCAL.form(tuple([part for term in self._agreed(terms) for part in self._share(term)])))
        return clamp_rounding(value) if nonnegative and not has_formula(terms) else value

    @torch._disable_dynamo
    def product(self, terms: Terms, vectors: Tensor) -> Tensor:
        strips, start, stop, n = self._own_strip(terms)
        return self._joined(LOCAL.product(strips, vectors.roll(-start, 0))[: stop - start], start, n)

    @torch._disable_dynamo
    def softmax(self, terms: Terms, vectors: Tensor) -> tuple[Tensor, Tensor]:
        strips, start, stop, n = self._own_strip(terms)
        means, log_sums = LOCAL.softmax(strips, vectors.roll(-start, 0))
        both = self._joined(torch.cat([means.to(log_sums.dtype), log_sums], 1)[: stop - start], start, n)
        return both[:, :-1].to(means.dtype), both[:, -1:]

    def _own_strip(self, terms: Terms) -> tuple[Terms, int, int, int]:
        """This rank's rows of the terms, where they start and stop, and of how many."""
        n = LazyGram(terms).shape[0]
        start, stop = self._even_rows(n)
        return tuple([part for term in self._agreed(terms) for part in _strip(term, start, stop)]), start, stop, n

    def _sum(self, tensor: Tensor) -> Tensor:
        total: Tensor = _SumOverRanks.apply(tensor, self.group)
        return total

    def _joined(self, part: Tensor, start: int, rows: int) -> Tensor:
        return self._sum(pad(part, (0, 0) * (part.ndim - 1) + (start, rows - start - len(part))))

    def _row_counts(self, samples: dict[str, Tensor]) -> list[int]:
        """The rows on each rank. All ranks see all shapes, so a bad one raises everywhere and nobody waits."""
        own = [[*sample.shape, sample.dtype.itemsize, sample.requires_grad] for sample in samples.values()]
        device = next(iter(samples.values())).device
        table = self._joined(torch.tensor([own], device=device), self.rank, self.size).cpu()
        for name, facts in zip(samples, table.unbind(1), strict=True):
            if (facts[:, 1:] != facts[0, 1:]).any() or (facts[:, 0] != table[:, 0, 0]).any():
                raise ValueError(
                    f"{name} must have the same columns, dtype and requires_grad on every rank, and on each rank "
                    f"as many rows as what it is paired with. By rank, (rows, columns, bytes, requires_grad) is "
                    f"{dict(zip(samples, table.transpose(0, 1).tolist(), strict=True))}."
                )
        return table[:, 0, 0].tolist()

    def _agreed(self, terms: Terms) -> Terms:
        """Averages what is learned over the ranks. A bandwidth so gets its whole gradient, in DDP or not."""

        def averaged(operand: Tensor) -> Tensor:
            if not operand.requires_grad or any(operand is sample for sample in self.gathered):
                return operand
            return (self._sum(to_widest(operand)) / self.size).to(operand.dtype)

        return mapped(terms, averaged)

    def _even_rows(self, n: int) -> tuple[int, int]:
        return n * self.rank // self.size, n * (self.rank + 1) // self.size

    def _share(self, term: Term) -> Terms:
        n, m = LazyGram((term,)).shape
        if term.mean is not None:
            (term,) = (LazyGram((term._replace(mean=None),)) * (1 / (n * (m - term.mean)))).terms
        if not LazyGram((term,)).is_symmetric:
            return _strip(term, *self._even_rows(n))
        # Bands of the upper triangle, of equal area.
        start, stop = (round(n * (1 - math.sqrt(1 - rank / self.size))) for rank in (self.rank, self.rank + 1))
        own = restricted(_block(term, slice(start, stop), slice(start, stop)), term.pairs)
        return own + _block(term._replace(coefficient=2 * term.coefficient), slice(start, stop), slice(stop, n))


def _strip(term: Term, start: int, stop: int) -> Terms:
    """Whole rows. The columns are rolled so that the term's diagonal is the strip's."""
    matrix = LazyGram((term,))
    columns = torch.arange(matrix.shape[1], device=matrix.device).roll(-start)
    return restricted(_block(term, slice(start, stop), columns), term.pairs)


def _block(term: Term, rows: slice, columns: slice | Tensor) -> Terms:
    if any(isinstance(part, slice) and part.start == part.stop for part in (rows, columns)):
        rows, term = slice(0, 1), term._replace(coefficient=0)  # nothing, but with its place in the graph
        columns = rows if isinstance(columns, slice) else columns
    return LazyGram((term._replace(pairs="all"),))[rows, columns].terms
