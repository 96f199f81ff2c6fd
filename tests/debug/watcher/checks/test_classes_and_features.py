import torch
import torch.nn.functional as F
from torch import nn

import ranvier as rv
from tests.debug.watcher.programs import classify, dense, embedded, maps, mistake, valid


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


@mistake("class-axis", "one-hot")
def test_dice_against_labels_with_classes_last(wrong):
    labels = F.one_hot(torch.randint(4, (2, 4, 4)), 4)
    maps(2, 4, 4).softmax(1) * (labels if wrong else labels.movedim(-1, 1))  # here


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
def test_layers_over_axes_made_for_them(b, t, d):
    x = embedded(b, t, d)
    dense(torch.stack([x] * d, -1))
    dense(torch.einsum("btd->bdt", x))
    table = torch.randn(t, d)
    rv.assert_shape(table, "a b")
    dense(table)


@mistake("feature-axis", "pools")
def test_mean_over_the_features(wrong):
    classify(embedded(2, 6, 6).mean(2 if wrong else 1))  # here


@mistake("feature-axis", "transpose")
def test_pooling_layer_over_the_features(wrong):
    x = embedded(2, 6, 6)
    classify(F.adaptive_max_pool1d(x if wrong else x.mT, 1).squeeze(2))  # here


@mistake("feature-axis", "dim=-1")
def test_unit_length_along_the_positions(wrong):
    x = F.normalize(embedded(2, 5, 4), dim=1 if wrong else 2)  # here
    x @ x.mT


@mistake("feature-axis", "repeated")
def test_similarity_along_the_inserted_axis(wrong):
    x = dense(torch.randn(5, 3))
    F.cosine_similarity(x[:, None], x[None], dim=1 if wrong else 2)  # here


@valid
def test_gates_and_correlations_along_the_positions(b, t, d):
    x = embedded(b, t, d)
    classify(x * dense(x.mean(2)).sigmoid()[..., None])
    x = embedded(b, t, d)
    classify(dense(x.mean(2)).softmax(-1)[:, None] @ x)
    unit = F.normalize(x, dim=1)
    x @ (unit.mT @ unit).softmax(-1)


@valid
def test_pooling_after_a_layer_across_the_tokens(b, t, d):
    x = torch.randn(b, t, d)
    classify((x + dense(x.mT).mT).mean(1))
    classify((x + nn.Conv1d(t, t, 1)(x)).mean(1))
