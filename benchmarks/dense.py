"""Well-written dense PyTorch: the peer that most users have today."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Gram = Callable[[Tensor, Tensor], Tensor]


def squared_distances(x: Tensor, y: Tensor) -> Tensor:
    norms = x.square().sum(-1)[..., :, None] + y.square().sum(-1)[..., None, :]
    return torch.addmm(norms, x, y.T, alpha=-2) if x.ndim == 2 else torch.baddbmm(norms, x, y.mT, alpha=-2)


def gaussian(bandwidth: float | Tensor, scales: Sequence[float] = (1.0,)) -> Gram:
    def gram(x: Tensor, y: Tensor) -> Tensor:
        squared = squared_distances(x, y)
        parts = [(squared * (-0.5 / (bandwidth * scale) ** 2)).exp() for scale in scales]
        return parts[0] if len(parts) == 1 else sum(parts[1:], parts[0]) / len(parts)

    return gram


def radial(profile: Callable[[Tensor], Tensor]) -> Gram:
    """A kernel of the distance itself; the clamp keeps the root's gradient finite."""
    return lambda x, y: profile(squared_distances(x, y).clamp_min(1e-12).sqrt())


def median(sample: Tensor, rows: int = 384) -> Tensor:
    """On a subsample of the smallest size that torchkme uses. It has a gradient if the sample has."""
    return torch.pdist(sample[:: -(-len(sample) // rows)]).median()


def centre(gram: Tensor) -> Tensor:
    means = gram.mean(-1, keepdim=True)
    return gram - means - (means - means.mean()).mT


def mmd2(gram: Gram, x: Tensor, y: Tensor) -> Tensor:
    return gram(x, x).mean() + gram(y, y).mean() - 2 * gram(x, y).mean()


def hsic(gram_x: Gram, gram_y: Gram, x: Tensor, y: Tensor) -> Tensor:
    return (gram_x(x, x) * centre(gram_y(y, y))).mean()


def cka(gram_x: Gram, gram_y: Gram, x: Tensor, y: Tensor) -> Tensor:
    K, L = centre(gram_x(x, x)), centre(gram_y(y, y))
    return (K * L).sum() / (K.square().sum() * L.square().sum()).sqrt()


def step(loss: Callable[..., Tensor], x: Tensor, *others: object) -> Callable[[], tuple[Tensor, Tensor]]:
    """A training step: the value of ``loss(x, *others)`` and its gradient in x."""
    x = x.detach().requires_grad_()

    def call() -> tuple[Tensor, Tensor]:
        value = loss(x, *others)
        return value.detach(), torch.autograd.grad(value, x)[0]

    return call


def eager_and_compiled(
    loss: Callable[..., Tensor], x: Tensor, *others: object
) -> dict[str, Callable[[], tuple[Tensor, Tensor]]]:
    return {"dense": step(loss, x, *others), "compiled": step(torch.compile(loss, dynamic=False), x, *others)}
