"""The manual is executable: each page's Python blocks run in order, and so does each example."""

import gzip
import re
import runpy
import struct
import sys
from pathlib import Path

import matplotlib
import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(page.read_text())]

matplotlib.use("Agg")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"
    script.write_text("\n".join(BLOCK.findall(page.read_text())))
    assert runpy.run_path(str(script), run_name="__main__")


def write_images(folder, rows=64):
    """Random bytes in the four files of Fashion-MNIST, and in their format."""
    for part in ("train", "t10k"):
        for kind, shape, top in [("images", (rows, 28, 28), 256), ("labels", (rows,), 10)]:
            header = struct.pack(f">{1 + len(shape)}I", 0x800 + len(shape), *shape)
            values = np.random.default_rng(len(part)).integers(top, size=shape, dtype=np.uint8)
            (folder / f"{part}-{kind}-idx{len(shape)}-ubyte.gz").write_bytes(gzip.compress(header + values.tobytes()))
    return str(folder)


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda example: example.name)
def test_examples_run(example, tmp_path, monkeypatch):
    picture = tmp_path / "picture.png"
    data = [write_images(tmp_path)] if example.stem == "image_generator" else []
    monkeypatch.setattr(sys, "argv", [str(example), *data, "--quick", "--output", str(picture)])
    runpy.run_path(str(example), run_name="__main__")
    assert picture.stat().st_size > 5_000
