"""The folders' order, and what importing the package may do."""

import ast
import graphlib
import importlib
import importlib.util
import re
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FOLDERS = """
    shapes functional initializers optimizers ops graph layers runtime models debug training api
""".split()  # noqa: SIM905


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(["ranvier", *(part for part in parts if part not in ("api", "__init__"))])


SOURCES = {module_name(path): path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")}


def modules_imported_by(path):
    """Ranvier's own, including those imported inside a function or only for type checking."""
    package = module_name(path.with_name("__init__.py"))
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in SOURCES)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for name in (f"{source}.{alias.name}" for alias in node.names if source in SOURCES):
                yield name if name in SOURCES else source


def folders_imported_by(path):
    return {SOURCES[name].relative_to(ROOT).parts[0] for name in modules_imported_by(path)}


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_imports_only_from_those_before_it(folder):
    allowed = set(FOLDERS[: FOLDERS.index(folder) + 1])
    imports = {path: set(folders_imported_by(path)) for path in (ROOT / folder).rglob("*.py")}
    assert any(imports.values())
    assert {path.name: used - allowed for path, used in imports.items() if used - allowed} == {}


def test_no_files_import_each_other_in_a_circle():
    imports = {name: set(modules_imported_by(path)) for name, path in SOURCES.items()}
    assert set(graphlib.TopologicalSorter(imports).static_order()) == set(SOURCES)


def test_no_folder_holds_more_than_twenty_files():
    counts = Counter(path.parent for path in SOURCES.values())
    assert [folder for folder, count in counts.items() if count > 20] == []


def test_the_followers_import_no_check():
    followers = [path for path in SOURCES.values() if path.parent.name == "followers"]
    imported = {name for path in followers for name in modules_imported_by(path)}
    assert imported and not any(".checks" in name for name in imported)


def test_torchs_private_interfaces_stand_in_four_files():
    private = re.compile(
        r"^[^\"\n]*(\btorch(\.\w+)*\._(?!_)|from torch\S* import .*\b_[a-z])", re.M
    )
    users = {name for name, path in SOURCES.items() if private.search(path.read_text())}
    assert {name for name in users if not name.startswith("ranvier.graph.fake.")} == {
        "ranvier.shapes.torch_internals",
        "ranvier.functional.recurrent.compiled_kernels",
        "ranvier.optimizers.bridge.fused",
        "ranvier.ops.aten",
    }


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
