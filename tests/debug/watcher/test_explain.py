import sys

import pytest
import torch
from torch import nn

import ranvier as rv


def test_each_axis_has_its_name_its_size_and_the_line_that_gave_that_size():
    first = sys._getframe().f_lineno + 2
    with rv.watch():
        x = torch.randn(8, 5, 6)
        hidden = nn.Linear(6, 4)(x)
        heads = hidden.view(8, 5, 2, 2).transpose(1, 2)[:, :, 1:]
        rv.assert_shape(x, "batch seq 6")
        axes, flat = rv.explain(heads), rv.explain(hidden.flatten(0, 1))
    assert [(axis.name, axis.size, axis.line - first) for axis in axes] == [
        ("batch", 8, 0),
        (None, 2, 2),
        (None, 4, 2),
        (None, 2, 2),
    ]
    assert {axis.file for axis in axes} == {__file__}
    assert (flat[0].name, flat[1].line) == ("batch*seq", first + 1)
    assert str(axes) == repr(axes)
    assert str(axes).startswith("(batch=8, 2, 4, 2)\n  0  batch  8 comes from randn at test_")


def test_an_axis_from_before_the_watcher_has_no_line():
    x = torch.ones(3)
    with rv.watch():
        (axis,), scalar = rv.explain(x * 2), rv.explain(x.sum())
        assert "3 comes from code that was not watched" in repr(rv.explain(x))
    assert (axis.name, axis.size, axis.file, axis.line) == (None, 3, None, None)
    assert repr(scalar) == "()"


def test_it_says_what_it_needs():
    class Image(torch.Tensor):
        pass

    with pytest.raises(RuntimeError, match="needs a watcher"):
        rv.explain(torch.ones(2))
    with rv.watch():
        with pytest.raises(TypeError, match="takes a tensor, not a list"):
            rv.explain([torch.ones(2)])
        with pytest.raises(TypeError, match="does not follow the axes of the class Image"):
            rv.explain(torch.ones(2).as_subclass(Image))
