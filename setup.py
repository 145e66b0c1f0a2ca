"""Builds the C++ core. It does not link against torch, so one binary serves every torch version."""

from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

ParallelCompile().install()

setup(
    ext_modules=[
        Pybind11Extension(
            "torchkme._backends._simd",
            sorted(glob("csrc/*.cpp")),
            depends=sorted(glob("csrc/*.h")),
            cxx_std=17,
            extra_compile_args=[
                "-O3",
                "-ffp-contract=fast",
                "-fno-math-errno",
                "-fno-wrapv",
                "-Wno-maybe-uninitialized",
            ],
            optional=True,  # without a compiler, the tiled backend takes over
        )
    ]
)
