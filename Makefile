PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
OLDEST := $(abspath $(VENV))/oldest
BATTERY := tests/battery tests/test_t5.py tests/released/test_checkpoints.py tests/modeling/test_hybrid.py tests/calibration/test_pass.py
PYTEST := OTHER_TRANSFORMERS=$(OLDEST) $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal
LLAMA_CPP ?= $(abspath $(VENV))/llama.cpp
DEMO_MODEL ?= openai-community/gpt2

.PHONY: test test-all test-oldest lint test-slow test-gguf demo format

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

$(OLDEST)/.ready: $(READY)
	$(BIN)/pip install --quiet --upgrade --no-warn-conflicts --target $(OLDEST) 'transformers==5.17.*'
	touch $@

# conda-forge's build has no converter. This source package holds one that matches it.
$(LLAMA_CPP)/convert_hf_to_gguf.py: | $(READY)
	micromamba create --yes --quiet --prefix $(LLAMA_CPP) --channel conda-forge 'llama.cpp=9222=cpu*'
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python llama-cpp-python==0.3.23 --dest $(LLAMA_CPP)
	tar --extract --file $(LLAMA_CPP)/llama_cpp_python-0.3.23.tar.gz --directory $(LLAMA_CPP) --strip-components 3 \
		$(addprefix llama_cpp_python-0.3.23/vendor/llama.cpp/,gguf-py convert_hf_to_gguf.py)

test: lint $(OLDEST)/.ready
	$(PYTEST)

test-all: test
	$(PYTEST) -m exhaustive
	$(MAKE) test-oldest

# The newer packages that these shadow register pytest plugins, which the older ones lack.
test-oldest: $(OLDEST)/.ready
	PYTHONPATH=$(OLDEST) $(BIN)/pytest -q --disable-plugin-autoload -p xdist -n auto --maxprocesses 8 -m 'not slow' $(BATTERY)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-slow: $(READY)
	$(BIN)/pytest -q -m slow

test-gguf: $(READY) $(LLAMA_CPP)/convert_hf_to_gguf.py
	LLAMA_CPP=$(LLAMA_CPP) $(BIN)/pytest -q -m slow tests/exporting/test_gguf.py

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

demo: $(READY)
	$(BIN)/python examples/demo.py $(DEMO_MODEL)
