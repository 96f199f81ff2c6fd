import copy
import pickle

import pytest
import torch
from torch import nn

import ranvier as rv
from ranvier import layers as L
from tests.models.common import (
    EXAMPLES,
    assert_same,
    cnn,
    images,
    language_model,
    names,
    nested,
    reloaded,
    roughened,
    snapshot,
    tokens,
    train_a_step,
    trainable,
    vectors,
)


def at(place, make):
    return lambda path, layer: make(layer) if path == place else None


def unchanged(path, layer):
    return None


@pytest.mark.parametrize(("make", "sample"), EXAMPLES)
def test_an_empty_rewrite_is_an_independent_copy(make, sample):
    model, x = roughened(make()).eval(), sample()
    before, seen = snapshot(model), []
    new = rv.rewrite(model, lambda path, layer: seen.append(path))
    assert sorted(seen) == sorted(path for path, _ in model.named_modules() if path)
    assert_same(new(x), model(x))
    assert list(new.state_dict()) == list(before)
    train_a_step(new, x)
    assert_same(model.state_dict(), before)
    assert not any(module.training for module in model.modules())


def test_replacing_inserting_and_removing_keep_the_other_names_and_weights():
    model = rv.Sequential("batch 4", L.Dense(4), L.Dense(4), L.Dense(4), L.Dense(2)).eval()
    changes = {
        "dense_0": lambda layer: [],
        "dense_2": lambda layer: [layer, nn.Tanh(), L.Dropout(0.5)],
        "dense_3": lambda layer: L.Dense(5),
    }
    new = rv.rewrite(model, lambda path, layer: changes.get(path, lambda _: None)(layer))
    assert names(new) == ["dense_1", "dense_2", "wrap_0", "dropout_0", "dense_3"]
    x = vectors()
    assert_same(new(x), new.dense_3(model.dense_2(model.dense_1(x)).tanh()))
    assert new.dense_1.name is None


def test_a_function_of_symbols_adds_a_branch():
    model, x = nested().eval(), vectors()
    new = rv.rewrite(
        model, at("encoder", lambda old: lambda x: old(x) + L.Dense(6, name="side")(x))
    )
    assert_same(new(x), model.head(model.encoder(x) + new.side(x)))
    assert names(new) == ["encoder", "side", "head"]


@pytest.mark.parametrize(
    ("make", "sample", "path"),
    [
        (nested, vectors, "encoder.activation_0"),
        (cnn, images, "stem.2"),
        (language_model, tokens, "block.attention.q_proj"),
        (language_model, tokens, "block.feed_forward_norm"),
        (language_model, tokens, "block.feed_forward"),
    ],
)
def test_it_reaches_inside_models_and_composites(make, sample, path, tmp_path):
    model, x = roughened(make()).eval(), sample()
    new = rv.rewrite(model, at(path, lambda layer: [layer, L.Activation("sigmoid")]))
    model.get_submodule(path).register_forward_hook(lambda layer, args, y: y.sigmoid())
    torch.testing.assert_close(new(x), model(x))
    assert_same(reloaded(new, tmp_path)(x), new(x))


def test_a_new_layer_inside_a_composite_is_built_in_its_place(tmp_path):
    model, x = cnn().eval(), images()
    new = rv.rewrite(model, lambda _, m: L.GroupNorm(2) if isinstance(m, L.BatchNorm) else None)
    assert new.state_dict()["block.1.weight"].shape == (4,)
    assert not any(module.training for module in new.modules())
    assert_same(reloaded(new, tmp_path)(x), new(x))


def test_rewriting_away_a_torch_module_makes_a_model_savable(tmp_path):
    model = rv.Sequential("batch 4", L.Chain(L.Dense(3), nn.ReLU()), nn.ReLU())
    new = rv.rewrite(model, lambda _, m: L.Activation("relu") if isinstance(m, L.Wrap) else None)
    x = vectors()
    assert_same(reloaded(new, tmp_path)(x), model(x))


@pytest.mark.parametrize(
    ("make", "path", "culprit"),
    [
        (nested, "encoder.dense_0", "batch_norm_0"),
        (language_model, "block.attention.v_proj", "out"),
    ],
)
def test_shapes_are_checked_again(make, path, culprit):
    with pytest.raises(rv.ShapeError, match=culprit):
        rv.rewrite(make(), at(path, lambda _: L.Dense(10)))


def test_a_shared_layer_is_asked_about_once_and_stays_shared():
    x, shared, seen = rv.Input("batch 4"), L.Dense(4), []
    new = rv.rewrite(rv.Model(x, shared(shared(x))), lambda p, _: seen.append(p) or L.Bias())
    assert seen == ["dense_0"]
    assert list(new.state_dict()) == ["dense_0.bias"]


def test_a_layer_of_the_original_is_copied():
    model = rv.Sequential("batch 4", L.Dense(4), L.Dense(4))
    new = rv.rewrite(model, at("dense_1", lambda _: [model.dense_0, L.Bias()]))
    assert set(new.parameters()).isdisjoint(model.parameters())
    assert names(new) == ["dense_0", "bias_0"]


@pytest.mark.parametrize("path", ["head", "encoder.dense_0"])
def test_new_weights_follow_the_seed_and_the_dtype(path):
    def new_weight():
        model = nested(seed=3).double()
        state = torch.get_rng_state()
        new = rv.rewrite(model, at(path, lambda _: L.Dense(6)))
        assert torch.equal(torch.get_rng_state(), state)
        assert new(vectors().double()).dtype == torch.float64
        return new.get_submodule(path).weight

    assert_same(new_weight(), new_weight())


def test_a_wrapped_module_in_another_dtype_is_replayed():
    model = rv.Sequential("batch 2 5", nn.Conv1d(2, 3, 2), nn.Linear(4, 2)).double()
    x = torch.randn(3, 2, 5).double()
    assert_same(rv.rewrite(model, unchanged)(x), model(x))


def test_a_meta_model_stays_meta():
    new = rv.rewrite(nested(device="meta").to("meta"), at("head", lambda _: L.Dense(7)))
    assert all(parameter.is_meta for parameter in new.parameters())


def test_inputs_constants_and_hooks_survive():
    x, gain = rv.Input("batch 4"), rv.Input("4", default=torch.arange(4.0))
    y = L.Dense(4)(x) * gain + torch.ones(4) + torch.zeros((x.shape[0], 1))
    model, seen = rv.Model({"x": x, "gain": gain}, {"y": y}), []
    model.register_forward_hook(lambda *_: seen.append("model"))
    model.dense_0.register_forward_hook(lambda *_: seen.append("layer"))
    new, data = rv.rewrite(model, unchanged), vectors()
    assert_same(new(x=data)["y"], new.dense_0(data) * torch.arange(4) + 1)
    assert seen == ["layer", "model", "layer"]


def test_a_removed_layers_requirement_goes_and_an_assertions_stays():
    x = rv.Input("batch 1 n")
    y = L.Conv(1, 9)(x)
    rv.assert_divisible(x, 2, dim=-1)
    new = rv.rewrite(rv.Model(x, y), at("conv_0", lambda _: []))
    assert new(torch.ones(1, 1, 4)).shape == (1, 1, 4)
    with pytest.raises(rv.ShapeError, match="assert_divisible at test_rewrite.py"):
        new(torch.ones(1, 1, 5))


@pytest.mark.parametrize(
    ("path", "replacement", "message"),
    [
        ("head", L.Dense, "must return None, a layer"),
        ("head", L.Split(2, -1), "head gave 1 tensor, so what takes its place must too"),
        ("stem.0", torch.relu, "only layers can take its place"),
    ],
)
def test_a_bad_replacement_is_explained(path, replacement, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rv.rewrite(cnn(), at(path, lambda _: replacement))


@pytest.mark.parametrize("function", [rv.optimize, rv.lora, rv.quantize, rv.merge_lora, rv.cut])
def test_only_a_model_can_be_rewritten(function):
    with pytest.raises(TypeError, match="takes an rv.Model, not Linear"):
        function(nn.Linear(2, 2))


@pytest.mark.parametrize(("make", "sample"), EXAMPLES)
def test_a_cut_at_any_layer_gives_what_a_hook_sees(make, sample):
    model, x = roughened(make()).eval(), sample()
    seen = {path: [] for path, _ in model.named_modules() if path}
    after, before = rv.cut(model, after=list(seen)), rv.cut(model, before={p: p for p in seen})
    for path, calls in seen.items():
        model.get_submodule(path).register_forward_hook(
            lambda _, a, y, c=calls: c.append((a[0], y))
        )
    model(x)

    def expected(side):
        values = {path: tuple(call[side] for call in calls) for path, calls in seen.items()}
        return {path: v[0] if len(v) == 1 else v for path, v in values.items()}

    torch.testing.assert_close(before(x), expected(0))
    torch.testing.assert_close(after(x), list(expected(1).values()))


def test_a_cut_drops_what_is_beyond_it_and_takes_a_new_head():
    model = cnn()
    assert names(rv.cut(model, after="stem.1")) == ["stem_0", "stem_1"]
    assert rv.cut(model, after="stem")(torch.ones(2, 2, 1, 1)).shape == (2, 4, 1, 1)
    before = snapshot(model)
    tuned = rv.Sequential("batch 2 6 8", rv.cut(model, before="head"), L.Dense(7))
    train_a_step(tuned, images())
    assert_same(model.state_dict(), before)


def test_a_cut_needs_only_the_inputs_whose_values_or_sizes_it_uses(tmp_path):
    source, target = rv.Input("batch s 4"), rv.Input("batch t 4", name="target")
    memory = L.Dense(4, name="encoder")(source).mean(1, keepdim=True)
    spread = L.Bias(name="spread")(memory.expand(-1, target.shape[1], -1))
    model, x = rv.Model([source, target], spread + target), torch.randn(2, 3, 4)
    encoder = reloaded(rv.cut(model, after="encoder"), tmp_path)
    assert_same(encoder(x), model.encoder(x))
    assert_same(encoder(x, torch.ones(2, 5, 4)), model.encoder(x))
    with pytest.raises(TypeError, match="input target is missing"):
        rv.cut(model, after="spread")(x)


def test_a_cut_that_cannot_be_made_is_explained():
    with pytest.raises(ValueError, match="did you mean 'head'"):
        rv.cut(cnn(), after="haed")
    with pytest.raises(TypeError, match="one of after= and before="):
        rv.cut(cnn(), after="head", before="head")
    with pytest.raises(ValueError, match="cut at feed_forward_0, or read the value with a"):
        model = rv.Sequential("batch 4", L.FeedForward(8, dropout=0.5))
        rv.cut(model, after="feed_forward_0.up_proj")


@pytest.mark.parametrize(
    ("patterns", "left"),
    [
        ((), []),
        (("encoder",), ["head.weight", "head.bias"]),
        (("encoder.*",), ["head.weight", "head.bias"]),
        (("*.bias", "*norm*"), ["encoder.dense_0.weight", "head.weight"]),
    ],
)
def test_freezing_by_glob_and_back(patterns, left):
    model = nested()
    assert trainable(rv.freeze(model, *patterns)) == left
    assert trainable(rv.unfreeze(model, *patterns)) == trainable(nested())


@pytest.mark.parametrize(
    ("pattern", "hint"), [("encodr.*", "did you mean 'encoder'"), ("dense_0", r"'\*.dense_0'")]
)
def test_a_pattern_that_matches_nothing_is_an_error_and_freezes_nothing(pattern, hint):
    model = nested()
    with pytest.raises(ValueError, match=f"matches no layer or weight.*{hint}"):
        rv.freeze(model, "head", pattern)
    assert trainable(model) == trainable(nested())


COPIES = {
    "itself": lambda model, _: model,
    "deepcopy": lambda model, _: copy.deepcopy(model),
    "pickle": lambda model, _: pickle.loads(pickle.dumps(model)),
    "rewrite": lambda model, _: rv.rewrite(model, unchanged),
    "file": reloaded,
}


@pytest.mark.parametrize(
    ("norm", "how"),
    [*((L.BatchNorm, how) for how in COPIES), *((nn.BatchNorm1d, how) for how in list(COPIES)[:3])],
)
def test_a_frozen_batch_norm_keeps_its_statistics_until_unfrozen(norm, how, tmp_path):
    if norm is L.BatchNorm:
        model = rv.Sequential("batch 4", norm(name="0"), L.Dense(2))
    else:
        model = nn.Sequential(norm(4), nn.Linear(4, 2))
    model = COPIES[how](rv.freeze(model, "0"), tmp_path)
    before = snapshot(model.get_submodule("0"))
    train_a_step(model.eval(), vectors())
    assert_same(model.get_submodule("0").state_dict(), before)
    rv.unfreeze(model)(vectors())
    assert model.get_submodule("0").num_batches_tracked == 1


def test_freezing_the_biases_alone_leaves_the_statistics_running():
    assert rv.freeze(nested(), "*.bias").train().encoder.batch_norm_0.training


def test_an_embedding_is_not_replaced_without_its_tied_head():
    model, table = language_model(), L.Embedding(20, 8)
    with pytest.raises(ValueError, match=r"head\.weight is still tied"):
        rv.rewrite(model, lambda path, _: L.Embedding(11, 8) if path == "table" else None)
    new = {"table": table, "head": L.TiedHead(table)}
    both = rv.rewrite(model, lambda path, _: new.get(path))
    assert both.head.weight is both.table.weight
