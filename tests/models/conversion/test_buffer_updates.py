"""A buffer that the module updates in training is updated in the same way by the model."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close

import ranvier as rv
from tests.models.conversion.common import Net, assert_same, reloaded


def in_place(self, x):
    if self.training:
        self.mean.mul_(0.9).add_(x.detach().mean(0), alpha=0.1)
    return x - self.mean


def by_assignment_after_use(self, x):
    y = x * self.mean  # its gradient needs the old value
    if self.training:
        self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
    return y


def through_data(self, x):
    if self.training:
        self.mean.data = self.mean + x.mean(0)
        self.mean.data[1:] *= 0.5
    return x - self.mean


def without_using_it(self, x):
    if self.training:
        with torch.no_grad():
            self.mean[0] = x.max()
    return x


def averaging(forward):
    return lambda: Net(forward, mean=nn.Buffer(torch.rand(4)))


PARTS = {
    **{f.__name__: averaging(f) for f in (in_place, by_assignment_after_use)},
    **{f.__name__: averaging(f) for f in (through_data, without_using_it)},
    "spectral_norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 4)),
    "spectral_norm_hook": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
}


@pytest.mark.parametrize("name", PARTS)
def test_it_follows_the_mode_of_the_part_that_updates_it(name, tmp_path):
    net = Net(lambda self, x: self.part(self.part(x).tanh()), part=PARTS[name]())
    model = reloaded(rv.from_torch(net, "batch 4"), tmp_path)
    assert_same(model, net, torch.randn(5, 4), modes=(True, True, False))
    for training in (True, False):
        x = torch.randn(2, 4)
        for each in (model, net):
            each.train(training).part.train(not training)
        assert_close(model(x), net(x))
        assert_close(model.state_dict(), net.state_dict())
    assert_close(rv.optimize(model)(x), net.eval()(x))


def test_a_batch_norm_that_is_traced_counts_its_batches():
    norm = nn.BatchNorm1d(4)
    assert_same(rv.from_torch(norm, "batch 4"), norm, torch.randn(5, 4), modes=(True, False))


def test_another_module_may_not_read_it_afterwards():
    net = Net(lambda self, x: self.part(x) + self.part.mean, part=averaging(in_place)())
    with pytest.raises(ValueError, match="uses part.mean outside part"):
        rv.from_torch(net, "batch 4")


def test_a_part_whose_result_is_not_used_is_refused():
    net = Net(lambda self, x: [self.part(x), x][1], part=averaging(in_place)())
    with pytest.raises(ValueError, match="part updates a buffer, but returns nothing that is used"):
        rv.from_torch(net, "batch 4")
