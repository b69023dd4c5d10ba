BIN := .venv/bin
GPU_PYTHON := $(or $(PYTHON),$(wildcard $(BIN)/python),python3)
PYTHON ?= python3
WHEELS ?= build/wheels
READY := .venv/.ready
ENGINES := .venv-engines/.ready

# Tests start hundreds of processes, and each would compile the package and vLLM again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup setup-engines demo docs lint test test-slurm test-engines test-standin test-long
.PHONY: gpu-wheels test-gpu

setup: $(READY)

$(READY): setup.cfg env/pins.txt env/setup.sh
	PYTHON=$(PYTHON) env/setup.sh .venv
	touch $@

setup-engines: $(ENGINES)

$(ENGINES): setup.cfg env/pins.txt env/engine-pins.txt env/setup.sh env/setup-engines.sh
	PYTHON=$(PYTHON) env/setup-engines.sh .venv-engines
	touch $@

demo: $(READY)
	$(BIN)/rankshift demo

docs: $(READY)
	$(BIN)/python docs/keys.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: $(READY)
	$(BIN)/pytest

test-slurm: $(READY)
	$(BIN)/pytest -m 'slurm and not engines and not long'

test-engines: $(ENGINES)
	.venv-engines/bin/pytest -m 'engines and not long'

test-standin: $(READY)
	$(BIN)/pytest -m 'standin and not engines and not long'

gpu-wheels:
	$(GPU_PYTHON) env/gpu_wheels.py gather $(WHEELS)

# A compute node has no network. What its Python lacks comes from the wheels above.
test-gpu:
	$(GPU_PYTHON) env/gpu_wheels.py run $(WHEELS) benchmarks/gpu_check.py $(OPTIONS)

test-long: $(READY) $(ENGINES)
	$(BIN)/pytest -m 'long and not engines'
	.venv-engines/bin/pytest -m 'long and engines'
