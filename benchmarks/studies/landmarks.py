"""How well do 512 landmarks stand in for a reference of 10,000 images?

Each cell is the relative error in norm of the loss's gradient at 256 held-out images, against the whole reference.
"""

import argparse
from pathlib import Path

import torch
from sklearn.cluster import KMeans

import torchkme as kme
from benchmarks.studies import fashion
from torchkme.kernels import Gaussian

ROWS, LANDMARKS, BATCH = 10_000, 512, 256
KERNELS = {"A quarter of the median": Gaussian(scales=(0.25,)), "The default": None}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds Fashion-MNIST's four .gz files")
    folder = parser.parse_args().folder
    reference, x = fashion.load(folder, "train")[0][:ROWS], fashion.load(folder, "t10k")[0][:BATCH].requires_grad_()
    centres = KMeans(LANDMARKS, random_state=0).fit(reference).cluster_centers_
    print("| Bandwidth | The first rows | k-means centres | Chosen |\n|---|---|---|---|")
    for name, kernel in KERNELS.items():
        exact, *gradients = [
            torch.autograd.grad(kme.nn.MMDLoss(kernel).fit(reference, landmarks)(x), x)[0]
            for landmarks in (None, reference[:LANDMARKS], centres, LANDMARKS)
        ]
        errors = [f"{(gradient - exact).norm() / exact.norm():.1%}" for gradient in gradients]
        print(f"| {name} | {' | '.join(errors)} |", flush=True)


if __name__ == "__main__":
    main()
