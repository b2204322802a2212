PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST := -m pytest --numprocesses=3 --dist=loadfile --no-loadscope-reorder
EXTRAS := deepspeed,wandb,mlflow,kernels,lora,submitit,optuna,onnx,serve
LOWEST ?= .venv-lowest

.PHONY: train test test-template test-lowest lint extras gpu-check

train: .venv/.core  # make train ARGS='trainer.devices=2'
	$(BIN)/python -m src.train task=mixed $(ARGS)

# Three workers keep two cores busy, since many tests wait for a time-out or a scheduler.
test: .venv/.dev  # all that this machine can do without network or root; ARGS=--everything skips nothing
	$(BIN)/python $(PYTEST) $(ARGS)

test-template:  # only the tests that need no add-on
	$(MAKE) test ARGS='--ignore=tests/addons -m "not addon" $(ARGS)'

test-lowest: $(LOWEST)/.dev  # the same tests, with each library at its lower bound in pyproject.toml
	$(LOWEST)/bin/python $(PYTEST) $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	PYTHONPATH=src $(BIN)/lint-imports

gpu-check: .venv/.dev  # every GPU path against the CPU, and the speed benchmark; needs no network once set up
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

extras: .venv/.core  # DeepSpeed, Weights & Biases, MLflow, Triton, LoRA, Hydra's plugins, ONNX, the server, and what the notebooks need
	$(PIP) --editable '.[$(EXTRAS),notebooks]'

.venv/.core: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) --editable .
	touch $@

.venv/.dev: .venv/.core
	$(PIP) --editable '.[dev]'
	touch $@

# Each `>=` becomes `==`. A resolver's own choice of the lowest versions would pass over a bound that cannot be met.
$(LOWEST)/.dev: export VIRTUAL_ENV = $(LOWEST)
$(LOWEST)/.dev: pyproject.toml
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/pip install --quiet uv
	grep -oE '[a-z][a-z0-9-]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/' > $(LOWEST)/lowest.txt
	$(LOWEST)/bin/uv pip install --quiet --constraint $(LOWEST)/lowest.txt --editable '.[$(EXTRAS),dev]'
	touch $@
