PYTHON ?= python$(file < .python-version)
BIN := .venv/bin
# `cuda12` and `cpu` are extras, which pin torch themselves; see docs/install.md.
TORCH_EXTRA := $(filter-out cuda13,$(SYNTHFACES_TORCH_BUILD))
TORCH_PINS := ^(torch|torchvision|triton|cuda-.*|nvidia-.*)==
CONSTRAINTS := $(if $(TORCH_EXTRA),.venv/constraints.txt,constraints.txt)
FACEXLIB_VENV := .venv/facexlib
PRINT_SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
# Rules call `python`, which has to be the environment's.
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo setup test test-demo test-slurm test-slow test-gpu test-facexlib bench lint format generated pin

demo: setup
	$(BIN)/snakemake --cores all
	@echo "Open results/report.html"

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(if $(filter-out cuda12 cpu,$(TORCH_EXTRA)),$(error SYNTHFACES_TORCH_BUILD must be cuda13, cuda12 or cpu))
	$(PYTHON) -m venv .venv
	$(if $(TORCH_EXTRA),grep -v -E '$(TORCH_PINS)' constraints.txt > $(CONSTRAINTS))
	$(BIN)/pip install --constraint $(CONSTRAINTS) --editable '.[$(TORCH_EXTRA:%=%,)dev]'
	touch $@

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-demo: demo
	$(BIN)/pytest -m demo

test-slurm: setup
	$(BIN)/pytest -m "slurm and not slow"

test-slow: setup
	$(BIN)/pytest -m "slow or conda or container"

test-gpu: setup
	$(BIN)/pytest -m gpu

# A .pth file appends the main environment's packages, so only facexlib, its dependencies and an older numpy are installed.
$(FACEXLIB_VENV)/.installed: .venv/.installed
	$(BIN)/python -m venv --clear --without-pip $(FACEXLIB_VENV)
	$(BIN)/python $(PRINT_SITE_PACKAGES) > "$$($(FACEXLIB_VENV)/bin/python $(PRINT_SITE_PACKAGES))/main.pth"
	$(FACEXLIB_VENV)/bin/python -m pip install --no-compile --editable '.[facexlib]'
	touch $@

test-facexlib: $(FACEXLIB_VENV)/.installed
	$(FACEXLIB_VENV)/bin/python -m pytest -m facexlib tests/test_facexlib.py

bench: setup
	$(BIN)/pip install --constraint $(CONSTRAINTS) --editable '.[bench]'
	$(BIN)/python benchmarks/speed.py $(BENCH)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/snakefmt --check workflow
	$(BIN)/snakemake --lint

format: setup
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/snakefmt workflow

generated: setup
	$(BIN)/python tools/generate.py

# After changing what is installed in .venv.
pin:
	$(BIN)/pip list --format freeze --exclude-editable --exclude pip --exclude setuptools > constraints.txt
	$(BIN)/python tools/generate.py
