# Each target but gpu-check sets up what it needs in .venv.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := $(CURDIR)/.venv/bin
PIP_OPTIONS := --quiet --no-compile
NATIVE := setup.py CMakeLists.txt $(shell find csrc -type f)

.PHONY: demo test test-slow test-all test-gpu-sim test-torch-suite test-models lint format soak \
	reference benchmarks gpu-check check-installs check-torch-versions check-oldest-transformers

demo: .venv/built
	$(BIN)/tpcomm generate -n 2 $(ARGS)

# More workers than cores, since many tests wait for a deadline.
PYTEST = PATH="$(BIN):$$PATH" pytest -n 3 --dist loadfile

test: .venv/dev .venv/built
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: .venv/dev .venv/built
	$(PYTEST) -m slow $(ARGS)

test-all: test test-slow

# The second run delays all work on side streams and the third on default streams, to expose races.
SIMULATED = scripts/simulate-gpus 2 python -m pytest -m gpu -n 3 --dist loadfile
OF_STREAMS = tests/gpu/test_nccl.py tests/nccl/test_overlap.py tests/nccl/test_messages.py \
	tests/process_group

test-gpu-sim: .venv/built
	$(SIMULATED) $(ARGS)
	TPCOMM_SIM_SIDE_LAG_US=2000 $(SIMULATED) $(OF_STREAMS)
	TPCOMM_SIM_DEFAULT_LAG_US=2000 $(SIMULATED) $(OF_STREAMS)

test-torch-suite: .venv/dev .venv/built
	$(BIN)/python -m tests.torch_suite $(ARGS)

test-models: .venv/dev .venv/built
	$(BIN)/python -m tests.models.sweep $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: .venv/dev
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_SOURCES)

reference: .venv/dev .venv/built
	$(BIN)/python scripts/reference.py

# ARGS=--help gives the parts and their limits. Without the variable, torch prints a C++ stack
# whenever a killed rank takes the store with it.
soak: .venv/dev .venv/built
	TORCH_CPP_LOG_LEVEL=ERROR $(BIN)/python -m tests.soak $(ARGS)

# Run with ARGS=--benchmark-autosave, and after a change with
# ARGS="--benchmark-compare --benchmark-compare-fail=median:20%".
benchmarks: .venv/dev .venv/built
	PATH="$(BIN):$$PATH" pytest benchmarks $(ARGS)

# A wheel, the sdist and a git URL, with and without nvcc, each in a new environment.
check-installs: .venv/dev
	$(BIN)/python scripts/check_installs.py $(ARGS)

# The tests on torch 2.11 and on the newest torch, with one wheel.
check-torch-versions: .venv/dev
	$(BIN)/python scripts/check_torch_versions.py $(ARGS)

# The tests of loading, tokenizers and chat templates, on the oldest transformers and gguf that the
# llama extra allows.
oldest = $(1)==$(shell sed -n 's/^llama = .*"$(1)>=\([0-9.]*\)".*/\1/p' pyproject.toml)
check-oldest-transformers: .venv/dev .venv/built
	$(BIN)/pip install $(PIP_OPTIONS) --no-deps --upgrade --target .venv/oldest \
		$(call oldest,transformers) $(call oldest,gguf)
	PYTHONPATH=.venv/oldest $(PYTEST) -m 'not slow' tests/generate tests/models \
		tests/llama/test_files.py tests/llama/test_gguf.py tests/finetune/test_data.py \
		tests/finetune/test_templates.py $(ARGS)

# Uses the Python and torch that it finds, and no network.
gpu-check:
	$(PYTHON) scripts/gpu_check.py $(ARGS)

CXX_SOURCES = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.venv/torch:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install $(PIP_OPTIONS) '$(TORCH)'
	touch $@

.venv/built: .venv/torch pyproject.toml $(NATIVE)
	$(BIN)/pip install $(PIP_OPTIONS) --editable '.[llama]'
	touch $@

# The tests check tpcomm's NCCL declarations against the real header, which a CPU torch lacks.
.venv/dev: .venv/torch pyproject.toml
	$(BIN)/pip install $(PIP_OPTIONS) --editable '.[dev]'
	$(BIN)/pip show --quiet nvidia-nccl-cu13 2>/dev/null || \
		$(BIN)/pip install $(PIP_OPTIONS) --no-deps nvidia-nccl-cu13==2.28.9
	touch $@ .venv/built
