import torch
import torch.nn.functional as F
from torch import nn

from tests.debug.watcher.programs import classify, dense, embedded, maps, mistake, valid


@mistake("feature-axis", "root mean square along axis 1", "dim=-1")
def test_rms_norm_along_the_sequence(wrong):
    x = embedded(2, 5, 8)
    variance = x.float().pow(2).mean(1 if wrong else -1, keepdim=True)  # here
    x * torch.rsqrt(variance + 1e-6)


@mistake("feature-axis", "root mean square along axis 0")
def test_rms_norm_along_the_batch(wrong):
    x = embedded(2, 5, 8)
    x / (x * x).mean(0 if wrong else 2, keepdim=True).sqrt()  # here


@mistake("feature-axis", "centers along axis 1", r"scales along axis 2 \(features\)")
def test_layer_norm_centered_along_the_sequence(wrong):
    x = embedded(2, 5, 8)
    mean = x.mean(1 if wrong else -1, keepdim=True)  # here
    (x - mean) / (x.var(-1, keepdim=True) + 1e-5).sqrt()


@mistake("feature-axis", "scales along axis 1")
def test_layer_norm_scaled_along_the_sequence(wrong):
    x = embedded(2, 5, 8)
    centered = x - x.mean(-1, keepdim=True)
    centered * centered.square().mean(1 if wrong else -1, keepdim=True).rsqrt()  # here


@valid
def test_instance_and_batch_norms_by_hand(batch, length, width):
    x = embedded(batch, length, width)
    for dims in (1, (0, 1), (1, 2)):
        mean = x.mean(dims, keepdim=True)
        (x - mean) / ((x - mean).pow(2).mean(dims, keepdim=True) + 1e-5).sqrt()
        (x - mean) / (x.pow(2).mean(dims, keepdim=True) - mean**2).sqrt()
        (x - mean) / x.std(dims, keepdim=True)
    x / x.std(1, keepdim=True)


@mistake("feature-axis", "does nothing")
def test_one_axis_of_a_map_averaged_twice(wrong):
    rows = maps(2, 4, 6).mean(2, keepdim=True)
    rows.mean(2 if wrong else 3, keepdim=True)  # here


@valid
def test_a_statistic_against_a_function_of_itself(batch, length, width):
    variance = embedded(batch, length, width).square().mean(-1, keepdim=True)
    variance * variance.sqrt()
    maps(batch, width, 1).mean(2, keepdim=True).mean(3, keepdim=True).mean((2, 3))


def rms_norm(x):
    return x * x.square().mean(-1, keepdim=True).rsqrt()


@valid
def test_a_trend_removed_before_a_norm(batch, length, width):
    x = embedded(batch, length, width)
    rms_norm(x - x.mean(1, keepdim=True))


@valid
def test_loudness_and_filter_response_norms(batch, length, width):
    wave = torch.randn(batch, length, width)
    wave / wave.square().mean(1, keepdim=True).sqrt()
    x = nn.Conv1d(length, width, 1)(wave)
    x * x.square().mean(2, keepdim=True).rsqrt()


@mistake("softmax-axis", "largest values", "dim=-1")
def test_router_weights_renormalized_across_tokens(wrong):
    weights, _ = dense(torch.randn(6, 4), 5).softmax(-1).topk(2)
    weights / weights.sum(0 if wrong else -1, keepdim=True)  # here


@mistake("broadcast", "the batch included")
def test_log_probability_summed_over_the_batch(wrong):
    each = torch.distributions.Normal(dense(torch.randn(7, 3)), 1.0).log_prob(torch.randn(7, 3))
    joint = each.sum() if wrong else each.sum(-1)  # here
    (joint - torch.randn(7)).exp()


@valid
def test_totals_that_are_meant(batch, length, width):
    y, stored = dense(torch.randn(batch, width)), torch.randn(batch)
    (y.square().sum() + stored).exp()
    (y.sum() * stored).mean()
    (y.sum() - stored).mean()
    (y.sum() - stored.sum()).exp()


@mistake("feature-axis", "over the batch", "dim=1")
def test_patches_pooled_over_the_batch(wrong):
    x = maps(4, 8, 2).flatten(2).mT.mean(0 if wrong else 1)  # here
    F.cross_entropy(dense(x, 3), torch.arange(4) % 3)


@valid
def test_time_first_pooling_and_ensembles(batch, length, width):
    classify(embedded(length, batch, width).mean(0))
    classify(torch.stack([dense(torch.randn(batch, width)) for _ in range(batch)]).mean(0))


@valid
def test_instance_norms_that_center_in_other_ways(batch, length, width):
    x = embedded(batch, length, width)
    mean, median = x.mean(1, keepdim=True), x.median(1, keepdim=True).values
    for center in (x.mean(1)[:, None], x.sum(1, True) / length, mean * torch.rand(width), median):
        centered = x - center
        centered / centered.square().mean(1, keepdim=True).sqrt()
    (x - x.mean((1, 2), keepdim=True)) / x.std(1, keepdim=True)


@valid
def test_mean_squares_that_are_no_norm(batch, length, width):
    x = embedded(batch, length, width)
    x * x.square().mean(1, keepdim=True).sigmoid()
    members = torch.stack([dense(torch.randn(batch, width)) for _ in range(3)])
    members / members.square().mean(0).sqrt()


@valid
def test_mean_of_copies_under_dropout(batch, length, width):
    x = maps(1, width, 2).flatten(2).mT.expand(4, -1, -1)
    classify(F.dropout(F.scaled_dot_product_attention(x, x, x)).mean(0))
