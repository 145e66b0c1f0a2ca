"""``python -m torchkme``: versions, and which backends can run here."""

import platform
from importlib.metadata import distributions

import torch

import torchkme
from torchkme._backends import get_backend


def main() -> None:
    print(f"torchkme {torchkme.__version__} on Python {platform.python_version()}, {platform.platform()}")
    for name in ("torch", "numpy", "triton", "pykeops"):
        print(f"{name} {next((found.version for found in distributions(name=name)), 'is not installed')}")
    cpu = torch.device("cpu")
    device = torch.device("cuda") if torch.cuda.is_available() else cpu
    print(f"threads: {torch.get_num_threads()}")
    print(f"GPU: {'none' if device == cpu else torch.cuda.get_device_name()}")
    for name, where in (("cpu", cpu), ("triton", device), ("keops", device), ("torch", device)):
        try:
            status = get_backend(name, where).describe()
        except RuntimeError as error:
            status = str(error)
        print(f"backend {name}: {status}")


if __name__ == "__main__":
    main()
