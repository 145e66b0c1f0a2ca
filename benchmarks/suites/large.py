"""Feature maps, streams and bounds."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import torchkme as kme
from benchmarks import dense
from benchmarks.runner import OURS, Case, Contenders
from benchmarks.suites.losses import paired_samples, two_samples
from torchkme.features import NystromFeatures, RandomFourierFeatures, pivoted_cholesky, sample_frequencies
from torchkme.kernels import Gaussian
from torchkme.stream import StreamingHSIC, StreamingMMD, chunked_hsic, chunked_mmd2

FEATURES = 2048


def batch_rows(device: torch.device, width: int) -> int:
    """The peers' chunks: within the cache on a CPU, and large on a GPU."""
    return (2**19 if device.type == "cpu" else 2**26) // width


def frequencies_of(d: int, features: int, seed: int, device: torch.device) -> Tensor:
    """Those of a stream with the kernel ``Gaussian(d**0.5)``, as (d, features / 2)."""
    return RandomFourierFeatures(Gaussian(d**0.5), d, features, seed).spectrum()[0].float().T.contiguous().to(device)


def waves(x: Tensor, frequencies: Tensor) -> Tensor:
    phases = x @ frequencies
    return torch.cat([phases.cos(), phases.sin()], 1) * frequencies.shape[1] ** -0.5


def fourier_features(n: int, d: int, device: torch.device) -> Contenders:
    x, frequencies = torch.randn(n, d, device=device), frequencies_of(d, 512, 0, device)
    ours = RandomFourierFeatures(Gaussian(d**0.5), d, 512).to(device)
    return {OURS: partial(ours, x), "dense": partial(waves, x, frequencies)}


def frequency_draws(count: int, d: int) -> Contenders:
    kernel = Gaussian(2.0)
    return {
        OURS: lambda: sample_frequencies(kernel, d, count)[0].std(),
        "dense": lambda: (torch.randn(count, d, dtype=torch.float64) / 2).std(),
    }


def nystrom_features(n: int, d: int, count: int, device: torch.device) -> Contenders:
    x, gram = torch.randn(n, d, device=device), dense.gaussian(d**0.5)
    ours = NystromFeatures.from_sample(Gaussian(d**0.5), x, count)
    return {
        OURS: partial(ours, x),
        "dense float64": lambda: (gram(x.double(), ours.landmarks.double()) @ ours.whitening).float(),
    }


def cholesky(n: int, d: int, rank: int, device: torch.device) -> Contenders:
    """Pivots differ, so the results are the explained trace."""
    x, gram = torch.randn(n, d, device=device, dtype=torch.float64), dense.gaussian(d**0.5)

    def by_columns() -> Tensor:
        factor, residual = x.new_empty(rank, n), x.new_ones(n)
        for step in range(rank):
            pivot = residual.argmax()
            column = gram(x[pivot, None], x)[0] - factor[:step, pivot] @ factor[:step]
            factor[step] = column / residual[pivot].sqrt()
            residual -= factor[step].square()
        return n - residual.sum()

    return {OURS: lambda: n - pivoted_cholesky(Gaussian(d**0.5)(x), rank).residual.sum(), "dense": by_columns}


def streaming_mmd(rows: int, chunk: int, d: int, device: torch.device, pinned: bool = False) -> Contenders:
    """One pair of chunks is fed again and again, so that the data takes no memory."""
    samples, repeats = two_samples(chunk, d, device), rows // (2 * chunk)
    samples = [sample.cpu().pin_memory() for sample in samples] if pinned else samples
    stream, frequencies = StreamingMMD(Gaussian(d**0.5), FEATURES).to(device), frequencies_of(d, FEATURES, 0, device)

    def ours() -> Tensor:
        stream.reset()
        for _ in range(repeats):
            stream.update(*samples)
        return stream.compute().value

    def sums(part: Tensor) -> Tensor:
        phases = part @ frequencies
        return torch.cat([phases.cos().sum(0), phases.sin().sum(0)])

    def chunked(sums: Callable[[Tensor], Tensor]) -> Tensor:
        totals = torch.zeros(2, FEATURES, dtype=torch.float64, device=device)
        for _ in range(repeats):
            for total, sample in zip(totals, samples, strict=True):
                for part in sample.split(batch_rows(device, FEATURES // 2)):
                    total += sums(part.to(device, non_blocking=True))
        return ((totals[0] - totals[1]) / (repeats * chunk)).square().sum() / (FEATURES // 2)

    compiled = torch.compile(sums, dynamic=False)
    return {OURS: ours, "chunked": partial(chunked, sums), "compiled": partial(chunked, compiled)}


def copy_seconds(elements: int, device: torch.device) -> float:
    """The time to copy so many float32 numbers from pinned memory."""
    source = torch.empty(2**28, pin_memory=True)
    target = source.to(device)
    start = time.perf_counter()
    target.copy_(source)
    torch.cuda.synchronize(device)
    return (time.perf_counter() - start) * elements / len(source)


def streaming_hsic(n: int, d: int, e: int, device: torch.device) -> Contenders:
    (x, y), stream = paired_samples(n, d, e, device), StreamingHSIC(Gaussian(d**0.5), Gaussian(e**0.5), 512)
    left, right, size = frequencies_of(d, 512, 0, device), frequencies_of(e, 512, 1, device), batch_rows(device, 256)

    def ours() -> Tensor:
        stream.reset()
        stream.update(x, y)
        return stream.compute().value

    def chunked() -> Tensor:
        products, sums = x.new_zeros(512, 512, dtype=torch.float64), x.new_zeros(2, 512, dtype=torch.float64)
        for xs, ys in zip(x.split(size), y.split(size), strict=True):
            a, b = waves(xs, left), waves(ys, right)
            products += a.T @ b
            sums += torch.stack([a.sum(0), b.sum(0)])
        return (products / n - sums[0].outer(sums[1]) / n**2).square().sum()

    return {OURS: ours, "chunked": chunked}


def out_of_core(name: str, n: int, d: int, device: torch.device) -> Contenders:
    """Host samples in four chunks each. The peer walks dense blocks over one triangle."""
    x, y = paired_samples(n, d, d, torch.device("cpu"))
    kernel, gram, size = Gaussian(d**0.5), dense.gaussian(d**0.5), 512 if device.type == "cpu" else 8192
    spans = [slice(start, start + size) for start in range(0, n, size)]
    pairs = [(i, j) for index, i in enumerate(spans) for j in spans[index:]]

    def block(left: Tensor, right: Tensor) -> Tensor:
        return gram(left.to(device), right.to(device))

    def mmd2() -> Tensor:
        within = sum((1 + (i != j)) * block(z[i], z[j]).sum().double() for z in (x, y) for i, j in pairs)
        return (within - 2 * sum(block(x[i], y[j]).sum().double() for i in spans for j in spans)) / n**2

    def hsic() -> Tensor:
        joint, sums = 0, torch.zeros(2, n, dtype=torch.float64, device=device)
        for i, j in pairs:
            K, L = block(x[i], x[j]), block(y[i], y[j])
            joint += (1 + (i != j)) * (K * L).sum().double()
            for total, part in zip(sums, (K, L), strict=True):
                total[i] += part.sum(1)
                if i != j:
                    total[j] += part.sum(0)
        return (joint - 2 * sums[0] @ sums[1] / n + sums.sum(1).prod() / n**2) / n**2

    ours = partial(chunked_mmd2, x, y, kernel) if name == "mmd2" else partial(chunked_hsic, x, y, kernel, kernel)
    return {OURS: partial(ours, device=device, chunk_rows=n // 4), "chunked": mmd2 if name == "mmd2" else hsic}


def bounds(n: int, d: int, device: torch.device) -> Contenders:
    x, y = torch.randn(n, d, device=device), torch.randn(n, d, device=device) + 0.3
    contenders = {OURS: lambda: torch.tensor(kme.mmd2_bounds(x, y, atol=1e-6).lower)}
    return contenders | ({"our exact sum": partial(kme.mmd2, x.double(), y.double())} if n <= 50_000 else {})


def cases(device: torch.device) -> Iterator[Case]:
    yield Case("mmd2_bounds n=10^6 d=3, atol=1e-6", partial(bounds, 10**6, 3, device))
    for n, d in [(1000, 3), (30_000, 2), (20_000, 16)]:
        yield Case(f"mmd2_bounds n={n} d={d}, atol=1e-6", partial(bounds, n, d, device))

    yield Case("StreamingMMD 10^7 rows d=64", partial(streaming_mmd, 10**7, 100_000, 64, device), 2)
    for chunk, d in [(128, 64), (10_240, 3), (10_240, 768)]:
        yield Case(
            f"StreamingMMD 10 updates of {chunk} rows d={d}", partial(streaming_mmd, 20 * chunk, chunk, d, device)
        )
    for d in (64, 768) if device.type == "cuda" else ():
        build, rehearsal = [partial(streaming_mmd, rows, 10**6, d, device) for rows in (10**8, 2 * 10**6)]
        yield Case(f"StreamingMMD 10^8 rows d={d}", build, 2, rehearsal=rehearsal)
        yield Case(
            f"StreamingMMD 10^8 rows d={d}, pinned host",
            partial(build, pinned=True),
            floor_seconds=partial(copy_seconds, 10**8 * d, device),
            rehearsal=partial(rehearsal, pinned=True),
        )
    for n in (256, 100_000):
        yield Case(f"StreamingHSIC n={n} d=64 and 8", partial(streaming_hsic, n, 64, 8, device))
    for name in ("mmd2", "hsic"):
        for n in (1000, 20_000 if device.type == "cpu" else 400_000):
            yield Case(f"chunked_{name} n={n} d=64", partial(out_of_core, name, n, 64, device))

    for n, count in [(128, 64), (50_000, 512)]:
        yield Case(f"RandomFourierFeatures n={n} d=64", partial(fourier_features, n, 64, device))
        yield Case(f"NystromFeatures n={n} d=8, {count} landmarks", partial(nystrom_features, n, 8, count, device))
        yield Case(f"pivoted_cholesky n={n} d=8, rank {count}", partial(cholesky, n, 8, count, device), tolerance=0.1)
        yield Case(f"sample_frequencies count={n} d=64", partial(frequency_draws, n, 64), tolerance=0.05)
