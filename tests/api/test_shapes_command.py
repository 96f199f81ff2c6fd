import gc
import io
import pdb
import re
import subprocess
import sys
import textwrap
from html.parser import HTMLParser

import pytest

from ranvier.cli import main
from ranvier.debug.watcher.axes import Axis

IMPORTS = "import torch, ranvier as rv; from torch import nn\n"


@pytest.fixture
def shapes(tmp_path, monkeypatch, capsys):
    """Run `ranvier shapes` on `program.py`, and return its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    modules = set(sys.modules)

    def run(source, *arguments):
        data = source if isinstance(source, bytes) else (IMPORTS + source).encode()
        (tmp_path / "program.py").write_bytes(data)
        status = main(["shapes", *(arguments or ["program.py"])])
        out, err = capsys.readouterr()
        assert "the watcher failed" not in err
        return status, out, err

    yield run
    for name in set(sys.modules) - modules:
        if str(tmp_path) in str(vars(sys.modules[name]).get("__file__")):
            del sys.modules[name]


def commented(listing):
    return [line.split(None, 1)[1] for line in listing.splitlines() if "  # " in line]


# Each is run without its comments, and must be listed with exactly these.
PROGRAMS = {
    "the value and not the temporaries": """
        x = torch.randn(2, 3)  # (2, 3)
        n = x.sum().item()
        rows, columns = x.t().shape
        same = [x.t(), x.sum()][0]  # (3, 2)
        a, b, _ = x.t(), x.sum(0), x  # a: (3, 2), b: (3,)
        layer = nn.Linear(3, 4)
        alias = x  # (2, 3)
        x += torch.ones(3)  # (2, 3)
        x[torch.tensor([0])] = 0  # x: (2, 3)
        x.unsqueeze_(0)  # (1, 2, 3)
        layer(x)  # (1, 2, 4)
        layer.double()
        c = x[0]; d = c[0]  # c: (2, 3), d: (3,)
        if n > 99: a = x
        if n < 99: a = x[0, 0]  # (3,)
    """,
    "functions": """
        def both(x, scale=2, *rest):  # x: (2, 3)
            early = x.t()  # (3, 2)
            x.sum()  # ()
            with torch.no_grad():
                return early, None, 3  # ((3, 2), None, _)
        y, _, _ = both(torch.ones(2, 3))  # y: (3, 2)
        def rows(x):  # x: (3, 2)
            for row in x:  # (2,)
                row = row[:1]  # (1,)
                yield row[0]  # ()
        stacked = torch.stack([each * 2 for each in rows(y)])  # (3,)
        double = lambda x: x.repeat(2)
        z = double(stacked)  # (6,)
    """,
    "statements over several lines": """
        def f(
            x,
            y,
        ):  # x, y: (4,)
            return torch.cat(
                [x.exp(),
                 y],
            ).view(2, 4)  # (2, 4)
        out = (
            f(torch.ones(4), torch.ones(4))
            .t()
        )  # (4, 2)
    """,
    "containers": """
        import collections, dataclasses
        x = torch.ones(5, 2, 3)  # (5, 2, 3)
        result = nn.LSTM(3, 4)(x)  # ((5, 2, 4), ((1, 2, 4), (1, 2, 4)))
        out, (h, c) = result  # out: (5, 2, 4), h, c: (1, 2, 4)
        first, *rest = x[:3]  # first: (2, 3), rest: [(2, 3), (2, 3)]
        steps = list(x)  # [(2, 3), (2, 3), and 3 more]
        batch = collections.UserDict(ids=h[0], name="a")  # {ids: (2, 4)}
        output = dataclasses.make_dataclass("Output", ["loss"], slots=True)(x.sum())  # {loss: ()}
        loop = []; loop.append(loop)
    """,
    "attributes": """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.weight = nn.Parameter(torch.ones(2, 3))  # (2, 3)
                self.state = torch.ones(4)  # (4,)
                self.guarded = 3
            guarded = property(lambda self: 1 / 0, lambda self, value: None)
        Net()
    """,
    "loops": """
        x = torch.ones(1)  # (1,)
        for step in range(50):
            x = torch.cat([x, x[:1]])  # (2,) | (3,) | (4,) | (5,) | ... | (51,)
            y = x[: step % 2]  # (0,) | (1,)
        for x in [y]:  # (1,)
            x = x.repeat(3)  # (3,)
        else:
            pass
    """,
    "names that come later": """
        for size in range(2, 12):
            x = torch.ones(size, 5, 6)  # (batch, seq, 6)
            q = x.view(size, 5, 2, 3).transpose(1, 2)  # (batch, 2, seq, 3)
            flat = x.flatten(0, 1)  # (batch*seq, 6)
            rv.assert_shape(x, "batch seq 6")
    """,
    "errors that are caught": """
        x = torch.ones(2, 3)  # (2, 3)
        try:
            x = x.t().view(7)
        except RuntimeError:
            x = x.flatten()  # (6,)
    """,
    "after a recursion error": """
        def endless():
            endless()
        try:
            endless()
        except RecursionError:
            x = torch.ones(2)  # (2,)
    """,
    "traced code": """
        def f(x):
            return x.t()
        torch.jit.trace(f, torch.ones(2, 3), check_trace=False)  # (2, 3)
    """,
    "coroutines": """
        import asyncio
        async def later():
            await asyncio.sleep(0)
            return torch.ones(2)  # (2,)
        async def run():
            x = torch.ones(7)  # (7,)
            x = await later()  # (2,)
            return 1
        asyncio.run(run())
    """,
    "compiled code": """
        @torch.compile(fullgraph=True)
        def f(x):  # x: (2, 3)
            return x.t()  # (3, 2)
        f(torch.ones(2, 3))  # (3, 2)
    """,
    "tensors die on time": """
        import weakref
        def f():
            x = torch.ones(2)  # (2,)
            alive = weakref.ref(x)
            del x
            assert alive() is None
        f()
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_statement_shows_its_value(shapes, name):
    source = textwrap.dedent(PROGRAMS[name])
    status, out, err = shapes(re.sub("  # .*", "", source))
    assert status == 0, err
    assert commented(out) == [line.strip() for line in source.splitlines() if "  # " in line]


def test_the_listing_has_headers_line_numbers_findings_and_sizes(shapes):
    source = """\
class Net(nn.Module):
    def forward(self, x):
        rv.assert_shape(x, "batch n")
        return (x /
                x.sum(1))
for n in (3, 4): Net()(torch.rand(n, n))
"""
    status, out, err = shapes(source)
    assert (status, err.splitlines()[-1]) == (0, "ranvier: 1 finding")
    assert re.sub(r"(keepdim\]).*", r"\1", out).splitlines() == [
        "program.py",
        "2  class Net(nn.Module):",
        "3      def forward(self, x):  # x: (batch, n)",
        "5          return (x /",
        "6                  x.sum(1))  # (batch, n)",
        "                   ^ [keepdim]",
        "7  for n in (3, 4): Net()(torch.rand(n, n))  # (batch, n)",
        "",
        "batch = 3 to 4, n = 3 to 4",
    ]


def test_a_line_is_shown_under_the_blocks_that_it_is_in(shapes):
    source = """\
try:
    if 0:
        pass
    elif 0:
        pass
    # neither
    else:

        x = torch.ones(2)
except KeyError:
    x = torch.ones(3)
while 0:
    x = torch.ones(4)
"""
    listed = [line.split()[:2] for line in shapes(source)[1].splitlines()[1:-1]]
    assert listed == [["2", "try:"], ["3", "if"], ["5", "elif"], ["8", "else:"], ["10", "x"]]


@pytest.mark.parametrize(
    ("ending", "status", "last"),
    [
        ("x = x.view(7)", 1, "x = x.view(7)  # raised RuntimeError"),
        ("raise KeyboardInterrupt", 130, "raise KeyboardInterrupt  # raised KeyboardInterrupt"),
        ("raise SystemExit(5)", 5, "x = torch.ones(2)  # (2,)"),
        ("import sys; sys.stdout = None", 0, "x = torch.ones(2)  # (2,)"),
    ],
)
def test_however_the_program_ends_it_is_listed(shapes, ending, status, last):
    tracer = sys.gettrace()
    got, out, err = shapes(f"x = torch.ones(2)\n{ending}")
    assert (got, commented(out)[0], commented(out)[-1]) == (
        status,
        "x = torch.ones(2)  # (2,)",
        last,
    )
    assert "tracer.py" not in err
    assert sys.gettrace() is tracer


def test_a_program_may_wrap_its_standard_output(shapes):
    source = "import io, sys\nsys.stdout = io.TextIOWrapper(sys.stdout.buffer)\nprint('first')"
    _, out, _ = shapes(f"{source}\nx = torch.ones(2)")
    assert out == "first\nprogram.py\n5  x = torch.ones(2)  # (2,)\n\n"


def test_a_program_that_does_not_parse_gets_pythons_error(shapes):
    status, out, err = shapes("x = (")
    assert (status, out) == (1, "")
    assert "SyntaxError" in err


def test_libraries_are_listed_only_on_request(shapes, tmp_path, monkeypatch):
    (tmp_path / "site-packages/installed").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    (tmp_path / "site-packages/installed/__init__.py").write_text("def f(x):\n    return x.t()")
    (tmp_path / "site-packages/installed/run.py").write_text("import program")
    (tmp_path / "beside.py").write_text("def f(x):\n    return x[0]")
    source = "import beside, installed\nbeside.f(installed.f(nn.Tanh()(torch.ones(2, 3))))"

    def files(*arguments):
        _, out, err = shapes(source, *arguments)
        return {line.split("/")[-1] for line in out.splitlines() if line.endswith(".py")}, err

    own = {"program.py", "beside.py"}
    assert files()[0] == files("-m", "program")[0] == own
    assert files("-m", "installed.run")[0] == own | {"__init__.py"}
    found, err = files("--library", "torch.nn.modules", "--library", "instal", "program.py")
    assert found > own | {"activation.py"} and "__init__.py" not in found
    assert err.endswith("no findings\nranvier: no line of instal made a tensor\n")


@pytest.mark.parametrize(
    "data",
    [
        "# coding: latin-1\nimport torch\nif 'é': é = torch.ones(2)".encode("latin-1"),
        "\ufeff#\r\nimport torch\r\nif 'é': é = torch.ones(2)\r\n".encode(),
        "\f\rimport torch\rif 'é': é = torch.ones(2)\r".encode(),
        b"# caf\xe9\nimport torch\n" + "if 'é': é = torch.ones(2)".encode(),
    ],
)
def test_source_is_read_as_python_reads_it(shapes, data):
    status, out, err = shapes(data)
    if status:  # newer Pythons refuse a stray byte even in a comment
        assert b"caf" in data and "SyntaxError" in err
    else:
        assert out == "program.py\n3  if 'é': é = torch.ones(2)  # (2,)\n\n"


def test_a_terminal_that_lacks_a_character_gets_its_escape(shapes, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    shapes("λ = torch.ones(2)")
    assert rb"\u03bb = torch.ones(2)  # (2,)" in sys.stdout.buffer.getvalue()


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        assert all(value.startswith("#") for key, value in attributes if key in ("href", "src"))

    def handle_data(self, data):
        self.text += data


def test_the_page_has_findings_beside_their_lines_and_text_stays_text(shapes, tmp_path):
    source = """\
import os; os.chdir("..")
x = {"<img src=x>": torch.rand(3, 3)}  # </td><script>\x1b[2J &amp;
y = x["<img src=x>"]
class Net(nn.Module):
    def forward(self, y):
        return y / y.sum(1)
nn.Sequential(__import__("collections").OrderedDict({"<video>\x1b": Net()}))(y)
"""
    _, out, err = shapes(source, "--html", "out/page.html", "program.py")
    page = Page(tmp_path / "out/page.html")
    assert not page.tags & {"script", "img", "video", "link"}
    assert "\x1b" not in out + err + page.text
    assert r"# </td><script>\x1b[2J &amp;{<img src=x>: (3, 3)}" in page.text
    assert re.search(r"y / y.sum\(1\)\(3, 3\)\nkeepdim .*\nin <video>.*\nhint: ", page.text)


@pytest.mark.parametrize(
    ("page", "message"), [("program.py", "an .html file"), ("program.py/a.html", "cannot write")]
)
def test_a_page_that_cannot_be_written_is_refused_before_the_run(shapes, capsys, page, message):
    with pytest.raises(SystemExit, match="2"):
        shapes("print('ran')", "--html", page, "program.py")
    out, err = capsys.readouterr()
    assert not out and message in err


def test_memory_stays_flat_while_shapes_keep_changing(shapes, monkeypatch):
    counts = []

    def count():
        counts.append([type(each) for each in gc.get_objects()].count(Axis))

    monkeypatch.setattr(sys, "count_axes", count, raising=False)
    gc.collect()
    source = """
import sys
for step in range(1, 301):
    x = torch.ones(step, 2).t()
    if step % 150 == 0:
        sys.count_axes()
"""
    shapes(source)
    assert counts[1] <= counts[0] + 10


DEBUGGED = """\
import sys, types
def flip(x):
    return x.t()
x = torch.ones(2, 3)
{stop}
y = x.repeat(2, 1)
z = flip(y)
w = z.sum(0)
last = w[:1]
"""
TYPED = "p rv.explain(x)\np flip(torch.ones(7, 7)).shape\n"


def check_debugged(output):
    assert "2 comes from ones at program.py:5" in output
    assert "torch.Size([7, 7])" in output
    listed = [line.partition("  # ")[2] for line in commented(output)]
    assert [each for each in listed if each != "x: (4, 3)"] == [
        *["(3, 4)", "(2, 3)", "(4, 3)", "(3, 4)", "(4,)", "(1,)"]
    ]


@pytest.mark.parametrize(
    ("stop", "steps"),
    [
        ("set_trace()", "next\nnext\ncontinue"),
        ("set_trace()", "tbreak 10\ncontinue\np 'stopped' + ' again'\ncontinue"),
        ("interaction(None, types.TracebackType(None, sys._getframe(), 0, 6))", "continue"),
    ],
)
def test_lines_are_listed_under_a_debugger_but_not_what_is_typed(shapes, monkeypatch, stop, steps):
    debugger = pdb.Pdb(stdin=io.StringIO(f"{TYPED}{steps}\n"), nosigint=True, readrc=False)
    debugger.use_rawinput = False
    debugger.reset()
    monkeypatch.setattr(sys, "debugger", debugger, raising=False)
    status, out, _ = shapes(DEBUGGED.format(stop=f"sys.debugger.{stop}"))
    assert (status, "stopped again" in out) == (0, "tbreak" in steps)
    check_debugged(out)


@pytest.mark.interop
def test_a_real_breakpoint_works(tmp_path):
    (tmp_path / "program.py").write_text(IMPORTS + DEBUGGED.format(stop="breakpoint()"))
    command = [sys.executable, "-m", "ranvier", "shapes", "program.py"]
    typed = f"{TYPED}continue\n"
    done = subprocess.run(command, input=typed, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    check_debugged(done.stdout)
