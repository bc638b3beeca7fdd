PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST_ARGS ?=
PIP_ARGS ?=
WORKERS ?= 2
FAULTS ?= 200
SEED ?= 1
# A Python with the package and its `gpu-test` extra. vLLM pins a PyTorch of its own, so it cannot share .venv.
GPU_PYTHON ?= .venv-gpu/bin/python

# Installing the package builds the preload library and the verify script, so their sources count too.
INSTALLED_FROM := pyproject.toml constraints.txt $(wildcard runtime/floorplan/preload/*.[ch] runtime/floorplan/preload/guard/*.c runtime/floorplan/verify/*.py)
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check $(PIP_ARGS) --constraint constraints.txt --editable

.PHONY: test-exports resizes rehearse protocols help venv demo test test-gpu lint testbed faults upgrade several-gpus release system-packages

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-8s %s\n", $$1, $$2}' Makefile

venv: $(VENV)/.dev ## Build .venv with everything

demo: $(VENV)/.demo ## Place the examples on a real control plane; needs no GPU and no root
	@$(BIN)/python -m testbed demo

test: system-packages venv ## Run every check
	@$(MAKE) --no-print-directory --jobs=2 lint testbed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n $(WORKERS) --dist=loadgroup --no-loadscope-reorder $(PYTEST_ARGS)

test-gpu: $(filter .venv-gpu/%,$(GPU_PYTHON)) ## Run a one-node cluster and every other GPU test on this host's idle GPU
	$(GPU_PYTHON) runtime/build_payload.py
	FLOORPLAN_TEST_GPU=1 $(GPU_PYTHON) -m pytest $(or $(PYTEST_ARGS),tests/gpu)

test-exports: $(filter .venv-gpu/%,$(GPU_PYTHON)) ## Open compacted models in vLLM, ONNX Runtime and sentence-transformers; a CPU build of vLLM will do
	FLOORPLAN_TEST_GPU=1 $(GPU_PYTHON) -m pytest tests/gpu/test_gaugelasso_exports.py $(PYTEST_ARGS)

rehearse: venv ## Run the compaction benchmarks on tiny models, on a CPU
	$(BIN)/python -m pytest tests/gaugelasso/rehearse_benchmarks.py

lint: venv ## Check style, types and imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

faults: system-packages $(VENV)/.demo ## Kill components at random under load (FAULTS=200 SEED=1); needs root
	$(BIN)/python -m testbed faults --count $(FAULTS) --seed $(SEED)

resizes: system-packages $(VENV)/.demo ## The same while borrowers are resized and moved; needs root
	$(BIN)/python -m testbed faults --resizing --count $(FAULTS) --seed $(SEED)

protocols: ## Generate the kubelet's protobuf classes, with the protoc of the oldest protobuf that is supported
	$(PYTHON) -m venv $(VENV)/protoc && $(VENV)/protoc/bin/pip install --quiet grpcio-tools==1.70.0
	cd deviceplugin && $(abspath $(VENV))/protoc/bin/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. floorplan_deviceplugin/kubelet/protocols/*.proto

upgrade: system-packages venv ## Upgrade real nodes from the last release, under running tenants; needs root
	$(BIN)/python -m pytest tests/cluster/upgrade_from_release.py

several-gpus: system-packages venv ## Run partitions and whole-GPU pods on real nodes with four recorded chips each; needs root
	$(BIN)/python -m pytest tests/cluster/several_gpus.py

release: $(VENV)/.demo ## Build and push the images and the chart to REGISTRY=host/path
	@PATH="$$PATH:$$($(BIN)/python -m testbed tools)" scripts/release.sh

testbed: venv
	$(BIN)/python -m testbed prepare

system-packages:
	@scripts/system-packages.sh

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Floorplan needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: $(INSTALLED_FROM) | $(BIN)/python
	$(INSTALL) '.[demo]'
	@touch $@

$(VENV)/.dev: $(INSTALLED_FROM) | $(BIN)/python
	$(INSTALL) '.[dev]'
	@touch $@ $(VENV)/.demo

.venv-gpu/bin/python:
	$(PYTHON) -m venv .venv-gpu
	$@ -m pip install --quiet --editable '.[gpu-test]' || { rm $@; false; }
