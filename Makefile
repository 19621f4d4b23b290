# Every target sets up the environment that it needs. docs/contributing.md describes them.
PYTHON ?= python3
VENV ?= .venv
DEMO_VENV ?= .venv-demo
VLLM_VENV ?= .venv-vllm
GPU_VENV ?= .venv-gpu
LOWEST_VENV ?= .venv-lowest
LLAMA_SOURCE ?= $(VENV)/llama.cpp
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu

# The tests start Python hundreds of times. Without cached bytecode, each start compiles everything that it imports.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(abspath $(VENV))/bin
INSTALL := "$(BIN)/python" -m pip install --disable-pip-version-check --constraint constraints.txt
DEMO_INSTALL := "$(DEMO_VENV)/bin/python" -m pip install --disable-pip-version-check --no-warn-conflicts -qq
HAS_TORCH := $(VENV)/.has-torch
INSTALLED := $(VENV)/.installed
CHECK_PYTHON := $(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.12")'
# The dependencies that the demo imports. tests/test_demo.py checks that they are enough.
DEMO_PACKAGES := huggingface-hub jinja2 ml-dtypes numpy psutil rich safetensors tokenizers

.PHONY: demo install install-vllm test test-slow lint test-sanitize test-clang test-neon test-package test-lowest wheel test-gguf test-vllm test-vllm-newest test-triton test-compile test-gpu bench bench-gpu

demo: $(DEMO_VENV)/.has-demo
	@"$(DEMO_VENV)/bin/python" examples/demo.py

install: $(INSTALLED)

install-vllm: $(VLLM_VENV)/.has-vllm

test: $(INSTALLED)
	"$(BIN)/python" -m pytest -n 2 --dist loadfile -m "not slow" $(ARGS)

test-slow: $(INSTALLED)
	"$(BIN)/python" -m pytest -n 2 --dist loadfile -m slow $(ARGS)

lint: $(INSTALLED)
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

test-sanitize: $(INSTALLED)
	PATH="$(BIN):$$PATH" bash tests/native/rebuild.sh sanitize "$(BIN)/python"

test-clang: $(INSTALLED)
	PATH="$(BIN):$$PATH" bash tests/native/rebuild.sh clang "$(BIN)/python"

test-neon: $(INSTALLED)
	PATH="$(BIN):$$PATH" bash tests/native/neon.sh

test-package: $(INSTALLED)
	bash tests/package/check.sh "$(BIN)/python"

test-lowest:
	@$(MAKE) --no-print-directory VENV="$(LOWEST_VENV)" "$(LOWEST_VENV)/.has-torch"
	bash tests/package/lowest.sh "$(LOWEST_VENV)/bin/python" $(ARGS)

wheel:
	bash tests/package/wheel.sh $(PYTHON)

test-triton: $(INSTALLED)
	TRITON_INTERPRET=1 "$(BIN)/python" -m pytest tests/cuda --ignore tests/cuda/test_compile.py $(ARGS)

test-compile: $(INSTALLED)
	TRITON_INTERPRET=1 "$(BIN)/python" -m pytest tests/cuda/test_compile.py $(ARGS)

test-gpu: $(GPU_VENV)/.has-cuda
	TRITON_INTERPRET=0 "$(GPU_VENV)/bin/python" -m pytest tests/cuda --ignore tests/cuda/test_compile.py $(ARGS)

# PROMPTS is Spec-Bench's question.jsonl. LLAMA and IK are the folders of each llama-server, and GGUF that of their
# models. OPENVINO_VENV is OpenVINO's environment, and IR the folder of its models.
bench: $(INSTALLED)
	"$(BIN)/python" -m benchmarks.results $(SUITES) --vllm "$(VLLM_VENV)" $(if $(PROMPTS),--prompts "$(PROMPTS)") \
		$(if $(LLAMA),--llama "$(LLAMA)") $(if $(IK),--ik "$(IK)") $(if $(GGUF),--gguf "$(GGUF)") \
		$(if $(OPENVINO_VENV),--openvino "$(OPENVINO_VENV)") $(if $(IR),--ir "$(IR)") $(ARGS)

# LLAMA is the folder of a CUDA build's llama-bench and llama-batched-bench.
bench-gpu: $(GPU_VENV)/.has-cuda
	"$(GPU_VENV)/bin/python" -m benchmarks.gpu --write docs/gpu.md $(if $(LLAMA),--llama "$(LLAMA)") $(ARGS)

test-gguf: $(INSTALLED) $(LLAMA_SOURCE)/convert_hf_to_gguf.py
	LLAMA_SOURCE="$(abspath $(LLAMA_SOURCE))" "$(BIN)/python" -m pytest tests/llama_cpp $(ARGS)

test-vllm: $(VLLM_VENV)/.has-vllm
	"$(VLLM_VENV)/bin/python" -m pytest tests/vllm $(ARGS)

# On x86 this vLLM needs Triton. With no GPU named it keeps Triton on, whose interpreter then runs its kernels.
test-vllm-newest: $(VLLM_VENV)/.has-vllm
	PYTHONPATH="$(abspath $(VLLM_VENV))/newest" VLLM_TARGET_DEVICE=cpu CUDA_VISIBLE_DEVICES= TRITON_INTERPRET=1 \
		"$(VLLM_VENV)/bin/python" -m pytest $(patsubst %,tests/vllm/test_%.py,tiny translating stock_scheduler refusals) $(ARGS)

# The versions come from pyproject.toml, whose dependencies serve as pip's constraints.
$(DEMO_VENV)/.has-demo: Makefile pyproject.toml CMakeLists.txt $(shell find csrc)
	@$(CHECK_PYTHON)
	$(PYTHON) -m venv "$(DEMO_VENV)"
	@echo "Installing what the demo needs and compiling the kernels"
	@$(PYTHON) -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' \
		>"$(DEMO_VENV)/versions.txt"
	@$(DEMO_INSTALL) --constraint "$(DEMO_VENV)/versions.txt" $(DEMO_PACKAGES)
	@! nvidia-smi --list-gpus 2>/dev/null || { echo "Installing PyTorch for that GPU"; $(DEMO_INSTALL) --constraint constraints.txt torch; }
	@$(DEMO_INSTALL) --no-deps --editable .
	@touch $@

# PyPI's PyTorch for Linux brings gigabytes of CUDA. Prefer a wheel that pip's find-links setting offers, then
# PyTorch's CPU index. If neither has one, the next rule takes PyPI's.
$(HAS_TORCH): constraints.txt
	@$(CHECK_PYTHON)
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

$(LLAMA_SOURCE)/convert_hf_to_gguf.py: tests/llama_cpp/fetch.sh | $(INSTALLED)
	bash tests/llama_cpp/fetch.sh "$(BIN)/python" "$(LLAMA_SOURCE)"
	@touch $@

# PyPI's PyTorch is the CUDA build.
$(GPU_VENV)/.has-cuda: constraints.txt pyproject.toml CMakeLists.txt $(shell find csrc)
	@nvidia-smi --list-gpus || { echo "This needs an NVIDIA GPU and its driver; without one, use make test-triton"; exit 1; }
	$(PYTHON) -m venv "$(GPU_VENV)"
	"$(GPU_VENV)/bin/python" -m pip install --constraint constraints.txt --editable '.[gpu,train,transformers]' hypothesis pytest
	@touch $@

# vLLM pins many packages, so it gets an environment of its own.
$(VLLM_VENV)/.has-vllm: tests/vllm/install.sh pyproject.toml CMakeLists.txt $(shell find csrc)
	@$(MAKE) --no-print-directory VENV="$(VLLM_VENV)" "$(VLLM_VENV)/.has-torch"
	@echo "Installing vLLM for the CPU and compiling the kernels; this takes a few minutes"
	@bash tests/vllm/install.sh "$(VLLM_VENV)"
	@touch $@
