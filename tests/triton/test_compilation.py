import os
import subprocess
import sys
from pathlib import Path


def test_compiled_kernels():
    """One process cannot both interpret and compile."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["TRITON_DISABLE_LINE_INFO"] = "1"  # compiles faster
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--noconftest",
        "--tb=short",
        Path(__file__).with_name("compiled.py"),
    ]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
