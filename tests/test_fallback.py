"""With a broken fast path, "auto" warns once and gives the right numbers, and the backend's own name raises."""

import pickle
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import torchkme as kme
from tests import oracle
from tests.cases import assert_same_gradients, assert_value, leaves
from torchkme import _backends
from torchkme._backends.keops import cache, runtime
from torchkme.kernels import Formula, Gaussian

triton = pytest.importorskip("triton")

FAULTS = [
    subprocess.CalledProcessError(1, ["gcc", "driver.c"]),
    AssertionError("libcuda.so cannot found!"),
    PermissionError("/read-only/.triton"),
    RuntimeError("PassManager::run failed"),
]


@pytest.fixture(autouse=True)
def _choose_as_on_a_gpu(monkeypatch):
    monkeypatch.setitem(_backends._AUTOMATIC, "auto", {"cpu": "triton", "cuda": "triton"})
    monkeypatch.setitem(_backends._AUTOMATIC, "auto-formula", {"cpu": "keops", "cuda": "keops"})
    _backends.get_backend.cache_clear()
    yield
    _backends.get_backend.cache_clear()


def failing(fault, attempts=None):
    def fail(*arguments, **options):
        if attempts is not None:
            attempts.append(arguments)
        raise fault

    return fail


def check_steps(kernel, device, sizes=(11, 12)):
    for n in sizes:
        (x, y), twins = leaves(*torch.randn(2, n, 2, device=device))
        actual, expected = kernel(x, y).sum(), oracle.gaussian(*twins).sum()
        assert_value(actual, expected, n * n)
        assert_same_gradients(actual, expected, [x, y], twins, torch.float32)


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: type(fault).__name__)
def test_a_triton_kernel_that_fails(monkeypatch, device, fault):
    attempts = []
    monkeypatch.setattr(triton.KernelInterface, "__getitem__", failing(fault, attempts))
    with pytest.warns(RuntimeWarning, match=type(fault).__name__) as caught:
        check_steps(Gaussian(1.0), device)
        assert len(attempts) == 1
        x = torch.randn(9, 2, device=device)
        assert_value(Gaussian(1.0)(x).to_dense(), oracle.gaussian(x, x), 1.0)
    assert len(caught) == 1
    with kme.use_backend("triton"), pytest.raises(RuntimeError, match=type(fault).__name__):
        check_steps(Gaussian(1.0), device)


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: type(fault).__name__)
def test_a_triton_that_cannot_start(monkeypatch, fault):
    gpu = torch.device("cuda", 0)
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(major=9, minor=0))
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(triton.runtime.driver, "_active", SimpleNamespace(get_current_target=failing(fault)))
    with pytest.warns(RuntimeWarning, match=f"Python's headers.*{type(fault).__name__}"):
        assert type(_backends.get_backend("auto", gpu)) is _backends.TiledBackend
    with pytest.raises(RuntimeError, match=type(fault).__name__):
        _backends.get_backend("triton", gpu)


def test_a_formula_that_keops_fails_on(monkeypatch, device):
    kernel = Formula(lambda x, y: (-(x - y).square().sum(-1) / 8).exp().square().square())
    monkeypatch.setattr(runtime, "check_available", lambda device: None)
    monkeypatch.setattr(runtime, "run", failing(ValueError("[KeOps] Error when compiling formula")))
    with pytest.warns(RuntimeWarning, match="Error when compiling") as caught:
        check_steps(kernel, device)
    assert len(caught) == 1
    with kme.use_backend("keops"), pytest.raises(RuntimeError, match="Error when compiling"):
        check_steps(kernel, device)


def test_keops_without_the_toolkits_headers(monkeypatch, tmp_path):
    """It then finds the libraries, and fails in silence to build its launcher."""
    monkeypatch.setattr(runtime.pykeops.config, "gpu_available", True)
    monkeypatch.setattr(runtime.pykeops.config, "pykeops_nvrtc_name", lambda type: tmp_path / "launcher.so")
    with pytest.warns(RuntimeWarning, match="CUDA_PATH"):
        assert type(_backends.get_backend("auto-formula", torch.device("cuda", 0))) is _backends.TiledBackend


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF files")
def test_only_truncated_files_leave_keops_cache(tmp_path):
    module = Path(pytest.importorskip("torchkme._backends._simd").__file__)
    whole = {".so": module.read_bytes(), "_cache.pkl": pickle.dumps({"formula": "Sum(x.y)"})}
    for suffix, content in whole.items():
        for length in (0, 20, len(content) // 2, len(content) - 1):
            (tmp_path / f"short{length}{suffix}").write_bytes(content[:length])
        (tmp_path / f"whole{suffix}").write_bytes(content)
    cache.discard_truncated(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"whole.so", "whole_cache.pkl", "torchkme.lock"}
