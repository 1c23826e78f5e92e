PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip --quiet --disable-pip-version-check
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q
# Tests read the real vocabularies of Llama 3.1, Qwen2.5 and Ministral out of these packages, and import none of them.
VOCABULARIES := llama-models==0.3.0 dashscope==2.0.2 mistral-common==1.13.1

.PHONY: install demo lint check test

install: .venv/installed

demo: install
	$(BIN)/conftuner run quickstart

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

check: lint
	$(PYTEST) -m 'not slow'

test: lint .venv/vocabularies
	$(PYTEST) -n 2 --dist worksteal

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) install --no-compile --constraint constraints.txt --editable .
	touch $@

.venv/installed-for-tests: .venv/installed
	$(PIP) install --no-compile --constraint constraints.txt --editable '.[test]'
	touch $@

.venv/vocabularies: .venv/installed
	$(PIP) download --no-deps --only-binary :all: --dest $@ $(VOCABULARIES)
	touch $@
