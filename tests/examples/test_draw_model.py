import runpy
import sys

from examples import draw_model


def test_it_prints_a_summary_and_saves_a_diagram(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["draw_model.py", str(tmp_path / "model.mmd")])
    runpy.run_path(draw_model.__file__, run_name="__main__")
    assert "Parameters: 72,298" in capsys.readouterr().out
    assert "(batch, 6272)" in (tmp_path / "model.mmd").read_text()
