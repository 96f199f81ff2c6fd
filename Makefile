PYTHON ?= python3
VENV ?= .venv
OLDEST_VENV ?= build/venv-oldest
NEWEST_VENV ?= build/venv-newest
BIN := $(VENV)/bin
FOLDERS := shapes functional initializers optimizers ops graph layers runtime models debug training
PYTEST := pytest -q -n auto --maxprocesses 4

# The oldest Python and the oldest dependencies that pyproject.toml admits.
READ_PROJECT := import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]
OLDEST_PYTHON ?= python$(subst >=,,$(shell $(PYTHON) -c '$(READ_PROJECT); print(project["requires-python"])'))
MINIMUMS = $(subst >=,==,$(shell $(PYTHON) -c '$(READ_PROJECT); print(*project["dependencies"])'))

.PHONY: demo test test-interop test-oldest test-newest lint types docs wheel bench linked
.PRECIOUS: $(VENV)/with-%

demo: $(VENV)/with-demo
	$(BIN)/python examples/digits.py

test: $(VENV)/with-test
	$(BIN)/$(PYTEST)

test-interop: $(VENV)/with-test $(VENV)/with-interop
	$(BIN)/pytest -q -n auto --maxprocesses 2 --dist loadfile -m "interop or pretrained"

test-oldest:
	$(OLDEST_PYTHON) -m venv $(OLDEST_VENV)
	$(OLDEST_VENV)/bin/pip install --quiet --editable ".[test]" $(MINIMUMS)
	$(OLDEST_VENV)/bin/$(PYTEST) $(ARGS)

# Name the newest Python that you have: make test-newest PYTHON=python3.14
test-newest:
	$(PYTHON) -m venv $(NEWEST_VENV)
	$(NEWEST_VENV)/bin/pip install --quiet --upgrade --upgrade-strategy eager --editable ".[test]"
	$(NEWEST_VENV)/bin/$(PYTEST) $(ARGS)

lint: $(VENV)/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

types: $(VENV)/with-lint $(VENV)/with-test linked
	cd build/linked && $(abspath $(BIN))/mypy --config-file $(CURDIR)/pyproject.toml -p ranvier -m pytest_ranvier

docs: $(VENV)/with-docs linked
	$(BIN)/mkdocs build

# Static tools cannot follow setuptools' folder mapping, so they read the package through links.
linked:
	rm -rf build/linked/ranvier && mkdir -p build/linked/ranvier
	ln -s $(abspath $(FOLDERS) api/cli $(wildcard api/*.py)) build/linked/ranvier
	ln -sf $(abspath pytest_ranvier.py) build/linked

wheel: $(VENV)/with-lint
	$(BIN)/python -m build --quiet

bench: $(VENV)/with-bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/with-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
