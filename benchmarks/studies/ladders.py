"""Which bandwidths should ``MMDLoss`` average? Trains a generator with each ladder, on three real data sets.

Precision is the share of generated points that lie within some held-out point's distance to its fifth neighbour, and
recall is the same the other way round (Kynkaanniemi et al., 2019).
"""

import argparse
from collections.abc import Iterator

import torch
from sklearn.datasets import load_breast_cancer, load_digits
from torch import Tensor, nn

import torchkme as kme
from benchmarks.studies import fashion
from torchkme.kernels import Gaussian

LADDERS = [
    (1,),
    (1 / 4, 1 / 2, 1, 2, 4),
    (1 / 4, 1 / 2, 1),
    (1 / 8, 1 / 4, 1 / 2, 1),
    (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1),
]
BATCH, NOISE, NEIGHBOURS = 256, 16, 5


def data_sets(options: argparse.Namespace) -> Iterator[tuple[str, Tensor, Tensor, nn.Module]]:
    """The name, the training rows, the held-out rows, and the generator's last layer."""
    digits = torch.tensor(load_digits().data).float()[torch.randperm(1797)] / 16
    yield "digits", digits[:1300], digits[1300:], nn.Sigmoid()
    table = torch.tensor(load_breast_cancer().data).float()[torch.randperm(569)]
    table = (table - table.mean(0)) / table.std(0)
    yield "breast cancer", table[:400], table[400:], nn.Identity()
    train, test = [fashion.load(options.folder, part)[0] for part in ("train", "t10k")]
    yield "Fashion-MNIST", train, test[:2000], nn.Sigmoid()


def trained(rows: Tensor, last: nn.Module, scales: tuple[float, ...], steps: int) -> nn.Module:
    layers = [nn.Linear(NOISE, 128), nn.ReLU(), nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, rows.shape[1])]
    generator, loss = nn.Sequential(*layers, last), kme.nn.MMDLoss(Gaussian(scales=scales))
    optimiser = torch.optim.Adam(generator.parameters(), 1e-3, fused=True)
    for _ in range(steps):
        optimiser.zero_grad()
        loss(generator(torch.randn(BATCH, NOISE)), rows[torch.randint(len(rows), (BATCH,))]).backward()
        optimiser.step()
    return generator


def covered(points: Tensor, by: Tensor) -> float:
    radii = torch.cdist(by, by).kthvalue(NEIGHBOURS + 1).values
    return (torch.cdist(points, by) <= radii).any(1).float().mean().item()


def main() -> None:
    options = fashion.training_options(__doc__)
    torch.manual_seed(0)
    print("| Data | Scales | Precision | Recall |\n|---|---|---|---|")
    for name, rows, held_out, last in list(data_sets(options)):
        for scales in LADDERS:
            scores = []
            for seed in range(options.seeds):
                torch.manual_seed(seed)
                generated = trained(rows, last, scales, options.steps)(torch.randn(len(held_out), NOISE)).detach()
                scores.append([covered(generated, held_out), covered(held_out, generated)])
            precision, recall = torch.tensor(scores).mean(0)
            print(f"| {name} | {scales} | {precision:.2f} | {recall:.2f} |", flush=True)


if __name__ == "__main__":
    main()
