import sys

import pytest

from ranvier.cli import main


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="Python refuses the byte itself")
def test_a_comment_silences_in_a_file_with_a_stray_byte(tmp_path):
    program = tmp_path / "stray.py"
    slip = b"x = torch.rand(3, 3)\nx / x.sum(1)  # ranvier: ignore[keepdim]\n"
    program.write_bytes(b"import torch\n\n# caf\xe9\n" + slip)
    assert main(["debug", "--strict", str(program)]) == 0


def test_the_launcher_of_a_program_is_no_cause(tmp_path, capsys):
    program = tmp_path / "top.py"
    program.write_text("import torch\nx = torch.ones(2, 3)\nx @ x\n")
    assert main(["debug", str(program)]) == 1
    assert "passed in" not in capsys.readouterr().err
