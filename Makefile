PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: train test test-template lint extras gpu-check

train: .venv/.core  # make train ARGS='trainer.devices=2'
	$(BIN)/python -m src.train task=mixed $(ARGS)

# Three workers keep two cores busy, since many tests wait for a time-out or a scheduler.
test: .venv/.dev  # all that this machine can do without network or root; ARGS=--everything skips nothing
	$(BIN)/python -m pytest --numprocesses=3 --dist=loadfile --no-loadscope-reorder $(ARGS)

test-template:  # only the tests that need no add-on
	$(MAKE) test ARGS='--ignore=tests/addons -m "not addon" $(ARGS)'

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	PYTHONPATH=src $(BIN)/lint-imports

gpu-check: .venv/.dev  # every GPU path against the CPU, and the speed benchmark; needs no network once set up
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

extras: .venv/.core  # DeepSpeed, Weights & Biases, Triton, LoRA, Hydra's plugins, ONNX, the server, and what the notebooks need
	$(PIP) --editable '.[deepspeed,wandb,kernels,lora,submitit,optuna,onnx,serve,notebooks]'

.venv/.core: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) --editable .
	touch $@

.venv/.dev: .venv/.core
	$(PIP) --editable '.[dev]'
	touch $@
