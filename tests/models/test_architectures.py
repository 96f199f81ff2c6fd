import pytest
import torch

import ranvier as rv
from examples import bert, gpt2, llama

from .common import assert_same, reloaded, roughened

SMALL = {"vocabulary": 11, "width": 8, "depth": 2, "heads": 2}


@pytest.mark.parametrize(
    ("make", "options"),
    [(bert.bert, {}), (gpt2.gpt2, {}), (llama.llama, {"kv_heads": 1, "hidden": 12})],
)
def test_the_example_transformers_go_through_every_rewrite_and_a_file(make, options, tmp_path):
    model = roughened(rv.lora(make(**SMALL, **options), rank=2, only="*.q_proj")).eval()
    fast = reloaded(rv.optimize(reloaded(model, tmp_path)), tmp_path)
    small = rv.quantize(fast)
    assert any(name.endswith("q_proj_joined") for name, _ in fast.named_children())
    tokens, mask = torch.randint(11, (2, 4)), torch.tensor([[True] * 4, [False] + [True] * 3])
    for given in ({}, {"mask": mask}):
        torch.testing.assert_close(
            fast(tokens, **given), model(tokens, **given), atol=1e-4, rtol=1e-4
        )
        assert_same(reloaded(small, tmp_path)(tokens, **given), small(tokens, **given))
