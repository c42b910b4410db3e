PYTHON ?= python3
BIN := .venv/bin
# Root may write to any file, which would hide what users meet. Tests therefore run without its privileges.
AS_USER := $(if $(filter 0,$(shell id -u)),setpriv --bounding-set=-all --inh-caps=-all)
PYTEST := $(AS_USER) $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal
SIMULATED := SIMULATED_GPU=values PYTHONPATH="$(CURDIR)/tests/simulated/startup"
SLURM := slurmctld slurmd slurm-client munge
# The GPU targets never use the network. They take .venv if it was installed, else the node's Python and .wheels.
GPU_PYTHON := $(AS_USER) $(if $(wildcard .venv/installed),$(BIN)/python,env PYTHONPATH="$(CURDIR):$(CURDIR)/.wheels/site$(if $(PYTHONPATH),:$(PYTHONPATH))" $(PYTHON))
GPU_NEEDS := $(if $(wildcard .venv/installed),,$(if $(wildcard .wheels/*.whl),.wheels/site))

.PHONY: install demo test test-slow test-thorough test-simulated test-all test-quality install-slurm test-slurm test-gpu
.PHONY: install-validator test-waiting test-windows soak gpu-wheels gpu-report docs lint bench

install: .venv/installed

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed-core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@ .venv/installed-core

demo: .venv/installed-core
	$(BIN)/python train.py recipe=maskdit run_dir=runs/demo
	$(BIN)/python sample.py checkpoint=runs/demo out=samples/demo seeds=0-99 class_idx=all guidance=2
	@echo "Open samples/demo/grid.png: a column for each digit."

test: install
	$(PYTEST) -m "not (slow or thorough or quality or soak or slurm or gpu or windows)"

test-slow: install
	$(PYTEST) -m "slow and not (thorough or quality or soak or slurm or gpu or waiting)"

test-thorough: install
	$(PYTEST) -m "thorough and not quality"

test-waiting: install
	$(AS_USER) $(BIN)/python -m pytest -m waiting tests/conformance

test-simulated: install
	$(SIMULATED) $(PYTEST) tests/gpu -m "not slow"

test-all: test test-slow test-thorough test-waiting test-simulated

test-quality: install
	$(PYTEST) -m quality
	$(SIMULATED) $(PYTEST) tests/gpu -m slow

soak: install
	$(PYTEST) -m soak -rP tests/soak

# Khronos' glTF validator, for the tests of what UltraTex writes. It needs Node.js.
install-validator: install
	npm install --silent --no-save --prefix .venv/validator gltf-validator@2.0.0-dev.3.10

# Debian, as root. The tests start their own daemons on loopback, and stop them.
install-slurm:
	dpkg -s $(SLURM) >/dev/null 2>&1 || { apt-get update -qq && \
		DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $(SLURM); }

test-slurm: install install-slurm
	$(BIN)/python -m pytest tests/cluster/test_slurm.py

# Debian, as root, with micromamba. Windows' Python needs pipes, and not files, as its standard streams.
.venv/windows/installed: pyproject.toml tests/windows/setup
	tests/windows/setup .venv/windows ".[datasets,heic,optuna,osufusion,plots,quantize,ultratex]" \
		pytest pytest-xdist schedulefree slider
	touch $@

TESTS ?= tests/windows
test-windows: SHELL := bash -o pipefail
test-windows: .venv/windows/installed
	: | .venv/windows/python -m pytest $(TESTS) 2>&1 | cat

test-gpu: $(GPU_NEEDS)
	CI=true $(GPU_PYTHON) -m pytest -n auto --maxprocesses 8 tests/gpu

gpu-wheels: install
	$(BIN)/python -m benchmarks.wheels $(OPTIONS)

.wheels/site: $(wildcard .wheels/*.whl)
	rm -rf $@
	$(PYTHON) -m pip install --quiet --no-index --no-deps --target $@ $^

gpu-report: $(GPU_NEEDS)
	$(GPU_PYTHON) -m benchmarks.gpu_report $(OPTIONS)

docs: install
	$(BIN)/python -m lightning_diffusion.commands.help > docs/keys.md

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks.steps
	$(BIN)/python -m benchmarks.lora_step
	$(BIN)/python -m benchmarks.ultratex_step
	$(BIN)/python -m benchmarks.growth
	$(BIN)/python -m benchmarks.many_pictures 10000 100000
	$(BIN)/python -m benchmarks.checkpointing
