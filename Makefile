PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: docs run bench test quick gpu-check setup lint

run: $(INSTALLED)
	$(BIN)/python launch.py experiment=quickstart

test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses=3 --dist=loadgroup $(ARGS)

quick: lint
	$(BIN)/python -m pytest --quick --numprocesses=auto --maxprocesses=4 --dist=loadgroup -q -rfE $(ARGS)

gpu-check: $(INSTALLED)
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.speed $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

docs: $(INSTALLED)
	$(BIN)/mkdocs build --strict

setup: $(INSTALLED)

# torch goes first, because DeepSpeed looks for it while it builds.
$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt torch
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev,bench,gym]'
	$(BIN)/python -m compileall -q src
	touch $@
