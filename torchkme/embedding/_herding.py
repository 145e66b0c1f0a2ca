"""The greedy steps of herding."""

from typing import Any

import torch
from torch import Tensor

from torchkme.gram import LazyGram

_STORED_BYTES = 2**28
_ENTRIES_PER_CALL = 2**18  # as many kernel values as can be stored in the time that one more call takes


@torch.no_grad()
def greedy_indices(gram: LazyGram, target: Tensor, count: int) -> Tensor:
    """For each row of ``target``, an embedding's values at the n candidates: the ``count`` candidates to take.

    After t points z, the next one maximises ``(t + 1) target(c) - sum k(z, c) - k(c, c) / 2``, which lowers the
    MMD most. The result has shape (batch, count).
    """
    n = gram.shape[0]
    worth_storing = n * n <= min(_STORED_BYTES // gram.dtype.itemsize, count * (_ENTRIES_PER_CALL + len(target) * n))
    matrix = gram.to_dense() if worth_storing else None
    diagonal = gram.diagonal() if matrix is None else matrix.diagonal()
    chosen = torch.empty((count, len(target)), dtype=torch.long, device=target.device)

    stored, gain, score, steps = map(
        _quickest, (matrix, target.contiguous(), (target - diagonal / 2).contiguous(), chosen)
    )
    for step in range(count):
        steps[step] = best = score.argmax(-1)
        score += gain
        score -= _quickest(gram[chosen[step]].to_dense()) if stored is None else stored[best]
    return chosen.T


def _quickest(tensor: Tensor | None) -> Any:
    """The same memory. On the CPU, NumPy's small operations and its argmax cost a fraction of torch's."""
    return tensor.detach().numpy() if tensor is not None and tensor.is_cpu else tensor
