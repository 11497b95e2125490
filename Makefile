PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test test-quick lint check-install bench models rknn

demo: $(VENV)/.core
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(BIN)/pytest -n auto --dist worksteal $(ARGS)

test-quick: $(VENV)/.dev
	$(BIN)/pytest -n auto --dist worksteal -m 'not slow and not real and not exported and not rknn' $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

check-install: $(VENV)/.core
	$(BIN)/python .ci/check_install.py $(ARGS)

bench: $(VENV)/.bench models
	$(BIN)/python -m benchmarks $(ARGS)

# PyTorch gets an environment of its own, so that it has no say in what the benchmarks measure.
models: .venv-export/.ready
	.venv-export/bin/python -m benchmarks.export_models

.venv-export/.ready:
	$(PYTHON) -m venv .venv-export
	.venv-export/bin/pip install --quiet torch==2.13.0 transformers==5.27.1 onnx onnxscript onnxruntime \
		'onnxruntime-genai==0.18.*'
	touch $@

# Rockchip's toolkit fails beside a current onnx, so it gets an environment of its own. Its licence is Rockchip's.
rknn: .venv-rknn/.ready

.venv-rknn/.ready:
	$(PYTHON) -m venv .venv-rknn
	.venv-rknn/bin/pip install --quiet numpy==1.26.4 onnx==1.18.0 protobuf==4.25.4 onnxruntime==1.26.0 \
		torch==2.13.0 setuptools==80.9.0 psutil ruamel.yaml scipy tqdm opencv-python-headless fast-histogram
	.venv-rknn/bin/pip install --quiet --no-deps rknn-toolkit2==2.5.0
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
