PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test test-quick lint check-install bench models

demo: $(VENV)/.core
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(BIN)/pytest -n auto --dist worksteal $(ARGS)

test-quick: $(VENV)/.dev
	$(BIN)/pytest -n auto --dist worksteal -m 'not slow and not real and not exported' $(ARGS)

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

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
