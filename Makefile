PYTHON ?= python3
BIN := .venv/bin
# The tests of one file share their clusters and servers.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: install demo test test-all lint bench

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/surefoot demo

test: install
	$(PYTEST) -m 'not slow' $(ARGS)

test-all: install
	$(PYTEST) $(ARGS)

bench: install
	$(BIN)/python -m benchmarks.peers $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	.ci/lint-js
