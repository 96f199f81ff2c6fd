from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ranvier as rv
from tests.debug.watcher.programs import dense, embedded, failure, heads, maps


class Tower(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 5, 3), nn.MaxPool2d(2))
        self.head = nn.Sequential(OrderedDict(out=nn.Linear(width, 2)))

    def forward(self, x):
        return self.head(self.stem(x).flatten(1))


def test_note_tells_the_path_the_operands_the_history_and_the_fix():
    with pytest.raises(RuntimeError) as raised, rv.watch() as watcher:
        Tower(80)(torch.randn(2, 3, 8, 8))
    line = Tower.forward.__code__.co_firstlineno + 1
    here = f"test_failures.py:{line}"
    assert raised.value.__notes__[0].splitlines() == [
        "ranvier: linear failed in head.out (Linear), given (2, 45), (2, 80), (2,)",
        "  it takes 80 features, but axis 1 of (2, 45) has 45",
        f"  Linear was constructed at test_failures.py:{line - 3}, with a weight of (2, 80)",
        f"  45 is 5·3·3, flattened from (2, 5, 3, 3) by flatten at {here}",
        f"  3 was 6 until max_pool2d at {here} took (2, 5, 6, 6) to (2, 5, 3, 3)",
        f"  6 was 8 until conv2d at {here} took (2, 3, 8, 8) to (2, 5, 6, 6)",
        f"  Conv2d was constructed at test_failures.py:{line - 4}, with a weight of (5, 3, 3, 3)",
        "  hint: set in_features=45",
    ]
    assert [(f.rule, f.line) for f in watcher.findings] == [("error", line)]
    assert "tracker.py" not in [entry.path.name for entry in raised.traceback]


@failure(r"flatten\(1\)")
def test_flatten_left_out(wrong):
    x = maps(2, 4, 3)
    nn.Linear(36, 2)(x if wrong else x.flatten(1))  # here


@failure(r"flatten\(1\)", "batch")
def test_batch_flattened_too(wrong):
    x = maps(2, 4, 3).flatten(0 if wrong else 1)  # here
    nn.Linear(36, 2)(x)


@failure("bidirectional", "in_features=10")
def test_both_directions_forgotten(wrong):
    states, _ = nn.LSTM(3, 5, bidirectional=True)(torch.randn(4, 2, 3))  # here
    nn.Linear(5 if wrong else 10, 2)(states)


@failure("transpose")
def test_heads_flattened_with_the_positions(wrong):
    x = heads(embedded(2, 5, 6))
    x = (x if wrong else x.transpose(1, 2)).flatten(2)  # here
    nn.Linear(6, 2)(x)


@failure(r"unsqueeze\(-1\)")
def test_one_feature_without_its_axis(wrong):
    x = torch.randn(7)
    nn.Linear(1, 2)(x if wrong else x[:, None])  # here


@failure(r"unsqueeze\(1\)", "channel")
def test_images_without_a_channel(wrong):
    x = torch.randn(5, 6, 6)
    nn.Conv2d(1, 2, 3)(x if wrong else x[:, None])  # here


@failure(r"permute\(0, 2, 1\)")
def test_sequence_into_a_convolution(wrong):
    x = embedded(2, 7, 4)
    nn.Conv1d(4, 2, 3)(x if wrong else x.mT)  # here


@failure("in_channels=7", "cat")
def test_channels_after_a_skip_connection(wrong):
    x = torch.cat([maps(2, 4, 5), maps(2, 3, 5)], 1)  # here
    nn.Conv2d(4 if wrong else 7, 2, 3)(x)


@failure("stack", "cat")
def test_stack_for_cat(wrong):
    x = (torch.stack if wrong else torch.cat)([dense(torch.randn(3, 4)) for _ in "ab"], 1)  # here
    nn.Linear(8, 2)(x)


@failure("from 6 to 3 to 1")
def test_pooled_to_nothing(wrong):
    x = torch.randn(1, 1, 6 if wrong else 8, 8)
    for _ in range(3):
        x = F.max_pool2d(x, 2)  # here


@failure("padding")
def test_residual_after_an_unpadded_convolution(wrong):
    x = torch.randn(2, 3, 8, 8)
    y = nn.Conv2d(3, 3, 3, padding=0 if wrong else 1)(x)  # here
    x + y


@failure("rounded 9 to 5")
def test_odd_size_through_strides(wrong):
    x = torch.randn(1, 2, 9 if wrong else 8)
    down = nn.Conv1d(2, 2, 3, 2, 1)(x)  # here
    x + nn.ConvTranspose1d(2, 2, 2, 2)(down)


@failure("keepdim=True to sum")
def test_dropped_keepdim(wrong):
    x = torch.rand(3, 5)
    total = x.sum(1, keepdim=not wrong)  # here
    x / total


@failure(r"\[:, :, None\]")
def test_mask_without_a_feature_axis(wrong):
    keep = torch.rand(2, 5) > 0.5
    embedded(2, 5, 3) * (keep if wrong else keep[..., None])  # here


@failure("the batch is 3 here, not 4")
def test_smaller_last_batch(wrong):
    for x in torch.randn(7, 2, 5).split(4):
        x.view(4 if wrong else -1, 10)  # here


@failure("a batch of 4, but the batch is 3")
def test_batch_size_written_into_a_view(wrong):
    x = maps(3, 4, 2).view(4 if wrong else 3, -1)  # here
    nn.Linear(16, 2)(x)


@failure("contiguous")
def test_view_after_a_transpose(wrong):
    x = torch.randn(2, 3, 4).transpose(1, 2)  # here
    (x if wrong else x.contiguous()).view(2, 12)


@failure("10 features")
def test_heads_that_do_not_divide(wrong):
    embedded(2, 3, 10).view(2, 3, 4 if wrong else 5, 2)  # here


@failure(r"transpose\(-2, -1\) on the second")
def test_product_without_a_transpose(wrong):
    x = embedded(2, 5, 3)
    x @ (x if wrong else x.mT)  # here


@failure("'d'")
def test_einsum_letters_out_of_order(wrong):
    x = embedded(2, 5, 3)
    torch.einsum("bqd,bdk->bqk" if wrong else "bqd,bkd->bqk", x, x)  # here


@failure("dim=1")
def test_features_joined_along_the_batch(wrong):
    x = torch.randn(3, 4)
    torch.cat([dense(x, 2), dense(x, 5)], 0 if wrong else 1)  # here


@failure("pad")
def test_ragged_samples(wrong):
    next(iter(torch.utils.data.DataLoader([torch.ones(3), torch.ones(3 + wrong)], 2)))  # here


@failure("class axis")
def test_classes_last(wrong):
    logits = embedded(2, 5, 3)
    F.cross_entropy(logits if wrong else logits.mT, torch.randint(3, (2, 5)))  # here


@failure("from 1 to 3", "3 classes")
def test_labels_counted_from_one(wrong):
    F.cross_entropy(dense(torch.randn(3, 3)), torch.arange(3) + wrong)  # here


@failure("to 9", "9 embeddings")
def test_token_past_the_vocabulary(wrong):
    nn.Embedding(9, 2)(torch.tensor([0, 8 + wrong]))  # here


@failure("batch_first=True")
def test_final_state_of_a_time_first_layer(wrong):
    _, state = nn.GRU(3, 4, batch_first=not wrong)(torch.randn(6, 5, 3))  # here
    F.cross_entropy(dense(state[-1]), torch.randint(4, (6,)))


@failure("getitem", "batch")
def test_last_sample_for_last_step(wrong):
    states, _ = nn.GRU(3, 4, batch_first=True)(torch.randn(6, 5, 3))
    last = states[-1] if wrong else states[:, -1]  # here
    F.cross_entropy(dense(last), torch.randint(4, (6,)))


@failure("batch_first does not apply", r"\(2, 6, 4\)")
def test_state_given_batch_first(wrong):
    state = torch.zeros((6, 2, 4) if wrong else (2, 6, 4))
    nn.GRU(3, 4, 2, batch_first=True)(torch.randn(6, 5, 3), state)  # here


@failure("LSTM", "input_size=7")
def test_recurrence_of_the_wrong_width(wrong):
    nn.LSTM(3 if wrong else 7, 4)(embedded(2, 5, 7))  # here


@failure("tuple")
def test_recurrence_inside_sequential(wrong):
    nn.Sequential(nn.GRU(3, 3) if wrong else nn.Tanh(), nn.Linear(3, 2))(torch.ones(4, 3))  # here


@failure("batch_first=True", "key_padding_mask")
def test_padding_mask_shows_the_layout(wrong):
    layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=not wrong)
    layer(embedded(2, 5, 4), src_key_padding_mask=torch.zeros(2, 5).bool())  # here


@failure(r"mask\[:, None, None, :\]")
def test_padding_mask_in_fused_attention(wrong):
    x, keep = heads(embedded(3, 5, 4)), torch.ones(3, 5).bool()
    F.scaled_dot_product_attention(x, x, x, keep if wrong else keep[:, None, None])  # here


@failure("drop_last")
def test_batch_norm_on_one_sample(wrong):
    nn.BatchNorm1d(3)(torch.randn(1 if wrong else 2, 3))  # here


@failure("4 axes")
def test_batch_norm_of_another_rank(wrong):
    (nn.BatchNorm2d if wrong else nn.BatchNorm1d)(3)(torch.randn(2, 3, 5))  # here


@failure("permute")
def test_layer_norm_on_channels_first(wrong):
    x = maps(2, 4, 5)
    nn.LayerNorm(4)(x if wrong else x.permute(0, 2, 3, 1))  # here


@failure("squeeze", "batch of one")
def test_squeeze_long_before_the_failure(wrong):
    pooled = F.adaptive_avg_pool2d(maps(1, 4, 3), 1)
    pooled = pooled.squeeze() if wrong else pooled.flatten(1)  # here
    dense(pooled).relu().softmax(1)


@failure("float64", "dtypes differ")
def test_double_input(wrong):
    nn.Linear(3, 2)(torch.randn(4, 3, dtype=torch.float64 if wrong else torch.float32))  # here


@failure("leading axes")
def test_mask_indexes_the_wrong_axis(wrong):
    x, keep = torch.randn(2, 5), torch.rand(5) > 0.5
    x[keep] if wrong else x[:, keep]  # here


@failure("unsqueeze the index")
def test_flat_index_for_gather(wrong):
    torch.randn(4, 3).gather(1, torch.randint(3, (4,) if wrong else (4, 1)))  # here


@failure(r"x\[:, t\]")
def test_cell_steps_along_the_batch(wrong):
    x = torch.randn(2, 5, 3)
    nn.GRUCell(3, 4)(x[0] if wrong else x[:, 0], torch.zeros(2, 4))  # here


@failure("reduce first")
def test_backward_from_many_values(wrong):
    losses = dense(torch.randn(4, 3)).square()
    (losses if wrong else losses.mean()).backward()  # here


@failure("7 is the number of features")
def test_sizes_in_an_unfamiliar_error_are_traced(wrong):
    x = nn.Conv2d(1, 7 if wrong else 8, 1)(torch.randn(1, 1, 3, 3))  # here
    F.pixel_shuffle(x, 2)
