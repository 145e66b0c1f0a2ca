"""Loading and calling KeOps: quietly, one thread and one compiling process at a time, and after torch's stream."""

import importlib
import io
import subprocess
import threading
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchkme._backends.fallback import CompilationFailed
from torchkme._backends.keops import cache

try:
    with redirect_stdout(io.StringIO()):  # it remarks on every CUDA library that it cannot find
        import keopscore

        cache.discard_truncated(keopscore.build_folder)
        import pykeops
        from pykeops.common import keops_io
        from pykeops.torch import LazyTensor
except Exception as error:  # its import also writes a cache folder, unpickles files and runs the compiler
    raise ImportError(f"KeOps could not be imported ({error})") from error

__all__ = ["LazyTensor", "check_available", "compile_row_sums", "pykeops", "run"]

_lock = threading.Lock()  # KeOps keeps the pointers of a call in an object that all threads share


def check_available(device: torch.device) -> None:
    if device.type == "cuda":
        # KeOps calls a GPU available once it finds the libraries, whether or not it could build its launcher.
        if not pykeops.config.gpu_available:
            raise RuntimeError("KeOps found no CUDA toolkit; install one and set CUDA_PATH")
        if not Path(pykeops.config.pykeops_nvrtc_name(type="target")).exists():
            raise RuntimeError(
                "KeOps could not build its launcher; it needs a C++ compiler, Python's headers, and the CUDA "
                "toolkit's headers under CUDA_PATH"
            )
        return
    if device.type != "cpu":
        raise RuntimeError("it takes CPU and CUDA tensors only")
    # KeOps ignores a failed compilation, and later reports a missing module.
    build = pykeops.config.pykeops_base
    command = f"{build.get_cxx_compiler()} {build.get_cpp_flags()} {pykeops.config.python_includes} -E -x c++ -"
    if subprocess.run(command, shell=True, input=b"#include <Python.h>", capture_output=True).returncode:
        raise RuntimeError("KeOps needs a C++ compiler with OpenMP (install g++ or set CXX) and Python's headers")


def compile_row_sums(lazy: Any, examples: Sequence[Tensor]) -> Any:
    """The sum over j of a LazyTensor of symbolic variables, ready for arguments like the examples."""
    on_gpu = examples[0].is_cuda
    reduction = lazy.sum_reduction(axis=1)
    # A symbolic reduction takes its options from here, when its first call tells it the dtype.
    reduction.kwargs.update(
        backend="GPU" if on_gpu else "CPU",
        dtype_acc="float64",
        sum_scheme="block_sum" if on_gpu else "direct_sum",  # most GPUs are slow to add every pair in float64
        use_fast_math=False,
        enable_chunks=False,  # that scheme splits the formula, and does not know of factorised parts
    )
    try:
        with cache.locked(pykeops.get_build_folder()):
            _first_run(reduction, examples)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # KeOps has no class of its own for these
        raise CompilationFailed(f"KeOps could not compile a formula: {error!r}.") from error
    return reduction


def _first_run(reduction: Any, examples: Sequence[Tensor]) -> None:
    try:
        run(reduction, examples)
    except ImportError as error:  # a module that is damaged, or that has gone
        if error.path:
            Path(error.path).unlink(missing_ok=True)
        keops_io.keops_binder["cpp"].reset()  # or KeOps would take it for compiled
        importlib.invalidate_caches()
        run(reduction, examples)


def run(reduction: Any, arguments: Sequence[Tensor]) -> Tensor:
    device = arguments[0].device
    if device.type == "cuda":  # KeOps launches on the default stream, and waits for the result itself
        torch.cuda.current_stream(device).synchronize()
    # Unless its device is the current one already, KeOps makes it so and leaves it so.
    with _lock, torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        verbosity = pykeops.verbose, keopscore.verbose
        pykeops.set_verbose(False)
        try:
            result: Tensor = reduction(*arguments)
        finally:
            pykeops.verbose, keopscore.verbose = verbosity
    return result
