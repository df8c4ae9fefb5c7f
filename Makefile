# Every target sets up what it needs in a virtual environment inside this folder.
PYTHON ?= python3
PROMPT ?= What is the capital of France?
RACES ?= speed
PARSERS ?= gguf_files whisper_files bundles sessions tool_calls
BIN = .venv/bin
PEERS_BIN = .venv-peers/bin

.PHONY: run test lint test-peers test-gpu test-arm test-windows test-npu fuzz bench

run: .venv/base
	@$(BIN)/ovenbird run HuggingFaceTB/SmolLM2-135M-Instruct "$$PROMPT" --quantize q8_0 --temperature 0

test: .venv/test
	$(BIN)/pytest -q -n 2

lint: .venv/test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# These two need a C++ compiler, for llama-cpp-python; the page's tests need `chromium` on the PATH.
test-peers: .venv-peers/all
	$(PEERS_BIN)/pytest -q -m peers

bench: .venv-peers/all
	$(PEERS_BIN)/python -m benchmarks $(RACES)

# Needs Debian's apt-get and qemu-user. The three processors get the i8mm, dot product and portable kernels.
test-arm: .venv/base
	for processor in max neoverse-n1 cortex-a72; do \
		QEMU_CPU=$$processor PYTHON=$(BIN)/python tests/systems/under_qemu.sh .venv-arm -m pytest -q -k "not openvino" \
			tests/backends/test_ops.py tests/backends/cpu/test_same_bits.py || exit; \
	done

# Needs micromamba, and Debian's wine, wine64 and binutils-mingw-w64-x86-64.
test-windows: .venv/base
	PYTHON=$(BIN)/python tests/systems/under_wine.sh .venv-windows -m pytest -q -n 2

# Needs the same. Intel's NPU compiler comes only with OpenVINO for Windows.
test-npu: .venv/base
	PYTHON=$(BIN)/python tests/systems/under_wine.sh .venv-windows -m pytest -q tests/systems/npu_compiler.py

# Needs micromamba. It runs all of the gpu backend's tests on a software driver; `make test` runs a few on any adapter.
# Without the driver the tests would all skip, so it is looked for first. Most of their time goes to compiling kernels
# that run once, so the driver is told not to optimise them.
test-gpu: .venv/test
	tests/systems/on_software_gpu.sh .venv-vulkan $(BIN)/ovenbird devices | grep llvmpipe
	GALLIVM_PERF=nopt tests/systems/on_software_gpu.sh .venv-vulkan $(BIN)/pytest -q -n 2 -m "" tests/backends/gpu

fuzz: .venv/test
	$(BIN)/python -m pip install -q --group fuzz
	for target in $(PARSERS); do $(BIN)/python -m tests.fuzz $$target || exit; done

export PROMPT

.venv/base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q "pip>=25.1"
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/test: .venv/base
	$(BIN)/python -m pip install -q -e ".[audio,litert,openvino]" --group test
	touch $@

.venv-peers/all: pyproject.toml
	$(PYTHON) -m venv .venv-peers
	$(PEERS_BIN)/python -m pip install -q "pip>=25.1"
	$(PEERS_BIN)/python -m pip install -q -e ".[audio,litert,openvino,ray]" --group test --group peers
	touch $@
