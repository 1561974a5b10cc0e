PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Many tests wait on a real daemon, so there are more workers than cores.
WORKERS ?= $(shell cores=$$(nproc); echo $$((cores < 5 ? 3 * cores : 16)))

# For `make packages`. docs/start/install.md explains these.
TARGET_PYTHON ?= $(shell $(PYTHON) -c 'import sys; print(*sys.version_info[:2], sep=".")')
FORMATS ?= deb rpm
MAINTAINER ?= $(shell git log -1 --format='%an <%ae>')

# Where .ci/unpack-tools puts Prometheus and llama.cpp.
export PATH := $(PATH):$(CURDIR)/.cache/prometheus/usr/bin:$(CURDIR)/.cache/llama/bin

.PHONY: run packages test lint test-install test-systemd test-packages test-kubernetes benchmark
.DELETE_ON_ERROR:

# Observe this machine's GPUs, or tune a simulated node if it has none. ARGS go to `dvfsd run`.
run: $(VENV)/.runtime
	@if $(BIN)/python -c 'from dvfsd.drivers import open_driver; assert open_driver().connect()' 2>/dev/null; \
	then exec $(BIN)/dvfsd run --config systemd/config.yaml $(ARGS); fi; \
	echo 'No NVIDIA GPU answers here (`dvfsd doctor` says why), so dvfsd will tune a simulated node.'; \
	exec $(BIN)/dvfsd run $(ARGS) --simulate

# Write a .deb and an .rpm to dist/.
packages: $(VENV)/.packages
	$(BIN)/python packaging/build_packages.py $(FORMATS) \
	--python "$(TARGET_PYTHON)" --maintainer "$(MAINTAINER)" --extras "$(EXTRAS)"

# Tests that need gcc, Prometheus, Slurm, llama.cpp, a browser or root are skipped without them, unless CI=true.
test: $(VENV)/.dev
	$(BIN)/pytest -ra --numprocesses $(WORKERS) --dist worksteal $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict dvfsd
	$(BIN)/lint-imports --no-cache

# Install from a wheel and from a git URL, on the oldest and the newest Python at hand.
test-install: $(VENV)/.dev
	$(BIN)/pytest -ra tests/system/check_install.py

# Run the unit under a real systemd in QEMU. Needs root, qemu-system-x86, debootstrap and gcc.
test-systemd: $(VENV)/.dev .cache/guest
	$(BIN)/pytest -ra tests/system/check_systemd.py

# Build the packages, and install, upgrade and remove them in a chroot and in QEMU. Needs lintian as well.
test-packages: $(VENV)/.dev .cache/guest
	$(BIN)/pytest -ra tests/system/check_packages.py $(ARGS)

# Run the chart on a real API server, and the image under a real kubelet in QEMU. Needs micromamba as well.
test-kubernetes: $(VENV)/.dev .cache/kubernetes .cache/wheels
	tests/system/isolated .cache/kubernetes/buildah \
	$(BIN)/pytest -ra tests/system/check_chart.py tests/system/check_image.py $(ARGS)

# The sections on measured curves run only with SWEEPS=DIR.
benchmark: $(VENV)/.dev
	$(BIN)/python -m benchmarks.savings $(if $(SWEEPS),"$(SWEEPS)") $(ARGS)

.cache/guest:
	tests/system/build-guest $@

.cache/kubernetes: | .cache/guest
	tests/system/build-kubernetes $@ .cache/guest

# The image is built with no network, for the guest's Python.
.cache/wheels: pyproject.toml | $(BIN)/pip
	$(BIN)/pip download --quiet --dest $@ --python-version 3.11 --only-binary=:all: '.[kubernetes]' hatchling tzdata
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10))' || \
	{ echo 'dvfsd needs Python 3.10 or later. Name one: make PYTHON=python3.12' >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.packages: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[packages]'
	@touch $@ $(VENV)/.runtime

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev,packages]'
	@touch $@ $(VENV)/.runtime $(VENV)/.packages
