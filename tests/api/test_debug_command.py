import json
import subprocess
import sys

import pytest

from ranvier.cli import main

SLIP = "import torch\nx = torch.rand(3, 3)\nx / x.sum(1)\n"


@pytest.fixture
def debug(tmp_path, monkeypatch, capsys):
    """Run `ranvier debug` on `program.py`, and return its status, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run(source, *arguments):
        (tmp_path / "program.py").write_text(source)
        status = main(["debug", *(arguments or ["program.py"])])
        return status, *capsys.readouterr()

    return run


def test_findings_go_to_standard_error_and_the_status_is_the_scripts(debug):
    status, out, err = debug(SLIP + "print('done')")
    assert (status, out) == (0, "done\n")
    assert "program.py:3: [keepdim]" in err
    assert err.endswith("ranvier: 1 finding\n")


@pytest.mark.parametrize(
    ("ending", "plain", "strict"),
    [("", 0, 1), ("raise SystemExit", 0, 1), ("exit(7)", 7, 7), ("raise SystemExit('no')", 1, 1)],
)
def test_strict_fails_on_a_finding_but_keeps_a_failing_status(debug, ending, plain, strict):
    source = SLIP + ending.replace("exit(", "raise SystemExit(")
    assert debug(source)[0] == plain
    assert debug(source, "--strict", "program.py")[0] == strict


def test_strict_passes_without_findings(debug):
    healthy = "import torch\ntorch.ones(2) + 1"
    assert debug(healthy, "--strict", "program.py") == (0, "", "ranvier: no findings\n")
    assert debug(SLIP, "--strict", "--ignore", "reshape,keepdim", "program.py")[0] == 0


def test_strict_does_not_pass_a_program_that_it_could_not_check(debug):
    said = "ranvier: saw no torch call, so nothing was checked\n"
    assert debug("import torch") == (0, "", said)
    assert debug("import torch", "--strict", "program.py") == (1, "", said)


def test_compiled_code_is_checked(debug):
    source = "import torch\ntorch.compile(lambda x: x / x.sum(1), fullgraph=True)(torch.rand(3, 3))"
    status, _, err = debug(source, "--strict", "program.py")
    assert status == 1
    assert "program.py:2: [keepdim]" in err


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_it_ends_by_saying_what_it_did_not_see(debug, options):
    source = """import threading, torch
thread = threading.Thread(target=lambda: torch.ones(2))
thread.start(), thread.join()
torch.ops.aten.kron(torch.ones(2, 2), torch.ones(2, 2))
"""
    _, out, err = debug(source, *options, "program.py")
    assert out == "[]\n" * len(options)
    assert err.splitlines() == [
        "ranvier: no findings",
        "ranvier: not watched: other threads, first at program.py:2",
        "ranvier: not followed: kron, first at program.py:4",
    ]


def test_json_is_alone_on_standard_output(debug):
    status, out, err = debug(SLIP + "print('done')\nx.view(2)", "--json", "program.py")
    silent, loud = json.loads(out)
    assert set(silent) == {"rule", "message", "file", "line", "causes"}
    assert [(f["rule"], f["line"]) for f in (silent, loud)] == [("keepdim", 3), ("error", 5)]
    assert status == 1
    assert "done" in err


def test_a_failure_shows_the_programs_traceback_with_the_note(debug):
    status, _, err = debug("import torch\ntorch.nn.Linear(3, 2)(torch.ones(4, 5))")
    assert status == 1
    assert "program.py" in err.splitlines()[1]
    assert "hint: set in_features=5" in err


def test_the_script_gets_its_arguments_its_name_and_its_folder(debug, tmp_path):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/beside_the_script.py").write_text("")
    (tmp_path / "tools/run.py").write_text(
        "import sys, beside_the_script\nprint(__name__, sys.argv[1:])"
    )
    argv, path = sys.argv[:], sys.path[:]
    _, out, _ = debug("", "tools/run.py", "--strict", "-m", "--", "x")
    assert out == "__main__ ['--strict', '-m', '--', 'x']\n"
    assert (sys.argv, sys.path) == (argv, path)


def test_a_module_runs_as_with_python(debug):
    _, out, err = debug(SLIP + "import sys\nprint(__name__, sys.argv[1:])", "-m", "program", "-h")
    assert out == "__main__ ['-h']\n"
    assert "[keepdim]" in err
    status, _, err = debug("", "-m", "absent_module")
    assert status == 1
    assert "No module named absent_module" in err


def test_nans_are_named_when_asked(debug):
    assert "[nan] log" in debug("import torch\n(-torch.ones(1)).log()", "--nan", "program.py")[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--strict"], "name a script"),
        (["absent.py"], "no such file"),
        (["--ignore", "keepdims", "program.py"], "did you mean 'keepdim'"),
    ],
)
def test_bad_arguments_are_named(debug, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        debug("", *arguments)
    assert message in capsys.readouterr().err


@pytest.mark.interop
def test_python_runs_the_package(tmp_path):
    (tmp_path / "program.py").write_text(SLIP)
    command = [sys.executable, "-m", "ranvier", "debug", "--strict", "program.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert "[keepdim]" in done.stderr


@pytest.mark.parametrize(
    "start",
    [b"\xef\xbb\xbf# a mark", b"# coding: latin-1, caf\xe9"]
    + [b"#\r\n# caf\xe9"] * (sys.version_info < (3, 14)),  # which refuses a stray byte itself
)
def test_an_error_is_explained_from_source_in_any_encoding(tmp_path, capsys, start):
    program = tmp_path / "saved.py"
    program.write_bytes(
        start + b"\r\nimport torch\r\nx = torch.ones(2, 3, 4)\r\na, b = x.shape\r\n"
    )
    assert main(["debug", str(program)]) == 1
    assert "2 names are given the sizes of (2, 3, 4)" in capsys.readouterr().err


@pytest.mark.interop
@pytest.mark.parametrize("target", [["late.py"], ["-m", "late"], ["."]])
def test_what_outlives_the_script_can_pickle_its_classes(target, tmp_path):
    program = "import atexit, pickle\nclass State: ...\n"
    program += "atexit.register(lambda: print(len(pickle.dumps(State())) > 0))\n"
    for name in ("late.py", "__main__.py"):
        (tmp_path / name).write_text(program)
    command = [sys.executable, "-m", "ranvier", "debug", *target]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "True\n"
