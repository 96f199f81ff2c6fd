import torch
import torch.nn.functional as F
from torch import nn

from tests.debug.watcher.programs import dense, embedded, heads, maps, mistake


@mistake("reshape", "transpose")
def test_heads_split_in_one_view(wrong):
    x = dense(torch.randn(2, 5, 12))
    q = x.view(2, 3, 5, 4) if wrong else x.view(2, 5, 3, 4).transpose(1, 2)  # here
    (q @ q.mT).softmax(-1) @ q


@mistake("reshape")
def test_heads_split_in_one_view_with_sizes_that_divide(wrong):
    x = dense(torch.randn(2, 8, 16))
    q = x.view(2, 4, 8, 4) if wrong else x.view(2, 8, 4, 4).transpose(1, 2)  # here
    F.scaled_dot_product_attention(q, q, q)


@mistake("reshape")
def test_heads_folded_into_the_batch_in_one_view(wrong):
    x = dense(torch.randn(3, 4, 8))
    q = x.view(6, 4, 4) if wrong else x.view(3, 4, 2, 4).transpose(1, 2).reshape(6, 4, 4)  # here
    torch.bmm(torch.bmm(q, q.transpose(1, 2)).softmax(-1), q)


@mistake("reshape")
def test_heads_merged_after_einsum(wrong):
    v = dense(torch.randn(2, 6, 8)).view(2, 6, 2, 4)
    weights = torch.einsum("bqhd,bkhd->bhqk", v, v).softmax(-1)
    mixed = torch.einsum("bhqk,bkhd->" + ("bhqd" if wrong else "bqhd"), weights, v)
    dense(mixed.reshape(-1, 8))  # here


@mistake("reshape")
def test_heads_merged_from_the_batch(wrong):
    q = heads(torch.randn(3, 4, 8), 4).flatten(0, 1)
    mixed = torch.bmm(torch.bmm(q, q.mT).softmax(-1), q)
    mixed = mixed if wrong else mixed.view(3, 4, 4, 2).transpose(1, 2)
    dense(mixed.reshape(3, 4, 8))  # here


@mistake("reshape")
def test_merged_heads_meet_the_residual(wrong):
    x = embedded(2, 5, 8)
    mixed = F.scaled_dot_product_attention(heads(x), heads(x), heads(x))
    x + (mixed if wrong else mixed.transpose(1, 2)).reshape(2, 5, 8)  # here


@mistake("axis-mismatch", "transpose")
def test_keys_left_untransposed(wrong):
    x = embedded(4, 4, 16)
    keys = dense(x).view(4, 4, 4, 4)
    heads(x, 4) @ (keys if wrong else keys.transpose(1, 2)).mT  # here


@mistake("axis-mismatch", "heads")
def test_attention_across_the_heads(wrong):
    x = dense(embedded(2, 5, 12)).view(2, 5, 3, 4)
    x = x if wrong else x.transpose(1, 2)
    F.scaled_dot_product_attention(x, x, x)  # here


@mistake("axis-mismatch", "transpose")
def test_queries_times_keys_as_they_lie(wrong):
    x = embedded(2, 6, 6)
    keys = dense(x)
    dense(x) @ (keys if wrong else keys.mT)  # here


@mistake("reshape", r"permute\(0, 2, 1\)")
def test_sequence_viewed_for_a_convolution(wrong):
    x = embedded(3, 4, 8)
    nn.Conv1d(8, 2, 3)(x.view(3, 8, 4) if wrong else x.mT)  # here


@mistake("reshape")
def test_long_sequence_viewed_for_a_convolution(wrong):
    x = embedded(3, 12, 4)
    nn.Conv1d(4, 2, 3)(x.view(3, 4, 12) if wrong else x.mT)  # here


@mistake("reshape")
def test_channels_viewed_for_a_recurrence(wrong):
    x = nn.Conv1d(2, 8, 1)(torch.randn(3, 2, 4))
    nn.LSTM(8, 2, batch_first=True)(x.view(3, 4, 8) if wrong else x.mT)  # here


@mistake("reshape")
def test_time_first_by_view(wrong):
    x = embedded(2, 6, 5)
    nn.GRU(5, 3)(x.view(6, 2, 5) if wrong else x.transpose(0, 1))  # here


@mistake("reshape")
def test_time_first_by_view_of_a_large_batch(wrong):
    x = embedded(6, 2, 5)
    nn.GRU(5, 3)(x.view(2, 6, 5) if wrong else x.transpose(0, 1))  # here


@mistake("reshape")
def test_final_states_of_both_directions(wrong):
    _, state = nn.GRU(3, 5, batch_first=True, bidirectional=True)(torch.randn(4, 6, 3))
    dense((state if wrong else state.transpose(0, 1)).reshape(4, 10))  # here


@mistake("reshape")
def test_final_states_for_a_batch_of_two(wrong):
    _, state = nn.GRU(3, 5, batch_first=True, bidirectional=True)(torch.randn(2, 6, 3))
    dense((state if wrong else state.transpose(0, 1)).reshape(2, 10))  # here


@mistake("reshape")
def test_feature_map_viewed_as_tokens(wrong):
    x = maps(2, 8, 4)
    dense(x.view(2, 16, 8) if wrong else x.flatten(2).mT)  # here


@mistake("reshape")
def test_tokens_viewed_as_a_feature_map(wrong):
    x = embedded(2, 16, 8)
    nn.Conv2d(8, 2, 3)((x if wrong else x.mT).reshape(2, 8, 4, 4))  # here


@mistake("reshape")
def test_pixel_logits_flattened_channels_first(wrong):
    logits = maps(2, 3, 4, 5)
    flat = (logits if wrong else logits.permute(0, 2, 3, 1)).reshape(-1, 3)  # here
    F.cross_entropy(flat, torch.randint(3, (2, 4, 5)).flatten())


@mistake("reshape")
def test_class_axis_moved_by_view(wrong):
    logits = embedded(2, 4, 8)
    logits = logits.view(2, 8, 4) if wrong else logits.mT  # here
    F.cross_entropy(logits, torch.randint(8, (2, 4)))


@mistake("reshape")
def test_matrix_transposed_by_reshape(wrong):
    keys = dense(torch.randn(5, 3))
    dense(torch.randn(4, 3)) @ (keys.reshape(3, 5) if wrong else keys.T)  # here


@mistake("reshape")
def test_patches_in_one_reshape(wrong):
    x = torch.randn(2, 3, 8, 8)
    x = x if wrong else x.view(2, 3, 2, 4, 2, 4).permute(0, 2, 4, 1, 3, 5)
    dense(x.reshape(2, 4, 48))  # here


@mistake("reshape")
def test_unfolded_patches_left_channels_first(wrong):
    x = torch.randn(2, 3, 8, 8).unfold(2, 4, 4).unfold(3, 4, 4)
    dense((x if wrong else x.permute(0, 2, 3, 1, 4, 5)).reshape(2, 4, -1))  # here


@mistake("reshape", "permute")
def test_windows_without_their_permute(wrong):
    x = dense(torch.randn(2, 4, 4, 6)).view(2, 2, 2, 2, 2, 6)
    windows = (x if wrong else x.transpose(2, 3)).reshape(-1, 4, 6)  # here
    nn.MultiheadAttention(6, 2, batch_first=True)(windows, windows, windows)


@mistake("reshape")
def test_windows_in_one_view(wrong):
    x = dense(torch.randn(2, 6, 6, 5))
    x = x if wrong else x.view(2, 3, 2, 3, 2, 5).transpose(2, 3)
    windows = x.reshape(-1, 2, 2, 5).view(-1, 4, 5)  # here
    F.scaled_dot_product_attention(windows, windows, windows)


@mistake("reshape")
def test_pixel_shuffle_by_view(wrong):
    x = maps(2, 12, 4)
    nn.Conv2d(3, 1, 3)(x.view(2, 3, 8, 8) if wrong else F.pixel_shuffle(x, 2))  # here


@mistake("reshape")
def test_pixel_shuffle_without_its_permute(wrong):
    x = maps(2, 12, 4).view(2, 3, 2, 2, 4, 4)
    x = (x if wrong else x.permute(0, 1, 4, 2, 5, 3)).reshape(2, 3, 8, 8)  # here
    F.mse_loss(x, torch.randn(2, 3, 8, 8))


@mistake("reshape")
def test_frames_unflattened_in_the_other_order(wrong):
    frames = dense(torch.randn(2, 6, 5).flatten(0, 1))
    x = frames.view(6, 2, 5) if wrong else frames.view(2, 6, 5).transpose(0, 1)  # here
    nn.LSTM(5, 3)(x)


@mistake("reshape")
def test_video_folded_with_its_channels_first(wrong):
    video = torch.randn(2, 3, 5, 4, 4)
    nn.Conv2d(3, 2, 3)((video if wrong else video.transpose(1, 2)).reshape(10, 3, 4, 4))  # here


@mistake("axis-mismatch", "different orders")
def test_logits_and_targets_flattened_differently(wrong):
    tokens = torch.randint(9, (3, 5))
    logits = dense(nn.GRU(4, 4)(nn.Embedding(9, 4)(tokens.T))[0], 9)
    targets = torch.randint(9, (3, 5))
    F.cross_entropy(logits.view(-1, 9), (targets if wrong else targets.T).flatten())  # here


@mistake("axis-mismatch")
def test_flattened_differently_with_equal_sizes(wrong):
    tokens = torch.randint(9, (4, 5))
    logits = dense(nn.Embedding(9, 4)(tokens[:, :-1].T), 9)
    targets = tokens[:, 1:]
    F.cross_entropy(logits.view(-1, 9), (targets if wrong else targets.T).flatten())  # here


@mistake("axis-mismatch", "repeat_interleave")
def test_labels_repeated_the_other_way(wrong):
    crops, labels = torch.randn(4, 3, 5), torch.randint(2, (4,))
    labels = labels.repeat(3) if wrong else labels.repeat_interleave(3)
    F.cross_entropy(dense(crops.flatten(0, 1), 2), labels)  # here


@mistake("axis-mismatch", "repeat_interleave")
def test_context_repeated_the_other_way(wrong):
    x = embedded(3, 3, 4)
    context = x.mean(1)
    context = context.repeat(3, 1) if wrong else context.repeat_interleave(3, 0)
    torch.cat([x.flatten(0, 1), context], 1)  # here


@mistake("reshape")
def test_statistics_of_channels_moved_by_view(wrong):
    image = torch.rand(4, 5, 3)
    (image.view(3, 4, 5) if wrong else image.permute(2, 0, 1)).mean((1, 2))  # here


@mistake("reshape")
def test_table_of_columns_viewed_as_rows(wrong):
    columns = torch.randn(2, 8)
    dense(columns.view(8, 2) if wrong else columns.T)  # here


@mistake("reshape")
def test_steps_concatenated_and_viewed_batch_first(wrong):
    steps = [dense(step) for step in torch.randn(5, 2, 3)]
    x = torch.cat(steps).view(2, 5, 3) if wrong else torch.stack(steps, 1)  # here
    nn.GRU(3, 2, batch_first=True)(x)


@mistake("reshape")
def test_boxes_cut_from_channels_first(wrong):
    x = maps(2, 8, 3)
    boxes = (x if wrong else x.permute(0, 2, 3, 1)).reshape(2, -1, 4)  # here
    F.smooth_l1_loss(boxes, torch.randn(2, 18, 4))


@mistake("reshape", "cdist")
def test_codes_cut_from_channels_that_were_not_moved(wrong):
    x = maps(2, 4, 6, 5)
    torch.cdist((x if wrong else x.movedim(1, -1)).reshape(-1, 4), torch.randn(7, 4))  # here


@mistake("reshape", "permute")
def test_one_hot_labels_viewed_as_channels(wrong):
    labels = F.one_hot(torch.randint(4, (2, 6, 5)), 4)
    labels = labels.view(2, 4, 6, 5) if wrong else labels.movedim(-1, 1)  # here
    maps(2, 4, 6, 5).softmax(1) * labels
