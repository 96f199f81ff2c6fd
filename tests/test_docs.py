"""Every example in the docstrings and the Markdown pages runs, and prints what it shows."""

import contextlib
import doctest
import importlib
import io
import linecache
import re
import sys
import types
from pathlib import Path

import pytest
import torch

import ranvier as rv
from tests.test_layout import FOLDERS, ROOT, module_name

MODULES = [
    module_name(path)
    for folder in FOLDERS
    for path in sorted((ROOT / folder).rglob("*.py"))
    if ">>>" in path.read_text()
]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\s*^```text\n(.*?)^```$)?", re.M | re.S)
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


class Checker(doctest.OutputChecker):
    def check_output(self, want, got, optionflags):
        return super().check_output(want, got.removeprefix("ranvier.shapes.errors."), optionflags)


@pytest.mark.parametrize("name", MODULES)
def test_docstring_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"torch": torch, "nn": torch.nn, "rv": rv, "F": rv.functional, "L": rv.layers}
    names |= {"initializers": rv.initializers, "optimizers": rv.optimizers, "__name__": "example"}
    runner, report = doctest.DocTestRunner(Checker(), optionflags=FLAGS), io.StringIO()
    for test in doctest.DocTestFinder().find(importlib.import_module(name), globs=names):
        runner.run(test, out=report.write)
    assert runner.tries
    assert not runner.failures, report.getvalue()


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_markdown_examples(page, tmp_path, monkeypatch):
    """Each block runs as `model.py`. A text block after it is what it prints or raises."""
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("model")
    monkeypatch.setitem(sys.modules, "model", module)
    for code, shown in BLOCK.findall(page.read_text()):
        monkeypatch.setitem(
            linecache.cache, "model.py", (0, None, code.splitlines(True), "model.py")
        )
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                exec(compile(code, "model.py", "exec"), vars(module))
            except Exception as error:
                if type(error).__name__ not in shown:
                    raise
                print(
                    f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ()), sep="\n"
                )
        output = printed.getvalue()
        assert not shown or Checker().check_output(shown, output, FLAGS), f"{code}\n{output}"


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_relative_links_lead_somewhere(page):
    text = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", text)
    assert [target for target in targets if not Path(page.parent, target).exists()] == []
