"""Fashion-MNIST, by Zalando Research. Debian ships it as ``dataset-fashion-mnist``."""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
from torch import Tensor


def training_options(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help="holds Fashion-MNIST's four .gz files")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--seeds", type=int, default=3)
    return parser.parse_args()


def load(folder: Path, part: str) -> tuple[Tensor, Tensor]:
    """The (n, 784) pixels in [0, 1] and the labels of the part "train" or "t10k"."""

    def read(name: str, header: int) -> Tensor:
        return torch.tensor(np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header))

    images, labels = read(f"{part}-images-idx3-ubyte.gz", 16), read(f"{part}-labels-idx1-ubyte.gz", 8)
    return images.view(-1, 784) / 255, labels.long()
