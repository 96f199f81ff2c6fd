"""Every example in the docstrings and the Markdown pages runs, and prints what it shows.

The calls in the pages' tables do not run, so they are held to the real signatures.
"""

import ast
import contextlib
import doctest
import importlib
import inspect
import io
import linecache
import operator
import re
import sys
import types
from inspect import Parameter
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


PREFIXES = {"rv": rv, "L": rv.layers, "F": rv.functional}
HOMES = [*PREFIXES.values(), rv.shapes, rv.initializers, rv.optimizers, rv.training, rv.debug]
OTHER_LIBRARIES = {"torch", "torch.optim", "Keras", "Axon"}


def calls_in_tables(text):
    """Each call in a table, apart from the columns that are headed by another library."""
    for table in re.findall(r"(?:^\|.*\n)+", text, flags=re.M):
        header, _, *rows = (re.split(r"(?<!\\)\|", line) for line in table.splitlines())
        ours = [
            cell
            for row in rows
            for title, cell in zip(header, row, strict=False)
            if title.strip() not in OTHER_LIBRARIES
        ]
        for code in re.findall(r"`([^`]*)`", " ".join(ours)):
            # A table may write a call as a signature, with a bare `*` or a keyword with no value.
            code = re.sub(r"=(?=[,)])", "=...", re.sub(r"\*, (\w+)=?", r"\1=", code))
            with contextlib.suppress(SyntaxError):
                yield from (n for n in ast.walk(ast.parse(code)) if isinstance(n, ast.Call))


def check_call(call, function):
    """Raise `TypeError` unless `function` takes these arguments. `...` stands for any others."""
    signature = inspect.signature(function)
    kinds = {parameter.kind for parameter in signature.parameters.values()}
    written = [ast.unparse(argument) for argument in call.args]
    args = [text for text in written if text != "..." and not text.startswith("*")]
    keywords = dict.fromkeys(keyword.arg for keyword in call.keywords if keyword.arg)
    if any(text.startswith("*") for text in written) and Parameter.VAR_POSITIONAL not in kinds:
        raise TypeError("it takes no *arguments")
    if len(keywords) < len(call.keywords) and Parameter.VAR_KEYWORD not in kinds:
        raise TypeError("it takes no **keywords")
    is_complete = args == written and "..." not in [ast.unparse(k.value) for k in call.keywords]
    bound = (signature.bind if is_complete else signature.bind_partial)(*args, **keywords)
    for name, text in bound.arguments.items():
        if isinstance(text, str) and text != name and text in signature.parameters:
            raise TypeError(f"{text} stands in the place of {name}")


def wrong_calls(text):
    for call in calls_in_tables(text):
        name = ast.unparse(call.func)
        prefix, _, rest = name.partition(".")
        if prefix in PREFIXES and "(" not in name:
            candidates = [operator.attrgetter(rest)(PREFIXES[prefix])]
        else:
            candidates = [getattr(home, name) for home in HOMES if name in home.__all__]
        errors = []
        for function in candidates:
            try:
                check_call(call, function)
            except TypeError as error:
                errors.append(error)
        if errors and len(errors) == len(candidates):
            yield f"{ast.unparse(call)}: {errors[0]}"


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_calls_in_tables_fit_the_signatures(page):
    assert list(wrong_calls(page.read_text())) == []


@pytest.mark.parametrize(
    "call",
    [
        "rv.quantize(model, *patterns)",
        "rv.quantize(model, **options)",
        "rv.save(model)",
        "rv.save(path, model)",
        "Dense(units, *, size=)(x)",
        "print(rv.optimize(model, 1, 2, 3))",
    ],
)
def test_a_wrong_call_in_a_table_is_found(call):
    assert len(list(wrong_calls(f"| Keras | Ranvier |\n|---|---|\n| `{call}` | `{call}` |\n"))) == 1
