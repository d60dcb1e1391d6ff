PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/installed
	rm -rf demo
	$(BIN)/egocache sample demo/easycom --minutes 7
	$(BIN)/egocache extract --dataset easycom --root demo/easycom --backbone tiny --out demo/cache
	$(BIN)/heads fit --features demo/cache --fusion global --calibrate --out demo/global
	$(BIN)/heads fit --features demo/cache --fusion sva --calibrate --out demo/sva
	$(BIN)/heads report demo/global demo/sva --out demo/report.html

# The tests free and take large arrays all the time, so malloc is told to keep them.
test: export MALLOC_MMAP_THRESHOLD_ = 1000000000
test: export MALLOC_TRIM_THRESHOLD_ = 1000000000
test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/installed
