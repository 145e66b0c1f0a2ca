from dataclasses import replace
from importlib.util import find_spec

import pytest

import torchkme as kme

collect_ignore_glob = [] if find_spec("triton") else ["*.py"]


@pytest.fixture
def configure(device, monkeypatch):
    """Runs the test on `triton` with the real launch table. Call it to change fields of the hardware."""
    from tests.triton import setups
    from torchkme._backends.triton import shapes

    native = setups.backend_on(device).hardware

    def change(capability=None, **fields):
        hardware = native if capability is None else shapes.hardware(capability, 1)
        setups.use(monkeypatch, device, replace(hardware, **{"least_tensor_work": 0, "programs": 1, **fields}))

    change()
    with kme.use_backend("triton"), device:
        yield change


@pytest.fixture
def launches(monkeypatch):
    """The kind, the number of programs and the arguments of each sweep that is launched."""
    from torchkme._backends.triton import launch

    seen, run = [], launch._launch

    def record(kernel, shape, programs, arguments):
        names = kernel.arg_names
        kind = "tensor" if "pack0_x" in names else "repair" if "lists" in names else "exact"
        seen.append((kind, programs, dict(zip(names, arguments, strict=True))))
        run(kernel, shape, programs, arguments)

    monkeypatch.setattr(launch, "_launch", record)
    return seen
