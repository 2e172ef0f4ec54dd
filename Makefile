PYTHON ?= python3.11
# `make setup EXTRAS="horovod gpu"` adds TensorFlow's CUDA libraries, and NCCL for Horovod.
EXTRAS ?= horovod
VENV := .venv
BIN := $(VENV)/bin
# Beside the CUDA libraries, even those of an earlier setup, ffnflow builds Horovod and uv does not.
HAS_CUDA := $(filter gpu,$(EXTRAS))$(wildcard $(VENV)/lib/*/site-packages/nvidia/cuda_runtime)
OWN_BUILDS := $(if $(HAS_CUDA),$(filter horovod,$(EXTRAS)))

.PHONY: setup packages demo test test-fast test-gpu-install bench bench-scale accuracy starter lint format reference

setup: packages $(if $(OWN_BUILDS),$(VENV)/horovod-with-nccl)

packages: $(BIN)/uv
	UV_PROJECT_ENVIRONMENT=$(VENV) $(BIN)/uv sync --inexact --compile-bytecode \
		$(addprefix --extra ,$(filter-out $(OWN_BUILDS),$(EXTRAS)))
	$(BIN)/python -m compileall -q src

$(VENV)/horovod-with-nccl: $(wildcard src/ffnflow/cli/nccl/*) | packages
	MAKEFLAGS= $(BIN)/ffnflow add-horovod
	touch $@

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "uv>=0.9"

demo: setup
	$(BIN)/ffnflow run

test: setup
	$(BIN)/pytest

# All but the whole workflows, the cluster and a few slow tests.
test-fast: setup
	$(BIN)/pytest --ignore=tests/system -m "not slow" --numprocesses=2

# Downloads 3 GB into an environment of its own, so CI leaves it out. It needs no GPU.
test-gpu-install:
	$(MAKE) setup VENV=.venv-gpu EXTRAS="horovod gpu"
	.venv-gpu/bin/pytest --numprocesses=0 tests/system/gpu_install.py
	.venv-gpu/bin/ffnflow doctor

# `make bench VOLUME=data/fib25/training_sample2.h5` repeats the first tables of docs/speed.md.
bench: bench-scale
	$(BIN)/python benchmarks/bench.py $(addprefix --volume=,$(VOLUME))

# OPTIONS="--help" shows how to choose the sizes and the parts.
bench-scale: setup .venv-peers/installed
	$(BIN)/python benchmarks/scale.py $(addprefix --volume=,$(VOLUME)) $(OPTIONS)

# Takes eleven hours with the volumes of docs/credits.md in data/. OPTIONS="--help" shows how to do less.
# If it is stopped, it goes on from the runs that this commit has finished.
accuracy: setup .venv-peers/installed
	$(BIN)/python benchmarks/accuracy.py --peers=.venv-peers/bin/python \
		--folder=results/accuracy/$(shell git describe --always --dirty) $(OPTIONS)

# Trains the weights that come with the package again, from the volumes of docs/credits.md in data/.
starter: setup
	$(BIN)/ffnflow run config/starter/cubic.yaml
	$(BIN)/ffnflow run config/starter/thick.yaml
	$(BIN)/python config/starter/pack.py results/runs/cubic/model results/runs/thick/model

.venv-peers/installed: | $(BIN)/uv
	$(BIN)/uv venv --clear --python $(PYTHON) .venv-peers
	$(BIN)/uv pip install --python .venv-peers/bin/python "torch-em==0.10.*" "waterz==0.10.*"
	touch $@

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
