"""Imports point down only."""

import re
from pathlib import Path

import torchkme

ROOT = Path(torchkme.__file__).parent
BOTTOM_UP = [
    *("_autograd", "_columns", "_text", "_conversion", "_inputs", "_numerics", "_progress", "_state"),
    *("_backends", "solvers", "gram", "kernels", "features"),
    *("_out_of_core", "statistics", "embedding", "significance", "stream", "nn"),
    *("plot", "sklearn", "__init__", "__main__"),
]


def test_imports_point_down():
    upward = [
        (str(path), imported)
        for path in ROOT.rglob("*.py")
        for imported in re.findall(r"^\s*from torchkme(?:\.| import )(\w+)", path.read_text(), re.MULTILINE)
        if BOTTOM_UP.index(imported) > BOTTOM_UP.index(path.relative_to(ROOT).parts[0].removesuffix(".py"))
    ]
    assert not upward
