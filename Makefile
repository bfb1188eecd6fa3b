PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: run bench test setup lint

run: $(INSTALLED)
	$(BIN)/python launch.py experiment=quickstart

test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses=3 --dist=loadgroup $(ARGS)

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.speed $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

setup: $(INSTALLED)

# torch goes first, because DeepSpeed looks for it while it builds.
$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt torch
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev,bench]'
	$(BIN)/python -m compileall -q src
	touch $@
