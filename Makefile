# Each target sets up .venv first if it has to.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint benchmark gpu-check

install: .venv/.installed

demo: install
	$(BIN)/python train.py run_dir=runs/demo
	$(BIN)/python eval.py run=runs/demo

test: .venv/.installed-for-tests
	$(BIN)/pytest -n 2 --dist loadfile

lint: .venv/.installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: install
	$(BIN)/python -m benchmarks.speed

gpu-check: .venv/.installed-for-tests
	$(BIN)/python -m benchmarks.gpu

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

.venv/.installed-for-tests: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e '.[dev,dali-cuda13]'
	touch $@ .venv/.installed
