PYTHON ?= python3
# Installed first, so that it can be pinned or given an index: make test TORCH='torch==2.2.0'
TORCH ?= torch>=2.2
BIN := .venv/bin
SAMPLE := sample_data --config sample_data/config.yaml

.PHONY: install demo test lint bench

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# Both commands must exit with 1, which means that they met the crash.
demo: install
	$(BIN)/lidaraudit replay $(SAMPLE) --out lidaraudit-cases/demo; test $$? -eq 1
	$(BIN)/lidaraudit reproduce lidaraudit-cases/demo/case-001; test $$? -eq 1

test: install
	$(BIN)/pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: install
	$(BIN)/python -m benchmarks $(TOPICS)
