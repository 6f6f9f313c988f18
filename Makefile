PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CHAT_MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
NATIVE := $(shell find native -name '*.cpp' -o -name '*.h')
NATIVE_TESTS := $(shell find tests/native examples -name '*.c' -o -name '*.cpp' -o -name '*.h')
SOURCES := src tools tests benchmarks examples
DEV := $(VENV)/.dev-packages $(VENV)/.built
FUZZ_SECONDS ?= 600
# What `make test-all` runs: every test that CI leaves out, and that needs no GPU.
PARTS ?= test-slow test-soak test-install test-sanitizers test-wasm test-windows check-macos fuzz

# The tests start many processes, and each would compile every module that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: chat setup lint format docs web wasm bench figures gpu gpu-wheels
.PHONY: test test-arm test-x86 test-sanitizers-short test-all test-tools
.PHONY: test-slow test-soak test-install test-sanitizers test-wasm test-windows check-macos fuzz

chat: $(VENV)/.packages $(VENV)/.built
	$(BIN)/tokenmill chat $(CHAT_MODEL) --quantization q8

# With --jobs, the kernels compile while the packages install.
setup: $(DEV)

test: $(DEV)
	$(BIN)/python -m tests.support.peers
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder $(TESTS)

# Needs CMake and Debian's g++-aarch64-linux-gnu and qemu-user. A Cortex-A53 has no dot product,
# and a Neoverse N1 has no i8mm.
test-arm:
	cmake -S . -B build/arm -DTOKENMILL_COMPARE_KERNELS=ON -DCMAKE_BUILD_TYPE=Emulated \
		-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
		-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_EXE_LINKER_FLAGS=-static \
		-DTOKENMILL_SHARED=OFF
	cmake --build build/arm --parallel 2
	qemu-aarch64 -cpu max build/arm/compare_kernels neon_i8mm
	qemu-aarch64 -cpu neoverse-n1 build/arm/compare_kernels neon_dot
	qemu-aarch64 -cpu cortex-a53 build/arm/compare_kernels portable
	tests/native/arm_example.sh build/arm

# Needs CMake, GCC, Debian's libsimde-dev, and a processor with AVX2.
test-x86:
	cmake -S . -B build/model -DTOKENMILL_COMPARE_KERNELS=ON -DTOKENMILL_MODEL=ON
	cmake --build build/model --parallel 2 --target check_detection compare_kernels
	build/model/check_detection
	build/model/compare_kernels amx

test-sanitizers-short: $(DEV)
	tests/native/short_run/run.sh $(BIN)/python

test-all:
	MAKE="$(MAKE)" tests/run_all.sh test-tools $(PARTS)

# Installs the Debian packages that the parts need, and names the programs that it cannot install.
test-tools:
	.ci/debian-packages all
	@for program in git micromamba node npm; do \
		command -v $$program > /dev/null || missing="$$missing $$program"; \
	done; \
	[ -z "$$missing" ] || { echo "Install these, and put them on the path:$$missing" >&2; exit 1; }

# Some of these tests run the program that test-arm builds.
test-slow: test-arm
	$(MAKE) test TESTS="-m slow --ignore=tests/install"

test-soak: $(DEV)
	$(BIN)/python -m benchmarks.soak --threads 1

test-install: $(DEV)
	$(BIN)/pytest -m slow tests/install $(TESTS)

test-windows: export WINEPREFIX = $(CURDIR)/build/wine
test-windows: export WINEDEBUG = -all
test-windows: export WINEDLLOVERRIDES = winedbg.exe=d
test-windows: $(DEV) $(VENV)/.cross-packages
	$(BIN)/mypy --strict --platform win32 src
	tests/platforms/cross_build.sh x86_64-w64-mingw32 runtime compare_kernels
	wine winecfg -v win10
	wine build/x86_64-w64-mingw32/compare_kernels.exe $$($(BIN)/python -c \
		'from tokenmill.native import _native; print(_native.supported_instruction_sets()[-1])')
	tests/platforms/wine.sh $(BIN)/python

check-macos: export ZIG = $(abspath $(BIN))/python-zig
check-macos: $(DEV) $(VENV)/.cross-packages
	$(BIN)/mypy --strict --platform darwin src
	tests/platforms/cross_build.sh aarch64-macos.12.0 runtime
	tests/platforms/cross_build.sh x86_64-macos.12.0 runtime

test-sanitizers: $(DEV)
	tests/native/sanitize.sh $(BIN)/python address,undefined
	tests/native/sanitize.sh $(BIN)/python thread

fuzz: $(DEV)
	tests/native/fuzz/run.sh $(BIN)/python $(FUZZ_SECONDS)

lint: $(DEV)
	$(BIN)/ruff check $(SOURCES)
	$(BIN)/ruff format --check $(SOURCES)
	$(BIN)/mypy --strict src tools
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE) $(NATIVE_TESTS)

# Needs Node. The result is committed, so that installing does not.
web:
	cd web && npm ci --ignore-scripts && npm run --silent build && npm run --silent format

# Needs Node and micromamba, which fetches emscripten. The result is committed too.
wasm: web
	node web/runtime/wasm.js build

test-wasm:
	node web/runtime/wasm.js compare

# Rewrites the generated parts of docs/ from the code.
docs: $(DEV)
	$(BIN)/python -m tools.reference

format: $(DEV)
	$(BIN)/ruff check --select I --fix $(SOURCES)
	$(BIN)/ruff format $(SOURCES)
	$(BIN)/clang-format -i $(NATIVE) $(NATIVE_TESTS)

bench: $(DEV)
	$(BIN)/python -m benchmarks.versus_llama_cpp $(ARGS)

figures: $(DEV)
	$(BIN)/python -m benchmarks.report $(ARGS)

# Fetches the wheels that a bare GPU host lacks into .gpu-wheels, which then goes with the source.
gpu-wheels:
	$(PYTHON) -m benchmarks.gpu_host gather $(ARGS)

# On a host with torch and a GPU of 24 GB or more. It needs no network and no virtual environment.
gpu:
	$(PYTHON) -m benchmarks.gpu_host run $(ARGS)

$(VENV)/.pip:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'pip>=26.3'
	touch $@

$(VENV)/.built: pyproject.toml CMakeLists.txt $(NATIVE) | $(VENV)/.pip
	$(BIN)/pip install --no-deps --editable .
	touch $@

$(VENV)/.packages: pyproject.toml | $(VENV)/.pip
	$(BIN)/pip install --only-deps .
	touch $@

$(VENV)/.dev-packages: pyproject.toml | $(VENV)/.pip
	$(BIN)/pip install --only-deps --no-compile '.[dev]' $(PIP_OPTIONS)
	touch $@ $(VENV)/.packages

# Zig compiles for macOS, and nanobind's sources go into the extension for Windows.
$(VENV)/.cross-packages: | $(VENV)/.pip
	$(BIN)/pip install 'nanobind>=2.9' ziglang
	touch $@
