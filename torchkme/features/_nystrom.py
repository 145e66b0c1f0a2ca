"""Nystrom features: the projection of each point's feature on the span of a few landmarks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchkme._inputs import ArrayLike, Randomness, check_count, check_finite, check_fits, numpy_generator
from torchkme._state import Saved, Stateful, check_shapes, off_meta
from torchkme.gram import LazyGram
from torchkme.kernels import Kernel
from torchkme.kernels.arguments import check_fitted_kernel, check_frozen, frozen, kernel_or_default, kernel_to_restore
from torchkme.solvers import principal_axes


class NystromFeatures(Stateful):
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

    _is_snapshot = True
    landmarks: Tensor
    whitening: Tensor

    @off_meta()
    def __init__(self, kernel: Kernel | None, landmarks: ArrayLike) -> None:
        super().__init__()
        kernel = kernel_or_default(kernel)
        landmarks = kernel.ordered(landmarks, "landmarks")
        check_finite(landmarks=landmarks)
        check_fits("The landmarks' Gram matrix", (len(landmarks),) * 2, torch.float64, "Use fewer landmarks.")
        self.kernel = check_frozen(frozen(kernel.resolve(landmarks)), landmarks)
        landmarks = landmarks.detach().clone()
        if not self.kernel.is_positive_definite:
            raise ValueError(f"Nystrom features need a positive definite kernel such as Gaussian(), got {kernel}.")
        self.register_buffer("landmarks", landmarks)
        self.register_buffer("whitening", principal_axes(self.kernel(landmarks).widened().to_dense()))

    @classmethod
    def from_sample(
        cls, kernel: Kernel | None, x: ArrayLike, count: int, generator: Randomness = None
    ) -> "NystromFeatures":
        """Takes ``count`` random rows of x as landmarks, or all if there are fewer, and a median on x."""
        x = kernel_or_default(kernel).ordered(x, "x")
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
        check_fits("The features", (gram.shape[0], self.rank), torch.float64, "Transform the rows in parts.")
        return (gram.widened() @ self.whitening).to(gram.dtype)  # whitening magnifies rounding up to 1e5 times

    def _restore(self, saved: Saved) -> None:
        self.kernel = kernel_to_restore(self.kernel, saved.of("kernel"))
        for name in ("landmarks", "whitening"):  # their sizes depend on the data
            if isinstance(tensor := saved.get(name), Tensor):
                setattr(self, name, tensor.detach().to(self.landmarks.device, copy=True))

    def _check(self) -> None:
        check_shapes({"landmarks": (self.landmarks, "m d"), "whitening": (self.whitening, "m rank")})
        check_fitted_kernel(self.kernel, self.landmarks)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._follow_cast(fn)
        return self
