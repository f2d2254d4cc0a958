# Each target sets up .venv first, so all of them work on a fresh machine with Python 3.11+ and a C compiler.
PYTHON ?= python3
BIN := .venv/bin
PINS := torch==2.14.1 torchvision==0.29.1
VIEW := build/view/tcc

.PHONY: gpu-test gpu-bench gpu-build bench-operators graphs workloads demo test onnx-sweep test-published operators lint format view

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/installed
	$(BIN)/python -m pytest -n auto $(ARGS)

# Downloads two models from the Hugging Face hub, about 140 MB.
test-published: .venv/installed
	$(BIN)/python -m pytest -m published $(ARGS)

onnx-sweep: .venv/installed
	$(BIN)/python -m benchmarks.onnx_nodes --docs docs/onnx.md

# Every entry of PyTorch's operator database, compiled to C. Rewrites the table in the docs.
operators: .venv/installed
	$(BIN)/python -m tests.sweeps.opinfo --table docs/operators.md $(ARGS)

graphs: .venv/installed
	$(BIN)/python -m tests.sweeps.graphs --count 1000 $(ARGS)

# Every row at full size. For the simulator: make workloads ARGS="--small --target cuda-sim"
workloads: .venv/installed
	$(BIN)/python -m benchmarks.operators check $(ARGS)

bench-operators: .venv/installed
	$(BIN)/python -m benchmarks.operators time $(ARGS)

# These three need no install: they use .venv if there is one, and else the packages of $(PYTHON).
# MODELS="resnet18 mlp" picks models, and TARGET=cuda-sim rehearses with no GPU.
TARGET ?= cuda
BARE = PYTHONPATH=$(dir $(VIEW)):$$PYTHONPATH $(or $(wildcard $(BIN)/python),$(PYTHON))

gpu-test: view
ifdef MODELS
	$(BARE) -m benchmarks.gpu_race $(MODELS) --target $(TARGET) --engines tcc --seconds 0 $(ARGS)
else
	TCC_TEST_TARGET=$(TARGET) $(BARE) -m pytest tests/codegen/cuda $(ARGS)
endif

gpu-bench: view
	$(BARE) -m benchmarks.gpu_race $(MODELS) --target $(TARGET) $(ARGS)

gpu-build: view
	$(BARE) -m benchmarks.gpu_build $(MODELS) $(ARGS)

lint: .venv/installed view
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=$(dir $(VIEW)) $(BIN)/lint-imports

format: .venv/installed
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# The package as it is once installed, made of symlinks, for tools that cannot follow setup.py's mapping.
view:
	rm -rf $(VIEW)
	mkdir -p $(VIEW)
	for path in python/tcc/* frontend relay_ir codegen; do ln -s ../../../$$path $(VIEW)/; done

.venv/installed: setup.py
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --disable-pip-version-check $(PINS) -e ".[dev]"
	touch $@
