PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
TORCH := torch==2.13.0

.PHONY: serve test lint install

# Pass launch flags as ARGS: make serve ARGS="--port 8000"
serve: $(VENV)/.installed
	$(BIN)/structgen serve $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(VENV)/.installed

# On Linux, PyPI's torch brings gigabytes of CUDA libraries. Without a GPU, PyTorch's CPU build is tried first.
$(VENV)/.torch:
	$(PYTHON) -c 'import sys; sys.exit("structgen needs Python 3.11 or newer: make PYTHON=python3.12" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(VENV)
	@echo "Installing torch into $(VENV)"
	@if [ "$$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then \
		$(PIP) --no-index --no-deps "$(TORCH)+cpu" 2>/dev/null || \
		$(PIP) --no-deps --index-url https://download.pytorch.org/whl/cpu --retries 1 "$(TORCH)+cpu" || \
		echo "The CPU build of torch is out of reach; taking the default build."; \
	fi
	$(PIP) --no-deps $(TORCH)
	touch $@

$(VENV)/.installed: pyproject.toml $(VENV)/.torch
	@echo "Installing structgen into $(VENV)"
	$(PIP) --editable .
	touch $@

# Few of the installed modules are ever imported, so each is compiled when it first is, and then kept.
unexport PYTHONDONTWRITEBYTECODE
$(VENV)/.installed-dev: pyproject.toml $(VENV)/.torch
	@echo "Installing structgen and its test tools into $(VENV)"
	$(PIP) --no-compile --editable '.[dev]'
	touch $@ $(VENV)/.installed
