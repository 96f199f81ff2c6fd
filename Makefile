PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
FOLDERS := shapes functional initializers optimizers graph layers runtime models debug training

.PHONY: demo test test-interop lint types docs wheel bench linked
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

types: $(VENV)/with-lint $(VENV)/with-test linked
	cd build/linked && $(abspath $(BIN))/mypy --config-file $(CURDIR)/pyproject.toml -p ranvier

docs: $(VENV)/with-docs linked
	$(BIN)/mkdocs build

# Static tools cannot follow setuptools' folder mapping, so they read the package through links.
linked:
	rm -rf build/linked/ranvier && mkdir -p build/linked/ranvier
	ln -s $(abspath $(FOLDERS) $(wildcard api/*.py)) build/linked/ranvier

wheel: $(VENV)/with-lint
	$(BIN)/python -m build --quiet

bench: $(VENV)/with-bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/with-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
