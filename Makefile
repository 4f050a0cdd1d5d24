PYTHON ?= python3
BIN := .venv/bin
# The tests of one file share their clusters and servers.
PARALLEL := --numprocesses 2 --dist loadfile
PYTEST := $(BIN)/pytest $(PARALLEL)
LIBRARY := tests/training tests/workers

.PHONY: install demo test test-all test-fake test-nccl test-oldest lint bench
.PHONY: test-gpu gpu-tests gpu-memory gpu-benchmark

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/surefoot demo

test: install
	$(PYTEST) -m 'not slow' --ignore tests/gpu $(ARGS)

test-all: install
	$(PYTEST) $(ARGS)

test-fake: install
	$(PYTEST) --device fake -m 'not slow' $(LIBRARY) tests/gpu $(ARGS)

# torch's CUDA build, 4.5 GB, beside whichever .venv has. With ===, no CPU build will do.
CUDA := .tools/cuda
STUB := .tools/stub/libcuda.so.1
ON_STUB := LD_PRELOAD=$(CURDIR)/$(STUB)

$(CUDA)/.installed: constraints.txt | install
	rm -rf $(CUDA)
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --target $(CUDA) \
		$$(sed -n 's/^torch==/torch===/p' constraints.txt)
	touch $@

$(STUB): tests/nccl/stub.cpp $(CUDA)/.installed
	mkdir -p $(@D)
	$(CXX) -std=c++17 -shared -fPIC -Wl,-soname,$(@F) -o $@ $< \
		-I$(CUDA)/nvidia/cu13/include -I$(CUDA)/triton/backends/nvidia/include

test-nccl: $(STUB)
	$(ON_STUB) PYTHONPATH=$(CURDIR)/$(CUDA) $(BIN)/pytest tests/nccl $(ARGS)

# The oldest torch and frameworks that pyproject.toml allows, on another Python than .venv's.
OLDEST := .tools/oldest
OLDEST_PYTHON ?= python3.12
# Those, and what they hold back.
UNPINNED := torch|transformers|(pytorch-)?lightning|trl|peft|tokenizers|huggingface.hub|kernels
UNPINNED := $(UNPINNED)|fsspec|packaging|virtualenv

$(OLDEST)/.installed: pyproject.toml constraints.txt
	$(OLDEST_PYTHON) -m venv --clear $(OLDEST)
	grep -viE '^($(UNPINNED))==' constraints.txt >$(OLDEST)/constraints.txt
	$(OLDEST)/bin/pip install --quiet --constraint $(OLDEST)/constraints.txt --editable . \
		pytest pytest-timeout pytest-xdist $$(sed -n 's/.*"torch>=\(.*\)",/torch===\1.0/p' $<) \
		transformers==5.3.0 lightning==2.4.0 pytorch-lightning==2.4.0 accelerate datasets peft trl
	touch $@

test-oldest: $(OLDEST)/.installed $(STUB)
	$(OLDEST)/bin/pytest $(PARALLEL) -m 'not slow' $(LIBRARY) tests/adapters tests/checkpoints $(ARGS)
	$(OLDEST)/bin/pytest tests/actors -k grow $(ARGS)
	$(ON_STUB) $(OLDEST)/bin/pytest tests/nccl $(ARGS)

# Installs nothing, so that it needs no network. DEVICE=cpu runs the same at a small size.
DEVICE ?= cuda
GPU_PYTHON ?= $(if $(wildcard .venv/.installed),$(BIN)/python,$(PYTHON))
FROM_SOURCE := PYTHONPATH=$(CURDIR)/platform:$(CURDIR)/actors:$(CURDIR)/harness$${PYTHONPATH:+:$$PYTHONPATH} $(GPU_PYTHON)
GPU_PYTEST := $(FROM_SOURCE) -m pytest --device $(DEVICE) -m 'not slow' --durations 5

test-gpu:
	timeout 480 $(MAKE) --no-print-directory --keep-going --jobs 1 gpu-tests gpu-memory gpu-benchmark

gpu-tests:
	$(GPU_PYTEST) --numprocesses auto --maxprocesses 6 tests/gpu --ignore tests/gpu/test_memory.py

gpu-memory:
	$(GPU_PYTEST) tests/gpu/test_memory.py

gpu-benchmark:
	$(FROM_SOURCE) -m benchmarks.gpu $(if $(filter cpu,$(DEVICE)),--cpu)

bench: install
	$(BIN)/python -m benchmarks.peers $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	.ci/lint-js
