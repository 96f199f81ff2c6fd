"""Correct models that look suspicious, on which `diagnose` must find nothing."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import ranvier as rv
from ranvier import layers as L
from tests.debug.diagnosis.test_assertions import Apply, between_linears, fft_convolution
from tests.debug.diagnosis.test_diagnose import Decoder, padded

pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor")

BATCH = {"mixed-samples", "batch-order", "batch-size"}
SIZES = [(4, 4), (3, 7)]


class With(nn.Module):
    """A function of some layers, which are its first arguments."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *args, **kwargs):
        return self.function(*self.layers, *args, **kwargs)


def assert_quiet(module, *inputs, passes=BATCH, **options):
    found = rv.diagnose(module, *inputs, **options)
    assert found == [] and set(passes) <= set(found.passed), found
    return found


def encoder(**options):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, **options), 2)


@pytest.mark.parametrize("given", ["batch 3 h w", (1, 3, 16, 16), (3, 3, 16, 16), (4, 3, 4, 4)])
def test_a_u_net_with_batch_norm_and_dropout(given):
    def u_net(down, middle, out, x):
        skip = down(x)
        return out(torch.cat([skip, middle(skip)], 1))

    down = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Dropout2d())
    middle = nn.Sequential(nn.MaxPool2d(4), nn.ConvTranspose2d(4, 4, 4, 4))
    net = With(u_net, down, middle, nn.Conv2d(8, 2, 1))
    assert_quiet(net, given if isinstance(given, str) else torch.randn(given))


@pytest.mark.parametrize(("batch", "length"), SIZES)
@pytest.mark.parametrize("side", ["left", "right", "none"])
@pytest.mark.parametrize("causal", [0, None])
def test_attention_with_padding_on_either_side(batch, length, side, causal):
    tokens, keep = (x.flip(1) if side == "left" else x for x in padded(batch, length))
    model, keep = Decoder(causal=causal == 0), keep | (side == "none")
    assert_quiet(model, tokens, keep, mask=1, causal=causal, passes={*BATCH, "padding-leak"})


@pytest.mark.parametrize(("batch", "length"), SIZES)
@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("kind", ["bool", "additive", "empty", "pattern"])
def test_torchs_encoder_with_its_own_masks(batch, length, batch_first, kind):
    x, padding = torch.randn(batch, length, 4), ~padded(batch, length)[1]
    masks = {
        "bool": padding,
        "additive": torch.zeros(padding.shape).masked_fill(padding, -torch.inf),
    }
    mask = masks.get(kind, torch.zeros_like(padding))
    x = x if batch_first else x.transpose(0, 1)
    if kind == "pattern":
        x, mask = "batch seq 4" if batch_first else "seq batch 4", rv.Input("batch seq: bool")
    options = {"kwargs": {"src_key_padding_mask": mask}, "mask": "src_key_padding_mask"}
    options |= {} if batch_first or kind == "pattern" else {"batch_dim": 1}
    found = assert_quiet(
        encoder(batch_first=batch_first), x, passes={*BATCH, "padding-leak"}, **options
    )
    assert found.batch_dim == (not batch_first)


@pytest.mark.parametrize(("batch", "length"), SIZES)
def test_a_causal_mask_that_the_batch_shares(batch, length):
    x, mask = torch.randn(batch, length, 4), nn.Transformer.generate_square_subsequent_mask(length)
    assert_quiet(encoder(batch_first=True), x, mask, causal=0, passes={*BATCH, "future-leak"})


@pytest.mark.parametrize(("batch", "length"), SIZES)
def test_an_encoder_and_a_decoder_of_equal_lengths(batch, length):
    def translate(net, source, target, keep):
        future = net.generate_square_subsequent_mask(target.size(1))
        masks = {"src_key_padding_mask": ~keep, "memory_key_padding_mask": ~keep}
        return net(source, target, tgt_mask=future, **masks)

    model = With(translate, nn.Transformer(4, 2, 1, 1, 8, batch_first=True))
    inputs = *torch.randn(2, batch, length, 4), padded(batch, length)[1]
    assert_quiet(model, *inputs, causal=1, mask=2, passes={*BATCH, "padding-leak", "future-leak"})


@pytest.mark.parametrize(("batch", "length"), SIZES)
@pytest.mark.parametrize("batch_first", [True, False])
def test_an_lstm_with_its_states(batch, length, batch_first):
    x = torch.randn((batch, length, 4) if batch_first else (length, batch, 4))
    lstm, state = nn.LSTM(4, 4, 4, batch_first=batch_first), tuple(torch.randn(2, 4, batch, 4))
    assert_quiet(
        lstm, x, state, causal=0, batch_dim=int(not batch_first), passes={*BATCH, "future-leak"}
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda embed, tokens: embed(tokens).mean(0),
        lambda embed, tokens: torch.stack([x.tanh() for x in embed(tokens).cumsum(0)]),
    ],
)
@pytest.mark.parametrize("shape", [(4, 4), (7, 3), (7, 1)])
def test_time_first_code_without_a_recurrent_layer(function, shape):
    assert assert_quiet(With(function, nn.Embedding(9, 4)), torch.randint(9, shape)).batch_dim == 1


@pytest.mark.parametrize("lengths", [torch.tensor([5, 4, 3, 2, 1]), [5, 4, 3, 2, 1]])
@pytest.mark.parametrize("is_sorted", [True, False])
def test_packed_sequences(lengths, is_sorted):
    def tag(gru, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=is_sorted)
        return pad_packed_sequence(gru(packed)[0], batch_first=True)

    assert_quiet(
        With(tag, nn.GRU(4, 4, bidirectional=True)), torch.randn(5, 5, 4), lengths, passes=()
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_routing_to_the_top_experts(dtype):
    def mixture(router, experts, x):
        tokens = x.flatten(0, 1)
        weights, chosen = router(tokens).softmax(-1).topk(2)
        out = torch.zeros_like(tokens)
        for i, expert in enumerate(experts):
            rows, rank = torch.where(chosen == i)
            out.index_add_(0, rows, expert(tokens[rows]) * weights[rows, rank, None])
        return out.view_as(x), weights, chosen.flatten().argsort()

    experts = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))
    net = With(mixture, nn.Linear(32, 4), experts).to(dtype)
    assert_quiet(net, "batch seq 32", causal=0, passes={*BATCH, "future-leak"})


def test_rounding_that_flips_a_choice():
    def route(x):
        rounded = x * (1 + 1e-6 * len(x))  # as another kernel might
        return x * (rounded > x * (1 + 3.5e-6))

    assert_quiet(Apply(route), torch.rand(4, 6) + 1)


@pytest.mark.parametrize(
    "noise",
    [
        lambda x: x + torch.randn_like(x),
        lambda x: nn.functional.dropout(x),
        lambda x: x * (torch.rand(len(x), 1) > 0.2),
    ],
)
def test_randomness_in_eval_mode(noise):
    found = assert_quiet(between_linears(noise), torch.randn(6, 4), passes={"mixed-samples"})
    assert "batch-order" in found.passed or "random in eval mode" in found.skipped["batch-order"]


def test_a_generator_of_its_own():
    generator = torch.Generator()
    net = Apply(lambda x: x + torch.rand(x.shape, generator=generator))
    assert "two runs" in assert_quiet(net, torch.randn(3, 4), passes=()).skipped["mixed-samples"]


@dataclass
class Output:
    loss: torch.Tensor
    hidden: torch.Tensor
    extra: dict


@pytest.mark.parametrize(("batch", "length"), SIZES)
def test_outputs_with_a_loss_a_cache_and_nans(batch, length):
    def function(x, keep):
        hidden = fft_convolution(x)
        extra = {"cache": x[:, -2:].mT, "log": x.log(), "per_feature": x.mean((0, 1)), "name": "a"}
        return Output(hidden.mean(), hidden, extra)

    inputs = torch.randn(batch, length, 4), padded(batch, length)[1]
    assert_quiet(
        Apply(function), *inputs, causal=0, mask=1, passes={*BATCH, "padding-leak", "future-leak"}
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.view(4, -1) @ torch.eye(16)).view(4, 4, 4),
        lambda x: x.view(4, -1).tanh().view(4, -1, 4)[: len(x)] + torch.zeros(4, 4, 4),
        lambda x: x + torch.arange(4.0)[:, None],
        lambda x: torch.cat([torch.zeros(4, 1, 4), x], 1)[:, 1:],
        lambda x: x + nn.functional.interpolate(x[:, None], (4, 4))[:, 0],
        lambda x: x.view(len(x), 2, 2, 4).tanh().view(len(x), 4, 4),
    ],
)
def test_a_model_for_one_size(function):
    assert_quiet(Apply(function), torch.randn(4, 4, 4), causal=0, passes={"mixed-samples"})


def test_a_state_for_each_sample():
    net = With(lambda gru, x: gru(x, net.state)[0], nn.GRU(4, 4, batch_first=True))
    net.state = torch.randn(1, 3, 4)
    assert_quiet(net, torch.randn(3, 5, 4), causal=0, passes={"mixed-samples", "future-leak"})


def test_a_table_that_the_batch_shares_and_pairwise_scores():
    assert_quiet(Apply(lambda x, table: (x @ table.T).softmax(1)), *torch.randn(2, 4, 4))
    assert_quiet(Apply(lambda x: torch.cdist(x, x)), torch.randn(4, 4))


def test_code_that_finds_the_padding_by_its_token():
    def last_token(embed, tokens, keep):
        return embed(tokens)[torch.arange(len(tokens)), (tokens != 0).sum(1) - 1]

    assert_quiet(
        With(last_token, nn.Embedding(9, 4)), *padded(3, 6), mask=1, passes={"padding-leak"}
    )


def test_ranviers_own_models():
    stem = L.Conv(4, 3), L.BatchNorm(), torch.relu, L.MaxPool(2), L.GlobalAvgPool()
    assert_quiet(rv.Sequential("batch 3 h w", *stem, L.Dropout(0.5), L.Dense(2)))
    blocks = (
        L.Embedding(9, 8),
        L.TransformerBlock(L.MultiHeadAttention(2, causal=True), L.FeedForward(8)),
        L.Dense(9),
    )
    assert_quiet(
        rv.Sequential("batch seq: int64", *blocks), causal=0, passes={*BATCH, "future-leak"}
    )


@pytest.mark.interop
@pytest.mark.parametrize("name", ["gpt2", "llama", "mixtral"])
def test_language_models_with_their_whole_outputs(name):
    import transformers

    sizes = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(
        name, **sizes, num_attention_heads=4, num_key_value_heads=4
    )
    tokens, keep = padded(4, 4)
    kwargs = {"attention_mask": keep.long(), "labels": tokens, "output_hidden_states": True}
    model = transformers.AutoModelForCausalLM.from_config(config)
    options = {"kwargs": kwargs, "causal": "input_ids", "mask": "attention_mask"}
    assert not assert_quiet(model, tokens, **options).skipped
