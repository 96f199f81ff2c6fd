import os
import subprocess
import sys
import xml.etree.ElementTree as ElementTree

import pytest

from tests.test_layout import ROOT

SUITE = """
import threading, unittest
import pytest, torch
from torch import nn
import ranvier as rv

def slip():
    x = torch.rand(3, 3)
    return x / x.sum(1)

@pytest.fixture
def named():
    x = torch.randn(4, 4, 3)
    rv.assert_shape(x, "batch time 3")
    return x

@pytest.fixture
def bad_setup():
    return slip()

@pytest.fixture
def bad_teardown():
    yield
    slip()

@pytest.fixture(scope="class")
def lasting_watcher():
    with rv.watch(quiet=True) as watcher:
        yield watcher

class TestWithItsOwnWatcher:
    def test_healthy(self, lasting_watcher): torch.ones(2).exp()
    def test_still_watching(self, lasting_watcher):
        calls = lasting_watcher.calls
        assert torch.ones(1) and lasting_watcher.calls == calls + 1

def test_no_torch(): pass
def test_slip(): slip()
def test_the_same_slip_again(): slip()
def test_compiled(): torch.compile(slip, backend="eager")()
def test_names_from_a_fixture(named): nn.GRU(3, 5)(named)
def test_setup(bad_setup): pass
def test_teardown(bad_teardown): pass
def test_error(): nn.Linear(3, 2)(torch.ones(4, 5))

def test_slip_and_assertion():
    slip()
    assert 1 == 2

def test_expected_error():
    with pytest.raises(RuntimeError, match=r"\\(4x5 and 3x2\\)$"):
        nn.Linear(3, 2)(torch.ones(4, 5))
    with pytest.raises(rv.ShapeError):
        rv.assert_shape(torch.ones(2), "3")

@pytest.mark.xfail(raises=RuntimeError, strict=True)
def test_xfail_error(): torch.ones(2).view(3)
@pytest.mark.xfail(strict=True)
def test_xfail_slip(): slip()
@pytest.mark.skip
def test_skipped(): slip()
@pytest.mark.ranvier_ignore("keepdim")
def test_silenced(): slip()
@pytest.mark.ranvier_ignore("reshape")
def test_another_rule_silenced(): slip()
@pytest.mark.ranvier_ignore("keepdims")
def test_unknown_rule(): slip()
@pytest.mark.ranvier_ignore
def test_not_watched(): slip()

def test_thread():
    thread = threading.Thread(target=slip)
    thread.start(), thread.join()

class TestCase(unittest.TestCase):
    def test_unittest_slip(self): slip()
    def test_unittest_error(self): nn.Linear(3, 2)(torch.ones(4, 5))
    def test_unittest_expected(self): self.assertRaises(RuntimeError, torch.ones(2).view, 3)
"""
OUTCOMES = {
    "slip": ("failure", "test_suite.py:9: [keepdim]"),
    "the_same_slip_again": ("failure", "[keepdim]"),
    "compiled": ("failure", "[keepdim]"),
    "names_from_a_fixture": ("failure", "[batch-first]"),
    "setup": ("failure", "[keepdim]"),
    "teardown": ("error", "[keepdim]"),
    "error": ("failure", "hint: set in_features=5"),
    "slip_and_assertion": ("failure", "assert 1 == 2"),
    "xfail_error": ("skipped", ""),
    "xfail_slip": ("skipped", ""),
    "skipped": ("skipped", ""),
    "another_rule_silenced": ("failure", "[keepdim]"),
    "unknown_rule": ("error", "did you mean 'keepdim'"),
    "unittest_slip": ("failure", "[keepdim]"),
    "unittest_error": ("failure", "hint: set in_features=5"),
}


def run_pytest(folder, source, *options, typed=""):
    (folder / "test_suite.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-p", "pytest_ranvier", "--strict-markers", *options]
    env = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run(command, cwd=folder, env=env, input=typed, capture_output=True, text=True)


@pytest.mark.interop
@pytest.mark.parametrize(
    "options", [["-W", "error"], ["-p", "xdist.plugin", "-n", "1"]], ids=["alone", "xdist"]
)
def test_each_test_is_judged_by_itself(tmp_path, options):
    done = run_pytest(tmp_path, SUITE, "--ranvier", "--junitxml=out.xml", *options)
    cases = list(ElementTree.parse(tmp_path / "out.xml").iter("testcase"))
    got = {case.get("name").removeprefix("test_"): case[0] for case in cases if len(case)}
    assert len(cases) == SUITE.count("def test_")
    assert {name: each.tag for name, each in got.items()} == {
        name: tag for name, (tag, _) in OUTCOMES.items()
    }, done.stdout
    for name, (_, text) in OUTCOMES.items():
        assert text in (got[name].text or "")
    assert "[keepdim]" in done.stdout.partition("Captured ranvier call")[2].splitlines()[1]
    assert "ranvier: watched 18 tests that called torch\n" in done.stdout
    assert "torch\nranvier: not watched: other threads, first at test_suite.py:8\n" in done.stdout


@pytest.mark.interop
def test_explain_works_at_the_prompt_of_pdb(tmp_path):
    source = "import torch, ranvier as rv\ndef test():\n    x = torch.ones(2)\n    assert not 1"
    done = run_pytest(tmp_path, source, "--ranvier", "--pdb", typed="p rv.explain(x)\ncontinue\n")
    assert "2 comes from ones at test_suite.py:3" in done.stdout


def test_without_the_flag_the_marker_is_known_and_torch_is_not_imported(tmp_path):
    source = """import pytest, sys
@pytest.mark.ranvier_ignore("keepdim")
def test():
    assert "pytest_ranvier" in sys.modules and not {"torch", "ranvier"} & set(sys.modules)
"""
    done = run_pytest(tmp_path, source)
    assert done.returncode == 0, done.stdout
    assert "ranvier:" not in done.stdout
