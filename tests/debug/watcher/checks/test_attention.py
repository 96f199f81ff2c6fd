import numpy as np
import torch
from torch import nn

from tests.debug.watcher.programs import dense, embedded, heads, mistake, valid


def attend(x, count=2):
    return (heads(x, count) @ heads(x, count).mT).softmax(-1) @ heads(x, count)


@mistake("axis-mismatch", "heads with positions")
def test_keys_of_another_sequence_with_their_heads_left_behind(wrong):
    keys = dense(embedded(3, 4, 8)).view(3, 4, 4, 2)
    heads(embedded(3, 6, 8), 4) @ (keys if wrong else keys.transpose(1, 2)).mT  # here


@mistake("batch-first", "numbers the positions along axis 0", r"unsqueeze\(0\)")
def test_a_column_of_positions_for_batch_first_tokens(wrong):
    positions = torch.arange(4).unsqueeze(1 if wrong else 0)  # here
    attend(embedded(4, 4, 8) + nn.Embedding(9, 8)(positions))


@mistake("batch-first", "cumsum numbers", "dim=1")
def test_positions_counted_down_the_batch(wrong):
    positions = torch.ones(3, 5, dtype=torch.long).cumsum(0 if wrong else 1)  # here
    attend(embedded(3, 5, 8) + nn.Embedding(9, 8)(positions))


@valid
def test_positions_on_other_axes_on_purpose(batch, length, width):
    table = nn.Embedding(20, width)
    attend(embedded(batch, length, width) + table(torch.arange(batch))[:, None])  # classes
    time_first = embedded(length, batch, width) + table(torch.arange(length)[:, None])
    attend(time_first.transpose(0, 1))
    rows, columns = table(torch.arange(batch)[:, None]), table(torch.arange(length))
    attend(embedded(batch, length, width) + rows + columns)


def relative_bias(length, count):
    offsets = torch.arange(length)[None] - torch.arange(length)[:, None]
    return nn.Embedding(2 * length, count)(offsets + length)


@mistake("axis-mismatch", "heads of the bias", "permute")
def test_bias_with_its_heads_last(wrong):
    x, bias = embedded(2, 4, 8), relative_bias(4, 4)
    heads(x, 4) @ heads(x, 4).mT + (bias if wrong else bias.permute(2, 0, 1))  # here


@mistake("reshape", r"permute\(2, 0, 1\)")
def test_bias_viewed_with_its_heads_first(wrong):
    x, bias = embedded(2, 5, 8), relative_bias(5, 2)
    bias = bias.view(2, 5, 5) if wrong else bias.permute(2, 0, 1)  # here
    heads(x) @ heads(x).mT + bias


@mistake("broadcast", "zero everywhere")
def test_offsets_with_both_axes_in_one_place(wrong):
    queries, keys = torch.arange(5), torch.arange(5)
    (keys[:, None] if wrong else keys[None]) - queries[:, None]  # here


@valid
def test_slopes_and_differences_of_positions(batch, length, width):
    x, positions = embedded(batch, length, width), torch.arange(length)
    slopes = torch.arange(2)[:, None, None] * (positions[None] - positions[:, None])
    heads(x) @ heads(x).mT + slopes
    (positions + 3)[None] - positions[None]
    positions - torch.arange(length)


@mistake("softmax-axis", "sums over the keys")
def test_softmax_over_the_queries_with_a_sink(wrong):
    x = embedded(2, 5, 8)
    scores = torch.cat([heads(x) @ heads(x).mT, torch.zeros(2, 2, 5, 1)], -1)
    scores.softmax(-2 if wrong else -1)[..., :-1] @ heads(x)  # here


@mistake("softmax-axis", "sums over the keys")
def test_softmax_over_the_queries_after_interleaved_rotation(wrong):
    def rotated(x):
        return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)

    x = embedded(2, 5, 8)
    weights = (rotated(heads(x)) @ rotated(heads(x)).mT).softmax(-2 if wrong else -1)  # here
    weights.flatten(0, 1) @ heads(x).flatten(0, 1)


@mistake("reshape", "next to their width")
def test_width_merged_with_the_positions(wrong):
    y = attend(embedded(3, 2, 8)).transpose(2, 3 if wrong else 1)
    dense(y.reshape(3, 2, 8))  # here


@mistake("softmax-axis", "chooses among the units")
def test_routing_by_a_softmax_over_the_sequence(wrong):
    weights = dense(embedded(2, 5, 8), 3).softmax(1 if wrong else -1)  # here
    weights.max(-1)


@mistake("softmax-axis", "chooses among the classes")
def test_top_experts_of_a_softmax_over_the_tokens(wrong):
    dense(torch.randn(6, 8), 4).softmax(0 if wrong else -1).topk(2)  # here


@mistake("softmax-axis", "chose for each", "dim=-1")
def test_softmax_of_the_top_experts_over_the_tokens(wrong):
    logits, _ = dense(torch.randn(6, 8), 4).topk(2)
    logits.softmax(0 if wrong else -1)[torch.tensor([1, 3]), torch.tensor([0, 1])]  # here


@valid
def test_experts_that_choose_and_pooling_that_is_shown(batch, length, width):
    x = embedded(batch, length, width)
    dense(x, 3).softmax(1).topk(2, dim=1)
    dense(x, 3).softmax(-1).topk(2, dim=1)
    weights = dense(x, 3).softmax(1)
    weights.max(-1)
    weights.mT @ x


@mistake("softmax-axis", "expectation over axis 2", "dim=2")
def test_distribution_over_the_actions_and_not_their_values(wrong):
    weights = dense(torch.randn(4, 6), 14).view(4, 2, 7).softmax(1 if wrong else 2)  # here
    (weights * torch.linspace(-3, 3, 7)).sum(-1)


@mistake("axis-mismatch", "'k' in its first operand", "write 'k' in place of 'j'")
def test_einsum_with_two_letters_for_one_axis(wrong):
    weights, values = torch.rand(2, 3, 5), torch.randn(2, 5, 4)
    torch.einsum("bqk,bjd->bqd" if wrong else "bqk,bkd->bqd", weights, values)  # here


@mistake("axis-mismatch", "different orders", "4·3", "3·4")
def test_minibatch_of_a_rollout_flattened_in_two_orders(wrong):
    states, returns = torch.randn(4, 3, 2).flatten(0, 1), torch.randn(4, 3)
    returns, order = (returns.T if wrong else returns).flatten(), np.arange(12)[::-1].copy()
    states[order[:5]], returns[order[:5]]  # here


@mistake("broadcast", r"\(5, 1\)")
def test_column_of_actions_for_a_distribution(wrong):
    atoms = dense(torch.randn(5, 4), 6).view(5, 2, 3)
    actions = torch.randint(2, (5, 1) if wrong else (5,))
    atoms[torch.arange(5), actions].sum(-1).mean()  # here


@mistake("reshape", "gru")
def test_directions_viewed_into_a_decoders_state(wrong):
    x = torch.randn(6, 3, 4)
    state = nn.GRU(4, 5, 2, bidirectional=True)(x)[1].unflatten(0, (2, 2))
    state = (state if wrong else state.transpose(1, 2)).reshape(2, 3, 10)  # here
    nn.GRU(4, 10, 2)(x, state)


@mistake("batch-first", "last sample", r"\[-1\]")
def test_last_sample_of_a_state(wrong):
    _, (state, _) = nn.LSTM(3, 4, batch_first=True)(torch.randn(6, 5, 3))
    y = dense(state[:, -1] if wrong else state[-1], 1)  # here
    (y - torch.randn(6, 1)).abs().mean()


@mistake("batch-first", r"table\[: x.size\(0\)\]", r"\A(?!(?s:.*)batch_first=True)")
def test_time_first_table_indexed_by_the_batch(wrong):
    x, table = embedded(6, 3, 8), torch.randn(20, 1, 8)
    x = x + (table[: x.size(1), 0] if wrong else table[: x.size(0)])  # here
    nn.TransformerEncoderLayer(8, 2, 8)(x)


@valid
def test_time_first_positions_in_products_without_a_batch_first(batch, length, width):
    x = embedded(length, batch, width) + nn.Embedding(20, width)(torch.arange(length)[:, None])
    torch.einsum("ibd,jbd->ijb", dense(x), dense(x))
    dense(x) @ dense(torch.randn(5, width)).T


@valid
def test_axial_attention_numbers_both_axes(batch, length, width):
    steps = torch.ones(length, batch, dtype=torch.long).cumsum(0)
    x = embedded(length, batch, width) + nn.Embedding(20, width)(steps)
    attend(attend(x).transpose(1, 2).flatten(2).transpose(0, 1))
    x = embedded(batch, length, width) + torch.randn(20, 1, width)[:length, 0]
    layer = nn.TransformerEncoderLayer(width, 2, 4, batch_first=True)
    layer(layer(x).transpose(0, 1))


@valid
def test_weights_for_each_position_from_one_vector(batch, length, width):
    weights = dense(torch.randn(batch, width), length * 4).view(batch, length, 1, 4)
    weights @ embedded(batch, length, width).view(batch, length, 4, -1)


@valid
def test_bias_looked_up_for_each_head(batch, length, width):
    x = embedded(batch, length, width)
    heads(x, 4) @ heads(x, 4).mT + nn.Embedding(4, length)(torch.arange(4))[:, None]


@valid
def test_inverted_attention_divided_by_its_total(batch, length, width):
    x = embedded(batch, length, width)
    weights = (embedded(batch, 3, width) @ x.mT).softmax(1)
    weights @ x / weights.sum(-1, keepdim=True)


@valid
def test_total_of_every_pairs_dot_product(batch, length, width):
    torch.einsum("bid,bjd->b", embedded(batch, length, width), embedded(batch, length, width))


@valid
def test_probabilities_at_each_horizon_discounted(batch, length, width):
    events = dense(torch.randn(batch, width), length * 3).view(batch, length, 3).softmax(-1)
    (events * 0.9 ** torch.arange(length)[:, None]).sum(1)


@valid
def test_displacements_that_start_at_zero(batch, length, width):
    grid, column = torch.rand(2, length, width), torch.arange(length)[:, None]
    grid[None] - grid[None]
    column.clone() - column


@valid
def test_a_minibatch_of_conditions_is_no_position_table(batch, length, width):
    x = embedded(batch, length, width) + torch.randn(20, width)[:batch, None]
    nn.TransformerEncoderLayer(width, 2, 4, batch_first=True)(x)


@mistake("batch-first", "position table")
def test_buffer_of_positions_cut_to_the_batch(wrong):
    class Positions(nn.Module):
        def forward(self, x):
            return x + (self.table[: len(x), None] if wrong else self.table[: x.size(1)])  # here

    positions = Positions()
    positions.register_buffer("table", torch.randn(20, 8))
    nn.TransformerEncoderLayer(8, 2, 4, batch_first=True)(positions(embedded(3, 5, 8)))


@mistake("reshape", "permute the blocks")
def test_windows_reordered_by_a_view(wrong):
    x = dense(torch.randn(3, 8, 8, 6)).view(3, 2, 4, 2, 4, 6)
    x = x.view(3, 2, 2, 4, 4, 6) if wrong else x.transpose(2, 3)  # here
    attend(x.reshape(12, 16, 6))


@mistake("reshape", r"permute\(1, 2, 0\)")
def test_coordinates_moved_last_by_a_view(wrong):
    points = torch.rand(2, 5)
    offsets = points[:, :, None] - points[:, None]
    offsets = offsets.view(5, 5, 2) if wrong else offsets.permute(1, 2, 0)  # here
    offsets[..., 0]
