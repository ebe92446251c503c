PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PROMPT ?= Write a Python function that checks whether a number is prime. Then explain it in three sentences, with no examples.
TRITON ?= newest

PYTEST := $(BIN)/pytest -n 2 --dist loadfile
CUDA_TESTS := tests/runtime/backends/cuda

# A change to the kernels or the dependencies installs again.
INSTALL_INPUTS := pyproject.toml setup.py constraints.txt $(shell find draftwire -name "*.[ch]")
INSTALL := $(BIN)/pip install $(PIP_FLAGS) -c constraints.txt -e

.PHONY: demo test test-slow test-triton test-gpu lint stubs

demo: $(VENV)/.installed
	$(BIN)/draftwire generate "$$PROMPT" </dev/null
demo: export PROMPT := $(PROMPT)

test: $(VENV)/.installed-test
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.installed-test
	$(PYTEST) -m slow

# Triton has a folder of its own, so that it stays out of a CPU install.
test-triton: $(VENV)/.installed-test .tools/triton-$(TRITON)
	PYTHONPATH=$(CURDIR)/.tools/triton-$(TRITON) TRITON_INTERPRET=1 $(BIN)/pytest -n 2 $(CUDA_TESTS)

# In an environment that has torch's CUDA build and the test extra. It installs nothing.
test-gpu:
	$(PYTHON) -c 'import torch; assert torch.cuda.is_available(), "torch sees no GPU"'
	$(PYTHON) -m pytest -n logical --maxprocesses 12 $(CUDA_TESTS)

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint protos
	PYTHON=$(PYTHON) scripts/stubs.sh --check

stubs:
	PYTHON=$(PYTHON) scripts/stubs.sh

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(INSTALL_INPUTS) | $(BIN)/pip
	$(INSTALL) .
	touch $@

$(VENV)/.installed-test: $(INSTALL_INPUTS) | $(BIN)/pip
	$(INSTALL) '.[test]'
	touch $@ $(VENV)/.installed

$(VENV)/.installed-lint: $(INSTALL_INPUTS) | $(BIN)/pip
	$(INSTALL) '.[test,lint]'
	touch $@ $(VENV)/.installed-test $(VENV)/.installed

.tools/triton-%: | $(BIN)/pip
	$(BIN)/pip install $(PIP_FLAGS) --no-deps --target $@ 'triton$(if $(filter newest,$*),,==$*.*)'
