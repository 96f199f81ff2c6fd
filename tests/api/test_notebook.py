import sys

import pytest
import torch

pytestmark = pytest.mark.interop

SLIP = "x = torch.rand(3, 3)\ny = x / x.sum(1)"


@pytest.fixture
def cell(tmp_path, monkeypatch, capsys):
    """Run a cell in IPython, and return all that it prints."""
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    config = Config({"HistoryManager": {"enabled": False}})
    shell = InteractiveShell.instance(colors="nocolor", config=config)

    def run(source):
        shell.run_cell(source, store_history=True)
        return "".join(capsys.readouterr())

    assert run("%load_ext ranvier\nimport torch, ranvier as rv\nfrom torch import nn") == ""
    yield run
    run("%unload_ext ranvier")
    InteractiveShell.clear_instance()


def test_a_cell_that_is_run_again_reports_again(cell):
    assert cell(SLIP).startswith("In[2]:2: [keepdim]")
    assert cell("def shares(x):\n    return x / x.sum(1)") == ""
    for _ in range(2):
        assert cell("for _ in range(3): y = shares(x)").count("In[3]:2: [keepdim]") == 1
    assert cell(SLIP + "  # ranvier: ignore") == ""


def test_what_is_known_of_a_tensor_lasts_across_cells(cell):
    cell("x = torch.randn(4, 4, 3)")
    cell("rv.assert_shape(x, 'batch time 3')")
    assert "[batch-first]" in cell("y = nn.GRU(3, 5)(x)")
    assert "time   4 comes from randn at In[2]:1" in cell("rv.explain(x)")


def test_a_cells_error_gets_its_note_once(cell):
    cell("x = torch.ones(4, 2, 3).flatten(1)")
    printed = cell("nn.Linear(5, 2)(x)")
    assert printed.count("hint: set in_features=6") == 1
    assert "flatten at In[2]:1" in printed
    assert cell("nn.LSTM(5, 2)(x)").count("ranvier: ") == 1  # refused before any torch call
    assert "SyntaxError" in cell("x = (")
    assert "[keepdim]" in cell(SLIP)


def test_a_cell_inside_a_cell_does_not_end_the_watch(cell):
    assert "[keepdim]" in cell("get_ipython().run_cell('1 + 1')\n" + SLIP)
    assert (cell("%%capture kept\n" + SLIP) + cell("kept.stderr")).count("[keepdim]") == 1


def test_it_is_off_between_cells_and_once_unloaded(cell):
    cell(SLIP)
    assert not torch.overrides.has_torch_function((torch.ones(1),))
    assert cell("%unload_ext ranvier\n" + SLIP) == cell(SLIP) == ""
    assert "[keepdim]" in cell("%load_ext ranvier\n" + SLIP)
    assert cell("%reload_ext ranvier\n" + SLIP).count("[keepdim]") == 1
