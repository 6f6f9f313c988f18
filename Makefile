PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CHAT_MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
NATIVE := $(shell find native -name '*.cpp' -o -name '*.h')

.PHONY: chat test lint format bench

chat: $(VENV)/.installed
	$(BIN)/tokenmill chat $(CHAT_MODEL) --quantization q8

test: $(VENV)/.dev
	$(BIN)/python -m tests.support.peers
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=2 --dist=loadfile $(TESTS)

lint: $(VENV)/.dev
	$(BIN)/ruff check src tests benchmarks
	$(BIN)/ruff format --check src tests benchmarks
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(VENV)/.dev
	$(BIN)/ruff check --select I --fix src tests benchmarks
	$(BIN)/ruff format src tests benchmarks
	$(BIN)/clang-format -i $(NATIVE)

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks.versus_llama_cpp $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml CMakeLists.txt $(NATIVE) | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

$(VENV)/.dev: pyproject.toml CMakeLists.txt $(NATIVE) | $(BIN)/pip
	$(BIN)/pip install --editable '.[dev]'
	touch $@ $(VENV)/.installed
