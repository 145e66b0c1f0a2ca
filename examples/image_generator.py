"""A generator of Fashion-MNIST images, trained without an adversary against one fixed reference.

A small classifier is trained and frozen, and MMDLoss compares images by its features and by their pixels. The fit
encodes the reference once and compresses it to landmarks, so a step sees no real image. A second classifier, which the
generator never meets, gives the features for KID and recall on held-out images.

Fashion-MNIST is by Zalando Research. Get its four .gz files from https://github.com/zalandoresearch/fashion-mnist, or
install Debian's package dataset-fashion-mnist, which puts them in /usr/share/datasets/fashion-mnist.
"""

import argparse
import gzip
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import nn
from tqdm.auto import trange

import torchkme as kme
from torchkme.kernels import Deep, Gaussian, Polynomial

BATCH, NOISE, FEATURES, REFERENCE, LANDMARKS, HELD_OUT = 256, 8, 256, 10_000, 512, 5000
SCALES = (1 / 8, 1 / 4, 1 / 2, 1)
FILES = [f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]


def read(path):
    """Images as rows of 784 pixels in [0, 1], or labels."""
    content = np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8)
    return torch.tensor(content[16:]).view(-1, 784) / 255 if "images" in path.name else torch.tensor(content[8:]).long()


def minimise(objective, network, steps, rate, name):
    optimiser = torch.optim.Adam(network.parameters(), rate, betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in trange(steps, desc=name, disable=None):
        optimiser.zero_grad()
        objective().backward()
        optimiser.step()
        schedule.step()
    return network.eval().requires_grad_(False)


def trained_encoder(images, labels, steps):
    """A classifier without its last layer."""
    classifier = nn.Sequential(
        *(nn.Unflatten(1, (1, 28, 28)), nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, FEATURES), nn.ReLU(), nn.Linear(FEATURES, 10)),
    )

    def objective():
        rows = torch.randint(len(images), (128,))
        return nn.functional.cross_entropy(classifier(images[rows]), labels[rows])

    return minimise(objective, classifier, steps, 3e-3, "Classifier")[:-2]


def new_generator():
    def block(inputs, outputs):
        return nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU()

    return nn.Sequential(
        *(*block(NOISE, 256), *block(256, 256), *block(256, 32 * 7 * 7), nn.Unflatten(1, (32, 7, 7))),
        *(nn.ConvTranspose2d(32, 16, 4, 2, 1), nn.ReLU(), nn.ConvTranspose2d(16, 1, 4, 2, 1)),
        *(nn.Sigmoid(), nn.Flatten()),
    )


def kid_and_recall(features, held_out):
    """Recall is the share of held-out images that are as near to one of ours as that is to its fifth neighbour."""
    mean, spread = held_out.mean(0), held_out.std(0).mean()  # KID depends on the units of the features
    features, held_out = (features - mean) / spread, (held_out - mean) / spread
    kid = kme.mmd2(features.double(), held_out, Polynomial(3, 1 / FEATURES, 1), unbiased=True)
    radii = torch.cdist(features, features).kthvalue(6).values
    return kid.item(), (torch.cdist(held_out, features) <= radii).any(1).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds Fashion-MNIST's four .gz files")
    parser.add_argument("--quick", action="store_true", help="a few steps only")
    parser.add_argument("--output", default="image_generator.png", help="where to save the picture")
    arguments = parser.parse_args()
    if missing := [name for name in FILES if not (arguments.folder / name).exists()]:
        parser.error(f"{arguments.folder} lacks {', '.join(missing)}. See --help for where to get them.")

    torch.manual_seed(0)
    images, labels, held_out = [read(arguments.folder / name) for name in FILES[:3]]
    encoder, judge = [trained_encoder(images, labels, 3 if arguments.quick else 1000) for _ in range(2)]

    # A classifier's features ignore much of an image. The second part of the kernel holds the generator to the rest.
    kernel = 0.25 * Deep(encoder, Gaussian(scales=SCALES)) + Gaussian(scales=SCALES)
    loss = kme.nn.MMDLoss(kernel, unbiased=True).fit(images[:REFERENCE], 8 if arguments.quick else LANDMARKS)
    generator, noise = new_generator(), torch.randn(len(held_out[:HELD_OUT]), NOISE)
    untrained = generator(noise).detach()
    steps = 3 if arguments.quick else 2500
    minimise(lambda: loss(generator(torch.randn(BATCH, NOISE))), generator, steps, 5e-3, "Generator")

    samples = {"Untrained": untrained, "Generated": generator(noise), "Real": images[-len(noise) :]}
    scores = {name: kid_and_recall(judge(rows), judge(held_out[:HELD_OUT])) for name, rows in samples.items()}
    for name, (kid, recall) in scores.items():
        print(f"{name}: held-out KID {kid:.4f}, recall {recall:.2f}")

    figure, panels = plt.subplots(1, 2, figsize=(9, 3.9), layout="constrained")
    for panel, name in zip(panels, ("Generated", "Real"), strict=True):
        sheet = samples[name][:48].view(6, 8, 28, 28).transpose(1, 2).reshape(6 * 28, 8 * 28)
        panel.imshow(sheet.numpy(), cmap="gray_r")
        panel.set_title("{}: KID {:.3f}, recall {:.2f}".format(name, *scores[name]))
        panel.set_axis_off()
    figure.savefig(arguments.output, dpi=100)


if __name__ == "__main__":
    main()
