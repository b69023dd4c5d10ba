PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: setup demo lint test test-slurm test-long

setup: $(READY)

$(READY): setup.cfg env/pins.txt env/setup.sh
	PYTHON=$(PYTHON) env/setup.sh .venv
	touch $@

demo: $(READY)
	$(BIN)/rankshift demo

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: $(READY)
	$(BIN)/pytest

test-slurm: $(READY)
	$(BIN)/pytest -m 'slurm and not long'

test-long: $(READY)
	$(BIN)/pytest -m long
