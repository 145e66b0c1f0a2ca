# Every target but gpu-check and gpu-sweep sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
# For development and CI only; the package itself takes any torch from 2.10 on.
TORCH := torch==2.13.0

.PHONY: demo test lint bench docs gpu-check gpu-sweep

demo: .venv/with-demo
	$(BIN)/python examples/demo.py --output demo.png

test: .venv/with-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

lint: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/with-bench
	$(BIN)/python -m benchmarks $(ARGS)

docs: .venv/with-docs
	$(BIN)/sphinx-build -q -W docs site

# These two use the packages already present, and no network.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check

gpu-sweep:
	$(PYTHON) -m benchmarks.sweep

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/with-%: pyproject.toml setup.py $(wildcard csrc/*) | $(BIN)/python
	$(BIN)/pip install -q $(TORCH)
	$(BIN)/pip install -q $(TORCH) -e ".[$*]"
	touch $@
