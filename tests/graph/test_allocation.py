import pytest
import torch
from torch import nn

import ranvier as rv
from ranvier import layers as L


def make(*extra, **options):
    return rv.Sequential("b 4", *extra, L.Dense(4, name="a"), L.BatchNorm(), L.Dense(4), **options)


def same(left, right):
    return all(map(torch.equal, left.state_dict().values(), right.state_dict().values()))


def test_with_a_seed_a_weight_depends_only_on_it_and_its_path():
    before = torch.get_rng_state()
    model = make(seed=1)
    assert torch.equal(torch.get_rng_state(), before)
    assert same(model, make(seed=1))
    assert not same(model, make(seed=2))
    assert not torch.equal(model.a.weight, model.dense_0.weight)
    assert torch.equal(model.a.weight, make(L.Dense(4, name="new"), seed=1).a.weight)
    torch.testing.assert_close(model.a.weight, make(seed=1, dtype=torch.float64).a.weight.float())


def test_without_a_seed_weights_follow_the_global_generator():
    torch.manual_seed(3)
    first, second = make(), make()
    torch.manual_seed(3)
    assert same(first, make())
    assert not same(first, second)


def test_built_and_wrapped_layers_are_shared_untouched():
    trained, linear = make(seed=0), nn.Linear(4, 4)
    weights = [trained.a.weight.clone(), linear.weight.clone()]
    model = rv.Sequential("b 4", trained.a, linear, L.Dense(2), seed=5)
    assert model.a is trained.a
    assert model.wrap_0.module is linear
    torch.testing.assert_close([trained.a.weight, linear.weight], weights)


def test_new_weights_match_the_built_ones():
    assert make(nn.Linear(4, 4).double()).a.weight.dtype == torch.float64
    with pytest.raises(ValueError, match=r"wrap_0.module.weight is already built as float32"):
        make(nn.Linear(4, 4), dtype=torch.float64)


def test_a_meta_model_allocates_nothing_and_refuses_data_until_initialized():
    huge = rv.Sequential("b 1000000", L.Dense(1000000), device="meta")
    assert huge.dense_0.weight.is_meta
    model = make(device="meta")
    for module in (model, model.a):
        with pytest.raises(RuntimeError, match="rv.initialize"):
            module(torch.ones(2, 4))
    assert same(rv.initialize(model, seed=1), make(seed=1))
    assert model(torch.randn(2, 4)).isfinite().all()


def test_a_partly_real_model_refuses_data_too():
    model = make()
    model.dense_0.to("meta")
    with pytest.raises(RuntimeError, match="rv.initialize"):
        model(torch.ones(2, 4))


def test_initialize_keeps_ties_and_frozen_weights_and_resets_torch_modules():
    with torch.device("meta"):
        model = make(nn.Linear(4, 4))
    model.dense_0.weight = model.a.weight.requires_grad_(False)
    rv.initialize(model, seed=0)
    assert model.dense_0.weight is model.a.weight
    assert not model.a.weight.requires_grad
    first = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model(torch.randn(3, 4))
    before = torch.get_rng_state()
    assert not torch.equal(
        rv.initialize(model, seed=1).wrap_0.module.weight, first["wrap_0.module.weight"]
    )
    torch.testing.assert_close(dict(rv.initialize(model, seed=0).state_dict()), first)
    assert torch.equal(torch.get_rng_state(), before)


def test_initialize_changes_nothing_if_a_weight_cannot_be_drawn():
    model = nn.ModuleDict({"model": make(), "other": nn.ParameterList([torch.ones(2)])})
    before = model["model"].a.weight.clone()
    with pytest.raises(ValueError, match=r"cannot draw other\.0"):
        rv.initialize(model)
    assert torch.equal(model["model"].a.weight, before)


def test_making_a_meta_model_real_keeps_its_trained_parts():
    linear = nn.Linear(4, 4)
    before = linear.weight.clone()
    assert not rv.initialize(make(linear, device="meta")).a.weight.is_meta
    assert torch.equal(linear.weight, before)


def test_a_torch_lstm_on_the_meta_device_is_initialized():
    lstm, x = rv.initialize(torch.nn.LSTM(2, 3, device="meta"), seed=0), torch.ones(4, 1, 2)
    twin = torch.nn.LSTM(2, 3)
    twin.load_state_dict(lstm.state_dict())
    torch.testing.assert_close(lstm(x), twin(x))
