import torch
import torch.nn.functional as F
from torch import nn

from .programs import classify, dense, embedded, maps, mistake, valid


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


@valid
def test_pairwise_distances(b, t, d):
    x, y = dense(torch.randn(t, d)), torch.randn(t, d)
    (x.pow(2).sum(1, keepdim=True) + y.pow(2).sum(1) - 2 * x @ y.T).mean()
    (x.pow(2).sum(1)[:, None] - 2 * x @ y.T + y.pow(2).sum(1)).mean()
    torch.addmm(x.pow(2).sum(1, keepdim=True) + y.pow(2).sum(1), x, y.T, alpha=-2).mean()
    (x[:, None] - y).pow(2).sum(-1).min(1).values.mean()
    (x[:, None] - y).norm(dim=-1).mean()
    (x.unsqueeze(1) - y).pow(2).sum(2).neg().exp().mean()
    squares = (x * x).sum(-1)
    (squares[:, None] + squares - 2 * x @ x.T).clamp(min=0).mean()
    (-2 * x @ x.T + squares + squares[:, None]).mean()
    gram = x @ x.T
    (gram.diag()[:, None] - 2 * gram + gram.diag()).mean()


@valid
def test_rankings_and_kernels(b, t, d):
    score, other, truth = dense(torch.randn(t, d), 1), dense(torch.randn(t, d), 1), torch.randn(t)
    (score - score.T).sigmoid().mean()
    (score - score.squeeze(1)).abs().mean()
    flat = score.squeeze(1)
    F.relu(1 - (flat[:, None] - other.flatten())).mean()
    (flat[:, None] > other.flatten()).float().mean()
    (-(flat[:, None] - truth).square()).exp().mean()
    ((flat[:, None] - flat) * (truth[:, None] - truth).sign()).mean()
    order = (truth[:, None] > truth).float()
    F.binary_cross_entropy_with_logits(flat[:, None] - other.flatten(), order)


@valid
def test_tables_of_positions_and_labels(b, t, d):
    labels, lengths = torch.randint(3, (t,)), torch.randint(1, t, (t, 1))
    (labels[:, None] == labels).float().sum()
    (labels.view(-1, 1) == torch.randint(3, (t,))).sum()
    (torch.arange(t) < lengths).float().mean()
    (dense(torch.randn(t, d), t).argmax(1, keepdim=True) == torch.arange(t)).sum()
    (torch.arange(t).unsqueeze(1) * torch.exp(-torch.arange(t) / 3)).sin().sum()
    (torch.rand(t, 1) * torch.rand(t)).cos().mean()
    classify(torch.rand(t, 1) * torch.rand(t))
    (dense(torch.randn(t, d), 1) - torch.linspace(0, 1, t)).abs().argmin(1)


@valid
def test_quantile_regression(b, t, d):
    error = torch.randn(t, 1) - dense(torch.randn(t, d), t)
    levels = torch.linspace(0.1, 0.9, t)
    torch.maximum(levels * error, (levels - 1) * error).mean()


@valid
def test_graph_normalization(b, t, d):
    links = torch.rand(t, t)
    scale = links.sum(1).rsqrt()
    classify((scale[:, None] * links * scale) @ dense(torch.randn(t, d)))
    scale = links.sum(1).pow(-0.5)
    (scale * links * scale.unsqueeze(1)).sum()
    scale = links.sum(1).rsqrt()
    ((links * scale).T * scale).sum()
    (links / links.sum(1)[:, None]).sum()
    (links.T / links.sum(1)).T.sum()


@valid
def test_symmetric_normalization_of_an_undirected_graph(b, t, d):
    links = torch.rand(t, t)
    links = links + links.T + torch.eye(t)
    degree = links.sum(-1)
    (links / degree.sqrt()[:, None] / degree.sqrt()[None, :]).sum()
    (links / degree.sqrt() / degree.sqrt().view(-1, 1)).sum()
    (torch.diag(degree) - links).sum()


@valid
def test_statistics_along_the_right_axis(b, t, d):
    x = dense(torch.randn(t, d), t)
    ((x - x.mean(0)) / x.std(0)).sum()
    kernel = x @ x.T
    kernel - kernel.mean(0) - kernel.mean(1, keepdim=True) + kernel.mean()
    plan = kernel.sigmoid()
    for _ in range(2):
        plan = plan / plan.sum(0)
        plan = plan / plan.sum(1, keepdim=True)
    y = embedded(b, t, d)
    y - y.mean((0, 1)) + y.mean(0)
    covariance = x.T @ x
    covariance / x.std(0) / x.std(0)[:, None]
    kernel / x.norm(dim=1) / x.norm(dim=1, keepdim=True)


@valid
def test_a_tensor_against_its_own_transpose(b, t, d):
    learned = dense(torch.randn(b, t, d), t)
    F.mse_loss(learned + learned.mT, learned.mT)
    pairs = dense(torch.randn(t, t, d))
    pairs + pairs.transpose(0, 1)


@valid
def test_one_table_serves_both_image_axes(b, t, d):
    x, window = maps(b, t, t), torch.rand(t)
    x * window[:, None] * window
    plane = torch.rand(t, t)
    plane * window.view(-1, 1) * window.view(1, -1)
    x * nn.Parameter(torch.ones(t, 1, 1)) + torch.rand(t, t)


@valid
def test_ensembles_against_one_target(b, t, d):
    members = torch.stack([dense(torch.randn(t, d), 1).squeeze(1) for _ in range(t)])
    F.mse_loss(members, torch.randn(t))
    (members - torch.randn(t)).square().mean()
    F.mse_loss(dense(torch.randn(1, d), 1), torch.randn(1))


@valid
def test_mixture_with_as_many_components_as_samples(b, t, d):
    distance = torch.randn(t, 1) - nn.Parameter(torch.randn(t))
    distance.square().neg().exp().sum(1).log().mean()


@valid
def test_iterated_products_with_a_square(b, t, d):
    moves, value = torch.rand(t, t), torch.zeros(t)
    for _ in range(3):
        value = (moves * value).sum(1)
    moves, best = torch.rand(t, t), torch.zeros(t)
    for _ in range(3):
        best = (moves + best).max(1).values
