import torch
from torch import nn

from .programs import watched


def only_finding(program):
    assert watched(program) == []
    (finding,) = watched(program, nan=True)
    assert finding.rule == "nan"
    return finding.line - program.__code__.co_firstlineno, finding.message


def test_the_first_operation_is_named_and_not_those_that_pass_it_on():
    def program():
        x = torch.tensor([-1.0, 1.0])
        y = x.log()
        (y * 2).sqrt() + x.sqrt()

    line, message = only_finding(program)
    assert line == 2
    assert message.startswith("log makes the first NaN, from (2,)")


def test_an_operation_in_place_is_named():
    def program():
        torch.zeros(2).div_(0)

    assert only_finding(program)[1].startswith("div makes")


def test_the_backward_pass_is_traced_to_its_forward_line_and_module():
    class Length(nn.Module):
        def forward(self, x):
            return x.square().sum().sqrt()

    def program():
        nn.Sequential(nn.ReLU(), Length())(torch.zeros(3, requires_grad=True)).backward()

    line, message = only_finding(program)
    assert line == -2
    assert message.startswith("the backward pass of square in 1 (Length)")


def test_a_nan_in_the_data_is_told_from_one_that_is_computed():
    def program():
        nn.Linear(2, 1)(torch.tensor([[1.0, torch.nan]]) * 2)

    assert "no operation made" in only_finding(program)[1]


def test_deliberate_nans_and_infinities_are_left_alone():
    def program():
        x = torch.full((2, 2), torch.nan)
        x[0] = 1.0
        x.nanmean() + x.nan_to_num().masked_fill(x.isnan(), torch.nan).nansum()
        torch.ones(2).masked_fill(torch.tensor([True, False]), -torch.inf).softmax(0)
        nn.init.normal_(torch.empty(64))

    assert watched(program, nan=True) == []
