PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Each test process starts Ray with every core, so more than two gain little.
PARALLEL ?= --numprocesses 2 --dist loadfile

.PHONY: install demo test test-full lint accept-code bench test-gpu bench-gpu

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/study run demo

# No network, root or system package.
test: install
	$(BIN)/python -m pytest -m "not full" $(PARALLEL)

# What needs the network, strace, Chromium, LaTeX or the real data in STUDY_DATA.
test-full: install
	$(BIN)/python -m pytest -m full $(PARALLEL)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# After a change to the training code that keeps its results, or that raises a `version`.
accept-code: install
	$(BIN)/python -m trainables.accept_code

# Every row is measured, and the status is 1 if any missed its target.
bench: install
	missed=0; speed="$(BIN)/python -m benchmarks.step_speed"; \
	$$speed || missed=1; \
	$$speed --backbone resnet50 --steps 10 --workers 1 || missed=1; \
	$$speed --backbone resnet50 --task webcam:dslr --steps 2 --repeats 2 --workers 1 || missed=1; \
	exit $$missed

# These two install nothing. The tests need only torch, torchvision, timm, safetensors, scipy, rich, joblib and pytest.
test-gpu:
	$(PYTHON) -m pytest tests/gpu

# It takes about 15 minutes. With no STUDY_DATA, it uses generated images and random weights.
bench-gpu:
	$(PYTHON) -m benchmarks.gpu_speed $(if $(STUDY_DATA),,--generated) $(OPTIONS)
