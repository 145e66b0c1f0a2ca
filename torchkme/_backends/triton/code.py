"""Writing the source of a kernel, and handing it to Triton."""

import hashlib
import linecache
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import count
from typing import Any

import triton
import triton.language as tl

OPTIONS = {"enable_fp_fusion": True}  # for every launch; Triton 3.10 drops it from its defaults


class Code:
    """Lines of a function's body, in which a repeated expression is computed once."""

    def __init__(self, prefix: str) -> None:
        self.lines: list[str] = []
        self._names = (f"{prefix}{number}" for number in count())
        self._known: dict[str, str] = {}
        self._indent = "    "

    def add(self, *lines: str) -> None:
        self.lines += [self._indent + line for line in lines]

    def variable(self, expression: str) -> str:
        """A new name, which later lines may assign to."""
        name = next(self._names)
        self.add(f"{name} = {expression}")
        return name

    def let(self, expression: str) -> str:
        """A name for an expression whose value stays the same in the rest of this block."""
        if expression.isidentifier():
            return expression
        if expression not in self._known:
            self._known[expression] = self.variable(expression)
        return self._known[expression]

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.add(f"{header}:")
        outside = self._indent, self._known
        self._indent, self._known = self._indent + "    ", dict(self._known)
        yield
        self._indent, self._known = outside


@cache
def jit(source: str, unspecialised: tuple[str, ...]) -> Any:
    """The kernel ``sweep`` that the source defines. No value or alignment of the named arguments recompiles it."""
    path = f"<torchkme {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    # Triton reads a function's source through inspect, which looks here.
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    scope: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(source, path, "exec"), scope)
    return triton.jit(scope["sweep"], do_not_specialize=unspecialised, do_not_specialize_on_alignment=unspecialised)
