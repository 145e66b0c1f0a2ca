"""Deep kernels."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchkme._autograd import carries_gradient
from torchkme._inputs import as_sample
from torchkme.kernels._bandwidth import RadialKernel
from torchkme.kernels._base import Blocks, Kernel, Pool, View, blocks_of
from torchkme.kernels.arguments import kernel_or_default


class Deep(Kernel):
    """``kernel(encoder(x), encoder(y))``. The encoder's parameters are the kernel's, and receive its gradients.

    An encoder can map different points to the same features, so this is not characteristic by itself.
    ``Deep(encoder) * Gaussian() + 0.1 * Gaussian()`` is.

    Args:
        encoder: A module or function from (n, d) rows to (n, e) features. It sees all samples of a call as one
            batch, so that batch normalisation cannot hide a difference between them. For images, flatten the
            rows and start the encoder with ``torch.nn.Unflatten``. Rows reach it in their own dtype, as token ids
            must, so give a float32 network float32 rows: NumPy arrays and frames are usually float64.
        kernel: The kernel on the features. By default a Gaussian with their median distance for its bandwidth.

    Example:
        >>> kernel = Deep(torch.nn.Linear(10, 3), Gaussian(1.0))
        >>> kernel(torch.randn(100, 10)).shape
        torch.Size([100, 100])
    """

    def __init__(self, encoder: Callable[[Tensor], Tensor], kernel: Kernel | None = None) -> None:
        super().__init__()
        if not callable(encoder) or isinstance(encoder, Kernel):
            raise TypeError(f"encoder must be a module or function that maps rows to features, got {encoder!r}.")
        self.encoder, self.kernel = encoder, kernel_or_default(kernel, own=True)
        self.is_bounded, self.is_positive_definite = self.kernel.is_bounded, self.kernel.is_positive_definite
        self.is_conditionally_positive = self.kernel.is_conditionally_positive

    def pooled_blocks(self, samples: Sequence[Tensor], pool: Pool) -> Blocks:
        # Encoding the samples as one batch would hide that one of them is fixed data.
        if len(samples) > 1 and len({carries_gradient(sample) for sample in samples}) > 1:
            pool = pool._replace(anchored=True)
        return blocks_of(self.kernel, self._features(samples), pool)

    def unresolved_parts(self, view: View = list) -> Iterator[tuple[RadialKernel, View]]:
        return self.kernel.unresolved_parts(lambda samples: self._features(view(samples)))

    def _settings(self) -> dict[str, Any]:
        """Layers with state show in the keys. Those without, such as activations, are named here."""
        layers = list(self.encoder.modules()) if isinstance(self.encoder, nn.Module) else []
        plain = [
            type(layer).__name__ for layer in layers if not (layer._modules or layer._parameters or layer._buffers)
        ]
        return super()._settings() | {"layers": " ".join(plain)}

    def _features(self, samples: Sequence[Tensor]) -> Sequence[Tensor]:
        rows = torch.cat(list(samples)) if len(samples) > 1 else samples[0]
        features = as_sample(self.encoder(rows), "encoder(x)")
        if features.shape[0] != rows.shape[0]:
            raise ValueError(f"encoder must keep the rows, but maps {tuple(rows.shape)} to {tuple(features.shape)}.")
        return features.split([sample.shape[0] for sample in samples]) if len(samples) > 1 else [features]
