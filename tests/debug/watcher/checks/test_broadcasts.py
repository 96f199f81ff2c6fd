import torch
import torch.nn.functional as F
from torch import nn

from tests.debug.watcher.programs import dense, embedded, maps, mistake


@mistake("broadcast", r"\(7, 1\)", r"\(7,\)", r"\(7, 7\)", "squeeze")
def test_loss_function_on_a_column(wrong):
    price = dense(torch.randn(7, 3), 1)
    nn.SmoothL1Loss()(price if wrong else price[:, 0], torch.randn(7))  # here


@mistake("broadcast")
def test_target_made_a_column(wrong):
    price, truth = dense(torch.randn(7, 3), 1).squeeze(-1), torch.randn(7)
    error = price - (truth.unsqueeze(1) if wrong else truth)  # here
    error.abs().mean()


@mistake("broadcast")
def test_squared_error_of_plain_tensors(wrong):
    guess, truth = torch.randn(7), torch.randn(7)
    (guess - (truth.view(-1, 1) if wrong else truth)).pow(2).mean().sqrt()  # here


@mistake("broadcast")
def test_temporal_difference_target(wrong):
    chosen = dense(torch.randn(5, 3), 2).gather(1, torch.randint(2, (5, 1)))
    best = dense(torch.randn(5, 3), 2).max(1, keepdim=not wrong).values.detach()
    target = torch.randn(5, 1) + 0.9 * best  # here
    F.mse_loss(chosen, target)


@mistake("broadcast")
def test_policy_gradient(wrong):
    states = torch.randn(5, 3)
    policy = torch.distributions.Categorical(logits=dense(states, 4))
    advantage = dense(states, 1).detach()
    advantage = advantage if wrong else advantage.flatten()
    (-policy.log_prob(policy.sample()) * advantage).mean()  # here


@mistake("broadcast")
def test_clipped_policy_objective(wrong):
    ratio = dense(torch.randn(5, 3), 2).sum(1).exp()
    gain = ratio * torch.randn((5, 1) if wrong else 5)  # here
    torch.min(gain, gain.clamp(-1, 1)).mean()


@mistake("broadcast")
def test_sample_weights_in_a_column(wrong):
    losses = F.cross_entropy(dense(torch.randn(5, 3)), torch.randint(3, (5,)), reduction="none")
    weights = torch.rand(5)
    (losses * (weights[:, None] if wrong else weights)).sum()  # here


@mistake("broadcast")
def test_hand_written_binary_cross_entropy(wrong):
    p, y = dense(torch.randn(5, 3), 1).sigmoid(), torch.rand(5).round()
    p = p if wrong else p.squeeze(1)
    (y * p.log() + (1 - y) * (1 - p).log()).mean()  # here


@mistake("broadcast", r"\(3, 3, 4, 5\)")
def test_dice_with_a_channel_on_one_side(wrong):
    predicted, truth = maps(3, 1, 4, 5).sigmoid(), torch.rand(3, 4, 5)
    overlap = predicted * (truth if wrong else truth[:, None])  # here
    overlap.sum((1, 2, 3)).mean()


@mistake("broadcast")
def test_forecast_per_step(wrong):
    forecast = dense(torch.randn(4, 4, 3), 1)
    F.l1_loss(forecast if wrong else forecast.squeeze(2), torch.randn(4, 4))  # here


@mistake("broadcast")
def test_count_of_right_answers(wrong):
    guess = dense(torch.randn(5, 3), 1).sigmoid() > 0.5
    guess.eq(torch.rand((5,) if wrong else (5, 1)) > 0.5).sum().item()  # here


@mistake("broadcast")
def test_row_against_column_in_a_loss(wrong):
    F.mse_loss(dense(torch.randn(5, 3), 1), torch.randn((1, 5) if wrong else (5, 1)))  # here


@mistake("broadcast")
def test_labels_in_a_column_index_every_row(wrong):
    log_p = dense(torch.randn(5, 3)).log_softmax(1)
    labels = torch.randint(3, (5, 1) if wrong else (5,))
    log_p[torch.arange(5), labels].mean()  # here


@mistake("keepdim", "keepdim=True to mean")
def test_centering_features(wrong):
    x = dense(torch.randn(4, 3), 4)
    x - x.mean(-1, keepdim=not wrong)  # here


@mistake("keepdim")
def test_scaling_by_a_deviation_after_a_right_mean(wrong):
    x = embedded(4, 4, 4)
    centered = x - x.mean(-1, keepdim=True)
    centered / (x.var(-1, keepdim=not wrong) + 1e-5).sqrt()  # here


@mistake("keepdim")
def test_hand_written_softmax_of_self_similarity(wrong):
    x = dense(torch.randn(5, 3))
    weights = (x @ x.T).exp()
    weights / weights.sum(-1, keepdim=not wrong)  # here


@mistake("keepdim")
def test_subtracting_the_maximum(wrong):
    x = torch.randn(3, 3)
    x - x.max(dim=1, keepdim=not wrong)[0]  # here


@mistake("keepdim")
def test_unit_vectors(wrong):
    x = torch.randn(6, 6)
    x / torch.linalg.norm(x, dim=1, keepdim=not wrong).clamp(min=1e-6)  # here


@mistake("keepdim")
def test_mean_over_time(wrong):
    x = torch.randn(4, 4, 7)
    x - x.mean(1, keepdim=not wrong)  # here


@mistake("keepdim")
def test_masked_mean(wrong):
    tokens = torch.randint(1, 9, (4, 6))
    keep = (tokens > 0).float()
    total = (nn.Embedding(9, 4)(tokens) * keep[..., None]).sum(1)
    total / keep.sum(1, keepdim=not wrong)  # here


@mistake("keepdim")
def test_channel_statistics(wrong):
    x = maps(2, 5, 3, 5)
    x - x.mean((0, 2, 3), keepdim=not wrong)  # here


@mistake("keepdim")
def test_dueling_advantages(wrong):
    state = torch.randn(4, 3)
    advantage = dense(state, 4)
    dense(state, 1) + advantage - advantage.mean(1, keepdim=not wrong)  # here


@mistake("axis-mismatch", "unsqueeze")
def test_channel_gates_on_the_pixels(wrong):
    x = maps(4, 4, 4)
    gates = dense(x.mean((2, 3))).sigmoid()
    x * (gates if wrong else gates[..., None, None])  # here


@mistake("axis-mismatch")
def test_gate_per_sample_on_the_features(wrong):
    x = dense(torch.randn(4, 3), 4)
    gate = dense(x, 1).sigmoid()
    x * (gate.squeeze(1) if wrong else gate)  # here


@mistake("axis-mismatch")
def test_summary_added_along_the_sequence(wrong):
    x = embedded(4, 4, 6)
    summary = dense(x[:, 0])
    x + (summary if wrong else summary[:, None])  # here


@mistake("axis-mismatch")
def test_noise_level_per_sample(wrong):
    x, steps = torch.randn(4, 3, 4, 4), torch.randint(9, (4,))
    hidden = nn.Conv2d(3, 2, 1)(x) + nn.Embedding(9, 2)(steps)[:, :, None, None]
    level = torch.linspace(0, 1, 9)[steps]
    hidden * (level if wrong else level.view(-1, 1, 1, 1))  # here


@mistake("axis-mismatch", "transpose")
def test_residual_not_transposed_back(wrong):
    x = embedded(2, 6, 6)
    y = nn.Conv1d(6, 6, 3, padding=1)(x.transpose(1, 2))
    x + (y if wrong else y.transpose(1, 2))  # here


@mistake("axis-mismatch", "transpose")
def test_residual_left_time_first(wrong):
    x = embedded(4, 4, 6)
    y, _ = nn.GRU(6, 6)(x.transpose(0, 1))
    x + (y if wrong else y.transpose(0, 1))  # here


@mistake("feature-axis", r"view\(-1, 1, 1\)")
def test_scale_per_channel_on_the_width(wrong):
    scale = nn.Parameter(torch.ones(5))
    maps(2, 5, 5) * (scale if wrong else scale[:, None, None])  # here


@mistake("broadcast")
def test_one_target_for_several_outputs(wrong):
    F.mse_loss(dense(torch.randn(5, 3), 2 if wrong else 1), torch.randn(5, 1))  # here


@mistake("broadcast", "keepdim")
def test_pooled_sequence_kept_its_axis(wrong):
    pooled = embedded(3, 5, 4).mean(1, keepdim=wrong)
    dense(pooled + dense(torch.randn(3, 4))).square().mean()  # here


@mistake("broadcast")
def test_hinge_against_a_column_of_signs(wrong):
    score, sign = dense(torch.randn(5, 3), 1).squeeze(1), torch.randn(5).sign()
    F.relu(1 - score * (sign[:, None] if wrong else sign)).mean()  # here


@mistake("keepdim")
def test_sum_expanded_along_the_wrong_axis(wrong):
    x = torch.rand(4, 4)
    x / x.sum(1, keepdim=not wrong).expand_as(x)  # here


@mistake("axis-mismatch", r"view\(-1, 1, 1, 1\)")
def test_noise_level_on_the_width(wrong):
    level = torch.linspace(0, 1, 10)[torch.randint(10, (4,))]
    (level if wrong else level.view(-1, 1, 1, 1)).sqrt() * torch.randn(4, 3, 4, 4)  # here


@mistake("feature-axis", r"view\(4, -1, 1, 1\)")
def test_conditioning_on_the_height_and_width(wrong):
    condition = dense(torch.randn(4, 3), 4)
    maps(4, 4, 4) + (condition if wrong else condition[..., None, None])  # here


@mistake("broadcast", "norm")
def test_norm_of_every_pair(wrong):
    prediction = dense(torch.randn(6, 4), 1)
    ((prediction if wrong else prediction[:, 0]) - torch.randn(6)).norm()  # here


@mistake("broadcast", r"\(7, 1\)")
def test_line_fitted_to_evenly_spaced_points(wrong):
    x = torch.linspace(-1, 1, 7)
    prediction = dense(x[:, None])
    ((prediction if wrong else prediction[:, 0]) - (3 * x + 1)).square().mean()  # here
