# A target sets up .venv first if it has to.
PYTHON ?= python3
BIN := .venv/bin
DALI = dali-cuda$(if $(wildcard .venv/.cuda12),12,13)

.PHONY: install install-cuda12 install-tests demo test lint settings benchmark gpu-check

install: .venv/.installed

# For Maxwell, Pascal and Volta cards, or a driver older than 580. torch 2.14 is the last for them.
install-cuda12:
	$(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install 'torch<2.15' torchvision --index-url https://download.pytorch.org/whl/cu126
	$(BIN)/python -m pip install -e '.[dali-cuda12]'
	touch .venv/.cuda12 .venv/.installed

install-tests: .venv/.installed-for-tests

demo: install
	$(BIN)/python train.py run_dir=runs/demo
	$(BIN)/python eval.py run=runs/demo

# Three workers for two cores, since the Slurm tests mostly wait. Hundreds of processes start.
test: .venv/.installed-for-tests
	$(BIN)/python -m compileall -q dndfnet tests
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder

lint: .venv/.installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

settings: install
	$(BIN)/python -m benchmarks.settings_page

benchmark: install
	$(BIN)/python -m benchmarks.speed

# Installs nothing, since a compute node may have no network. Without .venv it takes $(PYTHON).
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

.venv/.installed-for-tests: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e '.[dev,$(DALI)]'
	touch $@ .venv/.installed
