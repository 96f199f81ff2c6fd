import torch
import torch.nn.functional as F
from torch import nn

from tests.debug.watcher.programs import classify, dense, embedded, heads, mistake, valid


@mistake("mask-axis", "batch")
def test_padding_mask_without_a_query_axis(wrong):
    tokens = torch.randint(9, (4, 4))
    x, padding = nn.Embedding(9, 6)(tokens), tokens == 0
    (x @ x.mT).masked_fill(padding if wrong else padding[:, None], -1e9).softmax(-1)  # here


@mistake("mask-axis", "heads")
def test_separate_mask_without_a_head_axis(wrong):
    x, keep = embedded(2, 5, 4), torch.ones(2, 5).unsqueeze(1)
    scores = heads(x) @ heads(x).mT
    scores.masked_fill((keep if wrong else keep.unsqueeze(1)) == 0, -1e9)  # here


@mistake("mask-axis", "queries")
def test_mask_hides_queries(wrong):
    x, padding = embedded(2, 5, 4), torch.rand(2, 5) > 0.7
    scores = (x @ x.mT).masked_fill(padding.unsqueeze(2 if wrong else 1), -1e9)  # here
    scores.softmax(-1)


@mistake("mask-axis", "queries")
def test_additive_mask_hides_queries(wrong):
    x, keep = embedded(2, 5, 4), torch.tensor([[1.0, 1, 1, 0, 0], [1, 1, 1, 1, 0]])
    bias = (1 - (keep[:, None, :, None] if wrong else keep[:, None, None])) * -1e4
    scores = heads(x) @ heads(x).mT + bias  # here
    scores.softmax(-1)


@mistake("mask-axis", "queries")
def test_fused_attention_mask_hides_queries(wrong):
    x, keep = heads(embedded(2, 5, 4)), torch.rand(2, 5) > 0.2
    keep = keep[:, None, :, None] if wrong else keep[:, None, None, :]
    F.scaled_dot_product_attention(x, x, x, keep)  # here


@mistake("mask-axis", "repeat_interleave")
def test_mask_tiled_for_the_heads(wrong):
    x, hidden = embedded(3, 5, 4), torch.rand(3, 5, 5) > 0.9
    hidden = hidden.repeat(2, 1, 1) if wrong else hidden.repeat_interleave(2, 0)
    nn.MultiheadAttention(4, 2, batch_first=True)(x, x, x, attn_mask=hidden)  # here


@mistake("mask-axis", "key_padding_mask")
def test_padding_mask_left_time_first(wrong):
    tokens = torch.randint(1, 9, (4, 4))
    x, padding = nn.Embedding(9, 4)(tokens), tokens == 0
    nn.MultiheadAttention(4, 2)(x, x, x, key_padding_mask=padding if wrong else padding.T)  # here


@mistake("mask-axis")
def test_mask_zeroes_features(wrong):
    tokens = torch.randint(9, (2, 6))
    nn.Embedding(9, 6)(tokens) * (tokens > 0).unsqueeze(1 if wrong else 2)  # here


@mistake("mask-axis")
def test_time_first_losses_under_a_batch_first_mask(wrong):
    tokens = torch.randint(9, (4, 4))
    losses = dense(nn.Embedding(9, 6)(tokens.T), 1).squeeze(-1).square()
    (losses * ((tokens if wrong else tokens.T) > 0)).sum()  # here


@mistake("mask-axis")
def test_mask_from_lengths_without_a_query_axis(wrong):
    x, keep = embedded(3, 3, 4), torch.arange(3) < torch.tensor([3, 2, 1])[:, None]
    F.scaled_dot_product_attention(x, x, x, keep if wrong else keep[:, None])  # here


@mistake("mask-axis", "key_padding_mask")
def test_padding_passed_as_the_attention_mask(wrong):
    tokens = torch.randint(1, 9, (3, 3))
    x, masks = (
        nn.Embedding(9, 4)(tokens),
        {"attn_mask" if wrong else "key_padding_mask": tokens < 1},
    )
    nn.MultiheadAttention(4, 2, batch_first=True)(x, x, x, **masks)  # here


@mistake("mask-axis", "repeat_interleave")
def test_separate_mask_tiled_over_folded_heads(wrong):
    x, hidden = heads(embedded(3, 5, 4)).flatten(0, 1), torch.rand(3, 1, 5) > 0.5
    hidden = hidden.repeat(2, 1, 1) if wrong else hidden.repeat_interleave(2, 0)
    (x @ x.mT).masked_fill(hidden, -1e9)  # here


@mistake("mask-axis", "heads")
def test_additive_mask_without_a_head_axis(wrong):
    x, bias = heads(embedded(2, 5, 4)), torch.where(torch.rand(2, 1, 5) > 2, -1e9, 0)[:, 0]
    x @ x.mT + (bias[:, None] if wrong else bias[:, None, None])  # here


@mistake("mask-axis", "features")
def test_mask_from_lengths_zeroes_features(wrong):
    keep = torch.arange(5) < torch.tensor([[3], [5]])
    embedded(2, 5, 5) * keep.unsqueeze(1 if wrong else 2)  # here


@valid
def test_masks_where_they_belong(b, t, d):
    tokens = torch.randint(9, (b, t))
    x, keep = nn.Embedding(9, d)(tokens), tokens > 0
    scores, causal = heads(x) @ heads(x).mT, torch.ones(t, t).tril().bool()
    rows, columns = keep[:, None, :, None], keep[:, None, None]
    scores.masked_fill(~rows, -1e9).masked_fill(~columns, -1e9).softmax(-1)
    scores.masked_fill(~(rows & columns & causal), -1e9).softmax(-1).masked_fill(~rows, 0)
    (scores + torch.rand(2, 1, 1) * torch.arange(t) + torch.randn(2, t, t)).softmax(-1)
    torch.where(torch.stack([causal, causal.T]), scores, -1e9).softmax(-1)
    F.scaled_dot_product_attention(heads(x), heads(x), heads(x), columns & causal)
    F.scaled_dot_product_attention(x, x, x, keep[:, None].expand(b, t, t))
    classify((x * keep[..., None]).sum(1) / keep.sum(1, keepdim=True) + x[keep].mean(0))
