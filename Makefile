# Each target sets up its own environment. Override as in `make test PYTHON=python3.13 VENV=.venv313`.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: demo bench test lint docs install peers

demo: install
	$(BIN)/jaxunlearn demo

SIZE ?= two-core
bench: install
	$(BIN)/python -m benchmarks --size $(SIZE) $(BENCH_ARGS)

# Most of the tests' time is compilation, which is quicker without the optimiser. CI sets this to 0.
test: export JAX_DISABLE_MOST_OPTIMIZATIONS ?= 1
test: install
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(PYTEST_ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs:
	$(PYTHON) docs/make_api.py

install: $(INSTALLED)

# PyTorch and the libraries built on it, for the tests and benchmarks that compare with them.
peers: install
	$(BIN)/python -m pip install --quiet --group peers

# Dependency groups need pip 25.1.
$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet --editable ".[all]" --group dev
	touch $@
