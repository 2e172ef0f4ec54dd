PYTHON ?= python3.11
# `make setup EXTRAS="horovod gpu"` adds TensorFlow's CUDA libraries.
EXTRAS ?= horovod
BIN := .venv/bin

.PHONY: setup demo test test-fast bench lint format reference

setup: $(BIN)/uv
	$(BIN)/uv sync --inexact --compile-bytecode $(addprefix --extra ,$(EXTRAS))
	$(BIN)/python -m compileall -q src

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "uv>=0.9"

demo: setup
	$(BIN)/ffnflow run

test: setup
	$(BIN)/pytest

# All but the whole workflows, the cluster and a few slow tests.
test-fast: setup
	$(BIN)/pytest --ignore=tests/system -m "not slow" --numprocesses=2

# `make bench VOLUME=data/fib25/training_sample2.h5` repeats the first table of docs/speed.md.
bench: setup
	$(BIN)/python benchmarks/bench.py $(addprefix --volume=,$(VOLUME))

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/snakefmt --check Snakefile workflow

format:
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/snakefmt Snakefile workflow

# After a change to the settings classes.
reference:
	$(BIN)/python docs/make_reference.py
