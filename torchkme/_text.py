"""Text labels as numbers. A code is a hash of the text, so it is the same in every sample, chunk and process."""

from hashlib import blake2b

import numpy as np
import torch
from torch import Tensor

# Codes are uint64 with this first byte, so they are known as text after any slicing, saving or move.
_MARK = b"\xf5"


def text_codes(labels: np.ndarray) -> np.ndarray:
    """Among a million different labels, two share a code with a chance of 1 in 100,000."""
    distinct, places = np.unique(labels, return_inverse=True)
    encoded = [
        label if isinstance(label, bytes) else label.encode(errors="surrogatepass") for label in distinct.tolist()
    ]
    codes = [int.from_bytes(_MARK + blake2b(label, digest_size=7).digest(), "big") for label in encoded]
    return np.asarray(np.array(codes, np.uint64)[places]).reshape(labels.shape)


def is_text(sample: Tensor) -> bool:
    return sample.dtype is torch.uint64 and (
        not sample.numel() or int(sample[(0,) * sample.ndim].item()) >> 56 == _MARK[0]
    )


def check_not_text(sample: Tensor, name: str = "A sample") -> Tensor:
    if sample.dtype is torch.uint64 and is_text(sample):
        raise ValueError(
            f"{name} holds text, but needs numbers here. Text labels can only be compared, by the kernel Delta(). "
            "Use that kernel, or encode them as numbers."
        )
    return sample
