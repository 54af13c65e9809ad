PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SDK ?= docker
STAGE ?= build/space

.PHONY: run test lint bench rules space

run: $(VENV)/.app
	$(BIN)/python app.py

# Many tests start the command line, and each would compile it anew under PYTHONDONTWRITEBYTECODE.
test: $(VENV)/.dev
	$(BIN)/python -m compileall -q inspector
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

rules: $(VENV)/.app
	$(BIN)/python -m inspector.operations.rules

# The Hub refuses a git push with binaries in its history, so only what the app needs is uploaded.
space: $(VENV)/.app
	@test -n "$(SPACE)" || { echo "Name the Space: make space SPACE=owner/name [SDK=gradio]"; exit 2; }
	rm -rf "$(STAGE)" && mkdir -p "$(STAGE)"
	tar -c --exclude __pycache__ app.py inspector docs Dockerfile pyproject.toml requirements.txt | tar -x -C "$(STAGE)"
	sed 's/^sdk: docker$$/sdk: $(SDK)/' README.md > "$(STAGE)/README.md"
	$(BIN)/hf upload "$(SPACE)" "$(STAGE)" . --repo-type space --delete "inspector/*"

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.app: requirements.txt pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -r requirements.txt
	$(BIN)/python -m pip install --no-deps -e .
	touch $@

$(VENV)/.dev: requirements-dev.txt $(VENV)/.app
	$(BIN)/python -m pip install -r requirements-dev.txt
	touch $@
