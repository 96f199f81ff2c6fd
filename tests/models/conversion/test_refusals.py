"""What steps cannot do is refused with its line, and the module is left as it was."""

import copy
import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ranvier as rv
from tests.models.conversion.common import Net


def on_values(self, x):
    return x if x.sum() > 0 else -x


def on_values_in_training(self, x):
    return x * 2 if self.training and x.mean() > 0 else x


def swallowed(self, x):
    try:
        return x * float(x.sum())
    except ValueError:
        return x


def item_in_arithmetic(self, x):
    return x / x.max().item()


def on_a_size(self, x):
    return x * 2 if x.shape[1] > 40 else x


def on_parity(self, x):
    return x * 2 if x.shape[1] % 2 else x


def loop_over_length(self, x):
    return torch.stack([x[:, t] for t in range(x.shape[1])])


def update_a_buffer(self, x):
    self.total.add_(x.detach().mean())
    return x


def keep_a_gradient(self, x):
    if self.training:
        self.total += x.mean()
    return x


def inexact_fraction(self, x):
    return x[:, : int(x.shape[1] * 0.3)]


def on_a_size_if_it_is_an_int(self, x):
    return x * 2 if isinstance(x.shape[1], int) and x.shape[1] > 40 else x


def replace_a_buffer(self, x):
    self.total = self.total + x.detach().mean()
    return x


def write_a_parameter(self, x):
    self.linear.weight.data.clamp_(-0.01, 0.01)
    return self.linear(x)


def remember_the_input(self, x):
    self.first = getattr(self, "first", x + 0)
    return x - self.first


def write_to_what_may_be_a_copy(self, x):
    y = x + 1
    y.transpose(0, 1).reshape(-1).zero_()
    return y


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Clip(Reverse):
    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-100, 100)


def reverse_gradients(self, x):
    return Reverse.apply(x)


def clip_gradients(self, x):
    return Clip.apply(x)


def turn_autocast_on(self, x):
    with torch.autocast("cpu"):
        return self.linear(x)


def use_strides(self, x):
    return x.as_strided((2,), (1,))


def count_chosen(self, x):
    out = torch.zeros_like(x)
    for count, index in enumerate((x.sum((0, 1)) > -1e9).nonzero()):
        out[..., index[0]] += count
    return out


def sum_out_of_place(self, x):
    for index in (x.sum((0, 1)) > -1e9).nonzero():
        x = x + index
    return x


def more_outputs_in_training(self, x):
    return (x, x.exp()) if self.training else x


def choose_at_random(self, x):
    return x.sin() if torch.rand(()) < 0.5 else x.cos()


REFUSALS = [
    (on_values, "branches on a tensor's values", "x.sum() > 0"),
    (on_values_in_training, "branches on a tensor's values", "x.mean() > 0"),
    (swallowed, "reads a tensor's values", "float(x.sum())"),
    (item_in_arithmetic, "reads a tensor's values", ".item()"),
    (on_a_size, "branches on seq", "> 40"),
    (on_parity, "branches on seq", "% 2"),
    (loop_over_length, "uses seq as a plain number", "range("),
    (update_a_buffer, "changes total in place, in evaluation too", "add_"),
    (keep_a_gradient, "has a gradient in total", "+= x.mean()"),
    (inexact_fraction, "as a plain number", "0.3"),
    (on_a_size_if_it_is_an_int, "branches on seq", "> 40"),
    (replace_a_buffer, "keeps state .* in total", "self.total ="),
    (write_a_parameter, "changes linear.weight in place", "clamp_"),
    (remember_the_input, "keeps state .* in first", "self.first ="),
    (write_to_what_may_be_a_copy, "may or may not have changed it", "zero_"),
    (reverse_gradients, "custom autograd Function", "x * 1"),
    (clip_gradients, "custom autograd Function", "x * 1"),
    (turn_autocast_on, "turns autocast on", "self.linear(x)"),
    (use_strides, "calls as_strided", "as_strided"),
    (count_chosen, "how often a loop", "+= count"),
    (sum_out_of_place, "may not have made", "x + index"),
    (more_outputs_in_training, "outputs differ", "x.exp()"),
    (choose_at_random, "random draw", "torch.rand"),
]


@pytest.mark.parametrize(("forward", "fact", "line"), REFUSALS)
def test_it_is_refused_with_its_line_and_a_hint(forward, fact, line):
    net = Net(forward, linear=nn.Linear(4, 4), total=nn.Buffer(torch.zeros(()))).eval()
    before = copy.deepcopy(net)
    with pytest.raises(ValueError, match=f"cannot convert Net: .*{fact}") as caught:
        rv.from_torch(net, "batch seq 4")
    _, place, hint = str(caught.value).splitlines()
    assert "test_refusals.py" in place and line in place and hint.startswith("  hint: ")
    assert_close(net.state_dict(), before.state_dict(), atol=0, rtol=0)
    assert vars(net).keys() == vars(before).keys() and not net.training
    assert not torch.compiler.is_compiling()


def count_calls(self, x):
    self.calls += 1
    return x * 2 if self.calls > 1000 else x


@pytest.mark.parametrize(
    ("forward", "fact"),
    [
        (count_calls, "keeps state .* in calls"),
        (lambda self, x: x * (random.random() < 2), "random numbers with Python"),
        (lambda self, x: (x, x.shape[0]), r"returns a .* at \[1\]"),
        (lambda self, x: x + torch.compiler.is_exporting(), "would differ.*the output is off"),
        (lambda self, x: self.hidden[0](x), "learned tensor that the module does not hold"),
        (lambda self, x: x @ x, "matmul: cannot multiply"),
        (lambda self, x, y: x, "raised TypeError"),
    ],
)
def test_a_cause_with_no_line_of_its_own_is_named(forward, fact):
    net = Net(forward, calls=0, hidden=[nn.Linear(4, 4)])
    with pytest.raises(ValueError, match=fact):
        rv.from_torch(net, "batch 4")
    assert net.calls == 0


def test_a_counter_inside_another_object_is_found_and_left_as_it_was():
    def forward(self, x):
        self.state.counts["calls"] += 1
        return x * 2 if self.state.counts["calls"] > 1000 else x

    net = Net(forward, state=SimpleNamespace(counts={"calls": 0}))
    with pytest.raises(ValueError, match=r"keeps state .* in state.counts\['calls'\]"):
        rv.from_torch(net, "batch 4")
    assert net.state.counts == {"calls": 0}


def test_code_that_differs_only_in_training_without_gradients_is_refused():
    net = Net(lambda self, x: x * 2 if self.training and not torch.is_grad_enabled() else x)
    with pytest.raises(ValueError, match="would differ from it .in training"):
        rv.from_torch(net, "batch 4")


def test_members_that_a_model_cannot_hold_are_named():
    net = Net(lambda self, x: x + self.seed, seed=nn.Parameter(torch.ones(4)))
    with pytest.raises(ValueError, match="has a member named 'seed'"):
        rv.from_torch(net, "batch 4")
    with pytest.raises(ValueError, match="0 is a SyncBatchNorm"):
        rv.from_torch(nn.Sequential(nn.SyncBatchNorm(4)), "batch 4")
    linear = nn.Linear(4, 4)
    linear.bias.register_post_accumulate_grad_hook(lambda _: None)
    with pytest.raises(ValueError, match="bias has a hook"):
        rv.from_torch(linear, "batch 4")


def test_a_hook_is_refused_with_the_line_that_defines_it():
    net, seen = nn.Sequential(nn.Linear(4, 4)), []
    net[0].register_forward_hook(lambda *args: seen.append(args))
    with pytest.raises(ValueError, match=r"0 has a hook\n.*seen.append"):
        rv.from_torch(net, "batch 4")
    assert seen == []


def test_a_branch_at_a_size_too_large_to_try_becomes_a_requirement():
    model = rv.from_torch(Net(lambda self, x: x * 2 if len(x) > 100_000 else x), "batch")
    assert model(torch.ones(100_000)).sum() == 100_000
    with pytest.raises(rv.ShapeError, match="branch at test_refusals.py.*at most 100000"):
        model(torch.ones(100_001))


def test_a_special_size_that_differs_only_for_large_values_is_not_accepted():
    model = rv.from_torch(Net(lambda self, x: x.clamp(max=8) if len(x) == 9 else x), "batch")
    assert model(torch.full((8,), 20.0)).max() == 20
    with pytest.raises(rv.ShapeError, match="batch to differ from 9"):
        model(torch.ones(9))


def test_tensors_that_share_memory_are_refused_since_their_copies_would_not():
    net = Net(lambda self, x: self.a(x) @ self.view, a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    net.view = net.a.weight.data.T
    with pytest.raises(ValueError, match="shares memory with a parameter"):
        rv.from_torch(net, "batch 4")
    net.b.weight.data = net.a.weight.data
    with pytest.raises(ValueError, match="a.weight and b.weight are two tensors"):
        rv.from_torch(net, "batch 4")


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="takes an nn.Module, not function"):
        rv.from_torch(lambda x: x, "batch")
    with pytest.raises(TypeError, match="needs a pattern"):
        rv.from_torch(nn.ReLU(), kwargs={"input": "batch"})
    with pytest.raises(ValueError, match="weight is on the device meta"):
        rv.from_torch(nn.Linear(2, 2, device="meta"), "batch 2")
