import torch
import torch.nn.functional as F
from torch import nn

from tests.debug.watcher.programs import classify, dense, embedded, maps, valid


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


@valid
def test_energy_distance(b, t, d):
    x, y = dense(torch.randn(t, d)).sum(1), torch.randn(t)
    2 * (x[:, None] - y).abs().mean() - (x[:, None] - x).abs().mean()


@valid
def test_values_looked_up_for_each_channel_or_column(b, t, d):
    x = maps(b, d, t)
    x.permute(0, 2, 3, 1) * torch.rand(9)[torch.randint(9, (d,))]
    x * torch.rand(20)[torch.arange(t)] * torch.rand(20)[:t]
