"""How the library behaves in a process: import, memory, threads, forks, signals and missing parts."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torchkme as kme
from benchmarks.runner import peak_and_time
from torchkme import _backends
from torchkme.kernels import Gaussian


def run_python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)


def test_import_is_quiet_and_light():
    result = run_python(
        "-c",
        textwrap.dedent("""
            import sys, torch, torchkme
            x = torch.randn(9, 2, requires_grad=True)
            torchkme.mmd2(x, x + 1).backward()
            heavy = {"triton", "pykeops", "matplotlib", "sympy", "torch._dynamo"} & set(sys.modules)
            assert not heavy, heavy
            assert not torch.cuda.is_initialized()
        """),
    )
    assert result.stdout + result.stderr == ""


def test_the_report_names_each_backend():
    report = run_python("-m", "torchkme").stdout
    assert "backend cpu: available" in report
    assert all(f"backend {name}: " in report for name in ("triton", "keops", "torch"))


def test_without_the_core_auto_warns_once_and_cpu_raises(monkeypatch, request):
    x, y = torch.randn(2, 20, 2)
    expected = kme.mmd2(x, y)
    monkeypatch.setitem(sys.modules, "torchkme._backends._simd", None)
    for module in ("cpu", "cpu_programs"):
        monkeypatch.delitem(sys.modules, f"torchkme._backends.{module}")
    _backends.get_backend.cache_clear()
    request.addfinalizer(_backends.get_backend.cache_clear)
    with pytest.warns(RuntimeWarning, match="not built") as warnings:
        torch.testing.assert_close(kme.mmd2(x, y), expected)
        kme.hsic(x, y)
    assert len(warnings) == 1
    with kme.use_backend("cpu"), pytest.raises(RuntimeError, match="not built"):
        kme.mmd2(x, y)


def test_backward_uses_the_backend_of_its_forward(monkeypatch):
    x = torch.randn(20, 2, requires_grad=True)
    with kme.use_backend("torch"):
        total = (Gaussian(1.0)(x) @ x).sum()
    monkeypatch.setattr(_backends.get_backend("cpu", x.device), "core", None)
    assert torch.autograd.grad(total, x)[0].isfinite().all()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("loss", [kme.mmd2, kme.hsic])
def test_memory_is_linear(loss):
    x, y = torch.randn(20_000, 16, requires_grad=True), torch.randn(20_000, 16)
    peak, _ = peak_and_time(lambda: loss(x, y).backward(), x.device)
    assert peak < 60e6  # one Gram matrix would take 1,600 MB


def test_more_than_two_to_the_31_pairs():
    x = (torch.arange(70_000) % 2).float()
    assert Gaussian(1.0)(x).mean().item() == pytest.approx((1 + 0.60653066) / 2, rel=1e-6)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_any_thread_count_gives_reproducible_bits(threads, request):
    x, y = torch.randn(1500, 20, requires_grad=True), torch.randn(900, 20)
    expected = torch.autograd.grad(kme.mmd2(x, y), x)[0]
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    torch.set_num_threads(threads)
    results = [torch.autograd.grad(kme.mmd2(x, y), x)[0] for _ in range(5)]
    assert all(torch.equal(result, results[0]) for result in results)
    assert (results[0] - expected).norm() < 1e-4 * expected.norm()


def test_concurrent_callers():
    samples = torch.randn(8, 600, 5)
    with ThreadPoolExecutor(4) as pool:
        values = list(pool.map(lambda x: kme.mmd2(x, x + 1), samples))
    torch.testing.assert_close(values, [kme.mmd2(x, x + 1) for x in samples])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_workers():
    x = torch.randn(2000, 3)
    expected = kme.mmd2(x, x + 1)
    loader = torch.utils.data.DataLoader(
        [x], num_workers=1, multiprocessing_context="fork", collate_fn=lambda b: kme.mmd2(b[0], b[0] + 1), timeout=60
    )
    torch.testing.assert_close(next(iter(loader)), expected)


def test_ctrl_c_stops_a_long_reduction(request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores the signal
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    hours_of_work = Gaussian(1.0)(torch.randn(5 * 10**6, 5))
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        hours_of_work.sum()
    assert Gaussian(1.0)([0.0]).sum() == 1
