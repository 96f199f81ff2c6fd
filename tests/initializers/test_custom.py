import functools
import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn

from ranvier import ShapeError, initializers
from ranvier.initializers import get

CALLABLES = {
    "lambda": lambda shape: torch.rand(shape),
    "builtin": torch.randn,
    "factory": initializers.he_normal,
    "in place": nn.init.kaiming_uniform_,
    "partial": functools.partial(nn.init.normal_, std=0.1),
    "method": torch.Tensor.normal_,
    "named tensor": lambda tensor: nn.init.normal_(tensor),
    "keywords": lambda shape, **options: torch.rand(shape, dtype=options["dtype"]),
    "generator": lambda shape, generator: torch.rand(shape, generator=generator),
    "numpy": lambda shape: np.random.randn(*shape),
    "python": lambda shape: [[random.random()] * shape[1]] * shape[0],
}


def global_states():
    return torch.get_rng_state().tolist(), pickle.dumps(np.random.get_state()), random.getstate()


@pytest.mark.parametrize("function", CALLABLES.values(), ids=CALLABLES)
def test_any_callable_follows_the_generator_alone(function):
    init, before = get(function), global_states()
    generator = torch.Generator().manual_seed(1)
    first, second = (init((2, 3), dtype=torch.float16, generator=generator) for _ in range(2))
    assert global_states() == before
    assert first.shape == (2, 3) and first.dtype == torch.float16
    assert not torch.equal(first, second)
    assert torch.equal(first, init((2, 3), dtype=torch.float16, generator=generator.manual_seed(1)))


def test_an_in_place_function_gives_torchs_own_values():
    ours = get(nn.init.xavier_normal_)((3, 4), generator=torch.Generator().manual_seed(0))
    assert torch.equal(ours, nn.init.xavier_normal_(torch.empty(3, 4)))


def test_fans_reach_a_function_that_asks():
    assert get(lambda shape, fans: torch.tensor(fans))((2,), fans=(3, 4)).tolist() == [3, 4]


def test_a_returned_tensor_is_not_shared():
    table = torch.ones(2, requires_grad=True)
    get(lambda shape: table)((2,)).zero_()
    assert table.tolist() == [1, 1]


def test_nothing_is_called_on_the_meta_device():
    assert get(lambda shape: 1 / 0)((2,), device="meta").is_meta


def test_a_wrapped_function_pickles_and_is_not_wrapped_again():
    init = get(nn.init.eye_)
    assert pickle.loads(pickle.dumps(init)) == init
    assert get(init) is init


def test_a_wrong_result_is_an_error():
    with pytest.raises(ShapeError, match=r"return shape \(2, 3\), got \(3,\)"):
        get(lambda shape: torch.ones(3))((2, 3))
    with pytest.raises(TypeError, match="return a tensor, got None"):
        get(lambda shape: None)((2, 3))
    with pytest.raises(AttributeError, match="name its first argument `tensor`"):
        get(lambda w: nn.init.normal_(w))((2, 3))


def test_the_global_generators_are_restored_after_a_failure():
    before = global_states()
    with pytest.raises(ZeroDivisionError):
        get(lambda shape: 1 / 0)((2,), generator=torch.Generator())
    assert global_states() == before


def test_numpys_functions_sizes_and_dtypes_serve():
    values = initializers.get(np.ones)(np.int64(2), dtype=np.float16)
    assert (values.tolist(), values.dtype) == ([1, 1], torch.float16)
