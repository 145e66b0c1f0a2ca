"""Fashion-MNIST, by Zalando Research. Debian ships it as ``dataset-fashion-mnist``."""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
from torch import Tensor


def add_folder_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="holds Fashion-MNIST's four .gz files")


def load(folder: Path, part: str) -> tuple[Tensor, Tensor]:
    """The (n, 784) pixels in [0, 1] and the labels of the part "train" or "t10k"."""

    def read(name: str, header: int) -> Tensor:
        return torch.tensor(np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header))

    images, labels = read(f"{part}-images-idx3-ubyte.gz", 16), read(f"{part}-labels-idx1-ubyte.gz", 8)
    return images.view(-1, 784) / 255, labels.long()
