PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
SAMPLES := samples/CREDITS.txt
RUST_SOURCES := Cargo.toml Cargo.lock $(shell find rust -name '*.rs' -o -name Cargo.toml)

.PHONY: demo docs examples lint test test-training

# Enrol one photo of each of 40 people, and identify the others.
demo: $(VENV)/.built $(SAMPLES)
	$(BIN)/python examples/demo.py samples demo

test: $(VENV)/.built $(SAMPLES)
	cargo test --locked -p facewarp-core
	$(BIN)/pytest -q -ra -n auto --maxprocesses 4

# On Linux, pip's PyTorch brings gigabytes of GPU libraries. A CPU build that is in $(VENV) already is kept.
test-training: $(VENV)/.built
	$(BIN)/pip install -q --group training
	$(BIN)/mypy
	$(BIN)/pytest -q training/test_*.py

lint: $(VENV)/.built
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	cargo fmt --check
	PYO3_PYTHON=$(abspath $(BIN)/python) cargo clippy --locked --all-targets -- -D warnings

# The manual, with the API and command references that are generated from the code. A warning fails the build.
docs: $(VENV)/.built
	$(BIN)/pip install -q --group docs
	mkdir -p build
	$(BIN)/typer facewarp.cli utils docs --name facewarp --title "Command reference" --output build/commands.md
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . build/manual

# Store what the manual's examples print now. `make test` compares it.
examples: $(VENV)/.built $(SAMPLES)
	$(BIN)/python -m devtools.docs_runner samples

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q "pip>=26"
	$(BIN)/pip install -q --group dev
	touch $@

$(VENV)/.built: $(VENV)/.installed $(RUST_SOURCES)
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pip install -q --no-build-isolation -e ".[dask]"
	touch $@

$(SAMPLES): | $(VENV)/.built
	$(BIN)/facewarp samples samples
