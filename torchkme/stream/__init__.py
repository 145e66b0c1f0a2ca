"""Statistics of data that does not fit in memory, or that keeps arriving."""

from torchkme.stream._chunked import chunked_hsic, chunked_mmd2
from torchkme.stream._cka import StreamingCKA
from torchkme.stream._drift import DriftDetector, DriftReport
from torchkme.stream._hsic import StreamingHSIC
from torchkme.stream._mmd import StreamingMMD
from torchkme.stream._stream import Estimate

__all__ = [
    "DriftDetector",
    "DriftReport",
    "Estimate",
    "StreamingCKA",
    "StreamingHSIC",
    "StreamingMMD",
    "chunked_hsic",
    "chunked_mmd2",
]
