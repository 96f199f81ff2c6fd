import torch
import torch.nn.functional as F
from torch import nn

import ranvier as rv
from tests.debug.watcher.programs import classify, dense, embedded, mistake, valid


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
def test_gradients_of_each_sample_in_turn(b, t, d):
    logits = dense(nn.GRU(d, d)(embedded(t, b, d))[0], 3)
    for sample in range(b):
        F.cross_entropy(logits[:, sample], torch.randint(3, (t,))).backward(retain_graph=True)


@mistake("batch-first", r"\(6, 1, 4\)")
def test_last_step_of_a_sequence_of_one(wrong):
    states, _ = nn.LSTM(4, 5, batch_first=not wrong)(torch.randn(6, 4).unsqueeze(1))  # here
    classify(states[:, -1])


@mistake("batch-first")
def test_samples_found_by_a_hand_written_loss(wrong):
    states, _ = nn.GRU(3, 5, batch_first=not wrong)(torch.randn(4, 6, 3))  # here
    states[:, -1].log_softmax(1)[torch.arange(4), torch.randint(5, (4,))].mean()


@mistake("batch-first")
def test_decoder_with_a_memory_of_its_own(wrong):
    decoder = nn.TransformerDecoderLayer(8, 2, 8, batch_first=not wrong)
    classify(decoder(embedded(3, 4, 8), embedded(3, 4, 8)).mean(1))  # here


@mistake("batch-first", "padded")
def test_sequences_padded_time_first(wrong):
    x = nn.utils.rnn.pad_sequence([torch.randn(n, 3) for n in (3, 2, 1)], batch_first=not wrong)
    nn.GRU(3, 5, batch_first=True)(x)  # here


@valid
def test_hand_written_loss_on_one_sample(b, t, d):
    states, _ = nn.GRU(d, 3, batch_first=True)(embedded(b, t, d))
    states[0].log_softmax(1).gather(1, torch.randint(3, (t, 1))).sum()
