PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: tune test lint

tune: $(VENV)/installed
	$(BIN)/tunedb tune --quick

test: $(VENV)/installed
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
