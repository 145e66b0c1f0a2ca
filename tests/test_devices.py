import subprocess
import sys
from pathlib import Path


def test_on_a_standin_device():
    """A process cannot drop an accelerator once it has one."""
    tests = Path(__file__).with_name("on_standin.py")
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "--tb=short", tests]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
