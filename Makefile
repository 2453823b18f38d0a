PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
OLDEST := $(abspath $(VENV))/oldest
BATTERY := tests/test_battery.py tests/test_t5.py tests/test_versions.py tests/modeling/test_hybrid.py tests/calibration/test_pass.py
DEMO_MODEL ?= openai-community/gpt2

.PHONY: test test-oldest lint test-slow demo format

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

$(OLDEST)/.ready: $(READY)
	$(BIN)/pip install --quiet --upgrade --no-warn-conflicts --target $(OLDEST) 'transformers==5.17.*'
	touch $@

test: lint $(OLDEST)/.ready
	OTHER_TRANSFORMERS=$(OLDEST) $(BIN)/pytest -q -n auto --maxprocesses 8

test-oldest: $(OLDEST)/.ready
	PYTHONPATH=$(OLDEST) $(BIN)/pytest -q -n auto --maxprocesses 8 $(BATTERY)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-slow: $(READY)
	$(BIN)/pytest -q -m slow

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

demo: $(READY)
	$(BIN)/python examples/demo.py $(DEMO_MODEL)
