"""mypy and pyright accept the manual's examples, and refuse misspelt names."""

import inspect
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import get_args

import pytest
import torch

import ranvier as rv
from ranvier import static_types, typing
from ranvier.functional.activations import ACTIVATIONS
from ranvier.initializers.lookup import BUILT_IN
from ranvier.training.objective.terms import LOSSES, METRICS
from tests.api import typed_program
from tests.test_docs import BLOCK, PAGES
from tests.test_layout import ROOT

# mypy would spend most of its time on these, and no example depends on their types.
UNREAD = """
    torch._dynamo torch._inductor torch._export torch._functorch torch._higher_order_ops
    torch._subclasses torch._refs torch._decomp torch._prims torch.ao torch.distributed torch.fx
    torch.onnx torch.testing._internal sympy transformers
"""
MYPY_SETTINGS = f"""
[mypy]
check_untyped_defs = True
[mypy-{",".join(f"{name}.*" for name in UNREAD.split())}]
follow_imports = skip
"""


def test_the_literals_are_the_names_that_work():
    assert set(get_args(typing.ActivationName)) == set(ACTIVATIONS)
    assert set(get_args(typing.InitializerName)) == set(BUILT_IN)
    assert set(get_args(typing.LossName)) == set(LOSSES)
    assert set(get_args(typing.MetricName)) == set(METRICS)


@pytest.mark.parametrize("name", ["Input", "Weight"])
def test_a_type_checker_sees_the_real_arguments(name):
    real, seen = getattr(rv, name), getattr(static_types, name)
    assert not issubclass(real, torch.Tensor)
    ours, theirs = (inspect.signature(f).parameters for f in (real.__init__, seen.__new__))
    assert list(ours.values())[1:] == list(theirs.values())[1:]


def test_what_the_checkers_must_accept_runs():
    typed_program.symbols_are_tensors()
    typed_program.calls_have_types(rv.Input("batch seq 8"), True)
    typed_program.attention_has_types(rv.Input("batch seq 8"))
    typed_program.a_block_passes_options_to_a_custom_attention(rv.Input("batch seq 8"))
    typed_program.names_are_accepted("cross_entropy")


def install(site):
    """Lay the package out as its wheel does. Checkers cannot follow an editable install."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    for package, folder in settings["package-dir"].items():
        target = site.joinpath(*package.split("."))
        shutil.copytree(ROOT / folder, target, ignore=shutil.ignore_patterns("__pycache__"))


def program_of(page):
    """The page's examples, each on the lines where the page has it."""
    text, program = page.read_text(), ""
    for block in BLOCK.finditer(text):
        program += "\n" * (text.count("\n", 0, block.start(1)) - program.count("\n")) + block[1]
    return program


@pytest.mark.interop
def test_both_checkers_find_the_mistakes_and_nothing_else(request):
    home = request.config.cache.mkdir("type_checkers")  # mypy's cache holds paths, so they stay
    site, programs = home / "site", home / "programs"
    for folder in (site, programs):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
    install(site)
    for page in PAGES:
        (programs / f"{page.stem.replace('-', '_')}_md.py").write_text(program_of(page))
    lines = Path(shutil.copy(typed_program.__file__, programs)).read_text().splitlines()
    wrong = {f"typed_program.py:{n}" for n, line in enumerate(lines, 1) if line.endswith("# wrong")}
    (programs / "mypy.ini").write_text(MYPY_SETTINGS)
    (programs / "pyrightconfig.json").write_text('{"include": ["*.py"]}')

    def start(*arguments):
        command = [sys.executable, "-m", *arguments]
        environment = {**os.environ, "PYTHONPATH": str(site)}
        return subprocess.Popen(
            command, cwd=programs, env=environment, stdout=subprocess.PIPE, text=True
        )

    with (
        start("mypy", "--cache-dir", home / "mypy", ".") as mypy,
        start("pyright", "--outputjson", "--pythonpath", sys.executable) as pyright,
    ):
        from_mypy, from_pyright = mypy.stdout.read(), json.load(pyright.stdout)

    found = {"mypy": dict(re.findall(r"^(\S+:\d+): error: (.*)", from_mypy, re.M))}
    found["pyright"] = {
        f"{Path(each['file']).name}:{each['range']['start']['line'] + 1}": each["message"]
        for each in from_pyright["generalDiagnostics"]
        if each["severity"] == "error"
    }
    assert wrong and from_pyright["summary"]["filesAnalyzed"] == len(PAGES) + 1
    faults = [
        f"{checker}: {line}: {errors.get(line, 'no error')}"
        for checker, errors in found.items()
        for line in sorted(wrong ^ errors.keys())
    ]
    assert not faults, "\n".join(faults)
