PYTHON ?= python3
BIN := .venv/bin
QUIET := HF_HUB_DISABLE_PROGRESS_BARS=1 TRANSFORMERS_VERBOSITY=error

.PHONY: demo test test-avx2 test-aarch64 test-hub test-wheel test-browser test-versions readme fuzz fuzz-engine lint format bench bench-precision bench-serving bench-tool bench-startup bench-scale bench-memory bench-verifier test-gpu bench-gpu clean

demo: .venv/.dev
	$(BIN)/python -m sample_models demo
	$(BIN)/frostfold optimize build/models/demo.pt2
	$(BIN)/frostfold bench build/models/demo.pt2 build/models/demo.frozen.pt2 --seconds 1 --min-speedup 1

test: .venv/.dev
	$(BIN)/pytest -q -n 2

# The tests whose kernels or rounding depend on the processor, as one without AVX-512 runs them.
AVX2 := ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2 FROSTFOLD_ISA=avx2
test-avx2: .venv/.dev
	$(AVX2) $(BIN)/pytest -q -n 2 tests/precision tests/targets tests/verification tests/api/test_split.py

# The engine's kernels, compiled for aarch64 and run in an emulator.
test-aarch64: .venv/.emulator
	$(BIN)/pytest -q -n 2 -p tests.runtime.engine.aarch64 tests/runtime/engine/test_kernels.py

test-hub: .venv/.dev
	$(QUIET) $(BIN)/pytest -q -m 'hub or slow'

test-wheel: .venv/.dev
	PYTHON=$(PYTHON) bash .ci/wheel

test-browser: .venv/.dev
	$(BIN)/pytest -q -m browser

# Each torch writes its files first, so that the suite of every other can read them.
TORCHES ?= 2.11.0 2.13.0 newest
test-versions: $(TORCHES:%=build/torch/%/.dev)
	rm -rf build/exchange
	for torch in $(TORCHES); do build/torch/$$torch/bin/python -m tests.stored_files build/exchange/$$torch || exit; done
	for torch in $(TORCHES); do FROSTFOLD_EXCHANGE=build/exchange build/torch/$$torch/bin/pytest -q -n 2 || exit; done

readme: .venv/.dev
	$(BIN)/python -m sample_models demo
	$(BIN)/python docs/render_report.py build/models/demo.pt2 docs/report.svg

PROGRAMS ?= 20000
fuzz: .venv/.dev
	FROSTFOLD_PROGRAMS=$(PROGRAMS) $(BIN)/pytest -q -n 2 -m '' tests/test_random_programs.py tests/api/test_random_programs_changed.py tests/files/test_mutated_files.py

# In rounds, since a process keeps every kernel that it has compiled.
FIRST_SEED ?= 0
fuzz-engine: .venv/.dev
	for seed in $$(seq $(FIRST_SEED) 2000 $$(($(PROGRAMS) - 1))); do \
		FROSTFOLD_SEED=$$seed FROSTFOLD_PROGRAMS=2000 $(BIN)/pytest -q -n 2 tests/runtime/engine/test_random_programs.py || exit; \
	done

lint: .venv/.dev build/packages
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(IN_PLACE) $(BIN)/lint-imports --no-cache

format: .venv/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: .venv/.bench
	rm -f build/bench/*.portable.pt2 build/bench/*.cpu.pt2
	$(QUIET) $(BIN)/python -m benchmarks.race --save build/bench/speedups.json $(ARGS)
	$(BIN)/python -m benchmarks.chart build/bench/speedups.json build/bench/speedups.svg

bench-precision: .venv/.bench
	$(QUIET) $(BIN)/python -m benchmarks.precision $(ARGS)

bench-serving: .venv/.serving
	$(QUIET) $(BIN)/python -m benchmarks.serving $(ARGS)

bench-tool bench-startup bench-scale bench-memory bench-verifier: .venv/.dev
	$(QUIET) $(BIN)/python -m benchmarks.$(@:bench-%=%) $(ARGS)

# These use the machine's own Python and torch, and install nothing.
IN_PLACE := PYTHONPATH=build/packages:$$PYTHONPATH

# Without platformdirs, the cache needs a folder.
test-gpu bench-gpu: export FROSTFOLD_CACHE ?= build/cache

test-gpu: build/packages
	$(IN_PLACE) $(PYTHON) -m pytest -q -m gpu tests/gpu

bench-gpu: build/packages
	$(IN_PLACE) $(PYTHON) -m benchmarks.gpu $(ARGS)

build/packages:
	mkdir -p $@
	ln -sfn ../../optimizer $@/frostfold
	ln -sfn ../../cli $@/frostfold_cli

clean:
	rm -rf build

.venv/.dev: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@

build/torch/%/.dev: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q --upgrade $(if $(filter newest,$*),torch,torch==$*) -e '.[dev]'
	touch $@

.venv/.emulator: .venv/.dev
	$(BIN)/pip install -q -c constraints.txt -e '.[emulator]'
	touch $@

# pip builds llama.cpp for this processor, which takes some minutes.
.venv/.serving: .venv/.dev
	CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" $(BIN)/pip install -q -c constraints.txt --no-binary llama-cpp-python -e '.[bench-serving]'
	touch $@

.venv/.bench: .venv/.dev
	$(BIN)/pip install -q -c constraints.txt -e '.[bench]'
	touch $@
