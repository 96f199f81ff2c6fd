"""Undoing what a forward pass assigns."""

from collections import Counter, OrderedDict, deque

import pytest
import torch
from torch import nn

from ranvier.graph.module_state import ShallowSnapshot, preserved, restoring


def test_containers_get_their_items_back_in_their_order():
    renamed, counts, recent = {"a": 1}, Counter(a=2), OrderedDict(a=1, b=2)
    queue, seen, history = deque([1, 2], maxlen=2), {1}, [1]
    with ShallowSnapshot([renamed, counts, recent, queue, seen, history]):
        renamed["b"] = renamed.pop("a")
        counts.update("ab")
        recent.move_to_end("a")
        queue.append(3)
        seen.add(2)
        history[0] = 5
    assert (renamed, counts, list(recent.items())) == ({"a": 1}, {"a": 2}, [("a", 1), ("b", 2)])
    assert (list(queue), seen, history) == ([1, 2], {1}, [1])


def test_entries_that_did_not_change_stay_readable_throughout():
    class Watched(dict):
        def __setitem__(self, key, value):
            assert "kept" in self and key != "kept"
            super().__setitem__(key, value)

    table = Watched(changed=1, kept=2, removed=5)
    with ShallowSnapshot([table]):
        table.update(changed=3, added=4)
        del table["removed"]
    assert table == {"changed": 1, "kept": 2, "removed": 5}


def test_assignments_to_a_module_are_undone_after_an_error():
    module = nn.Linear(2, 2)
    weight = module.weight
    with pytest.raises(KeyError), restoring([module]):
        module.weight, module.cache = nn.Parameter(torch.ones(1)), 1
        module.register_buffer("mask", torch.ones(1))
        raise KeyError
    assert module.weight is weight and not hasattr(module, "cache") and not [*module.buffers()]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("scripted", [False, True])
def test_a_preserved_module_keeps_its_mode_and_statistics(scripted):
    norm = nn.BatchNorm1d(2).eval()
    norm = torch.jit.script(norm) if scripted else norm
    with preserved(norm, (), training=True):
        norm(torch.randn(4, 2) + 5)
        assert norm.running_mean.all()
    assert not norm.training and not norm.running_mean.any()
