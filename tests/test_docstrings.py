"""The docstrings' examples run, for a reader who has imported torch, NumPy and the package's public names."""

import doctest
import pkgutil
from importlib import import_module

import numpy as np
import pytest
import torch

import torchkme as kme

PACKAGES = [kme, kme.kernels, kme.nn, kme.stream, kme.features, kme.solvers, import_module("torchkme.sklearn")]
NAMES = {"torch": torch, "np": np, "kme": kme, "fused": kme.gram.fused}
NAMES |= {name: getattr(package, name) for package in PACKAGES for name in package.__all__}

# Triton and KeOps are optional, and have no examples.
MODULES = [found.name for found in pkgutil.walk_packages(kme.__path__, "torchkme.") if "._backends" not in found.name]
EXAMPLES = [test for name in MODULES for test in doctest.DocTestFinder().find(import_module(name)) if test.examples]


@pytest.mark.parametrize("test", EXAMPLES, ids=lambda test: test.name)
def test_example(test, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    test.globs, report = dict(NAMES), []
    failed, _ = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test, out=report.append)
    assert not failed, "".join(report)
