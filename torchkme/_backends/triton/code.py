"""Writing the source of a kernel, and handing it to Triton."""

import hashlib
import linecache
import os
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

_INDENT = "    "
_MODULE = '''import triton
import triton.language as tl

from torchkme._backends.triton import helpers

UNSPECIALISED = {unspecialised}


@triton.jit(do_not_specialize=UNSPECIALISED, do_not_specialize_on_alignment=UNSPECIALISED)
def {name}(
{parameters}
):
    """{description}
    """
{body}
'''


class Parameter(NamedTuple):
    name: str
    is_int64: bool = False
    is_specialised: bool = True  # whether Triton may compile anew for its value or alignment


class Code:
    """Lines of a function's body, in which a repeated expression is computed once.

    The parts of one function share the set of names that are ``taken``.
    """

    def __init__(self, taken: set[str]) -> None:
        self.lines: list[str] = []
        self._taken = taken
        self._declared: set[str] = set()  # in the innermost open block
        self._expired: set[str] = set()  # with their blocks, and free for this part to use again
        self._known: dict[str, str] = {}
        self._indent = _INDENT

    def add(self, *lines: str) -> None:
        self.lines += [self._indent + line for line in lines]

    def variable(self, name: str, expression: str) -> str:
        """A new variable, which later lines may assign to. It gets a number if the name is in use."""
        candidates = (name if number == 1 else f"{name}_{number}" for number in count(1))
        free = next(candidate for candidate in candidates if candidate in self._expired or candidate not in self._taken)
        self._taken.add(free)
        self._declared.add(free)
        self._expired.discard(free)
        self.add(f"{free} = {expression}")
        return free

    def let(self, name: str, expression: str) -> str:
        """A variable for an expression whose value stays the same in the rest of this block, or its earlier one."""
        if expression.isidentifier():
            return expression
        if expression not in self._known:
            self._known[expression] = self.variable(name, expression)
        return self._known[expression]

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.add(f"{header}:")
        outside = self._indent, self._known, self._declared
        self._indent, self._known, self._declared = self._indent + _INDENT, dict(self._known), set()
        yield
        self._expired |= self._declared
        self._indent, self._known, self._declared = outside


def jit(name: str, parameters: Sequence[Parameter], description: Sequence[str], parts: Sequence[Code]) -> Any:
    """The Triton kernel with this signature, docstring and body."""
    declared = [f"{each.name}: tl.int64," if each.is_int64 else f"{each.name}," for each in parameters]
    source = _MODULE.format(
        name=name,
        parameters=_indented(declared),
        unspecialised=[each.name for each in parameters if not each.is_specialised],
        description=_indented(description).lstrip(),
        body="\n\n".join("\n".join(part.lines) for part in parts if part.lines),
    )
    return _defined(name, source, os.environ.get("TORCHKME_DUMP_KERNELS"))


def _indented(lines: Sequence[str]) -> str:
    return textwrap.indent("\n".join(lines), _INDENT)


@cache
def _defined(name: str, source: str, dump_folder: str | None) -> Any:
    """Runs the module. Where it is also dumped, tracebacks, debuggers and profilers point at the file."""
    stem = f"{name}_{hashlib.sha256(source.encode()).hexdigest()[:12]}"
    path = f"<torchkme {stem}>"
    if dump_folder:
        file = Path(dump_folder, f"{stem}.py").absolute()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(source)
        path = str(file)
    # Triton reads a function's source through inspect, which looks here.
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    module: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, path, "exec"), module)
    return module[name]
