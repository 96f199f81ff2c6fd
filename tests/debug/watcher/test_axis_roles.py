import torch
import torch.nn.functional as F
from torch import nn

import ranvier as rv

from .programs import classify, dense, embedded, heads, maps, mistake, valid


@mistake("batch-first", "batch_first=True")
def test_last_step_of_a_time_first_recurrence(wrong):
    states, _ = nn.LSTM(4, 5, batch_first=not wrong)(torch.randn(6, 3, 4))  # here
    F.mse_loss(dense(states[:, -1], 1), torch.randn(6, 1))


@mistake("batch-first")
def test_hand_written_loss(wrong):
    states, _ = nn.GRU(4, 5, batch_first=not wrong)(torch.randn(6, 3, 4))  # here
    ((dense(states[:, -1, :], 2) - torch.randn(6, 2)) ** 2).mean()


@mistake("batch-first")
def test_class_token(wrong):
    x = torch.cat([nn.Parameter(torch.zeros(1, 1, 4)).expand(6, -1, -1), embedded(6, 3, 4)], 1)
    mixed, _ = nn.MultiheadAttention(4, 2, batch_first=not wrong)(x, x, x)  # here
    classify((x + mixed)[:, 0])


@mistake("batch-first")
def test_sequence_flattened_into_the_features(wrong):
    states, _ = nn.RNN(4, 5, batch_first=not wrong)(torch.randn(6, 3, 4))  # here
    classify(states.flatten(1))


@mistake("batch-first")
def test_sequence_pooled_by_a_layer(wrong):
    states, _ = nn.GRU(4, 5, batch_first=not wrong)(torch.randn(6, 3, 4))  # here
    classify(nn.AdaptiveAvgPool1d(1)(states.mT).squeeze(-1))


@mistake("batch-first")
def test_sequence_pooled_by_attention(wrong):
    states, _ = nn.GRU(4, 5, batch_first=not wrong)(torch.randn(6, 3, 4))  # here
    classify((dense(states, 1).softmax(1) * states).sum(1))


@mistake("batch-first", "batch_first=False")
def test_time_first_data_in_a_batch_first_layer(wrong):
    states, _ = nn.GRU(4, 5, batch_first=wrong)(torch.randn(3, 6, 4))  # here
    classify(states[-1])


@mistake("batch-first", "shifted")
def test_language_model_on_shifted_tokens(wrong):
    tokens = torch.randint(9, (3, 6))
    states, _ = nn.LSTM(4, 4, batch_first=not wrong)(nn.Embedding(9, 4)(tokens[:, :-1]))  # here
    F.cross_entropy(dense(states, 9).flatten(0, 1), tokens[:, 1:].flatten())


@mistake("batch-first", "shifted")
def test_language_model_with_shifted_logits(wrong):
    states, _ = nn.LSTM(4, 4, batch_first=not wrong)(embedded(3, 6, 4))  # here
    classify(states[:, :-1])


@mistake("batch-first", "positions")
def test_tagger_with_position_embeddings(wrong):
    x = embedded(3, 6, 4) + nn.Embedding(9, 4)(torch.arange(6))
    classify(nn.TransformerEncoderLayer(4, 2, 4, batch_first=not wrong)(x))  # here


@mistake("batch-first", "other way round")
def test_layers_that_disagree(wrong):
    x, _ = nn.GRU(4, 4, batch_first=True)(embedded(3, 6, 4))
    classify(nn.MultiheadAttention(4, 2, batch_first=not wrong)(x, x, x)[0])  # here


@mistake("batch-first")
def test_batch_from_a_data_loader(wrong):
    for x in torch.utils.data.DataLoader(torch.randn(6, 5, 4), batch_size=3):
        nn.GRU(4, 4, batch_first=not wrong)(x)  # here


@mistake("batch-first")
def test_batch_of_a_convolution(wrong):
    x = nn.Conv1d(2, 4, 3)(torch.randn(3, 2, 8)).transpose(1, 2)
    classify(nn.GRU(4, 4, batch_first=not wrong)(x)[0])  # here


@mistake("batch-first")
def test_batch_named_by_an_assertion(wrong):
    x = torch.randn(4, 4, 4)
    rv.assert_shape(x, "batch time features")
    nn.GRU(4, 4, batch_first=not wrong)(x)  # here


@mistake("batch-first", "sequence axis")
def test_batch_read_as_one_sequence(wrong):
    x = torch.randn(5, 4)
    rv.assert_shape(x, "batch 4")
    x = x if wrong else x[None]
    nn.MultiheadAttention(4, 2)(x, x, x)  # here


@mistake("batch-first", "position table")
def test_time_first_position_table(wrong):
    table, x = torch.randn(20, 1, 4), embedded(3, 5, 4)
    x = x + (table[:3] if wrong else table[:5].transpose(0, 1))  # here
    classify(x.mean(1))


@mistake("softmax-axis", "batch")
def test_pooling_weights_across_the_batch(wrong):
    x = embedded(3, 5, 4)
    weights = dense(x, 1).softmax(0 if wrong else 1)  # here
    classify((weights * x).sum(1))


@mistake("softmax-axis")
def test_implicit_softmax_axis(wrong):
    log_p = F.log_softmax(embedded(3, 5, 4), dim=None if wrong else -1)  # here
    F.nll_loss(log_p.view(-1, 4), torch.randint(4, (15,)))


@mistake("softmax-axis")
def test_softmax_along_the_sequence(wrong):
    log_p = nn.LogSoftmax(1 if wrong else 2)(embedded(3, 5, 4))  # here
    F.nll_loss(log_p.mT, torch.randint(4, (3, 5)))


@mistake("softmax-axis")
def test_hand_written_negative_log_likelihood(wrong):
    p = dense(torch.randn(5, 3)).softmax(0 if wrong else 1)  # here
    p[torch.arange(5), torch.randint(3, (5,))].log().mean()


@mistake("softmax-axis")
def test_soft_labels(wrong):
    log_p = dense(torch.randn(5, 3)).log_softmax(0 if wrong else 1)  # here
    (torch.rand(5, 3) * log_p).sum(1).mean()


@mistake("softmax-axis")
def test_distillation(wrong):
    student = dense(torch.randn(5, 3)).log_softmax(0 if wrong else 1)  # here
    F.kl_div(student, torch.randn(5, 3).softmax(1), reduction="batchmean")


@mistake("softmax-axis")
def test_gate_across_the_batch(wrong):
    x = torch.randn(5, 4)
    gate = dense(x, 3).softmax(0 if wrong else 1)  # here
    classify((gate[..., None] * torch.stack([dense(x) for _ in range(3)], 1)).sum(1))


@mistake("softmax-axis", "keys")
def test_attention_normalized_over_the_queries(wrong):
    x = embedded(2, 5, 4)
    weights = (dense(x) @ dense(x).mT / 2).softmax(1 if wrong else 2)  # here
    F.dropout(weights) @ dense(x)


@mistake("softmax-axis")
def test_attention_normalized_over_the_heads(wrong):
    x = embedded(2, 5, 4)
    weights = (heads(x) @ heads(x).mT).softmax(1 if wrong else -1)  # here
    weights @ heads(x)


@mistake("one-unit", "positions")
def test_pooling_weights_over_their_one_unit(wrong):
    x = embedded(3, 5, 4)
    weights = dense(x, 1).softmax(-1 if wrong else 1)  # here
    (weights * x).sum(1)


@mistake("one-unit")
def test_pooling_by_a_product(wrong):
    x = embedded(3, 5, 4)
    weights = dense(x, 1).softmax(2 if wrong else 1)  # here
    torch.bmm(weights.mT, x)


@mistake("one-unit", "sigmoid")
def test_cross_entropy_with_one_class(wrong):
    loss = F.cross_entropy if wrong else F.binary_cross_entropy_with_logits
    loss(dense(torch.randn(5, 3), 1), torch.rand(5, 1))  # here


@mistake("one-unit", "sigmoid")
def test_segmentation_with_one_channel(wrong):
    logits = maps(2, 1, 4)
    p = logits.softmax(1) if wrong else logits.sigmoid()  # here
    F.binary_cross_entropy(p.squeeze(1), torch.rand(2, 4, 4))


@mistake("one-unit", "argmax")
def test_argmax_of_one_logit(wrong):
    logit = dense(torch.randn(5, 3), 1)
    guess = logit.argmax(1) if wrong else (logit[:, 0] > 0).long()  # here
    (guess == torch.randint(2, (5,))).float().mean()


@mistake("logits", "sigmoid")
def test_sigmoid_before_a_loss_on_logits(wrong):
    logit = dense(torch.randn(5, 3), 1)
    nn.BCEWithLogitsLoss()((logit.sigmoid() if wrong else logit).view(-1), torch.rand(5))  # here


@mistake("logits", "log_softmax")
def test_probabilities_for_their_logarithms(wrong):
    p = dense(torch.randn(5, 3)).softmax(1)
    F.nll_loss(p if wrong else (p + 1e-9).log(), torch.randint(3, (5,)))  # here


@mistake("logits", "raw logits")
def test_logits_for_log_probabilities(wrong):
    x = dense(torch.randn(5, 3))
    F.nll_loss(x if wrong else x.log_softmax(1), torch.randint(3, (5,)))  # here


@mistake("logits")
def test_probabilities_in_a_divergence(wrong):
    x = dense(torch.randn(5, 3))
    F.kl_div(x.softmax(1) if wrong else x.log_softmax(1), torch.rand(5, 3))  # here


@mistake("logits")
def test_probabilities_as_the_logits_of_a_distribution(wrong):
    p = dense(torch.randn(5, 3)).softmax(-1)
    torch.distributions.Categorical(**{"logits" if wrong else "probs": p})  # here


@mistake("logits")
def test_softmax_twice(wrong):
    x = embedded(2, 3, 4)
    (x.softmax(-1) if wrong else x).view(-1, 4).log_softmax(-1)  # here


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


@mistake("class-axis", "class")
def test_pixel_logits_channels_last(wrong):
    logits = maps(2, 4, 4)
    logits = logits.permute(0, 2, 3, 1) if wrong else logits
    F.cross_entropy(logits, torch.randint(4, (2, 4, 4)))  # here


@mistake("class-axis")
def test_pixel_logits_flattened_with_equal_sizes(wrong):
    logits = maps(2, 4, 4)
    flat = (logits if wrong else logits.permute(0, 2, 3, 1)).reshape(-1, 4)
    F.cross_entropy(flat, torch.randint(4, (32,)))  # here


@mistake("class-axis")
def test_soft_targets_with_classes_last(wrong):
    logits, targets = embedded(2, 5, 3), torch.randn(2, 5, 3).softmax(-1)
    F.cross_entropy(*((logits, targets) if wrong else (logits.mT, targets.mT)))  # here


@mistake("class-axis", "dim=1")
def test_gather_along_the_batch(wrong):
    dense(torch.randn(5, 3)).gather(0 if wrong else 1, torch.randint(3, (5, 1)))  # here


@mistake("class-axis", "argmax")
def test_argmax_along_the_batch(wrong):
    guess = dense(torch.randn(4, 3), 4).argmax(0 if wrong else 1)  # here
    (guess == torch.randint(4, (4,))).float().mean()


@mistake("feature-axis", r"transpose\(2, 1\)")
def test_convolution_over_the_features(wrong):
    x = embedded(2, 6, 6)
    nn.Conv1d(6, 3, 3)(x if wrong else x.mT)  # here


@mistake("feature-axis")
def test_batch_norm_over_the_positions(wrong):
    x = embedded(2, 6, 6)
    nn.BatchNorm1d(6)(x if wrong else x.mT)  # here


@mistake("feature-axis")
def test_layer_norm_over_the_width(wrong):
    x = maps(2, 5, 5).relu()
    nn.LayerNorm(5)(x if wrong else x.permute(0, 2, 3, 1))  # here


@mistake("feature-axis")
def test_patch_embeddings_left_channels_first(wrong):
    x = maps(2, 9, 3).flatten(2)
    nn.Linear(9, 2)(x if wrong else x.mT)  # here


@mistake("axis-mismatch", "batch")
def test_pattern_calls_another_axis_the_batch(wrong):
    x = torch.randn(4, 4, 3)
    rv.assert_shape(x, "batch time 3")
    rv.assert_shape(x.transpose(0, 1), "batch time 3" if wrong else "time batch 3")  # here


@mistake("axis-mismatch", r"batch=4, time=4")
def test_names_tell_separate_inputs_apart(wrong):
    x, y = torch.randn(4, 4, 3), torch.randn(4, 4, 3)
    rv.assert_shapes(x=(x, "batch time 3"), y=(y, "time batch 3"))
    x + (y if wrong else y.transpose(0, 1))  # here


@mistake("softmax-axis")
def test_softmax_of_given_logits_across_the_batch(wrong):
    log_p = torch.randn(5, 3).log_softmax(0 if wrong else 1)  # here
    F.nll_loss(log_p, torch.randint(3, (5,)))


@mistake("softmax-axis")
def test_one_logit_normalized_across_the_batch(wrong):
    logit = dense(torch.randn(4, 3), 1)
    p = logit.softmax(0) if wrong else logit.sigmoid()  # here
    F.binary_cross_entropy(p, torch.tensor([[1.0], [0], [1], [1]]))


@mistake("softmax-axis")
def test_policy_normalized_across_the_batch(wrong):
    p = dense(torch.randn(4, 3)).softmax(0 if wrong else 1)  # here
    torch.distributions.Categorical(p).sample()


@mistake("one-unit")
def test_softmax_over_an_inserted_axis(wrong):
    x = embedded(3, 5, 4)
    weights = x.sum(-1).unsqueeze(1).softmax(1 if wrong else 2)  # here
    weights @ x


@mistake("one-unit")
def test_one_probability_picked_out(wrong):
    p = dense(torch.randn(5, 3), 1 if wrong else 2).softmax(1)[:, 0]  # here
    F.binary_cross_entropy(p, torch.rand(5))


@mistake("logits")
def test_sigmoid_twice(wrong):
    p = dense(torch.randn(5, 3), 1).sigmoid()
    F.binary_cross_entropy(p.sigmoid() if wrong else p, torch.rand(5, 1))  # here


@mistake("logits")
def test_averaged_probabilities_as_logits(wrong):
    p = torch.stack([dense(torch.randn(5, 3)).softmax(1) for _ in "ab"]).mean(0)
    F.cross_entropy(p if wrong else p.log(), torch.randint(3, (5,)))  # here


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


@mistake("batch-first")
def test_last_step_picked_by_each_length(wrong):
    states, _ = nn.GRU(4, 5, batch_first=not wrong)(torch.randn(6, 3, 4))  # here
    classify(states[torch.arange(6), torch.randint(3, (6,))])


@mistake("batch-first")
def test_both_ends_of_a_bidirectional_layer(wrong):
    layer = nn.GRU(4, 5, batch_first=not wrong, bidirectional=True)
    states, _ = layer(torch.randn(6, 3, 4))  # here
    classify(torch.cat([states[:, -1:, :5], states[:, :1, 5:]], 2))


@mistake("batch-first")
def test_sequence_convolved_and_then_pooled(wrong):
    states, _ = nn.GRU(4, 5, batch_first=not wrong)(torch.randn(6, 5, 4))  # here
    classify(nn.Conv1d(5, 2, 3)(states.mT).amax(2))


@mistake("batch-first", "positions")
def test_tagger_with_a_constant_position_table(wrong):
    x = embedded(3, 6, 4) + torch.randn(1, 20, 4)[:, :6]
    classify(nn.TransformerEncoderLayer(4, 2, 4, batch_first=not wrong)(x))  # here


@mistake("softmax-axis", "keys")
def test_plain_attention_normalized_over_the_queries(wrong):
    q, k, v = torch.randn(3, 2, 5, 4)
    (q @ k.mT).softmax(1 if wrong else 2) @ v  # here


@mistake("softmax-axis")
def test_pooling_by_a_product_across_the_batch(wrong):
    x = embedded(4, 4, 3)
    torch.bmm(dense(x, 1).squeeze(2).softmax(0 if wrong else 1)[:, None], x)  # here


@mistake("softmax-axis")
def test_pooling_across_a_batch_as_long_as_the_sequence(wrong):
    x = embedded(4, 4, 3)
    weights = dense(x, 1).squeeze(2).softmax(0 if wrong else 1)  # here
    classify((weights[..., None] * x).sum(1))


@mistake("one-unit")
def test_hand_written_loss_on_one_unit(wrong):
    logit = dense(torch.randn(5, 3), 1)
    p = logit.softmax(1) if wrong else logit.sigmoid()  # here
    (torch.rand(5, 1) * p.log()).mean()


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


@mistake("class-axis", "one-hot")
def test_dice_against_labels_with_classes_last(wrong):
    labels = F.one_hot(torch.randint(4, (2, 4, 4)), 4)
    maps(2, 4, 4).softmax(1) * (labels if wrong else labels.movedim(-1, 1))  # here


@valid
def test_time_first_programs(b, t, d):
    tokens = torch.randint(9, (t + 1, b))
    states, _ = nn.LSTM(d, d)(nn.Embedding(9, d)(tokens[:-1]))
    logits = dense(states, 9)
    F.cross_entropy(logits.view(-1, 9), tokens[1:].flatten())
    F.cross_entropy(logits.mT, tokens[1:])
    F.cross_entropy(logits.permute(1, 2, 0), tokens[1:].T)
    F.cross_entropy(dense(states[-1] + states.mean(0), 9), tokens[0])
    F.mse_loss(states, torch.randn(t, b, d))
    for sample in range(b):
        F.cross_entropy(logits[:, sample], tokens[1:, sample])
    for sample in range(b):
        F.cross_entropy(logits[:, sample], torch.randint(9, (t,)))
    for step in range(t):
        F.cross_entropy(logits[step], tokens[step + 1])
    x = embedded(t, b, d) + torch.randn(40, 1, d)[:t]
    classify(nn.TransformerEncoderLayer(d, 2, 4)(x).mean(0))


@valid
def test_one_sample_of_a_time_first_batch(b, t, d):
    logits, labels = dense(nn.GRU(d, d)(embedded(t, b, d))[0], 3), torch.randint(3, (t, b))
    F.cross_entropy(logits[:, 0], labels[:, 0])


@valid
def test_unbatched_tagger(b, t, d):
    x = nn.Embedding(9, d)(torch.randint(9, (t,)))
    states, _ = nn.LSTM(d, d)(x.view(t, 1, d))
    states = states.view(t, d) + nn.GRU(d, d)(x)[0] + nn.MultiheadAttention(d, 2)(x, x, x)[0]
    classify((states @ states.T).softmax(-1) @ states)


@valid
def test_translation_in_either_layout(b, t, d):
    for batch_first in (True, False):
        source, target = torch.randint(1, 9, (b, t)), torch.randint(1, 9, (b, t + 1))
        embed = nn.Embedding(9, d)
        inputs = [embed(x) + nn.Parameter(torch.randn(t, d)) for x in (source, target[:, :-1])]
        inputs = [x if batch_first else x.transpose(0, 1) for x in inputs]
        y = nn.Transformer(d, 2, 1, 1, 4, batch_first=batch_first)(
            *inputs,
            tgt_mask=nn.Transformer.generate_square_subsequent_mask(t),
            src_key_padding_mask=source == 0,
            memory_key_padding_mask=source == 0,
        )
        labels = target[:, 1:] if batch_first else target[:, 1:].T
        F.cross_entropy(dense(y, 9).flatten(0, 1), labels.flatten())


@valid
def test_axial_and_hierarchical_recurrences(b, t, d):
    x = embedded(t, t, d)
    rows, _ = nn.GRU(d, d, batch_first=True)(x)
    columns, _ = nn.GRU(d, d, batch_first=True)(rows.transpose(0, 1))
    classify(columns)
    words, _ = nn.GRU(d, d, batch_first=True)(embedded(t, b, d))
    classify(nn.GRU(d, d)(words[:, -1].unsqueeze(1))[0].squeeze(1))
    packed = nn.utils.rnn.pack_padded_sequence(embedded(b, t, d), [t] * b, batch_first=True)
    states, (last, _) = nn.LSTM(d, d)(packed)
    classify(nn.utils.rnn.pad_packed_sequence(states, batch_first=True)[0].mean(1) + last[-1])


@valid
def test_contrastive_losses(b, t, d):
    images, texts = F.normalize(dense(torch.randn(t, 3), d)), dense(torch.randn(t, 5), d)
    logits, labels = images @ texts.T * nn.Parameter(torch.ones(())).exp(), torch.arange(t)
    F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)
    F.nll_loss(logits.log_softmax(0), labels) + F.nll_loss(logits.log_softmax(0).T, labels)
    logits.log_softmax(0).diag().mean() + logits.log_softmax(1).diagonal().mean()
    F.cross_entropy(logits * logits.softmax(0), labels)
    (logits.argmax(0) == labels).float().mean()
    F.relu(logits - logits.diag()).mean() + F.relu(logits - logits.diag()[:, None]).mean()
    F.cross_entropy(F.linear(images, texts).T, labels)
    F.cross_entropy(-torch.cdist(images, texts), labels)


@valid
def test_softmax_across_samples_on_purpose(b, t, d):
    x = dense(torch.randn(t, d))
    classify((dense(x, 1).softmax(0) * x).sum(0, keepdim=True) + dense(x, 2).softmax(0).T @ x)
    x = dense(torch.randn(t, d))
    losses = F.cross_entropy(x, torch.randint(d, (t,)), reduction="none")
    (losses.softmax(0) * losses).sum()
    F.kl_div(dense(x, 1).log_softmax(0), torch.randn(t, 1).softmax(0))
    F.kl_div(x.log_softmax(0), torch.randn(t, d).softmax(0))
    F.binary_cross_entropy((x.softmax(0) * x.softmax(1)).sum(0).clamp(0, 1), torch.rand(d))
    x.softmax(0).topk(1, dim=0)
    F.cross_entropy(x, x.detach().softmax(0))


@valid
def test_pointers_and_spans(b, t, d):
    logits = dense(embedded(b, t, d), 2)
    F.cross_entropy(logits[..., 0], torch.randint(t, (b,)))
    F.nll_loss(logits.log_softmax(1)[..., 1], torch.randint(t, (b,)))
    F.cross_entropy(dense(embedded(b, t, d), 1), torch.randint(t, (b, 1)))
    F.cross_entropy(dense(embedded(b, 5, d), 2), torch.randint(5, (b, 2)))
    F.cross_entropy(dense(embedded(b, t, d).flatten(0, 1), 1).view(b, t), torch.randint(t, (b,)))
    x = embedded(b, t, d)
    F.cross_entropy(x @ dense(x).mT, torch.randint(t, (b, t)))
    F.mse_loss(maps(b, d, t).flatten(2).softmax(-1), torch.rand(b, d, t * t))


@valid
def test_gates_with_one_expert(b, t, d):
    x = embedded(b, t, d)
    gate = dense(x, 1).softmax(-1)
    gate.mean((0, 1)).square().sum()
    classify((gate[..., None] * torch.stack([dense(x)], 2)).sum(2).mean(1))
    x = embedded(b, t, d)
    gate = dense(x, 1).softmax(-1)
    (gate.argmax(-1) == 0).sum()
    (gate[..., 0:1] * dense(x)).sum(1)
    F.mse_loss(gate * dense(x), x)
    F.mse_loss(torch.einsum("bte,bted->btd", gate, dense(x)[:, :, None]), x)
    one = embedded(b, 1, d)
    classify((x @ one.mT).softmax(-1) @ one)


@valid
def test_slots_and_soft_clusters(b, t, d):
    x, slots = embedded(b, t, d), dense(torch.randn(b, t, d))
    weights = (slots @ x.mT).softmax(1) + 1e-8
    classify((weights / weights.sum(-1, keepdim=True) @ x).mean(1))
    x = embedded(b, t, d)
    shares = dense(x, t).softmax(-1)
    shares.mT @ torch.rand(b, t, t) @ shares @ (shares.mT @ x)
    scores = x @ dense(x).mT
    classify(scores.softmax(1).mT @ x + scores.softmax(2) @ x)
    x = embedded(b, t, d)
    torch.einsum("bqk,bqd->bkd", (x @ x.mT).softmax(1), x)


@valid
def test_mixing_the_positions_on_purpose(b, t, d):
    x = embedded(b, t, d)
    for _ in range(2):
        x = x + dense(F.gelu(dense(nn.LayerNorm(d)(x).mT))).mT
        x = x + dense(x) * nn.Conv1d(t, t, 1)(x)
    classify(x.mean(1))
    tokens = torch.randint(9, (b, t))
    x = nn.Embedding(9, d)(tokens)
    classify(dense(x, t).masked_fill((tokens == 0)[:, None], -1e9).softmax(-1) @ dense(x))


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


@valid
def test_probabilities_where_they_belong(b, t, d):
    x, labels = dense(torch.randn(t, d)), torch.randint(d, (t,))
    F.cross_entropy(x.log_softmax(1), labels) + F.cross_entropy(x.softmax(1).log(), labels)
    F.cross_entropy(x, x.softmax(1)) + F.cross_entropy(dense(x.softmax(1)), labels)
    F.nll_loss(x - x.logsumexp(1, keepdim=True), labels)
    F.binary_cross_entropy_with_logits(x.sigmoid().logit(), x.sigmoid())
    F.cross_entropy(x * x.sigmoid(), labels) + F.cross_entropy(10 * x.sigmoid(), labels)
    x.softmax(1).topk(2).values.softmax(1)
    torch.distributions.Categorical(x.softmax(1)).entropy()
    F.gumbel_softmax(x.log_softmax(1), hard=True)


@valid
def test_positions_reweighted_and_never_summed(b, t, d):
    x = embedded(b, t, d)
    classify(x * dense(x, 1).softmax(1))
    x = torch.randn(t, d)
    rv.assert_shape(x, "batch d")
    dense(x, 2).softmax(0).T @ x


@valid
def test_layers_over_axes_made_for_them(b, t, d):
    x = embedded(b, t, d)
    dense(torch.stack([x] * d, -1))
    dense(torch.einsum("btd->bdt", x))
    table = torch.randn(t, d)
    rv.assert_shape(table, "a b")
    dense(table)


@valid
def test_gradients_of_each_sample_in_turn(b, t, d):
    logits = dense(nn.GRU(d, d)(embedded(t, b, d))[0], 3)
    for sample in range(b):
        F.cross_entropy(logits[:, sample], torch.randint(3, (t,))).backward(retain_graph=True)
