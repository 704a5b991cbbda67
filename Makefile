PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-slow gpu-check lint format gl sims

install: .venv/installed gl

demo: install
	$(BIN)/allweather evaluate --task walker-walk --policy reference --adapter dmc --episodes 5

sims: .venv/sims

test: lint
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

test-slow: install sims
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[sam]"
	$(BIN)/pytest -m slow

gpu-check: install
	$(BIN)/python scripts/gpu_check.py gpu-check.md

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

gl: .venv/installed
	@sh scripts/install-gl.sh $(BIN)/python

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "allweather needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[dev]"
	@# From Python 3.13 on, dm_control installs only without labmaze, which no task here uses.
	$(BIN)/python -m pip install --quiet --constraint constraints.txt absl-py dm-env lxml
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --no-deps dm_control
	@touch $@

# Their own requirements would downgrade NumPy, and add OpenCV and the old gym.
.venv/sims: .venv/installed
	$(BIN)/python -m pip install --constraint constraints.txt numba termcolor
	$(BIN)/python -m pip install --constraint constraints.txt --no-deps robosuite robodesk
	@touch $@
