import torch
import torch.nn.functional as F
from torch import nn

from tests.debug.watcher.programs import dense, embedded, failure, maps


@failure("removed the axis of 8", "another dim")
def test_features_averaged_away(wrong):
    x = embedded(2, 5, 8).mean(2 if wrong else 1)  # here
    nn.Linear(8, 3)(x)


@failure("removed the axis of 6")
def test_argmax_along_the_samples(wrong):
    guess = dense(torch.randn(6, 3)).argmax(0 if wrong else 1)  # here
    guess.eq(torch.randint(3, (6,)))


@failure("take the argmax")
def test_scores_compared_with_labels(wrong):
    x = dense(torch.randn(6, 3))
    (x if wrong else x.argmax(1)).eq(torch.randint(3, (6,)))  # here


@failure("cut axis 0")
def test_halves_cut_along_the_batch(wrong):
    mean, _ = dense(torch.randn(4, 6)).chunk(2, 0 if wrong else 1)  # here
    nn.Linear(3, 5)(mean)


@failure("pooled the features")
def test_features_pooled_in_place_of_positions(wrong):
    x = embedded(2, 6, 8)
    x = F.max_pool1d(x, 2) if wrong else F.max_pool1d(x.mT, 2).mT  # here
    nn.Linear(8, 3)(x)


@failure(r"unsqueeze\(0\)")
def test_one_image_without_a_batch(wrong):
    x = torch.randn(3, 8, 8)
    nn.Linear(144, 2)(nn.Conv2d(3, 4, 3)(x if wrong else x[None]).flatten(1))  # here


@failure("output_padding")
def test_reconstruction_one_pixel_short(wrong):
    y = nn.ConvTranspose2d(4, 3, 3, 2, 1, output_padding=int(not wrong))(maps(2, 4, 4))  # here
    F.mse_loss(y, torch.randn(2, 3, 8, 8))


@failure("padding")
def test_map_smaller_than_its_labels(wrong):
    y = nn.Conv2d(3, 4, 3, padding=int(not wrong))(torch.randn(2, 3, 8, 8))  # here
    F.cross_entropy(y, torch.randint(4, (2, 8, 8)))


@failure("only one side was sliced")
def test_logits_shifted_without_their_targets(wrong):
    logits, tokens = embedded(2, 5, 7), torch.randint(7, (2, 5))
    logits = logits[:, :-1]  # here
    F.cross_entropy(logits.reshape(-1, 7), (tokens if wrong else tokens[:, 1:]).reshape(-1))


@failure("slice it to 3")
def test_position_table_at_its_full_length(wrong):
    table = nn.Parameter(torch.randn(1, 10, 8))
    embedded(2, 3, 8) + (table if wrong else table[:, :3])  # here


@failure("expand")
def test_class_token_for_one_sample(wrong):
    token = torch.randn(1, 1, 8)
    torch.cat([token if wrong else token.expand(2, 1, 8), embedded(2, 5, 8)], 1)  # here


@failure("num_classes")
def test_one_hot_without_the_last_class(wrong):
    labels = F.one_hot(torch.arange(3), -1 if wrong else 4)  # here
    dense(torch.randn(3, 4)) * labels


@failure("swap")
def test_target_before_prediction(wrong):
    pair = dense(torch.randn(6, 3)), torch.randint(3, (6,))
    F.cross_entropy(*pair[:: -1 if wrong else 1])  # here


@failure("layers and directions")
def test_state_of_every_layer(wrong):
    _, state = nn.GRU(8, 6, 2, batch_first=True)(embedded(4, 5, 8))
    F.cross_entropy(state.squeeze(0) if wrong else state[-1], torch.randint(6, (4,)))  # here


@failure("take the last")
def test_every_step_against_one_label(wrong):
    x = embedded(4, 5, 3)
    F.cross_entropy(x if wrong else x[:, -1], torch.randint(3, (4,)))  # here


@failure(r"selects \(4, 6\)", "squeeze")
def test_step_stored_with_its_axis(wrong):
    outputs, step = torch.zeros(4, 5, 6), torch.randn(4, 1, 6)
    outputs[:, 0] = step if wrong else step[:, 0]  # here


@failure("use mT")
def test_every_axis_reversed(wrong):
    x = embedded(2, 5, 8)
    x @ (x.T if wrong else x.mT)  # here


@failure("batch_first=True")
def test_packing_batch_first_data(wrong):
    nn.utils.rnn.pack_padded_sequence(embedded(3, 5, 4), [3, 2, 1], not wrong)  # here


@failure(r"one step of \(4, 8\), unsqueeze\(0\)")
def test_one_step_without_its_axis(wrong):
    x = torch.randn(4, 8)
    nn.GRU(8, 6)(x if wrong else x[None], torch.zeros(1, 4, 6))  # here


@failure("repeat the one channel")
def test_grey_image_for_a_colour_model(wrong):
    nn.Conv2d(3, 4, 3)(torch.randn(2, 1 if wrong else 3, 8, 8))  # here
