"""Nystrom features: the projection of each point's feature on the span of a few landmarks."""

from typing import Any

import torch
from torch import Tensor, nn

from torchkme._inputs import ArrayLike, as_sample, check_count, check_finite, check_fits, numpy_generator
from torchkme.gram import LazyGram
from torchkme.kernels import Kernel
from torchkme.kernels._arguments import frozen, kernel_or_default

# Directions of the landmarks' Gram matrix below this share of its largest eigenvalue are rounding.
_EIGENVALUE_FLOOR = {torch.float64: 1e-10, torch.float32: 1e-5}


class NystromFeatures(nn.Module):
    """``k(x, landmarks) @ whitening``, whose inner products equal the kernel whenever one point is a landmark.

    For smooth kernels in few dimensions this needs far fewer features than :class:`RandomFourierFeatures`.
    The module keeps a frozen copy of the kernel, so gradients reach x only.

    Args:
        kernel: A positive definite kernel. A median is taken on the landmarks; None is ``Gaussian("median")``.
        landmarks: Points of shape (m, d). To draw them from a sample, use :meth:`from_sample`.

    Attributes:
        whitening: The float64 (m, rank) matrix T with ``T' k(landmarks) T = I``, by falling eigenvalue. The rank
            is below m where landmarks are numerically dependent.

    Shape:
        (n, d) to (n, rank).

    Example:
        >>> x = torch.randn(1000, 2)
        >>> features = NystromFeatures.from_sample(Gaussian(1.0), x, count=50)(x)
    """

    landmarks: Tensor
    whitening: Tensor

    def __init__(self, kernel: Kernel | None, landmarks: ArrayLike) -> None:
        super().__init__()
        landmarks = as_sample(landmarks, "landmarks").detach().clone()
        check_finite(landmarks=landmarks)
        check_fits("The landmarks' Gram matrix", (len(landmarks),) * 2, torch.float64, "Use fewer landmarks.")
        self.kernel = frozen(kernel_or_default(kernel).resolve(landmarks))
        if not self.kernel.is_positive_definite:
            raise ValueError(f"Nystrom features need a positive definite kernel such as Gaussian(), got {kernel}.")
        eigenvalues, eigenvectors = torch.linalg.eigh(self.kernel(landmarks).widened().to_dense())
        kept = eigenvalues > _EIGENVALUE_FLOOR[eigenvalues.dtype] * eigenvalues[-1]
        self.register_buffer("landmarks", landmarks)
        self.register_buffer("whitening", (eigenvectors[:, kept] * eigenvalues[kept].rsqrt()).flip(1))

    @classmethod
    def from_sample(
        cls, kernel: Kernel | None, x: ArrayLike, count: int, generator: torch.Generator | None = None
    ) -> "NystromFeatures":
        """Takes ``count`` random rows of x as landmarks, or all if there are fewer, and a median on x."""
        x = as_sample(x, "x")
        rows = numpy_generator(generator).choice(len(x), min(check_count(count, "count"), len(x)), replace=False)
        return cls(kernel_or_default(kernel).resolve(x), x[torch.from_numpy(rows)])

    @property
    def rank(self) -> int:
        return self.whitening.shape[1]

    def gram(self, x: ArrayLike) -> LazyGram:
        """The lazy float64 ``k(x, landmarks)``. Summing over its rows before whitening saves a product per row."""
        return self.kernel(x, self.landmarks).widened()

    def forward(self, x: ArrayLike) -> Tensor:
        gram: LazyGram = self.kernel(x, self.landmarks)
        return (gram.widened() @ self.whitening).to(gram.dtype)  # whitening magnifies rounding up to 1e5 times

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for name in ("landmarks", "whitening"):  # their sizes depend on the data
            if prefix + name in state_dict:
                setattr(self, name, torch.empty_like(state_dict[prefix + name], device=self.landmarks.device))
        super()._load_from_state_dict(state_dict, prefix, *args)
