# Each target sets up what it needs in $(VENV). etcd comes from ASYNCRDZV_ETCD, from PATH, or
# else from conda-forge, through the extra [local].
PYTHON ?= python3
# Pinned, since a bare `torch` can mean gigabytes of CUDA.
TORCH ?= 2.13.0
OLDEST_AND_NEWEST_TORCH = 2.9.1 2.14.1
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest -q -n 4 --dist worksteal

.PHONY: test setup lint docs demo bench soak test-torch test-torch-versions

test: lint docs
	$(PYTEST)

setup: $(VENV)/installed

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q torch==$(TORCH)
	$(BIN)/python -m pip install -q -e '.[dev]'
	touch $@

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: setup
	$(BIN)/mkdocs build --strict

demo: setup
	$(BIN)/python examples/demo.py $(if $(TEXT),"$(TEXT)")

# torchft imports only with this opentelemetry, which would downgrade protobuf for all in $(VENV).
$(VENV)/torchft: | setup
	$(BIN)/python -m pip install -q --target $@.partial --upgrade \
		opentelemetry-sdk==1.39.1 opentelemetry-exporter-otlp-proto-http==1.39.1
	$(BIN)/python -m pip install -q --target $@.partial --upgrade --no-deps torchft==0.2.0
	mv $@.partial $@

bench: setup $(VENV)/torchft
	$(BIN)/python -m tests.benchmarks $(ROWS)

soak: setup
	$(BIN)/python -m tests.faults.soak $(FLAGS)

test-torch: setup
	$(PYTEST) tests/torch

test-torch-versions:
	set -e; for version in $(OLDEST_AND_NEWEST_TORCH); do \
		$(MAKE) test-torch TORCH=$$version VENV=.venv-torch-$$version; \
	done
