"""Compiles, without a GPU, the Triton kernels that a call would launch. ``TRITON_INTERPRET`` must not be set."""

import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction

import torchkme as kme
from torchkme._backends import get_backend
from torchkme._backends import triton as backend
from torchkme._backends.triton import shapes

_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([A-Z]\w*)[\w.]*([^;]*);", re.MULTILINE)


class _Instruction(NamedTuple):
    opcode: str
    target: int = -1  # of a branch
    falls_through: bool = True


@dataclass
class Kernel:
    compiled: Any

    @property
    def shared_bytes(self) -> int:
        return self.compiled.metadata.shared

    @property
    def role(self) -> str:
        """``tensor``, ``repair``, ``exact`` or ``packing``."""
        regime = self.compiled.name.split("_")[0]
        return {"resident": "tensor", "streamed": "tensor", "": "packing"}.get(regime, regime)

    @property
    def shape(self) -> shapes.Shape | None:
        """Of a sweep, whose docstring states it."""
        stated = re.search(r"(Shape\(.*\))", self.compiled.src.fn.src)
        return stated and shapes.Shape(*map(int, re.findall(r"\d+", stated[1])))

    @cached_property
    def listing(self) -> str:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.compiled.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", file.name]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    @property
    def registers(self) -> int:
        return int(re.findall(r"REG:(\d+)", self.listing)[0])

    @cached_property
    def _code(self) -> list[_Instruction]:
        found = _INSTRUCTION.findall(self.listing)
        position = {int(address, 16): index for index, (address, *_) in enumerate(found)}
        return [
            _Instruction(
                opcode, position[int(re.findall("0x[0-9a-f]+", operands)[-1], 16)], bool(predicate) or "," in operands
            )
            if opcode == "BRA"
            else _Instruction(opcode)
            for _, predicate, opcode, operands in found
        ]

    @cached_property
    def loops(self) -> list[range]:
        """The positions of each loop's instructions, longest loop first."""
        # Rare paths lie after the exit, and their jumps back are no loops.
        exit_at = max(index for index, instruction in enumerate(self._code) if instruction.opcode == "EXIT")
        jumps = [(instruction.target, index) for index, instruction in enumerate(self._code[: exit_at + 2])]
        return sorted([range(start, end + 1) for start, end in jumps if 0 <= start < end], key=len, reverse=True)

    @property
    def hot_loops(self) -> list[range]:
        """The innermost loops that nearly all tiles go through."""
        inner = [loop for loop in self.loops if not any(other != loop and other[-1] in loop for other in self.loops)]
        if self.role != "tensor":
            return [loop for loop in inner if loop.start in self.loops[0]]
        products = [loop for loop in inner if any(opcode.endswith("MMA") for opcode in self.opcodes(loop))]
        products.sort(key=lambda loop: loop.start)
        return products if self.shape.features else products[:1]  # the second takes the few masked tiles

    def opcodes(self, loop: range) -> Counter[str]:
        """All that the loop holds."""
        return Counter(self._code[index].opcode for index in loop)

    def shortest_round(self, loop: range) -> Counter[str]:
        """The opcodes on the shortest way round a loop: through the unmasked branch, as nearly all tiles go."""
        ways: dict[int, tuple[str, ...]] = {loop.start: ()}
        for index in loop[:-1]:
            if index in ways:
                opcode, target, falls_through = self._code[index]
                way = (*ways[index], opcode)
                for successor in [index + 1] * falls_through + [target] * (target > index):
                    ways[successor] = min(ways.get(successor, way), way, key=len)
        return Counter([*ways[loop[-1]], "BRA"])


def kernels_of(call: Callable[[], object], capability: int, **changes: Any) -> list[Kernel]:
    """Runs ``call`` as if its tensors were large and on this GPU. Kernels are compiled and not launched."""
    hardware = replace(shapes.hardware(divmod(capability, 10), 132), **{"least_tensor_work": 0, **changes})
    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps its kernels by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    found, run = {}, JITFunction.run

    def compile_only(function: Any, *arguments: Any, warmup: bool, **options: Any) -> None:
        compiled = run(function, *arguments, warmup=True, **options)
        found[compiled.hash] = Kernel(compiled)

    get_backend.cache_clear()
    with (
        patch.object(triton.runtime.driver, "_active", driver),
        patch.object(JITFunction, "run", compile_only),
        patch.object(backend, "load", lambda device: backend.TritonBackend(hardware, "offline")),
        kme.use_backend("triton"),
    ):
        call()
    get_backend.cache_clear()
    return list(found.values())
