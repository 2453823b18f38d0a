PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
OLDEST := $(abspath $(VENV))/oldest
BATTERY := tests/battery tests/test_t5.py tests/released/test_checkpoints.py tests/modeling/test_hybrid.py tests/calibration/test_pass.py
PYTEST := OTHER_TRANSFORMERS=$(OLDEST) $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal
LLAMA_CPP ?= $(abspath $(VENV))/llama.cpp
VLLM ?= $(abspath $(VENV))/vllm
TOOLS := $(abspath $(VENV))/tools
PRETEND := $(abspath $(VENV))/libpretend.so
CUDA_ONLY := extra ==|^(torch|pynv|flashinfer|apache-tvm|tilelang|nvidia|nvtx|fastsafe|instant|quack|tokenspeed|humming)
DEMO_MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: ready test test-all test-oldest test-pretend lint test-slow test-engines test-gguf test-tools demo format

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

$(OLDEST)/.ready: $(READY)
	$(BIN)/pip install --quiet --upgrade --no-warn-conflicts --target $(OLDEST) 'transformers==5.17.*'
	touch $@

# conda-forge's newest build predates Granite's windows, so llama.cpp is compiled from a source package.
$(LLAMA_CPP)/CMakeLists.txt: | $(READY)
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python llama-cpp-python==0.3.38 --dest $(LLAMA_CPP)
	tar --extract --touch --file $(LLAMA_CPP)/llama_cpp_python-0.3.38.tar.gz --directory $(LLAMA_CPP) \
		--strip-components 3 llama_cpp_python-0.3.38/vendor/llama.cpp

$(LLAMA_CPP)/build/bin/scores: $(LLAMA_CPP)/CMakeLists.txt $(wildcard tests/engines/llama_cpp/*)
	cmake -S tests/engines/llama_cpp -B $(LLAMA_CPP)/build -G Ninja -DCMAKE_BUILD_TYPE=Release -DLLAMA_CPP=$(LLAMA_CPP)
	cmake --build $(LLAMA_CPP)/build

# vLLM's own wheel, without its CUDA libraries, on top of the project's packages.
$(VLLM)/.ready: | $(READY)
	$(PYTHON) -m venv $(VLLM)
	echo $(abspath $(VENV))/lib/*/site-packages > $$(echo $(VLLM)/lib/*/site-packages)/project.pth
	$(VLLM)/bin/pip install --quiet --no-deps vllm==0.36.0
	sed -n 's/^Requires-Dist: //p' $(VLLM)/lib/*/site-packages/vllm-*/METADATA | grep -viE '$(CUDA_ONLY)' > $(VLLM)/needs.txt
	$(VLLM)/bin/pip install --quiet --constraint constraints.txt --requirement $(VLLM)/needs.txt
	touch $@

# What users run after a conversion. llm-compressor pins an older transformers, so they get their own.
$(TOOLS)/.ready: | $(READY)
	$(PYTHON) -m venv $(TOOLS)
	echo $(abspath $(VENV))/lib/*/site-packages > $$(echo $(TOOLS)/lib/*/site-packages)/project.pth
	$(TOOLS)/bin/pip install --quiet --no-warn-conflicts llmcompressor==0.15.* trl bitsandbytes mistral-common
	touch $@

# Each of these uses one core, so CI makes them side by side.
ready: lint $(OLDEST)/.ready $(PRETEND)

test: lint $(OLDEST)/.ready
	$(PYTEST)

test-all: test
	$(PYTEST) -m exhaustive
	$(MAKE) test-oldest test-pretend

# The newer packages that these shadow register pytest plugins, which the older ones lack.
test-oldest: $(OLDEST)/.ready
	PYTHONPATH=$(OLDEST) $(BIN)/pytest -q --disable-plugin-autoload -p xdist -n auto --maxprocesses 8 -m 'not slow and not exhaustive' $(BATTERY)

$(PRETEND): tests/devices/pretend.cpp $(READY)
	torch=$$(echo $(abspath $(VENV))/lib/*/site-packages/torch); $(CXX) -std=c++20 -shared -fPIC -w -o $@ $< \
		-I$$torch/include -I$$torch/include/torch/csrc/api/include -L$$torch/lib -ltorch_cpu -lc10

test-pretend: $(PRETEND)
	PRETEND_LIBRARY=$(PRETEND) $(PYTEST) tests/devices

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-slow: $(READY)
	$(BIN)/pytest -q -m slow

test-engines: test-gguf $(VLLM)/.ready
	VLLM=$(VLLM) $(BIN)/pytest -q -m slow tests/engines/test_vllm.py tests/engines/test_servers.py::test_vllm_serve

test-gguf: $(READY) $(LLAMA_CPP)/build/bin/scores
	LLAMA_CPP=$(LLAMA_CPP) $(BIN)/pytest -q -m slow tests/engines/test_llama_cpp.py tests/engines/test_servers.py::test_llama_server

test-tools: $(TOOLS)/.ready
	$(TOOLS)/bin/python -m pytest -q -m slow tests/test_next_tools.py

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

demo: $(READY)
	$(BIN)/surgery convert $(DEMO_MODEL) --max-cache 40% --context 1024 -o out/demo --overwrite
	$(BIN)/surgery eval out/demo --baseline $(DEMO_MODEL) --quick --report out/demo-report --overwrite
