PYTHON ?= python3
MXNET_PYTHON ?= python3.11
VENV ?= .venv
CONDA ?= $(shell command -v micromamba || command -v mamba || echo conda)
CONDA_CREATE := $(CONDA) create --quiet --yes --override-channels --channel conda-forge
BIN := $(VENV)/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
TORCH_ENVIRONMENTS := $(VENV)/guidellm/.done $(VENV)/transformers/.done
PLAIN_ENVIRONMENTS := $(VENV)/kserve/.done $(VENV)/aiperf/.done
# The date holds still every package that the requirements do not pin.
UV_INSTALL := $(BIN)/uv pip install --quiet --exclude-newer 2026-12-30T00:00:00Z
PYTEST := $(BIN)/python -m pytest
IN_PARALLEL := --numprocesses 2 --dist worksteal

export ORT_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: demo install lint format test test-fast test-full test-gpu fuzz bench jaeger mxnet pythons constraints
.PHONY: servers peers conda-programs bytecode

demo: $(VENV)/.demo
	@$(BIN)/spanbench run digits-mlp --backend pytorch --mode both --duration 3 --trace-level library
	@echo
	@$(BIN)/spanbench compare digits-mlp --backend pytorch --backend onnxruntime

# uv goes in first, so that only one pip at a time writes to the environment.
install: $(BIN)/uv
	@$(MAKE) --no-print-directory --jobs 3 $(VENV)/.dev conda-programs $(VENV)/smollm2.gguf
	@tools/chromium.sh install

# These are installed in turn, because they share conda's package cache.
conda-programs: | $(BIN)/python
	@$(MAKE) --no-print-directory --silent --jobs 1 $(VENV)/readers/bin/otel-tui $(VENV)/llama/.done
	@JAEGER_PREFIX=$(VENV)/jaeger tools/jaeger.sh install

servers: $(VENV)/llama/.done $(VENV)/smollm2.gguf $(VENV)/kserve/.done

peers: $(VENV)/guidellm/.done $(VENV)/aiperf/.done

jaeger:
	@JAEGER_PREFIX=$(VENV)/jaeger tools/jaeger.sh

mxnet: $(VENV)/mxnet/.done

pythons: $(VENV)/python3.12/bin/python $(VENV)/python3.13/bin/python

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(VENV)/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# Where PYTHONDONTWRITEBYTECODE is set, every process of every run would compile spanbench again.
bytecode: $(VENV)/.dev
	@$(BIN)/python -m compileall -q spanbench

test: install lint bytecode
	$(PYTEST) $(IN_PARALLEL) -m "not alone and not full and not gpu"
	$(PYTEST) -m "alone and not full"

test-fast: bytecode
	$(PYTEST) $(IN_PARALLEL) -m "not slow and not alone and not full and not gpu"

test-full: install mxnet pythons $(VENV)/transformers/.done lint bytecode
	$(PYTEST) $(IN_PARALLEL) -m "not alone and not gpu"
	$(PYTEST) -m "alone"

# This runs in the active environment, which needs CUDA builds of the frameworks (docs/install.md).
# The watchdog is a thread, because a signal never reaches a process that is stuck in CUPTI.
test-gpu:
	$(PYTHON) -m pytest -m gpu -rs --timeout 300 --timeout-method thread tests/gpu

FUZZ_EXAMPLES ?= 10000
fuzz: $(VENV)/.dev
	SPANBENCH_FUZZ_EXAMPLES=$(FUZZ_EXAMPLES) $(PYTEST) $(IN_PARALLEL) --timeout 0 tests/fuzz

bench: $(VENV)/.dev $(if $(filter served_%,$(or $(BENCH),served_all)),servers peers)
	$(BIN)/python -m benchmarks $(BENCH)

# Existing pins stay where they can. UPGRADE="NAME ..." moves those packages to their newest release.
constraints: $(BIN)/uv
	$(BIN)/uv pip compile pyproject.toml --all-extras --output-file constraints.txt --quiet \
		--python-version 3.11 --python-platform x86_64-manylinux_2_28 --no-annotate \
		--custom-compile-command 'make constraints' $(addprefix --upgrade-package=,$(UPGRADE))

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(BIN)/uv: | $(BIN)/python
	$(PIP_INSTALL) uv

# PyTorch goes in first, because pip would otherwise choose PyPI's CUDA build.
$(VENV)/.torch: constraints.txt | $(BIN)/python
	@tools/cpu-torch.sh $(BIN)/python
	@touch $@

$(VENV)/.demo: pyproject.toml constraints.txt $(VENV)/.torch
	@echo "Installing spanbench and ONNX Runtime into $(VENV)"
	@$(PIP_INSTALL) --editable '.[torch,onnxruntime,imagenet]'
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt $(VENV)/.torch | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(VENV) --constraint constraints.txt --editable '.[dev]'
	@touch $@ $(VENV)/.demo

# MXNet's last release needs NumPy 1.23, which has no build for a Python after 3.11.
$(VENV)/mxnet/.done: tools/mxnet-requirements.txt | $(BIN)/python
	$(MXNET_PYTHON) -m venv $(VENV)/mxnet
	$(VENV)/mxnet/bin/python -m pip install --quiet --requirement $<
	@touch $@

$(VENV)/python%/bin/python: | $(BIN)/python
	$(CONDA_CREATE) --prefix $(abspath $(VENV))/python$* python=$*

# The export tests read traces back with otel-tui, and with Perfetto under Node.js.
$(VENV)/readers/bin/otel-tui: | $(BIN)/python
	$(CONDA_CREATE) --prefix $(abspath $(VENV))/readers otel-tui nodejs

$(VENV)/llama/.done: | $(BIN)/python
	$(CONDA_CREATE) --prefix $(abspath $(VENV))/llama 'llama.cpp=9222=cpu*'
	@touch $@

$(VENV)/smollm2.gguf: tools/write_gguf.py | $(VENV)/kserve/.done
	$(VENV)/kserve/bin/python $< HuggingFaceTB/SmolLM2-135M-Instruct $@.partial
	@mv $@.partial $@

# uv leaves out bytecode. Without it these start slowly, and a peer could compile in a timed run.
$(VENV)/.dev $(TORCH_ENVIRONMENTS) $(VENV)/aiperf/.done: export UV_COMPILE_BYTECODE := 1

# Each Python server and load generator has its own environment, because their pins conflict.
$(PLAIN_ENVIRONMENTS): $(VENV)/%/.done: tools/%-requirements.txt | $(BIN)/uv
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(UV_INSTALL) --python $(@D) --requirement $<
	@touch $@

$(TORCH_ENVIRONMENTS): $(VENV)/%/.done: tools/%-requirements.txt | $(BIN)/uv
	$(BIN)/python -m venv --clear $(@D)
	@tools/cpu-torch.sh $(@D)/bin/python
	$(UV_INSTALL) --python $(@D) --requirement $< $(shell grep '^torch==' constraints.txt)
	@touch $@
