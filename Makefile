PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
FOLDERS := shapes functional initializers optimizers graph layers models debug training

.PHONY: demo test test-interop lint types wheel bench
.PRECIOUS: $(VENV)/with-%

demo: $(VENV)/with-demo
	$(BIN)/python examples/digits.py

test: $(VENV)/with-test
	$(BIN)/pytest -q -n auto --maxprocesses 4

test-interop: $(VENV)/with-test $(VENV)/with-interop
	$(BIN)/pytest -q -n auto --maxprocesses 2 --dist loadfile -m "interop or pretrained"

lint: $(VENV)/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy cannot follow setuptools' folder mapping, so it reads the package through links.
types: $(VENV)/with-lint
	mkdir -p build/types/ranvier
	ln -sfn $(abspath $(FOLDERS) $(wildcard api/*.py)) build/types/ranvier
	cd build/types && $(abspath $(BIN))/mypy --config-file $(CURDIR)/pyproject.toml -p ranvier

wheel: $(VENV)/with-lint
	$(BIN)/python -m build --quiet

bench: $(VENV)/with-bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/with-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
