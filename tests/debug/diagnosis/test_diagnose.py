"""Mistakes that `diagnose` must find and locate. A marked line is the one at fault."""

# ruff: noqa: SIM108  Each mistake has a line of its own.

import copy
import linecache
import random

import numpy as np
import pytest
import torch
from torch import nn

import ranvier as rv
from ranvier import layers as L
from ranvier.debug.diagnosis import experiment
from tests.debug.diagnosis.test_assertions import Apply, between_linears

WIDTH, HEADS = 12, 4


def source(file, line):
    return linecache.getline(file, line)


def only(findings):
    assert len(findings) == 1, findings
    return findings[0]


def cited(finding):
    assert len(finding.causes) <= 3
    return "".join(source(*place) for place in [(finding.file, finding.line), *finding.causes])


def padded(batch, length):
    lengths = torch.tensor([length, length - 1, length - 2, length, length][:batch])
    keep = torch.arange(length) < lengths[:, None]
    return torch.randint(1, 9, (batch, length)) * keep, keep


class Decoder(nn.Module):
    """One layer of attention, with the mistake that `wrong` names."""

    def __init__(self, wrong=None, *, causal=True):
        super().__init__()
        self.wrong, self.causal = wrong, causal
        self.embed, self.qkv = nn.Embedding(9, WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.drop, self.out = nn.Dropout(0.3), nn.Linear(WIDTH, 9)

    def forward(self, tokens, keep):
        (b, n), wrong = tokens.shape, self.wrong
        q, k, v = self.qkv(self.embed(tokens)).chunk(3, -1)
        if wrong == "query":
            q = q.unflatten(-1, (HEADS, -1))  # query
        else:
            q = q.unflatten(-1, (HEADS, -1)).transpose(1, 2)
        k = k.unflatten(-1, (HEADS, -1)).transpose(1, 2)
        if wrong == "values":
            shape = (b, HEADS, n, -1)  # values
            v = v.reshape(shape)
        else:
            v = v.unflatten(-1, (HEADS, -1)).transpose(1, 2)
        if wrong == "mask":
            allowed = keep[None, :, None, :]  # mask
        else:
            allowed = keep[:, None, None, :]
        if self.causal:
            allowed = allowed & torch.ones(n, n).tril(int(wrong == "peek")).bool()  # peek
        scores = (q @ k.mT).masked_fill(~allowed, -1e4)
        if wrong == "softmax":
            weights = scores.softmax(1)  # softmax
        else:
            weights = scores.softmax(-1)
        mixed = self.drop(weights) @ v
        if wrong == "merge":
            mixed = mixed.contiguous()  # merge
        else:
            mixed = mixed.transpose(1, 2)
        return self.out(mixed.reshape(b, n, WIDTH))


@pytest.mark.parametrize(
    ("wrong", "batch", "length", "rule"),
    [
        ("values", 3, 7, "padding-leak"),
        ("values", 4, 4, "padding-leak"),
        ("merge", 3, 7, "padding-leak"),
        ("softmax", 3, 7, "padding-leak"),
        ("peek", 3, 7, "future-leak"),
        ("query", 3, 4, "size-coincidence"),
        ("mask", 4, 7, "size-coincidence"),
    ],
)
def test_a_mistake_in_attention_is_one_finding_that_cites_its_line(wrong, batch, length, rule):
    finding = only(rv.diagnose(Decoder(wrong), *padded(batch, length), causal=0, mask=1))
    assert finding.rule == rule
    assert f"# {wrong}\n" in cited(finding)
    assert all(f"test_diagnose.py:{line}" in str(finding) for _, line in finding.causes)


@pytest.mark.parametrize("shape", [(1, 4), (2, 4), (4, 4), (3, 5, 4), (4, 4, 4)])
@pytest.mark.parametrize(
    ("mistake", "rule", "operation"),
    [
        (lambda x: x.softmax(0), "mixed-samples", "softmax"),
        (lambda x: x - x.mean(0), "mixed-samples", "mean"),
        (lambda x: torch.vmap(torch.tanh)(x) - x.amin(0), "mixed-samples", "amin"),
        (lambda x: x / x.abs().max(), "mixed-samples", "max"),
        (lambda x: x.transpose(0, 1).reshape(x.shape), "mixed-samples", "reshape"),
        (
            lambda x: (x.movedim(0, -1) + torch.arange(len(x))).movedim(-1, 0),
            "batch-order",
            "add",
        ),
        (lambda x: x / len(x), "batch-size", "div"),
    ],
)
def test_a_row_that_depends_on_the_batch_is_found_at_its_operation(mistake, rule, operation, shape):
    finding = only(rv.diagnose(between_linears(mistake), torch.randn(shape)))
    assert (finding.rule, finding.file, finding.line) == (
        rule,
        __file__,
        mistake.__code__.co_firstlineno,
    )
    assert f"{operation} at test_diagnose.py" in finding.message


def test_a_squeeze_that_breaks_a_batch_of_one_is_found():
    def pool(x):
        features = x.mean(-1, keepdim=True).squeeze()
        return features.softmax(1)

    finding = only(rv.diagnose(Apply(pool), torch.randn(3, 5, 7)))
    assert finding.rule == "batch-size" and "squeeze()" in source(finding.file, finding.line)


def test_pooling_the_batch_is_found_when_the_length_takes_its_place():
    net = nn.Sequential(nn.GRU(3, 5, batch_first=True), Apply(lambda out: out[0].mean(0)))
    finding = only(rv.diagnose(net, torch.randn(4, 4, 3)))
    assert finding.rule == "size-coincidence" and "mean(0)" in source(finding.file, finding.line)


def test_code_that_needs_a_square_image_by_mistake_is_found():
    def block(x):
        b, c, h, w = x.shape
        y = x.flatten(2).relu().view(b, c, w, h)  # swapped
        return x + y

    assert "# swapped" in cited(only(rv.diagnose(Apply(block), torch.randn(2, 3, 8, 8))))


def unmasked_mean(x, keep):
    return x.tanh().mean(1)


def mean_over_the_padded_length(x, keep):
    return (x * keep[..., None]).sum(1) / x.size(1)


def convolution_over_padding(x, keep):
    return nn.functional.conv1d(x.mT, torch.ones(2, 3, 3), padding=1).mT


@pytest.mark.parametrize(
    "function", [unmasked_mean, mean_over_the_padded_length, convolution_over_padding]
)
@pytest.mark.parametrize("has_padding", [False, True])
def test_padding_that_leaks_is_found(function, has_padding):
    keep = padded(4, 6)[1] | (not has_padding)
    x = torch.randn(4, 6, 3) * keep[..., None]
    found = rv.diagnose(Apply(function), x, kwargs={"keep": keep}, mask="keep")
    assert (only(found).rule, found[0].line) == (
        "padding-leak",
        function.__code__.co_firstlineno + 1,
    )


def test_left_padding_that_leaks_is_found():
    tokens, keep = (x.flip(1) for x in padded(3, 6))
    embed, gru = nn.Embedding(9, 4), nn.GRU(4, 4, batch_first=True)
    net = Apply(lambda tokens, keep: gru(embed(tokens))[0])
    assert "gru at" in only(rv.diagnose(net, tokens, keep, mask=1)).message


def test_an_inverted_mask_is_found():
    attention = nn.MultiheadAttention(4, 2, batch_first=True)
    net = Apply(lambda x, keep: attention(x, x, x, key_padding_mask=keep)[0])
    assert (
        only(rv.diagnose(net, torch.randn(3, 6, 4), padded(3, 6)[1], mask=1)).rule == "padding-leak"
    )


def test_two_mistakes_are_two_findings():
    def function(x, keep):
        x = x + (x * keep[..., None]).sum(1, keepdim=True)
        return x - x.mean(0)

    found = rv.diagnose(Apply(function), torch.randn(3, 6, 4), padded(3, 6)[1], causal=0, mask=1)
    lines = {finding.rule: source(finding.file, finding.line) for finding in found}
    assert lines.keys() == {"mixed-samples", "future-leak"}
    assert "mean(0)" in lines["mixed-samples"] and "sum(1" in lines["future-leak"]


@pytest.mark.parametrize("given", ["batch 3 time", torch.randn(2, 3, 9), torch.randn(3, 3, 3)])
def test_the_positions_of_a_channels_first_input_are_its_last_axis(given):
    causal = nn.Sequential(nn.ConstantPad1d((2, 0), 0), nn.Conv1d(3, 3, 3))
    assert "future-leak" in rv.diagnose(causal, given, causal=0).passed
    finding = only(
        rv.diagnose(nn.Sequential(causal, nn.Conv1d(3, 3, 3, padding=1)), given, causal=0)
    )
    assert "starts in 1, Conv1d" in finding.message and "pad on the left" in finding.message


def test_a_leak_is_found_despite_randomness_in_eval_mode():
    net = between_linears(lambda x: x + torch.randn_like(x) + x.mean(0))
    assert "mean at" in only(rv.diagnose(net, torch.randn(3, 4))).message


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_leak_is_found_in_any_precision(dtype):
    found = rv.diagnose(Decoder("peek").to(dtype), *padded(3, 7), causal=0, mask=1)
    assert only(found).rule == "future-leak"


def test_a_write_through_a_view_is_followed():
    def function(x):
        y = x.clone()
        y[:, :2].add_(x.sum(0)[:2])
        return y.tanh()

    assert "sum at" in only(rv.diagnose(Apply(function), torch.randn(3, 5))).message


def test_a_model_too_large_to_record_at_once_is_recorded_in_parts(monkeypatch):
    monkeypatch.setattr(experiment, "_MOST_BYTES", 10_000)
    assert "# merge" in cited(only(rv.diagnose(Decoder("merge"), *padded(3, 7), mask=1)))


def test_a_time_first_layer_is_a_mistake_unless_the_input_is_said_to_be():
    tagger, tokens = nn.Sequential(nn.Embedding(9, 4), nn.GRU(4, 4)), torch.randint(9, (2, 6))
    assert "taken to be axis 1" in str(rv.diagnose(tagger, tokens, batch_dim=1))
    assert rv.diagnose(tagger, tokens, batch_dim=1) == []
    for found in rv.diagnose(tagger, tokens), rv.diagnose(tagger, "batch seq: int64"):
        assert "batch_first=True" in only(found).message


def test_a_composed_model_needs_no_input_and_cites_the_composing_line():
    x = rv.Input("batch 4")
    hidden = L.Dense(5)(x)
    shares = hidden.softmax(0)
    finding = only(rv.diagnose(rv.Model(x, L.Dense(2)(shares))))
    assert "hidden.softmax(0)" in source(finding.file, finding.line)


def test_patterns_make_tokens_and_a_mask_with_padding():
    patterns = "batch seq: int64", "batch seq: bool"
    assert not rv.diagnose(Decoder(), *patterns, causal="tokens", mask="keep").skipped
    assert only(rv.diagnose(Decoder("values"), *patterns, mask=1)).rule == "padding-leak"


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_diagnosed_without_a_location():
    scripted = torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.Softmax(0)))
    finding = only(rv.diagnose(scripted, torch.randn(3, 4)))
    assert (finding.rule, finding.file) == ("mixed-samples", __file__)


def test_mixing_outside_torch_is_not_mistaken_for_a_time_first_layer():
    centre = Apply(lambda x: torch.from_numpy(x.numpy() - x.numpy().mean(0)))
    assert only(rv.diagnose(centre, torch.randn(3, 5, 4))).rule == "mixed-samples"


def test_a_comment_silences_a_finding():
    def centre(x):
        return x - x.mean(0)  # ranvier: ignore[mixed-samples]

    assert rv.diagnose(Apply(centre), torch.randn(3, 4)) == []


def test_the_result_says_what_passed_and_what_could_not_run():
    found = rv.diagnose(Apply(lambda x: x.square().mean()), torch.randn(3, 4))
    assert found == [] and isinstance(found, list)
    assert found.skipped["mixed-samples"] == "no output has an entry for each sample"
    assert "Skipped future-leak: no causal= was given" in str(found)
    found = rv.diagnose(nn.Linear(4, 2), torch.randn(3, 4))
    assert "No findings.\nPassed: mixed-samples, batch-order, batch-size" in str(found)


def test_a_healthy_model_takes_about_ten_forward_passes():
    model, calls = Decoder(), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    found = rv.diagnose(model, *padded(3, 7), causal=0, mask=1)
    assert (found, found.skipped, len(found.passed)) == ([], {}, 6)
    assert len(calls) <= 11


def test_the_module_its_inputs_and_the_random_state_are_left_as_they_were():
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.seen = nn.BatchNorm1d(4), []
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            if not self.seen:
                self.norm.register_forward_hook(lambda *_: None)
            self.seen.append(self.calls.add_(1))
            noise = torch.rand(x.shape) + random.random() + np.random.rand()
            return self.norm(x.mul_(2) + noise).softmax(0)

    def random_state():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]

    model, x = Stateful(), torch.randn(3, 4)
    weights, given, state = copy.deepcopy(model.state_dict()), x.clone(), random_state()
    assert only(rv.diagnose(model, x)).rule == "mixed-samples"
    torch.testing.assert_close((model.state_dict(), x), (weights, given), rtol=0, atol=0)
    assert random_state() == state
    assert model.norm.training and not model.seen and not model.norm._forward_hooks


def test_a_watcher_around_it_finds_nothing_in_the_experiments():
    fixed = nn.Sequential(nn.Flatten(), nn.Linear(20, 2))
    with rv.watch(quiet=True) as watcher:
        rv.diagnose(fixed, torch.randn(3, 4, 5))
        rv.assert_causal(Apply(lambda x: x + torch.ones(4, 5)), torch.randn(3, 4, 5))
    assert watcher.findings == []


def test_a_module_that_fails_on_the_example_raises_with_the_history_of_its_sizes():
    with pytest.raises(RuntimeError) as raised:
        rv.diagnose(nn.Sequential(nn.Linear(4, 8), nn.Linear(6, 2)), "batch 4")
    assert "ranvier: linear failed" in raised.value.__notes__[0]


@pytest.mark.parametrize(
    ("inputs", "options", "error", "says"),
    [
        ((), {}, TypeError, "needs an input tensor"),
        ((torch.ones(0, 4),), {}, TypeError, "needs an input tensor"),
        (("batch 4",), {"causal": True}, TypeError, "such as causal=0"),
        (("batch 4",), {"mask": torch.ones(3)}, TypeError, "got Tensor"),
        (("batch 4",), {"mask": 1}, ValueError, "mask=1 is none of the input tensors, which are 0"),
        (("batch 4",), {"batch_dim": 2}, rv.ShapeError, "2"),
        (("batch 4 $",), {}, ValueError, "bad pattern"),
    ],
)
def test_bad_arguments_are_refused(inputs, options, error, says):
    with pytest.raises(error, match=says):
        rv.diagnose(nn.Linear(4, 2), *inputs, **options)
