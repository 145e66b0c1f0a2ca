"""Which bandwidths should ``GaussianPriorLoss`` use? Trains an autoencoder whose codes are to follow N(0, I).

Each cell holds the root mean square of the held-out codes, which should be 1, and then their energy distance from a
sample of the prior, which has no bandwidth to favour any row.
"""

import argparse

import torch
from torch import Tensor, nn

import torchkme as kme
from benchmarks.studies import fashion
from torchkme.kernels import Energy, Gaussian
from torchkme.nn import GaussianPriorLoss

LOSSES = {
    "Gaussian(1.0)": GaussianPriorLoss(Gaussian(1.0)),
    "Gaussian()": GaussianPriorLoss(Gaussian()),
    "Default": GaussianPriorLoss(),
    "slices=64": GaussianPriorLoss(slices=64),
}
WIDTHS, BATCH, WEIGHT = (2, 8, 64), 128, 1.0


def trained(rows: Tensor, loss: nn.Module, width: int, options: argparse.Namespace) -> nn.Module:
    encoder = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, width))
    decoder = nn.Sequential(nn.Linear(width, 128), nn.ReLU(), nn.Linear(128, 784), nn.Sigmoid())
    optimiser = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 1e-3, fused=True)
    for _ in range(options.steps):
        batch = rows[torch.randint(len(rows), (BATCH,))]
        codes = encoder(batch)
        optimiser.zero_grad()
        (nn.functional.mse_loss(decoder(codes), batch) + WEIGHT * loss(codes)).backward()
        optimiser.step()
    return encoder


def main() -> None:
    options = fashion.training_options(__doc__)
    train, test = [fashion.load(options.folder, part)[0] for part in ("train", "t10k")]
    print("| Loss | " + " | ".join(f"d = {width}" for width in WIDTHS) + " |\n" + "|---" * (1 + len(WIDTHS)) + "|")
    for name, loss in LOSSES.items():
        cells = []
        for width in WIDTHS:
            scores = []
            for seed in range(options.seeds):
                torch.manual_seed(seed)
                codes = trained(train, loss, width, options)(test).detach()
                distance = kme.mmd2(codes, torch.randn_like(codes), Energy(), unbiased=True)
                scores.append([codes.square().mean().sqrt(), distance])
            cells.append("{:.2f}, {:.3f}".format(*torch.tensor(scores).mean(0)))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
