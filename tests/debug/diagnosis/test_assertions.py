import copy

import pytest
import torch
from torch import nn

import ranvier as rv
from ranvier import layers as L


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


class Attention(nn.Module):
    def __init__(self, width, diagonal):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.drop, self.diagonal = nn.Dropout(0.2), diagonal

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        hidden = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(self.diagonal)
        weights = (q @ k.mT).masked_fill(hidden, -torch.inf).softmax(-1)
        return x + self.out(self.drop(weights) @ v)


def language_model(width, diagonal):
    blocks = [Attention(width, 1), Attention(width, diagonal), Attention(width, 1)]
    return nn.Sequential(nn.Embedding(7, width), nn.Sequential(*blocks), nn.Linear(width, 7))


def between_linears(function, width=4):
    return nn.Sequential(nn.Linear(width, width), Apply(function), nn.Linear(width, width))


def fft_convolution(x):
    length = x.shape[1]
    kernel = torch.fft.rfft(0.9 ** torch.arange(length), 2 * length)[:, None]
    return torch.fft.irfft(torch.fft.rfft(x, 2 * length, 1) * kernel, dim=1)[:, :length]


@pytest.mark.parametrize("shape", [(4, 4, 4), (3, 5, 4)])
@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x.softmax(0),
        lambda x: x - x.mean(),
        lambda x: x / x.abs().max(),
        lambda x: x + 1e-3 * x.detach().roll(1, 0),
        lambda x: x.transpose(0, 1).reshape(x.shape),
        lambda x: torch.cat([x[:1] + x[-1:], x[1:]]),
    ],
)
def test_mixing_samples_is_found_in_the_module_that_does_it(mix, shape):
    with pytest.raises(rv.ShapeError, match="first module that leaks is 1, Apply\n"):
        rv.assert_independent(between_linears(mix), torch.randn(shape))


@pytest.mark.parametrize("shape", [(4, 4, 4), (3, 6, 4)])
@pytest.mark.parametrize(
    "peek",
    [
        lambda x: x.flip(1),
        lambda x: x - x.mean(1, keepdim=True),
        lambda x: x + x.roll(-1, 1),
        lambda x: torch.cat([x[:, :-2], x[:, -1:], x[:, -1:]], 1),
    ],
)
def test_seeing_the_future_is_found_in_the_module_that_does_it(peek, shape):
    with pytest.raises(rv.ShapeError, match="first module that leaks is 1, Apply\n"):
        rv.assert_causal(between_linears(peek), torch.randn(shape))


@pytest.mark.parametrize(("source", "target"), [(0, 5), (5, 0), (2, 3), (6, 2)])
def test_one_leaking_pair_is_named(source, target):
    mixing = torch.eye(7)
    mixing[target, source] = 1
    with pytest.raises(rv.ShapeError, match=f"changing sample {source} moved sample {target} of"):
        rv.assert_independent(Apply(lambda x: mixing @ x), torch.zeros(7, 2))


@pytest.mark.parametrize("shape", [(4, 4), (2, 6)])
@pytest.mark.parametrize("training", [False, True])
def test_a_mask_that_is_off_by_one_is_found_from_tokens(shape, training):
    tokens = torch.randint(7, shape)
    rv.assert_causal(language_model(4, diagonal=1), tokens, training=training)
    rv.assert_independent(language_model(4, diagonal=2), tokens, training=training)
    with pytest.raises(rv.ShapeError, match=r"leaks is 1\.1, Attention"):
        rv.assert_causal(language_model(4, diagonal=2), tokens, training=training)


@pytest.mark.parametrize(
    "module",
    [
        Apply(lambda x: x.cumsum(1).transpose(0, 1)),
        Apply(lambda x: x.cumsum(1).flatten(0, 1)),
        Apply(lambda x: {"loss": x.sum(), "hidden": x.relu_()}),
        Apply(lambda x: x + nn.functional.dropout(x) + torch.rand_like(x)),
        Apply(fft_convolution),
        nn.LSTM(4, 4, num_layers=4, batch_first=True),
    ],
)
def test_sound_modules_pass_even_when_every_size_is_equal(module):
    x = torch.randn(4, 4, 4)
    given = x.clone()
    rv.assert_independent(module, x)
    rv.assert_causal(module, x)
    assert torch.equal(x, given)


def test_a_convolution_that_is_padded_and_then_trimmed_is_not_blamed():
    trimmed = [nn.Conv1d(6, 6, 3, padding=2), Apply(lambda x: x[..., :-2])]
    rv.assert_causal(nn.Sequential(*trimmed), torch.randn(2, 6, 6), dim=-1)
    with pytest.raises(rv.ShapeError, match="(?s)leaks is 2, Conv1d.*pad on the left"):
        net = nn.Sequential(*trimmed, nn.Conv1d(6, 6, 3, padding=1))
        rv.assert_causal(net, torch.randn(2, 6, 6), dim=-1)


def test_a_leak_between_two_children_is_their_parents():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)

        def forward(self, x):
            return self.down(self.up(x).softmax(0))

    with pytest.raises(rv.ShapeError, match="0, Block, in its own code before it calls 0.down"):
        rv.assert_independent(nn.Sequential(Block()), torch.randn(3, 4))


def test_a_batch_first_mistake_gets_its_hint():
    with pytest.raises(rv.ShapeError, match="batch_first=True"):
        rv.assert_independent(nn.GRU(4, 4), torch.randn(3, 5, 4))


def test_batch_norm_leaks_only_in_training_and_nothing_is_changed():
    model = rv.Sequential("batch 4", L.Dense(4), L.Dropout(0.5), L.BatchNorm(), L.Dense(2))
    model.dense_1.eval()
    x, before = torch.randn(5, 4), copy.deepcopy(model.state_dict())
    random_state = torch.get_rng_state()
    rv.assert_independent(model, x)
    with pytest.raises(rv.ShapeError, match="leaks is batch_norm_0, BatchNorm"):
        rv.assert_independent(model, x, training=True)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert [module.training for module in model.children()] == [True, True, True, False]


def test_every_input_is_varied_and_fixed_lengths_are_accepted():
    def function(x, lengths, *, table):
        return x + table + lengths.float().mean()

    module, options = Apply(function), {"kwargs": {"table": torch.ones(3, 5)}}
    rv.assert_causal(module, (torch.ones(3, 5), torch.tensor([1, 2, 4])), **options)
    with pytest.raises(rv.ShapeError):
        inputs = {"x": torch.ones(3, 5), "lengths": torch.tensor([1, 2, 4])}
        rv.assert_independent(module, inputs, **options)


def test_a_long_sequence_takes_a_bounded_number_of_runs():
    runs = []
    rv.assert_causal(Apply(lambda x: runs.append(1) or x.cumsum(1)), torch.randn(1, 1000))
    assert len(runs) < 140


@pytest.mark.parametrize(
    ("function", "shape", "says"),
    [
        (lambda x: x, (1, 3), "two or more samples"),
        (lambda x: x.sum(), (3, 3), "an entry for each"),
        (lambda x: 0 * x, (3, 3), "same for another input"),
        (lambda x, steps=iter(range(99)): x + next(steps), (3, 3), "two runs"),  # noqa: B008
    ],
)
def test_a_check_that_would_mean_nothing_is_refused(function, shape, says):
    with pytest.raises(ValueError, match=says):
        rv.assert_independent(Apply(function), torch.randn(shape))


@pytest.mark.interop
def test_gpt2_is_causal_and_bert_is_not():
    import transformers

    sizes = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 4}
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    bert = transformers.BertModel(transformers.BertConfig(**sizes, intermediate_size=8))
    tokens = torch.randint(20, (4, 4))
    rv.assert_causal(gpt2, tokens)
    rv.assert_independent(gpt2, tokens)
    rv.assert_independent(bert, tokens)
    with pytest.raises(rv.ShapeError, match=r"leaks is encoder\.layer\.0\.attention\.self"):
        rv.assert_causal(bert, tokens)
