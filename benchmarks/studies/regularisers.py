"""Does a penalty on dependence leave a classifier working? Fashion-MNIST, with a nuisance that it should forget.

A random half of the images become ``0.7 x + 0.15``. A 784-128-32 network learns the classes while a penalty keeps its
32 features independent of that choice. A linear probe then tries to read the choice from held-out features.
"""

from collections.abc import Callable

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

import torchkme as kme
from benchmarks.studies import fashion
from torchkme.kernels import Delta, Gaussian

BATCH = 128
Penalty = Callable[[Tensor, Tensor], Tensor]


def between_groups() -> Penalty:
    loss = kme.nn.MMDLoss()
    return lambda features, faded: loss(features[faded], features[~faded])


# name: (a fresh penalty, its weights)
PENALTIES: dict[str, tuple[Callable[[], Penalty], tuple[float, ...]]] = {
    "`HSICLoss`": (lambda: kme.nn.HSICLoss(kernel_y=Delta()), (0, 10, 30, 100, 300)),
    "`HSICLoss`, running median": (lambda: kme.nn.HSICLoss(Gaussian("running_median"), Delta()), (30, 300)),
    "`CKALoss`": (lambda: kme.nn.CKALoss(kernel_y=Delta()), (3, 30)),
    "`MMDLoss` between the groups": (between_groups, (3, 30)),
}


def with_nuisance(images: Tensor) -> tuple[Tensor, Tensor]:
    faded = torch.rand(len(images)) < 0.5
    return torch.where(faded[:, None], 0.7 * images + 0.15, images), faded


def outcome(
    penalty: Penalty, weight: float, train: tuple[Tensor, Tensor], test: tuple[Tensor, Tensor], steps: int
) -> tuple[float, float]:
    """The held-out accuracies of the classifier and of the probe."""
    (images, faded), (test_images, test_faded) = with_nuisance(train[0]), with_nuisance(test[0])
    encoder = nn.Sequential(nn.Linear(images.shape[1], 128), nn.ReLU(), nn.Linear(128, 32))
    head = nn.Sequential(nn.ReLU(), nn.Linear(32, 10))
    optimiser = torch.optim.Adam([*encoder.parameters(), *head.parameters()], 1e-3, fused=True)
    for _ in range(steps):
        rows = torch.randint(len(images), (BATCH,))
        features = encoder(images[rows])
        loss = nn.functional.cross_entropy(head(features), train[1][rows]) + weight * penalty(features, faded[rows])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    with torch.no_grad():
        features = encoder(test_images)
        accuracy = (head(features).argmax(1) == test[1]).float().mean().item()
    features, half = (features - features.mean(0)) / (features.std(0) + 1e-30), len(features) // 2
    probe = LogisticRegression(max_iter=1000).fit(features[:half], test_faded[:half])
    return accuracy, probe.score(features[half:], test_faded[half:])


def main() -> None:
    options = fashion.training_options(__doc__)
    train, test = fashion.load(options.folder, "train"), fashion.load(options.folder, "t10k")
    print("| Penalty | Weight | Lowest accuracy | Mean accuracy of the probe |\n|---|---|---|---|")
    for name, (make, weights) in PENALTIES.items():
        for weight in weights:
            results = []
            for seed in range(options.seeds):
                torch.manual_seed(seed)
                results.append(outcome(make(), weight, train, test, options.steps))
            accuracies, probes = torch.tensor(results).T
            print(f"| {name} | {weight} | {accuracies.min():.1%} | {probes.mean():.1%} |", flush=True)


if __name__ == "__main__":
    main()
