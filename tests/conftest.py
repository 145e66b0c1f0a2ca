import pytest
import torch

import torchkme as kme
from torchkme import _backends
from torchkme._backends import cpu

NATIVE = cpu.load(torch.device("cpu")).instruction_set
OLDER_INSTRUCTION_SETS = cpu.INSTRUCTION_SETS[: cpu.INSTRUCTION_SETS.index(NATIVE)]
BACKENDS = ["cpu", *[f"cpu-{name}" for name in OLDER_INSTRUCTION_SETS], "torch"]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def device():
    """CUDA where there is one. `make gpu-check` runs every test that asks for this."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    """Runs the test on each backend, and on each instruction set that this processor has."""
    name, _, instruction_set = request.param.partition("-")
    if instruction_set:
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: instruction_set)
        _backends.get_backend.cache_clear()
        request.addfinalizer(_backends.get_backend.cache_clear)
    with kme.use_backend(name):
        yield name
