PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
ENGINES := .venv-engines/.ready

# Tests start hundreds of processes, and each would compile the package and vLLM again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup setup-engines demo docs lint test test-slurm test-engines test-standin test-gpu test-long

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

# A compute node has no network, so this installs nothing: it takes .venv, or else $(PYTHON).
test-gpu:
	PYTHONPATH=$(CURDIR)/toolkit$${PYTHONPATH:+:$$PYTHONPATH} \
		$(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu_check.py $(OPTIONS)

test-long: $(READY) $(ENGINES)
	$(BIN)/pytest -m 'long and not engines'
	.venv-engines/bin/pytest -m 'long and engines'
