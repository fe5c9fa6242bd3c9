# Each target first installs what it needs into $(VENV). ARGS goes to the command that it then runs.
VENV ?= .venv
PYTHON ?= $(shell for python in python3 python3.13 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$python && break; done)
KERNEL ?= saxpy

BIN := $(VENV)/bin
INSTALL := "$(BIN)/python" -m pip install --quiet --disable-pip-version-check --editable
# A notebook's cells must stay in one process, in order. Each process gets one core.
# Tests start many processes, which would each compile the package again if no bytecode were kept.
# glibc keeps the memory of freed arrays, so that the next ones' pages need not fault in again.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=268435456 \
	"$(BIN)/python" -m pytest --numprocesses auto --maxprocesses 4 --dist loadscope

.PHONY: help lab tune test lint notebooks

help:
	@echo "make lab        open your own copy of the course, in workbench-course/"
	@echo "make tune       tune a kernel and print the result; try KERNEL=matmul ARGS='--trials 20'"
	@echo "make test       run the tests and the notebooks"
	@echo "make lint       run ruff and mypy"
	@echo "make notebooks  run the course again, and save its outputs"

lab: $(VENV)/installed-lab
	"$(BIN)/workbench" lab $(ARGS)

tune: $(VENV)/installed
	"$(BIN)/workbench" tune $(KERNEL) $(ARGS)

test: $(VENV)/installed-dev
	$(PYTEST) tests notebooks --nbval --nbval-current-env --nbval-sanitize-with notebooks/sanitize.cfg $(ARGS)

lint: $(VENV)/installed-dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"

notebooks: $(VENV)/installed-dev
	"$(BIN)/python" -m tests.course.refresh $(ARGS)

$(BIN)/pip:
	$(if $(PYTHON),,$(error Python 3.11 or later was not found. Install it, or name it: make PYTHON=/path/to/python))
	"$(PYTHON)" -m venv "$(VENV)"

# The package comes first, as it is the one that asks the driver which CuPy and NVRTC fit.
$(VENV)/installed: pyproject.toml | $(BIN)/pip
	@echo "Installing into $(VENV). The first time takes a few minutes."
	$(INSTALL) .
	extra=$$("$(BIN)/workbench" doctor --extra) && $(INSTALL) ".[$$extra]"
	@touch "$@"

$(VENV)/installed-lab: $(VENV)/installed
	$(INSTALL) ".[lab]"
	@touch "$@"

$(VENV)/installed-dev: $(VENV)/installed
	$(INSTALL) ".[dev]"
	@touch "$@"
