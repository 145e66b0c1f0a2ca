import tracemalloc

import numpy as np
import pytest
import torch
import torch.distributed as dist

import torchkme as kme
from tests import oracle
from tests.cases import DATA, KERNELS, assert_value
from torchkme.kernels import Deep, Delta, Gaussian
from torchkme.stream import StreamingMMD, chunked_hsic, chunked_mmd2


def on_disk(path, values):
    np.save(path, values.numpy())
    return np.load(path, mmap_mode="r")


@pytest.mark.parametrize("name", ["gaussian", "laplace_scales", "energy", "linear", "sum", "product"])
@pytest.mark.parametrize("unbiased", [False, True])
def test_chunks_add_up_to_the_whole(name, unbiased, device):
    kernel, twin = KERNELS[name][0](1.0), lambda a, b: KERNELS[name][1](a, b, 1.0)
    x = DATA["plain"](101, 3)
    y, options = x.sin() + DATA["plain"](101, 3), {"unbiased": unbiased, "chunk_rows": 25, "device": device}
    assert_value(chunked_mmd2(x, y[:60], kernel, **options).cpu(), oracle.mmd2(twin, x, y[:60], unbiased), 1)
    expected = oracle.hsic(twin(x, x), twin(y, y), unbiased)
    assert_value(chunked_hsic(x, y, kernel, kernel, **options).cpu(), expected, 1)


@pytest.mark.parametrize("name", ["gaussian", "linear", "sum"])
def test_tiny_hsic_keeps_three_digits(name):
    make, twin = KERNELS[name]
    x, y = torch.randn(800, 2) + 1000, torch.randn(800, 1) + 1000
    expected = oracle.hsic(twin(x - 1000, x - 1000, 10.0), twin(y - 1000, y - 1000, 10.0))
    torch.testing.assert_close(chunked_hsic(x, y, make(10.0), make(10.0), chunk_rows=300), expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("rule", ["median", "median_per_feature"])
@pytest.mark.parametrize("rare", [False, True])
def test_memmaps_get_the_median_of_the_whole(rule, rare, tmp_path):
    x, y = torch.randn(3000, 2).double(), torch.randn(3000, 2).double() + 1
    if rare:
        x, y = 0 * x, 0 * y
        x[77] = y[77] = y[1234] = y[1235] = 0.001
    files, kernel = (on_disk(tmp_path / "x.npy", x), on_disk(tmp_path / "y.npy", y)), Gaussian(rule)
    torch.testing.assert_close(chunked_mmd2(*files, kernel), kme.mmd2(x, y, kernel), rtol=1e-8, atol=0)
    expected = kme.hsic(x, y, kernel, kernel)
    torch.testing.assert_close(chunked_hsic(*files, kernel, kernel), expected, rtol=1e-8, atol=0)


def test_memmaps_are_never_read_whole(tmp_path, monkeypatch):
    file = on_disk(tmp_path / "x.npy", torch.randn(4000, 256))
    monkeypatch.setattr(kme._out_of_core.rows, "_CPU_CHUNK_ELEMENTS", 2**17)
    tracemalloc.start()
    chunked_mmd2(file, file[:500])
    StreamingMMD(Gaussian(16.0), 64).update(file)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 0.75 * file.nbytes


def test_batch_normalisation_does_not_see_the_chunks():
    kernel, x, y = Deep(torch.nn.BatchNorm1d(2)), torch.randn(50, 2), torch.randn(50, 2) + 1
    actual = chunked_mmd2(x, y, kernel, chunk_rows=20)
    torch.testing.assert_close(actual.float(), kme.mmd2(x, y, kernel.eval()))


def test_progress_reaches_the_end(capsys):
    chunked_mmd2(torch.randn(50), torch.randn(30), chunk_rows=16, progress=True)
    assert "100%" in capsys.readouterr().err


def test_bad_input():
    assert chunked_mmd2([0.0, float("inf")], [1.0], Gaussian(1.0)).isnan()
    with pytest.raises(ValueError, match="at least 4"):
        chunked_hsic(np.ones(3), np.ones(3), unbiased=True)
    with pytest.raises(ValueError, match="chunk_rows"):
        chunked_mmd2([0.0], [1.0], chunk_rows=0)


def _rank(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    x, y, labels = torch.randn(90, 2), torch.randn(70, 2) + 1, torch.randint(3, (90,))
    for function, arguments in ((chunked_mmd2, (x, y)), (chunked_hsic, (x, labels, None, Delta()))):
        for chunk_rows in (20, 100):
            shared = function(*arguments, chunk_rows=chunk_rows, distributed=True)
            torch.testing.assert_close(shared, function(*arguments, chunk_rows=chunk_rows), rtol=1e-6, atol=0)

    whole, model = StreamingMMD(Gaussian(1.0), 64), torch.nn.Linear(2, 1)
    whole.update(x, y)
    stream = model.stream = StreamingMMD(Gaussian(1.0), 64)
    stream.update(x[rank::2], y if rank else None)
    torch.nn.parallel.DistributedDataParallel(model)(x)  # broadcasts rank 0's buffers
    for _ in range(2):
        torch.testing.assert_close(stream.across_ranks().compute(), whole.compute(), rtol=1e-5, atol=0)
    assert (whole if rank else StreamingMMD(Gaussian(1.0), 64)).across_ranks().compute() == whole.compute()
    with pytest.raises(ValueError, match="different features"):
        StreamingMMD(Gaussian(1.0), 64, seed=rank).across_ranks()
    dist.destroy_process_group()


def test_two_ranks_share_the_work(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(_rank, (tmp_path / "store",), nprocs=2)
