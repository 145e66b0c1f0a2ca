# Every target but gpu-check and gpu-sweep sets up what it needs in a virtual environment.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# For development and CI only; the package itself takes any torch from 2.10 on.
TORCH := 2.13.0
# For test-torch.
VERSION := 2.10.0
FOLDER := .venv-torch-$(VERSION)

CPP := $(wildcard csrc/*.h csrc/*.cpp)

.PHONY: demo test test-torch lint format hooks bench docs wheel gpu-check gpu-sweep

demo: $(VENV)/with-demo
	$(BIN)/python examples/demo.py --output demo.png

test: $(VENV)/with-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal $(ARGS)

# An older torch brings Triton 3.6, whose interpreter fails on NumPy 2.4.
test-torch:
	$(MAKE) test TORCH=$(VERSION) VENV=$(FOLDER) PINS="'numpy<2.4'"

lint: $(VENV)/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/mypy

format: $(VENV)/with-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)

hooks: $(VENV)/with-dev
	$(BIN)/pre-commit install

bench: $(VENV)/with-bench
	$(BIN)/python -m benchmarks $(ARGS)

docs: $(VENV)/with-dev
	$(BIN)/sphinx-build -q -W docs site

# The wheel is built from the source archive, which checks that too. auditwheel refuses one without the C++ core.
wheel: .venv-wheel/ready
	rm -rf build/wheel
	.venv-wheel/bin/python -m build --outdir build/wheel
	PATH="$(CURDIR)/.venv-wheel/bin:$$PATH" auditwheel repair --strip --wheel-dir dist build/wheel/*.whl
	cp build/wheel/*.tar.gz dist

# These two use the packages already present, and no network.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check

gpu-sweep:
	$(PYTHON) -m benchmarks.sweep

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/with-%: pyproject.toml setup.py $(CPP) | $(BIN)/python
	$(BIN)/pip install -q torch==$(TORCH)
	$(BIN)/pip install -q torch==$(TORCH) $(PINS) -e ".[$*]"
	touch $@

.venv-wheel/ready:
	$(PYTHON) -m venv .venv-wheel
	.venv-wheel/bin/pip install -q "auditwheel>=6.2" build patchelf
	touch $@
