PYTHON ?= python3
BIN := .venv/bin
# Tests read the real vocabularies of Llama 3.1, Qwen2.5 and Ministral out of these packages, and import none of them.
VOCABULARIES := llama-models==0.3.0 dashscope==2.0.2 mistral-common==1.13.1

.PHONY: install demo test

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[test]'
	touch $@

.venv/vocabularies: .venv/installed
	$(BIN)/pip download --quiet --no-deps --only-binary :all: --dest $@ $(VOCABULARIES)
	touch $@

demo: install
	$(BIN)/accelerate launch recipes/run.py recipes/quickstart.yaml

test: install .venv/vocabularies
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal
