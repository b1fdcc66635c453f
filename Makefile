# Every target makes the environment first, if it is missing or older than pyproject.toml.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH := torch==2.13.0
CPU_INDEX := https://download.pytorch.org/whl/cpu
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
TEXT ?= docs/results.md

.PHONY: long-text demo test test-slow lint
long-text: $(VENV)/.ready
	$(BIN)/python examples/long_text.py "$(TEXT)"

demo: $(VENV)/.ready
	$(BIN)/fastweights demo

test: $(VENV)/.ready
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.ready
	$(PYTEST) -m slow

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
# On Linux, PyPI's torch brings gigabytes of CUDA libraries. Without a GPU, take the CPU build:
# from pip's own sources if they have it, and otherwise from PyTorch's index.
	if [ "$$(uname)" = Linux ] && ! nvidia-smi >/dev/null 2>&1; then \
		$(BIN)/pip install --quiet --no-deps "$(TORCH)+cpu" 2>/dev/null || \
		$(BIN)/pip install --quiet --no-deps "$(TORCH)" --index-url $(CPU_INDEX); \
	fi
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@
