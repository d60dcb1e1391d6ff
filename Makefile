PYTHON ?= python3
BIN := .venv/bin

# pip would spend minutes compiling modules that we never import. Python compiles and keeps those that we do.
INSTALL := $(BIN)/pip install --quiet --no-compile --editable
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint

# Two heads of the same size: one hears the last second, and the other the second before that. The synthetic
# speakers have different voices and keep talking for a while, so the one with the fresh sound should win.
# The audit is left out, since importing transformers for it is slow on a first run.
DEMO_FIT := $(BIN)/heads fit --features demo/cache --fusion audio --calibrate --epochs 30 --lr 0.002

demo: .venv/installed
	rm -rf demo
	$(BIN)/egocache sample demo/easycom --minutes 7 --height 144
	$(BIN)/egocache extract --dataset easycom --root demo/easycom --backbone tiny --streams audio --no-audit --out demo/cache
	$(DEMO_FIT) --audio-delay 1 --out demo/delayed-audio
	$(DEMO_FIT) --out demo/recent-audio
	$(BIN)/heads compare demo/delayed-audio demo/recent-audio | grep -E '^A:|^Measure|mAP|^Does|SYNTHETIC'
	$(BIN)/heads report demo/delayed-audio demo/recent-audio --out demo/report.html

# The tests free and take large arrays all the time, so malloc is told to keep them.
PYTEST := MALLOC_MMAP_THRESHOLD_=1000000000 MALLOC_TRIM_THRESHOLD_=1000000000 OMP_NUM_THREADS=1 \
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

test: .venv/installed-dev
	$(PYTEST) -m "not slow"

test-all: .venv/installed-dev
	$(PYTEST)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(INSTALL) '.[dev]'
	touch $@ .venv/installed
