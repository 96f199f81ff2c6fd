import numpy as np
import pytest
import torch
from torch import nn

import ranvier as rv

LENGTHS = [7, 4, 5]


class MeanOverPadding(nn.Module):
    def forward(self, batch):
        return (batch["x"] * batch["keep"][..., None]).mean(1)


class MeanOfLengths(nn.Module):
    def forward(self, batch):
        return torch.stack([x[:n].mean(0) for x, n in zip(batch["x"], batch["more"], strict=False)])


def batch_with(more):
    x = torch.randn(3, 7, 2, generator=torch.Generator().manual_seed(0))
    return {"x": x, "keep": torch.arange(7) < torch.tensor(LENGTHS)[:, None], "more": more}


@pytest.mark.parametrize("more", [["a", "b", "c"], np.arange(3), [{"id": i} for i in range(3)]])
def test_a_list_that_is_never_read_hides_no_leak(more):
    found = rv.diagnose(MeanOverPadding(), batch_with(more), mask="keep")
    assert [finding.rule for finding in found] == ["padding-leak"]
    assert {"batch-order", "batch-size"} <= set(found.passed)


@pytest.mark.parametrize("more", [LENGTHS, np.array(LENGTHS), [7, 7, 7]])
def test_a_list_that_is_read_is_named_and_gives_no_false_alarm(more):
    found = rv.diagnose(MeanOfLengths(), batch_with(more), mask="keep")
    assert not found
    assert found.skipped["padding-leak"].startswith("input 0['more'] may have an item")
