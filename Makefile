PYTHON ?= python3
IMAGE ?= gpuslice:dev
# Test processes, each with a sandbox of its own. With 0, pytest runs the tests itself.
WORKERS ?= 2
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses=$(WORKERS) --dist=loadgroup --no-loadscope-reorder
# Installs the named package at its locked version.
PIP_INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --no-compile --no-deps -c requirements-dev.lock

# The demo's packages are installed without bytecode. Python must keep what it compiles, or every process pays again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install binaries demo test test-quick test-slow test-versions test-gates lint manifests image

install: .venv/installed

# With only py-rattler, which is enough to start fetching Kubernetes.
.venv/created: requirements-dev.lock
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gpuslice needs Python 3.11 or later; try: make PYTHON=python3.11")'
	@echo "Creating .venv"
	@$(PYTHON) -m venv .venv
	@$(PIP_INSTALL) py-rattler
	@touch $@

.venv/runtime: .venv/created pyproject.toml requirements.lock
	@echo "Installing gpuslice and its libraries"
	@$(PIP_INSTALL) uv
	@$(BIN)/python hack/install.py -r requirements.lock -e .
	@# Compiles what the commands import, while Kubernetes is still being fetched.
	@$(BIN)/gpuslice --help >/dev/null
	@touch $@

.venv/installed: .venv/runtime
	@echo "Installing the development tools"
	@$(BIN)/python hack/install.py -r requirements-dev.lock
	@$(BIN)/python -m compileall -q -j0 .venv/lib
	@touch $@

# etcd, Kubernetes and Helm, into the user's cache.
binaries: .venv/created
	@$(BIN)/python -m gpuslice.sandbox.binaries

demo:
	@$(MAKE) --no-print-directory --silent --jobs=2 binaries .venv/runtime
	$(BIN)/gpuslice sandbox demo examples

test: install
	$(PYTEST) -m "not slow"

# The tests that need no cluster.
test-quick: install
	$(PYTEST) -m "not cluster and not slow"

# The image, a real `helm install`, and installs from a wheel and from git.
test-slow: install
	$(BIN)/pytest -m slow

# `make test` covers the newest version.
test-versions: install
	$(PYTEST) -m "sandbox and not slow" --kubernetes-version 1.25
	$(PYTEST) -m "sandbox and not slow" --kubernetes-version 1.30

# What Kubernetes 1.35 to 1.37 turn on, as far as 1.34 can run it.
test-gates: install
	$(PYTEST) -m "sandbox and not slow" $(addprefix --feature-gate=,$(shell cat tests/feature-gates.txt))

manifests: install
	$(BIN)/python manifests/generate.py

image:
	docker build -t $(IMAGE) .

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy gpuslice webhook allocator certs benchmarks hack manifests/generate.py
	$(BIN)/lint-imports
	find gpuslice benchmarks tests -name '*.[ch]' -o -name '*.cpp' | xargs $(BIN)/clang-format --dry-run -Werror
