PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PROMPT ?= Write a Python function that checks whether a number is prime, and explain how it works.

# A change to the kernels or the dependencies installs again.
INSTALL_INPUTS := pyproject.toml setup.py constraints.txt $(shell find draftwire -name "*.[ch]")
INSTALL := $(BIN)/pip install $(PIP_FLAGS) -c constraints.txt -e

.PHONY: demo test lint stubs

demo: $(VENV)/.installed
	$(BIN)/draftwire generate "$$PROMPT"
demo: export PROMPT := $(PROMPT)

test: $(VENV)/.installed-test
	$(BIN)/pytest -n 2 --dist loadfile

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
