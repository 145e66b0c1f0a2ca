"""KeOps' folder of compiled formulas. KeOps writes its files in place, so an interrupted job can leave them short."""

import fcntl
import pickle
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# Of a 64-bit ELF header: where the table of sections starts, the size of an entry, and their number.
_SECTION_TABLE = struct.Struct("=40xQ10xHH")


@contextmanager
def locked(folder: str) -> Iterator[None]:
    """The ranks of a job meet a new formula together, and would write the same files."""
    with Path(folder, "torchkme.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def discard_truncated(folder: str) -> None:
    """A short index would stop KeOps' import, and loading a short module can crash the process."""
    with locked(folder):
        for path in Path(folder).iterdir():
            is_short_index = path.name.endswith("_cache.pkl") and _is_short_pickle(path)
            if is_short_index or (path.suffix == ".so" and _is_short_module(path)):
                path.unlink(missing_ok=True)


def _is_short_pickle(path: Path) -> bool:
    try:
        pickle.loads(path.read_bytes())
    except (EOFError, pickle.UnpicklingError):
        return True
    return False


def _is_short_module(path: Path) -> bool:
    """The linker puts the table of sections last."""
    with path.open("rb") as file:
        header = file.read(_SECTION_TABLE.size)
    if len(header) < _SECTION_TABLE.size:
        return True
    start, entry_size, entries = _SECTION_TABLE.unpack(header)
    return header.startswith(b"\x7fELF\x02") and path.stat().st_size < start + entry_size * entries
