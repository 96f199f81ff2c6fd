"""The watcher keeps nothing alive, and leaves the program's variables as they are."""

import gc
import weakref

import torch
from torch import nn

import ranvier as rv
from ranvier.debug.watcher.axes import Axis


def test_options_saved_with_locals_stay_as_the_constructor_left_them():
    class Block(nn.Module):
        def __init__(self, width):
            self.options = locals()
            del self.options["self"], self.options["__class__"]
            super().__init__()
            self.dense = nn.Linear(width, width)

    with rv.watch():
        assert Block(3).options == {"width": 3}


def test_a_function_that_asserts_a_shape_frees_its_tensors_on_return():
    def step():
        x = torch.randn(2, 3)
        rv.assert_shape(x, "batch 3")
        return weakref.ref(x)

    with rv.watch():
        assert step()() is None


def test_resampling_in_a_loop_remembers_only_the_latest_steps():
    def axes_after(steps):
        x = torch.randn(4, 3)
        for _ in range(steps):
            x = (x[:, None] + torch.randn(4, 2, 3)).flatten(0, 1)[torch.randperm(8)[:4]]
        gc.collect()
        return sum(type(each) is Axis for each in gc.get_objects())

    with rv.watch():
        assert axes_after(60) <= axes_after(30)


def test_an_expert_with_no_tokens_is_not_listed_as_unfollowed():
    with rv.watch() as watcher:
        nn.Linear(3, 3)(torch.randn(4, 3)[:0]) * 2
    assert watcher.unfollowed == {}
