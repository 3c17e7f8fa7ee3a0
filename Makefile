PYTHON ?= python3
# Installed first, so that it can be pinned or given an index: make test TORCH='torch==2.2.0'
TORCH ?= torch>=2.2
PYTHON_3_10 ?= python3.10
PYTHON_3_8 ?= python3.8
SPT_PACKAGES := torch==2.2.0 pytorch-lightning==2.2.5 'setuptools<80'
BIN := .venv/bin
SAMPLE := sample_data --config sample_data/config.yaml

.PHONY: install demo test test-oldest test-guard lint bench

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
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal

# The oldest libraries that are supported, which are those that SPT installs.
# These two use uv, since an old pip takes too long to resolve them.
test-oldest: install
	$(BIN)/uv venv --quiet --allow-existing --python $(PYTHON_3_10) .venv-oldest
	$(BIN)/uv pip install --quiet --python .venv-oldest $(SPT_PACKAGES) torch_geometric==2.3.0 numpy==1.26.4 \
		hypothesis pytest pytest-xdist --editable .
	.venv-oldest/bin/pytest -n auto --maxprocesses 8 tests/transforms tests/replay

# The guard alone, with no lidaraudit installed.
test-guard: install
	$(BIN)/uv venv --quiet --allow-existing --python $(PYTHON_3_8) .venv-guard
	$(BIN)/uv pip install --quiet --python .venv-guard $(SPT_PACKAGES) 'numpy<2' numba h5py hydra-core pytest
	.venv-guard/bin/python -m pytest --noconftest tests/guard

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: install
	$(BIN)/python -m benchmarks $(TOPICS)
