"""Imports point down only, and never into the private modules of another package."""

import ast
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


def test_no_package_imports_the_private_modules_of_another():
    """The root's own private modules, such as `_inputs`, belong to every package in it."""
    trespasses = []
    for path in ROOT.rglob("*.py"):
        home = ("torchkme", *path.relative_to(ROOT).parts[:-1])
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("torchkme"):
                for parts in [(*node.module.split("."), alias.name) for alias in node.names]:
                    owners = [
                        parts[:depth] for depth, part in enumerate(parts) if part.startswith("_") and part[1] != "_"
                    ]
                    trespasses += [(path.name, ".".join(parts)) for owner in owners if home[: len(owner)] != owner]
    assert not trespasses
