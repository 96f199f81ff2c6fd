"""Which lines a report cites, when the failure comes well after the mistake."""

import io
import pdb
import re
import sys

import pytest
import torch
from torch import nn

import ranvier as rv
from tests.debug.watcher.programs import dense, embedded, failure, heads


@failure("Linear was constructed", r"weight of \(8, 16\)")
def test_layer_that_takes_another_width(wrong):
    layer = nn.Linear(16, 8) if wrong else nn.Linear(8, 16)  # here
    layer(embedded(2, 5, 8))


@failure("Conv2d was constructed")
def test_layer_that_gives_another_width(wrong):
    layer = nn.Conv2d(3, 5 if wrong else 4, 1)  # here
    x = torch.randn(2, 3, 6, 6)
    y = layer(x).relu()
    y + torch.randn(2, 4, 6, 6)


@failure("GRU was constructed")
def test_layer_that_checks_its_input_in_python(wrong):
    layer = nn.GRU(4 if wrong else 3, 6)  # here
    layer(torch.randn(5, 2, 3))


class Projection(nn.Module):
    def __init__(self, rows, columns):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(rows, columns))

    def forward(self, x):
        return x @ self.weight


@failure("Projection was constructed")
def test_own_layer_is_cited_where_it_was_given_its_sizes(wrong):
    layer = Projection(6 if wrong else 8, 3)  # here
    layer.double()(embedded(2, 5, 8).double())


@failure("shape was set")
def test_sizes_written_on_another_line(wrong):
    shape = (2, 5, 4, 3) if wrong else (2, 5, 3, 4)  # here
    keys = dense(embedded(2, 5, 12)).view(*shape)
    keys = keys.transpose(1, 2)
    heads(embedded(2, 5, 12), 3) @ keys.mT


@failure(r"cat at .* took \(2, 3, 5, 2\) to \(2, 3, 10, 2\)")
def test_join_along_another_axis_long_before(wrong):
    x = heads(embedded(2, 5, 12), 3)
    low, high = x[..., :2], x[..., 2:]
    y = torch.cat([high, low], 2 if wrong else 3)  # here
    y = y[:, :, None].expand(-1, -1, 2, -1, -1)
    y = y.flatten(1, 2)
    y = y.transpose(2, 3)
    torch.randn(2, 6, 7, 4) @ y


@failure("nothing to do")
def test_contiguous_without_its_transpose(wrong):
    x = heads(embedded(2, 5, 12), 3) * 2
    x = x.contiguous()
    x = (x if wrong else x.transpose(1, 2)).contiguous()  # here
    x + torch.randn(2, 5, 3, 4)


def scale(values):
    return nn.functional.layer_norm(values, (6,))


@failure("y was set")
def test_the_callers_variable(wrong):
    y = nn.Conv1d(3, 6, 1)(torch.randn(2, 3, 5))
    y = y.relu() if wrong else y.relu().mT  # here
    scale(y)


@failure("3 names are given the sizes of", "dropping a batch of one")
def test_shape_unpacked_after_a_squeeze(wrong):
    x = embedded(1, 5, 8)[:, :, None]
    x = x.squeeze() if wrong else x.squeeze(2)  # here
    _batch, _time, _width = x.shape


@failure("cut axis 0, of size 2, into 2", "its dim")
def test_too_few_chunks_to_unpack(wrong):
    _query, _key, _value = dense(embedded(2, 5, 12)).chunk(3, 0 if wrong else -1)  # here


@failure(r"transpose at .* took \(2, 5, 8\) to \(2, 8, 5\)")
def test_assert_statement(wrong):
    x = embedded(2, 5, 8).transpose(1, 2 if wrong else 1)  # here
    if x.size(-1) != 8:
        raise ValueError(f"expected 8 features, got {x.size(-1)}")


@failure(r"6 was 8 until conv1d")
def test_our_own_assertion(wrong):
    x = nn.Conv1d(3, 4, 3, padding=int(not wrong))(torch.randn(2, 3, 8))  # here
    rv.assert_shape(x, "batch 4 8")


def test_an_error_about_something_else_gets_no_note():
    with pytest.raises(ValueError, match="no") as raised, rv.watch() as watcher:
        count = len(embedded(2, 5, 8))
        int(f"no {count}")
    assert not hasattr(raised.value, "__notes__")
    assert watcher.findings == []


def test_a_report_cites_three_other_lines_at_most():
    with pytest.raises(RuntimeError), rv.watch() as watcher:
        x = torch.randn(2, 3, 64)
        x = nn.functional.avg_pool1d(x, 2)
        x = nn.functional.avg_pool1d(x, 2)
        x = x[..., 1:]
        x = torch.cat([x, x], -1)
        x = x.flatten(1)
        nn.Linear(7, 2)(x)
    (finding,) = watcher.findings
    cited = {int(line) for line in re.findall(r"\.py:(\d+)", str(finding))}
    assert len(finding.causes) == 3
    assert cited == {finding.line, *(line for _, line in finding.causes)}


def test_a_finding_in_a_library_cites_the_users_call(tmp_path):
    file = tmp_path / "site-packages" / "library.py"
    scope = {"__name__": "library"}
    exec(compile("def shares(x):\n    return x / x.sum(1)", str(file), "exec"), scope)
    with rv.watch(quiet=True) as watcher:
        scope["shares"](torch.rand(3, 3))
    line = sys._getframe().f_lineno - 1
    (finding,) = watcher.findings
    assert (finding.file, finding.causes) == (str(file), [(__file__, line)])
    assert f"called from test_causes.py:{line}" in finding.message


def test_what_is_typed_into_pdb_shows_its_own_error_and_is_no_finding():
    typed, shown = io.StringIO("p x + torch.ones(4)\nx.view(7)\nx / x.sum(1)\nc\n"), io.StringIO()
    tracer = sys.gettrace()
    with rv.watch() as watcher:
        x = torch.rand(3, 3)
        pdb.Pdb(stdin=typed, stdout=shown, nosigint=True, readrc=False).set_trace()
        x.sum()
    sys.settrace(tracer)
    assert "*** RuntimeError: The size of tensor a (3) must match" in shown.getvalue()
    assert "*** RuntimeError: shape '[7]' is invalid" in shown.getvalue()
    assert "hint" not in shown.getvalue()
    assert (watcher.findings, watcher.faults) == ([], [])


@failure("for 3 parts, use chunk")
def test_split_given_a_count(wrong):
    x = dense(embedded(2, 5, 12))
    _query, _key, _value = x.split(3, -1) if wrong else x.chunk(3, -1)  # here


def test_slips_that_only_mention_a_shape_get_no_note():
    def part_of_a_shape(x):
        _batch, _time, _width = x.shape[:2]

    for slip in (part_of_a_shape, lambda x: "batch " + x.shape[0], lambda x: x.shape(0)):
        with pytest.raises((TypeError, ValueError)) as raised, rv.watch() as watcher:
            slip(embedded(2, 5, 8)[None])
        assert not hasattr(raised.value, "__notes__")
        assert watcher.findings == []
