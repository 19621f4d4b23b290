# Every target sets up what it needs in $(VENV). docs/development.md describes them.
PYTHON ?= python3
VENV ?= .venv
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu

BIN := $(abspath $(VENV))/bin
INSTALL := "$(BIN)/python" -m pip install --disable-pip-version-check --constraint constraints.txt
HAS_TORCH := $(VENV)/.has-torch
INSTALLED := $(VENV)/.installed

.PHONY: demo install test lint test-sanitize test-neon test-package

demo: $(INSTALLED)
	@"$(BIN)/python" examples/demo.py

install: $(INSTALLED)

test: $(INSTALLED)
	"$(BIN)/python" -m pytest $(ARGS)

lint: $(INSTALLED)
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

test-sanitize: $(INSTALLED)
	PATH="$(BIN):$$PATH" bash tests/native/sanitize.sh "$(BIN)/python"

test-neon: $(INSTALLED)
	PATH="$(BIN):$$PATH" bash tests/native/neon.sh

test-package: $(INSTALLED)
	bash tests/package/check.sh "$(BIN)/python"

# PyPI's PyTorch for Linux brings gigabytes of CUDA. Prefer a wheel that pip's find-links setting offers, then
# PyTorch's CPU index. If neither has one, the next rule takes PyPI's.
$(HAS_TORCH): constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv "$(VENV)"
ifeq ($(shell uname -s),Linux)
	@echo "Installing PyTorch for the CPU"
	@$(INSTALL) --quiet --no-deps --no-index torch 2>/dev/null \
		|| $(INSTALL) --no-deps --retries 1 --index-url $(TORCH_INDEX) torch \
		|| echo "No CPU build was found, so the larger default build will be installed"
endif
	@touch $@

$(INSTALLED): $(HAS_TORCH) pyproject.toml CMakeLists.txt $(shell find csrc)
	@echo "Installing the other dependencies and compiling the kernels; this takes a few minutes"
	@$(INSTALL) -qq --editable '.[dev]'
	@touch $@
