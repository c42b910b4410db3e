PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal
SLURM := slurmctld slurmd slurm-client munge

.PHONY: install demo test test-slow test-all test-slurm test-gpu lint bench

install: .venv/installed

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@

demo: install
	$(BIN)/python train.py recipe=maskdit run_dir=runs/demo
	$(BIN)/python sample.py checkpoint=runs/demo out=samples/demo seeds=0-99 class_idx=all guidance=2
	@echo "Open samples/demo/grid.png: a column for each digit."

test: install
	$(PYTEST) -m "not slow and not slurm and not gpu"

test-slow: install
	$(PYTEST) -m "slow and not slurm and not gpu"

test-all: test test-slow

# Debian, as root. The tests start their own daemons on loopback, and stop them.
test-slurm: install
	dpkg -s $(SLURM) >/dev/null 2>&1 || { apt-get update -qq && \
		DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $(SLURM); }
	$(BIN)/python -m pytest -m slurm

test-gpu: install
	$(BIN)/python -m pytest -m gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks.steps
	$(BIN)/python -m benchmarks.ultratex_step
	$(BIN)/python -m benchmarks.growth
