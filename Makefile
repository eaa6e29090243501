PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
QUANTIZERS := .venv/.quantizers

.PHONY: install demo demo-stages test test-long test-all lint check-configs generated bench gpu-check

install: $(READY)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

$(QUANTIZERS): $(READY)
	$(BIN)/python -m pip install --constraint constraints.txt bitsandbytes
	touch $@

demo: $(READY)
	$(BIN)/python train.py --config configs/demo_critic.json --overwrite

demo-stages: $(READY)
	$(BIN)/python train.py --config configs/pipeline_small.json --overwrite

test: $(READY)
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m 'not long and not slow'

test-long: $(READY)
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m 'long and not slow'

test-all: test test-long $(QUANTIZERS)
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m slow

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-configs: $(READY)
	$(BIN)/diffusion-rl validate $(filter-out configs/schema.json,$(wildcard configs/*.json))
	$(BIN)/diffusion-rl schema | diff -q - configs/schema.json || { echo 'run: make generated'; exit 1; }

generated: $(READY)
	$(BIN)/diffusion-rl schema > configs/schema.json
	$(BIN)/python scripts/config_reference.py > docs/configuration-keys.md

bench: $(READY)
	$(BIN)/python -m benchmarks.race $(ARGS)

gpu-check: $(QUANTIZERS)
	HF_HUB_OFFLINE=1 $(BIN)/python -m benchmarks.gpu_check $(ARGS)
