"""The saved format.

Beside its tensors, the outermost module of the library saves ``_format``, the number 2, and ``_manifest``, JSON as
bytes. That holds the ``settings`` of each module, such as a kernel's kind, and the ``shapes`` of all tensors. Tensors
that were fitted together also have ``checksums``. Format 1 has the tensors alone.
"""

import json
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

FORMAT = 2
FORMAT_KEY, MANIFEST_KEY = "_format", "_manifest"
# Manifests are padded to one size, so that tools which load in place read the saved one, and it can be checked.
_PAGE_BYTES = 4096
_CHECKED_ENTRIES = 4096  # spread over a tensor: enough to tell it from another, at no cost in its size


class DamagedState(ValueError):
    """Why a state cannot be loaded. ``load_state_dict`` reports it as a ``RuntimeError``."""


class Saved(NamedTuple):
    """A state as the module at ``path`` sees it. Migrations may replace its tensors."""

    tensors: dict[str, Any]
    manifest: dict[str, Any] | None  # None in format 1
    path: str = ""

    def get(self, name: str) -> Tensor | None:
        tensor: Tensor | None = self.tensors.get(self.path + name)
        return tensor

    def replace(self, name: str, tensor: Tensor) -> None:
        self.tensors[self.path + name] = tensor

    def of(self, child: str) -> "Saved":
        return self._replace(path=f"{self.path}{child}.")

    def has_tensors(self) -> bool:
        return any(key.startswith(self.path) for key in self.tensors)

    @property
    def settings(self) -> dict[str, Any]:
        """Empty in format 1."""
        return {} if self.manifest is None else self.manifest["settings"].get(self.path, {})


def write_manifest(settings: Mapping[str, Any], tensors: Mapping[str, Tensor], fitted: Iterable[str]) -> Tensor:
    manifest = {
        "settings": settings,
        "shapes": {key: list(tensor.shape) for key, tensor in tensors.items()},
        "checksums": {key: _checksum(tensors[key]) for key in fitted},
    }
    text = json.dumps(manifest).encode()
    return torch.frombuffer(bytearray(text + b" " * (-len(text) % _PAGE_BYTES)), dtype=torch.uint8).clone()


def read(entries: Mapping[str, Any]) -> Saved:
    """The state, once its tensors are those that its manifest lists."""
    tensors = {key: value for key, value in entries.items() if key not in (FORMAT_KEY, MANIFEST_KEY)}
    if len(tensors) == len(entries):
        return Saved(tensors, None)
    check_keys(entries, {FORMAT_KEY, MANIFEST_KEY, *tensors})
    if entries[FORMAT_KEY].tolist() != FORMAT:
        raise DamagedState(
            f"it has format {entries[FORMAT_KEY].tolist()}, and this release reads 1 and {FORMAT}. Upgrade torchkme."
        )
    try:
        check_shape(MANIFEST_KEY, entries[MANIFEST_KEY], [entries[MANIFEST_KEY].numel() // _PAGE_BYTES * _PAGE_BYTES])
        manifest = json.loads(bytes(entries[MANIFEST_KEY].to(torch.uint8).tolist()))
        shapes, checksums, _ = manifest["shapes"], manifest["checksums"], manifest["settings"]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise DamagedState(
            f"its {MANIFEST_KEY} is unreadable. Save it again, and leave that entry as it is."
        ) from error
    check_keys(
        [key for key in tensors if key in shapes],
        shapes,
        " A tool that loads in place, as torch.distributed.checkpoint does, reads only what the module has already: "
        "fit or update the module on data of the same shape first, or convert the checkpoint with dcp_to_torch_save.",
    )
    for key, shape in shapes.items():
        check_shape(key, tensors[key], shape)
    if changed := [key for key, checksum in checksums.items() if _checksum(tensors[key]) != checksum]:
        raise DamagedState(f"{_listed(changed)} changed after saving. A fit cannot be edited, averaged or rounded.")
    return Saved(tensors, manifest)


def check_keys(found: Iterable[str], expected: Iterable[str], remedy: str = "") -> None:
    found, expected = set(found), set(expected)
    if expected - found:
        raise DamagedState(f"Missing key(s) {_listed(expected - found)}.{remedy}")
    if found - expected:
        raise DamagedState(
            f"Unexpected key(s) {_listed(found - expected)}. Build the module as the saved one was built."
        )


def check_shape(key: str, tensor: Any, shape: Iterable[int]) -> None:
    if not isinstance(tensor, Tensor) or list(tensor.shape) != list(shape):
        got = f"shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else type(tensor).__name__
        raise DamagedState(f"{key} must be a tensor of shape {tuple(shape)}, got {got}.")


def check_shapes(parts: Mapping[str, tuple[Tensor, str]], **sizes: Any) -> None:
    """Each tensor against its axes, such as ``"n d"``. A name has one size throughout, and ``*e`` is any last axes."""
    for key, (tensor, axes) in parts.items():
        expected: list[int] = []
        for axis in axes.split():
            rest = tensor.shape[len(expected) :]
            if axis.startswith("*"):
                expected += sizes.setdefault(axis, rest)
            else:
                expected.append(int(axis) if axis.isdigit() else sizes.setdefault(axis, max([1, *rest[:1]])))
        check_shape(key, tensor, expected)


def _checksum(tensor: Tensor) -> int | None:
    if tensor.is_meta:
        return None
    entries = tensor.detach().reshape(-1)[:: tensor.numel() // _CHECKED_ENTRIES + 1]
    dtype = torch.float32 if entries.is_floating_point() else torch.int64
    return zlib.crc32(entries.to("cpu", dtype, copy=True).numpy().tobytes())


def _listed(keys: Iterable[str]) -> str:
    return ", ".join(sorted(keys))
