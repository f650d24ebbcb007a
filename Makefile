# Each target sets up what it needs in $(VENV). etcd comes from ASYNCRDZV_ETCD, from PATH, or
# else from conda-forge, through the extra [local].
PYTHON ?= python3
# Pinned, since a bare `torch` can mean gigabytes of CUDA.
TORCH ?= 2.13.0
OLDEST_AND_NEWEST_TORCH = 2.9.1 2.16.0
TESTS ?= tests/torch/elastic/test_last_commit.py::test_a_kill_an_arrival_and_a_checkpoint
VENV ?= .venv
BIN = $(VENV)/bin
OLDEST_VENV ?= $(VENV)-oldest
WORKERS ?= 4
RUN_PYTEST = python -m pytest -q -n $(WORKERS) --dist worksteal
PYTEST = $(BIN)/$(RUN_PYTEST)
# Container images often set this, and every process would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

# A minute's worth of tests that use every dependency but torch.
SMOKE_TESTS = tests/cli tests/job tests/runtime tests/store tests/etcd/test_security.py \
	tests/local/test_binary.py tests/rendezvous/test_rounds.py tests/rendezvous/lifeline
TESTS_WITHOUT_TORCH = tests/cli tests/etcd tests/faults tests/job tests/local tests/protocol \
	tests/rendezvous tests/runtime tests/store tests/compatibility/test_shared_job.py
QUICK_TESTS = tests/cli tests/job tests/protocol tests/rendezvous tests/runtime tests/store \
	tests/training tests/compatibility/test_surface.py tests/compatibility/test_shared_job.py \
	tests/torch/data tests/torch/state/test_state.py tests/torch/torchrun/test_conf.py
CLUSTER_PACKAGES = iproute2 munge nftables openssl slurm-client slurmctld slurmd

.PHONY: test check setup lint docs demo bench soak
.PHONY: test-all test-clusters test-slow test-oldest test-oldest-quick test-torch test-torch-versions

# Side by side, since installing and linting use only one core each.
test:
	$(MAKE) -j4 lint docs test-all

test-all: setup
	$(PYTEST) -m 'not slow'

test-slow: setup test-oldest-quick
	$(PYTEST) -m slow

check: lint
	$(PYTEST) $(QUICK_TESTS)

setup: $(VENV)/installed

# pip installs torch, since it follows a site's choice of build, and uv the rest, since it is far
# quicker. Neither compiles its 15,000 files: the import compiles those that are used.
$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q --no-compile torch==$(TORCH) uv
	$(BIN)/uv pip install -q --python $(BIN)/python -e '.[dev]' torch==$(TORCH)
	$(BIN)/python -c 'import asyncrdzv.lightning, asyncrdzv.transformers'
	touch $@

# Without torch, whose oldest release is the business of test-torch-versions.
$(OLDEST_VENV)/installed: pyproject.toml
	$(PYTHON) -m venv --clear $(OLDEST_VENV)
	$(PYTHON) tests/compatibility/oldest.py > $(OLDEST_VENV)/constraints.txt
	$(OLDEST_VENV)/bin/python -m pip install -q -c $(OLDEST_VENV)/constraints.txt -e '.[local]' \
		pytest pytest-timeout pytest-xdist trustme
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

test-clusters: setup $(VENV)/kubernetes/bin/kubectl
	dpkg -s $(CLUSTER_PACKAGES) > /dev/null || \
		{ apt-get update && apt-get install -y --no-install-recommends $(CLUSTER_PACKAGES); }
	TEST_CLUSTERS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal --timeout 900 tests/clusters

$(VENV)/kubernetes/bin/kubectl: | setup
	$(BIN)/python -m tests.clusters.kubernetes_lab

test-oldest: $(OLDEST_VENV)/installed
	$(OLDEST_VENV)/bin/$(RUN_PYTEST) $(TESTS_WITHOUT_TORCH)

test-oldest-quick: $(OLDEST_VENV)/installed
	$(OLDEST_VENV)/bin/$(RUN_PYTEST) $(SMOKE_TESTS)

test-torch: setup
	$(PYTEST) tests/torch

test-torch-versions: setup
	set -e; for version in $(OLDEST_AND_NEWEST_TORCH); do \
		$(BIN)/uv venv -q --allow-existing --python $(BIN)/python $(VENV)-torch-$$version; \
		$(BIN)/uv pip install -q --python $(VENV)-torch-$$version/bin/python -e '.[local]' \
			torch==$$version numpy pytest pytest-timeout pytest-xdist; \
		$(VENV)-torch-$$version/bin/$(RUN_PYTEST) $(TESTS); \
	done
