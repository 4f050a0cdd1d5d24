PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-all lint bench

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/surefoot demo

test: install
	$(BIN)/pytest -m 'not slow' $(ARGS)

test-all: install
	$(BIN)/pytest $(ARGS)

bench: install
	$(BIN)/python -m benchmarks.peers $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	.ci/lint-js
