import pickle

import pytest
import torch

import ranvier as rv
from ranvier import layers as L
from tests.layers.cases import every_case
from tests.layers.test_contract import Subject, leaves
from tests.models.common import (
    EXAMPLES,
    assert_same,
    cnn,
    images,
    language_model,
    reloaded,
    roughened,
    snapshot,
    tokens,
    train_a_step,
    trainable,
    vectors,
)


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize(("make", "sample"), EXAMPLES)
def test_lora_starts_as_the_model_trains_only_its_updates_and_merges(
    make, sample, quantized, tmp_path
):
    original, x = roughened(make()).eval(), sample()
    model = rv.quantize(original) if quantized else original
    before, tuned = snapshot(model), rv.lora(model, rank=2, alpha=3)
    assert_same(tuned(x), model(x))
    assert {name.rpartition(".")[2] for name in trainable(tuned)} == {"lora_a", "lora_b"}

    train_a_step(tuned, x)
    assert not torch.allclose(tuned.eval()(x), model(x), atol=1e-4)
    assert_same({name: tuned.state_dict()[name] for name in before}, before)
    loaded = reloaded(tuned, tmp_path)
    assert_same(loaded(x), tuned(x))
    assert trainable(loaded) == trainable(tuned)

    merged = rv.merge_lora(loaded)
    torch.testing.assert_close(merged(x), tuned(x), atol=1e-4, rtol=1e-4)
    assert not any("lora" in name for name in merged.state_dict())
    assert quantized or list(merged.state_dict()) == list(before)
    assert_same(reloaded(merged, tmp_path)(x), merged(x))
    assert_same(model.state_dict(), before)


def test_lora_follows_its_formula_before_the_activation():
    model = rv.Sequential("batch 4", L.Dense(3, activation="tanh", name="d"))
    layer, x = roughened(rv.lora(model, rank=2, alpha=6)).d, vectors()
    weight = layer.weight + 3 * layer.lora_b @ layer.lora_a
    torch.testing.assert_close(layer(x), (x @ weight.T + layer.bias).tanh())


def test_patterns_pick_the_layers():
    tuned = rv.lora(language_model(), 1, only=["*.q_proj", "*.v_proj"])
    assert [name.split(".")[2] for name in trainable(tuned)] == ["q_proj"] * 2 + ["v_proj"] * 2
    assert [n for n in rv.quantize(cnn(), only="head.*").state_dict() if "int8" in n] == [
        "head.weight_int8"
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rv.lora(cnn(), only="pool"), "'pool' matches no Dense or Conv layer"),
        (lambda: rv.lora(cnn(), rank=0), "rank"),
        (lambda: rv.lora(cnn(), alpha=float("nan")), "alpha must be a positive number"),
        (lambda: rv.merge_lora(cnn()), "no low-rank update to merge"),
        (lambda: rv.quantize(rv.quantize(cnn())), "no layer to quantize"),
    ],
)
def test_a_rewrite_that_would_do_nothing_is_an_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_rounding_is_within_half_a_step_of_each_row():
    model = rv.Sequential("batch 64", L.Dense(4, name="d"))
    with torch.no_grad():
        model.d.weight *= torch.tensor([[0], [1e-6], [1], [1e4]])
    error = (rv.quantize(model).d.weight - model.d.weight).abs().amax(1)
    assert (error <= model.d.weight.abs().amax(1) / 254 * 1.001).all()
    model.d.weight.data[1, 1] = torch.inf
    with pytest.raises(ValueError, match="cannot quantize d: it has weights that are not finite"):
        rv.quantize(model)


def test_a_quantized_file_and_pickle_are_near_a_quarter_of_the_size(tmp_path):
    table = L.Embedding(2000, 128)
    block = L.TransformerBlock(L.MultiHeadAttention(4), L.FeedForward(256))
    model = rv.Sequential("batch seq: int64", table, block, L.LSTM(128), L.TiedHead(table))
    small = rv.quantize(model)
    rv.save(model, tmp_path / "large")
    rv.save(small, tmp_path / "small")
    assert (tmp_path / "small").stat().st_size < 0.27 * (tmp_path / "large").stat().st_size
    assert len(pickle.dumps(small)) < 0.28 * len(pickle.dumps(model))


def test_a_quantized_tie_survives_saving_casting_and_compiling(tmp_path):
    table = L.Embedding(11, 8, name="table")
    model = rv.Sequential("batch seq: int64", table, L.TiedHead(table, name="head"))
    model, x = reloaded(rv.quantize(model), tmp_path).double(), tokens()
    assert model.head.weight_int8 is model.table.weight_int8
    assert model(x).dtype == torch.float64
    assert_same(torch.compile(model, fullgraph=True, backend="eager")(x), model(x))


def test_every_layer_with_a_matrix_is_quantized_closely_and_saves(tmp_path):
    done = set()
    for case in every_case():
        kind = type(case.make()).__name__
        subject = None if kind in {*done, "Wrap"} else Subject(case)
        if subject is None or not any(p.ndim > 1 for p in subject.model.parameters()):
            continue
        done.add(kind)
        if kind in ("Parameter", "LayerNorm", "RMSNorm", "LearnedPositions"):
            continue
        x = leaves(subject.sample())
        small = rv.quantize(subject.model)
        assert any(p.dtype == torch.int8 for p in small.parameters()), kind
        ours, theirs = (
            torch.cat([y.flatten() for y in leaves(m(*x))]) for m in (small, subject.model)
        )
        assert (ours - theirs).norm() < 0.05 * theirs.norm(), kind
        if not any(isinstance(m, L.Wrap | L.Lambda) for m in small.modules()):
            assert_same(reloaded(small, tmp_path)(*x), small(*x))
    assert {"Dense", "ConvTranspose", "Bidirectional", "MultiHeadAttention"} <= done


@pytest.mark.parametrize("load", [torch.nn.Module.load_state_dict, rv.load_weights])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 2, "alpha": 4}, "lora_alpha is 0.3, but the model's is 4"),
        ({"alpha": 0.3}, "lora_a"),
    ],
)
def test_weights_trained_under_another_alpha_or_rank_are_refused(load, options, message):
    state = roughened(rv.lora(cnn(), rank=2, alpha=0.3)).state_dict()
    other = rv.lora(cnn(), **options)
    before = snapshot(other)
    with pytest.raises((RuntimeError, ValueError), match=message):
        load(other, {name: x for name, x in state.items() if "lora" in name}, strict=False)
    assert_same(other.state_dict(), before)


@pytest.mark.parametrize("load", [torch.nn.Module.load_state_dict, rv.load_weights])
@pytest.mark.parametrize("with_alpha", [False, True])
def test_a_cast_state_dict_loads_with_or_without_its_alpha(load, with_alpha):
    tuned, other = (roughened(rv.lora(language_model(), alpha=0.3)).bfloat16() for _ in range(2))
    state = {
        k: x.bfloat16() for k, x in tuned.state_dict().items() if with_alpha or "alpha" not in k
    }
    assert tuple(load(other, state)) == ([], [])
    assert_same(other.state_dict(), tuned.state_dict())


@pytest.mark.parametrize("save", [rv.save, rv.save_adapter])
def test_a_file_is_not_loaded_by_hand_under_another_alpha(save, tmp_path):
    save(rv.lora(cnn(), alpha=16), tmp_path / "file")
    with pytest.raises(ValueError, match=r"wrong alpha.*rv.lora\(..., alpha=16\)"):
        rv.load_weights(rv.lora(cnn()), tmp_path / "file", strict=False)


def test_a_state_dict_with_alphas_still_serves_torchs_functional_call():
    tuned, other, x = roughened(rv.lora(cnn())).eval(), rv.lora(cnn()).eval(), images()
    torch.testing.assert_close(torch.func.functional_call(other, tuned.state_dict(), x), tuned(x))


def test_a_checkpoint_resumes_only_under_its_own_alpha(tmp_path):
    def fit(alpha, epochs):
        model = rv.lora(rv.Sequential("batch 4", L.Dense(4), seed=0), alpha=alpha)
        options = {"loss": "mean_squared_error", "optimizer": rv.optimizers.sgd(0.1)}
        options |= {"batch_size": 3, "callbacks": [rv.training.Checkpoint(tmp_path)]}
        return rv.fit(model, (x, x), **options, epochs=epochs, resume=True)

    x = vectors()
    fit(2, epochs=1)
    with pytest.raises(ValueError, match="of another run:\n  wrong alpha"):
        fit(4, epochs=2)
    assert len(fit(2, epochs=2)["loss"]) == 2
