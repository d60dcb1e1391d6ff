PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

# Two heads of the same size: one hears the last second, and the other the second before that. The synthetic
# speakers have different voices and keep talking for a while, so the one with the fresh sound should win.
DEMO_FIT := $(BIN)/heads fit --features demo/cache --fusion audio --calibrate --seeds 0,1,2 --epochs 30 --lr 0.002

demo: .venv/installed
	rm -rf demo
	$(BIN)/egocache sample demo/easycom --minutes 7 --height 144
	$(BIN)/egocache extract --dataset easycom --root demo/easycom --backbone tiny --context 2 --frame-tokens 8 --out demo/cache
	$(DEMO_FIT) --audio-delay 1 --out demo/delayed-audio
	$(DEMO_FIT) --out demo/recent-audio
	$(BIN)/heads compare demo/delayed-audio demo/recent-audio | grep -E '^A:|^Measure|mAP|^Does|SYNTHETIC'
	$(BIN)/heads report demo/delayed-audio demo/recent-audio --out demo/report.html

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
