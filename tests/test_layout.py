"""The folders' order, and what importing the package may do."""

import ast
import importlib
import importlib.util
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FOLDERS = """
    shapes functional initializers optimizers ops graph layers runtime models debug training api
""".split()  # noqa: SIM905


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(["ranvier", *(part for part in parts if part not in ("api", "__init__"))])


def folders_imported_by(path):
    package = module_name(path.with_name("__init__.py"))
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{source}.{alias.name}" for alias in node.names]
        else:
            continue
        for top, folder, *_ in (f"{name}.".split(".") for name in names):
            if top == "ranvier":
                yield folder if folder in FOLDERS else "api"


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_imports_only_from_those_before_it(folder):
    allowed = set(FOLDERS[: FOLDERS.index(folder) + 1])
    imports = {path: set(folders_imported_by(path)) for path in (ROOT / folder).rglob("*.py")}
    assert any(imports.values())
    assert {path.name: used - allowed for path, used in imports.items() if used - allowed} == {}


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = [module_name(path) for f in FOLDERS for path in (ROOT / f).rglob("__init__.py")]
    assert sorted(listed) == sorted(found)


def test_importing_and_composing_patch_nothing_and_load_nothing_heavy():
    program = """
import sys, torch
owners = torch, torch.Tensor, torch.nn.Module, torch.nn.functional
before = [dict(vars(owner)) for owner in owners]
import ranvier as rv
L = rv.layers
rv.Sequential("b 1 h w", L.Conv(2, 3), L.BatchNorm(), torch.sin, L.GlobalAvgPool(), L.Dense(2))
print([k for owner, was in zip(owners, before) for k in was if vars(owner)[k] is not was[k]])
print(sorted({"sympy", "torch._dynamo", "rich", "typeguard", "safetensors"} & set(sys.modules)))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.split() == ["[]", "[]"], result.stderr


@pytest.mark.parametrize("folder", FOLDERS)
def test_every_exported_name_exists(folder):
    module = importlib.import_module(module_name(ROOT / folder / "__init__.py"))
    assert [name for name in module.__all__ if not hasattr(module, name)] == []
