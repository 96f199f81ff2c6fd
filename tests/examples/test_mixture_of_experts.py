import pytest
import torch
from torch.testing import assert_close

import ranvier as rv
from examples.mixture_of_experts import main, mixture_of_experts
from tests.models.common import reloaded


def dense(model, x):
    """Every expert on every token, with a gate of zero for those that were not chosen."""
    scores = x @ model.router.weight.T
    is_chosen = scores >= scores.sort(-1).values[..., -2:-1]
    gates = scores.masked_fill(~is_chosen, -torch.inf).softmax(-1)
    updates = torch.stack([model.get_submodule(f"expert_{i}")(x) for i in range(4)], -1)
    loads = is_chosen.sum((0, 1)) / is_chosen.sum()
    balance = 4 * (loads * scores.softmax(-1).mean((0, 1))).sum()
    return {"output": (updates * gates[..., None, :]).sum(-1), "balance": balance}


@pytest.mark.parametrize("shape", [(3, 7), (1, 1), (2, 1)])  # one token leaves two experts idle
def test_it_has_the_outputs_and_gradients_of_a_dense_mixture(shape, tmp_path):
    model, x = mixture_of_experts(seed=0), torch.randn(*shape, 16, requires_grad=True)
    results = model(x), dense(model, x)
    losses = (y["output"].square().sum() + y["balance"] for y in results)
    assert_close(*results)
    assert_close(*(torch.autograd.grad(loss, [x, *model.parameters()]) for loss in losses))
    assert_close(reloaded(model, tmp_path)(x), results[1])
    assert_close(rv.optimize(model)(x), results[1])


def test_it_shows_each_experts_tokens_and_learns(capsys):
    errors = main(steps=60)
    assert errors[-1] < errors[0] / 3
    printed = capsys.readouterr().out
    assert all(f"({name}, 16)" in printed for name in ("n", "n_1", "n_2", "n_3"))
