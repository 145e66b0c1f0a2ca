"""Three uses of mean embeddings on handwritten digits: generate, strip an attribute, complete.

The digits ship with scikit-learn: "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak.
"""

import argparse
import time

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from torch import nn

import torchkme as kme
from torchkme.kernels import Gaussian

NOISE_WIDTH = 12
HIDDEN_FROM = 32  # pixels from here on are the lower half of an 8 x 8 image


def dense_gaussian(x, y, bandwidth, scales=(1.0,)):
    squared = torch.addmm(x.square().sum(1)[:, None] + y.square().sum(1), x, y.T, alpha=-2)
    return sum((squared * (-0.5 / (bandwidth * scale) ** 2)).exp() for scale in scales) / len(scales)


def print_times(what, ours, dense):
    def milliseconds(call):
        laps = []
        for _ in range(7):
            start = time.perf_counter()
            call()
            laps.append(time.perf_counter() - start)
        return 1e3 * sorted(laps)[3]

    fused, stored = milliseconds(ours), milliseconds(dense)
    print(f"   {what}: {fused:.1f} ms, dense PyTorch {stored:.1f} ms ({stored / fused:.1f}x)\n")


def train(parameters, loss, steps, rate):
    optimiser = torch.optim.Adam(parameters, rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()
        schedule.step()


def generate(seen, held_out, steps):
    print("1. A generator trained with MMDLoss")
    generator = nn.Sequential(
        nn.Linear(NOISE_WIDTH, 128), nn.ReLU(), nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 64), nn.Sigmoid()
    )
    loss = kme.nn.MMDLoss()
    yardstick = loss.kernel.resolve(seen)  # one bandwidth, so that values can be compared

    def draw(count=768):
        return generator(torch.randn(count, NOISE_WIDTH))

    def gap(sample):
        return kme.mmd2(sample.detach(), held_out, yardstick, unbiased=True)

    before = gap(draw())
    train(generator.parameters(), lambda: loss(draw(), seen), steps, 5e-3)
    print(f"   squared MMD to held-out digits: {before:.4f} before, {gap(draw(4000)):.4f} after", end="")
    print(f" (the training digits: {gap(seen):.4f})")

    def dense_loss(x, y):
        settings = yardstick.bandwidth, yardstick.scales
        xx, yy, xy = (dense_gaussian(*pair, *settings).mean() for pair in ((x, x), (y, y), (x, y)))
        return xx + yy - 2 * xy

    fake = draw().detach().requires_grad_()
    print_times("loss and gradient", lambda: loss(fake, seen).backward(), lambda: dense_loss(fake, seen).backward())
    return fake.detach()


def strip_ink(seen, held_out, labels, held_out_labels, steps):
    print("2. An autoencoder whose code forgets how much ink was used, with HSICLoss")
    ink, held_out_ink = seen.sum(1, keepdim=True), held_out.sum(1, keepdim=True)
    dependence, guesses = kme.nn.HSICLoss(), {}

    def learn(weight):
        encoder = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 12))
        decoder = nn.Sequential(nn.Linear(12, 64), nn.ReLU(), nn.Linear(64, 64), nn.Sigmoid())

        def loss():
            code = encoder(seen)
            return (decoder(code) - seen).square().mean() + weight * dependence(code, ink)

        train([*encoder.parameters(), *decoder.parameters()], loss, steps, 1e-2)
        return encoder.requires_grad_(False)

    def probe(encoder, targets):
        return kme.nn.KernelRidge().fit(encoder(seen), targets)(encoder(held_out))

    for name, weight in (("without HSIC", 0), ("with HSIC", 30)):
        encoder = learn(weight)
        accuracy = (probe(encoder, nn.functional.one_hot(labels, 10)).argmax(1) == held_out_labels).float().mean()
        guesses[name] = probe(encoder, ink)
        explained = 1 - (guesses[name] - held_out_ink).square().mean() / held_out_ink.var()
        print(f"   {name}: probes of held-out codes name {accuracy:.0%} of digits, and explain {explained:.0%} of ink")

    code = encoder(seen).requires_grad_()
    widths = [Gaussian().resolve(sample).bandwidth for sample in (code, ink)]

    def dense_loss():
        K, L = dense_gaussian(code, code, widths[0]), dense_gaussian(ink, ink, widths[1])
        return (K * (L - L.mean(0) - L.mean(1, keepdim=True) + L.mean())).mean()

    print_times("loss and gradient", lambda: dependence(code, ink).backward(), lambda: dense_loss().backward())
    return held_out_ink, guesses


def complete(seen, held_out):
    print("3. Hidden lower halves, completed by a ConditionalMeanEmbedding")
    top, bottom, queries, truth = (part for images in (seen, held_out) for part in images.split(HIDDEN_FROM, 1))
    model = kme.nn.ConditionalMeanEmbedding().fit(top, bottom)
    bandwidth, ridge = model.fitted.kernel_x.bandwidth, model.fitted.ridge  # as it chose them, for the timing

    def conditional_mean():
        return kme.nn.ConditionalMeanEmbedding(Gaussian(bandwidth), ridge=ridge).fit(top, bottom).expect(queries)

    def dense_mean():
        rows, new_rows = top / bandwidth.float(), queries / bandwidth.float()  # it may have one for each pixel
        system = dense_gaussian(rows, rows, 1.0) + len(top) * ridge * torch.eye(len(top))
        solved = torch.cholesky_solve(torch.cat([bottom, torch.ones(len(top), 1)], 1), torch.linalg.cholesky(system))
        intercept = solved[:, :-1].sum(0) / solved[:, -1].sum()
        return dense_gaussian(new_rows, rows, 1.0) @ (solved[:, :-1] - solved[:, -1:] * intercept) + intercept

    filled = model.expect(queries)
    error, naive = ((guess - truth).square().mean().sqrt() for guess in (filled, bottom.mean(0)))
    print(f"   pixel error on held-out digits: {error:.3f} (the average lower half: {naive:.3f})")
    print_times("fit and completion", conditional_mean, dense_mean)
    return torch.cat([queries, filled.clamp(0, 1)], 1)


def draw_picture(generated, ink, guesses, originals, completed, path):
    def show(axes, rows, title):
        images = nn.functional.pad(torch.stack(rows).unflatten(-1, (8, 8)), (0, 1, 1, 1))
        axes.imshow(images.transpose(1, 2).flatten(2).flatten(0, 1), cmap="gray_r", vmin=0, vmax=1)
        axes.set_title(title)
        axes.axis("off")

    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(13, 4.4), layout="constrained")
    show(left, list(generated[:42].split(7)), "Generated digits")
    for name, guess in guesses.items():
        middle.scatter(ink, guess, s=9, alpha=0.6, label=name)
    middle.set(title="Ink, read back from the code", xlabel="true ink", ylabel="the probe's estimate")
    middle.legend()
    hidden = originals.clone()
    hidden[:, HIDDEN_FROM:] = 0.12
    rows = [images[start : start + 7] for start in (0, 7) for images in (hidden, completed, originals)]
    show(right, rows, "Rows: half hidden, completed, true")
    figure.savefig(path, dpi=90)
    print(f"Saved {path}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="few digits and few steps")
    parser.add_argument("--output", default="demo.png")
    options = parser.parse_args()
    count, steps = (150, 8) if options.quick else (1400, 2400)

    torch.manual_seed(0)
    digits = load_digits()
    order = torch.randperm(len(digits.data))
    images, labels = torch.tensor(digits.data).float()[order] / 16, torch.tensor(digits.target)[order]
    seen, held_out = images[:count], images[1400:]

    generated = generate(seen, held_out, steps)
    ink, guesses = strip_ink(seen, held_out, labels[:count], labels[1400:], steps // 4)
    draw_picture(generated, ink, guesses, held_out, complete(seen, held_out), options.output)


if __name__ == "__main__":
    main()
