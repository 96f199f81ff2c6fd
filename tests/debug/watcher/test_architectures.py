"""Whole correct models, each at sizes that coincide."""

import torch
import torch.nn.functional as F
from torch import nn

from .programs import classify, dense, embedded, heads, maps, valid


@valid
def test_decoder_with_additive_attention(b, t, d):
    memory, state = nn.GRU(d, d)(embedded(t, b, d))
    cell, outputs = nn.GRU(2 * d, d), []
    for token in embedded(3, b, d):
        energy = dense(dense(memory).add(dense(state)).tanh(), 1)
        context = (energy.softmax(0) * memory).sum(0)
        scores = torch.bmm(state.transpose(0, 1), memory.permute(1, 2, 0))
        context = context + torch.bmm(scores.softmax(2), memory.transpose(0, 1)).squeeze(1)
        output, state = cell(torch.cat([token, context], 1)[None], state)
        outputs.append(dense(output[0], t).log_softmax(1))
    F.nll_loss(torch.stack(outputs).flatten(0, 1), torch.randint(t, (3, b)).flatten())


@valid
def test_cross_attention_over_a_time_first_memory(b, t, d):
    memory, _ = nn.GRU(d, d)(embedded(t, b, d))
    scores = torch.einsum("sbd,bd->sb", memory, memory[-1])
    classify(torch.einsum("sb,sbd->bd", scores.softmax(0), memory))
    x = dense(embedded(t, b, d)).view(t, b, 2, -1)
    weights = torch.einsum("ibhd,jbhd->ijbh", x, x).softmax(1)
    classify(torch.einsum("ijbh,jbhd->ibhd", weights, x).reshape(t, b, d))


@valid
def test_recurrence_written_by_hand(b, t, d):
    x, state, cell, states = embedded(b, t, d), torch.zeros(b, d), nn.GRUCell(d, d), []
    lengths = torch.randint(1, t + 1, (b,))
    for step in range(t):
        state = torch.where((step < lengths)[:, None], cell(x[:, step], state), state)
        states.append(state)
    states = torch.stack(states, 1)
    last = states.gather(1, (lengths - 1).view(b, 1, 1).expand(b, 1, d)).squeeze(1)
    classify(last + states[torch.arange(b), lengths - 1])


@valid
def test_conditional_random_field(b, t, d):
    emissions, transitions = embedded(b, t, d), nn.Parameter(torch.randn(d, d))
    tags, alpha = torch.randint(d, (b, t)), emissions[:, 0]
    for step in range(1, t):
        alpha = (alpha[:, :, None] + transitions + emissions[:, step, None]).logsumexp(1)
    path = emissions.gather(2, tags[..., None]).sum((1, 2))
    (alpha.logsumexp(1) - path - transitions[tags[:, :-1], tags[:, 1:]].sum(1)).mean()


@valid
def test_graph_attention(b, t, d):
    x, links = dense(torch.randn(t, d)), torch.rand(t, t) > 0.5
    scores = F.leaky_relu(dense(x, 1) + dense(x, 1).T)
    x = torch.where(links, scores, -1e9).softmax(1) @ x
    scores = F.leaky_relu(dense(x, 1) + dense(x, 1).squeeze(1))
    x = scores.masked_fill(~links, -1e9).softmax(1) @ x
    source, target = torch.randint(t, (2, t))
    summed = torch.zeros(t, d).index_add(0, target, x[source] * torch.rand(t, 1))
    F.binary_cross_entropy_with_logits(summed @ x.T, links.float())
    classify(summed / links.sum(1, keepdim=True).clamp(min=1))


@valid
def test_point_clouds(b, t, d):
    points = torch.randn(b, t, d)
    turn = dense(nn.Conv1d(d, d, 1)(points.mT).amax(2), d * d).view(b, d, d) + torch.eye(d)
    points = points @ turn
    squares = points.square().sum(2, keepdim=True)
    near = (2 * points @ points.mT - squares - squares.mT).topk(2).indices
    edges = points[torch.arange(b)[:, None, None], near] - points[:, :, None]
    F.mse_loss(turn @ turn.mT, torch.eye(d).expand(b, d, d))
    classify(nn.Conv2d(d, d, 1)(edges.permute(0, 3, 1, 2)).amax((2, 3)))


@valid
def test_quantized_autoencoder(b, t, d):
    z, book = maps(b, d, t).permute(0, 2, 3, 1), nn.Embedding(b * t * t, d)
    flat = z.reshape(-1, d)
    distance = flat.square().sum(1, keepdim=True) + book.weight.square().sum(1)
    codes = book((distance - 2 * flat @ book.weight.T).argmin(1)).view(z.shape)
    decoded = nn.Conv2d(d, 3, 1)((z + (codes - z).detach()).permute(0, 3, 1, 2))
    F.mse_loss(decoded, torch.randn(b, 3, t, t)) + F.mse_loss(codes, z.detach())


@valid
def test_diffusion_step(b, t, d):
    steps, image = torch.randint(9, (b,)), torch.randn(b, 3, t, t)
    level = torch.linspace(0.1, 0.9, 9).gather(0, steps).reshape(b, 1, 1, 1)
    angles = steps[:, None] * torch.exp(-torch.arange(b) / b)
    scale, shift = dense(torch.cat([angles.sin(), angles.cos()], 1), 2 * d).chunk(2, 1)
    x = nn.GroupNorm(2, d)(nn.Conv2d(3, d, 3, padding=1)(level * image))
    x = x * (1 + scale[..., None, None]) + shift[..., None, None]
    x = torch.cat([x, F.interpolate(F.avg_pool2d(x, 2), size=t)], 1)
    errors = (nn.Conv2d(2 * d, 3, 1)(x) - image).square().mean((1, 2, 3))
    (errors * level.flatten()).mean()


@valid
def test_actor_and_critic(b, t, d):
    states = torch.randn(t, b, d)
    value, policy = dense(states, 1).squeeze(-1), torch.distributions.Normal(dense(states), 1.0)
    returns = torch.randn(t, b) + 0.9 ** torch.arange(t)[:, None] * value[-1].detach()
    advantage = returns - returns.mean(0)
    (policy.log_prob(policy.sample()).sum(-1) * advantage).mean() + F.mse_loss(value, returns)
    quantiles, targets = dense(torch.randn(b, d), t), torch.randn(b, t)
    error = targets[:, None] - quantiles[..., None]
    (error.abs() * (torch.rand(t, 1) - (error < 0).float()).abs()).mean()
    F.smooth_l1_loss(quantiles[..., None], targets[:, None], reduction="none").mean()


@valid
def test_distributions(b, t, d):
    D, x = torch.distributions, torch.randn(b, d)
    parts = D.Independent(D.Normal(dense(x, t * d).view(b, t, d), 1.0), 1)
    D.MixtureSameFamily(D.Categorical(logits=dense(x, t)), parts).log_prob(x).mean()
    normal = D.MultivariateNormal(dense(x), torch.eye(d))
    D.kl_divergence(normal, D.MultivariateNormal(torch.zeros(d), torch.eye(d))).mean()
    normal.log_prob(normal.rsample((b,))).mean() + D.Bernoulli(dense(x).sigmoid()).entropy().sum()
    D.Dirichlet(dense(x).exp()).rsample() + D.OneHotCategorical(logits=dense(x)).sample()


@valid
def test_supervised_contrast_and_redundancy_reduction(b, t, d):
    z, labels = F.normalize(dense(torch.randn(t, d))), torch.randint(2, (t, 1))
    positive, logits = (labels == labels.T).float(), z @ z.T / 0.1
    logits = logits - logits.max(1, keepdim=True).values
    log_p = logits - (logits.exp() * (1 - torch.eye(t))).sum(1, keepdim=True).log()
    ((positive * log_p).sum(1) / positive.sum(1)).mean()
    other = dense(z)
    cross = ((z - z.mean(0)) / z.std(0)).T @ F.normalize(other, dim=0)
    (cross - torch.eye(d)).square().sum() + cross.flatten()[:-1].view(d - 1, d + 1)[:, 1:].sum()
    (z[:, None] * other).sum(-1).logsumexp(1).mean()
    F.cosine_similarity(z[:, None], other, dim=-1).mean()
    (z[:, None] - other).square().sum(-1).clamp(min=1e-9).sqrt().mean()


@valid
def test_boxes_and_matching(b, t, d):
    ours, theirs = dense(torch.rand(t, d), 4).sigmoid(), torch.rand(t, 4)
    low = torch.max(ours[:, None, :2], theirs[:, :2])
    shared = (torch.min(ours[:, None, 2:], theirs[:, 2:]) - low).clamp(min=0).prod(2)
    (shared / (ours[:, 2:].prod(1)[:, None] + theirs[:, 2:].prod(1) - shared)).mean()
    width = torch.min(ours[:, 2:3], theirs[:, 2]) - torch.max(ours[:, :1], theirs[:, 0])
    width.clamp(min=0).max(1).values.mean()
    cost = -dense(ours, 3).softmax(-1)[:, torch.randint(3, (t,))] + torch.cdist(ours, theirs)
    cost.argmin(0)


@valid
def test_rotary_attention_with_a_cache(b, t, d):
    x, angles = embedded(b, t, d), torch.outer(torch.arange(t), torch.rand(d // 4))
    q = torch.view_as_complex(dense(x).view(b, t, 2, -1, 2))
    q = torch.view_as_real(q * torch.polar(torch.ones_like(angles), angles)[:, None]).flatten(3)
    q, even = q.transpose(1, 2), heads(x)[..., ::2]
    keys = torch.stack([even * angles.cos(), even * angles.sin()], -1).flatten(-2)
    cache = torch.zeros(b, 2, t, d // 2)
    cache[:, :, :t] = keys
    keys = torch.cat([cache, keys], 2)
    classify(F.scaled_dot_product_attention(q, keys, keys).transpose(1, 2).flatten(2))


@valid
def test_forecasters_that_map_along_time(b, t, d):
    series = torch.randn(b, t, d)
    series = (series - series.mean(1, keepdim=True)) / series.std(1, keepdim=True)
    trend = F.avg_pool1d(series.mT, 3, 1, 1)
    F.mse_loss((dense(trend) + dense(series.mT - trend)).mT, series)
    patches = dense(series.mT.unfold(2, 2, 2), d).flatten(0, 1)
    encoded = nn.TransformerEncoderLayer(d, 2, 4, batch_first=True)(patches)
    F.mse_loss(dense(encoded.view(b, d, -1), t).mT, series)


@valid
def test_video_with_frames_as_the_batch(b, t, d):
    frames = maps(t, d, 4).mean((2, 3))
    classify(nn.LSTM(d, d)(frames[:, None])[0])
    frames = maps(b * t, d, 4).flatten(2).mT.reshape(b, t, 16, d)
    tubes = frames.transpose(1, 2).reshape(-1, t, d)
    tubes = nn.MultiheadAttention(d, 2, batch_first=True)(tubes, tubes, tubes)[0]
    classify((frames + tubes.view(b, 16, t, d).transpose(1, 2)).mean((1, 2)))


@valid
def test_speech_recognition(b, t, d):
    x = nn.Conv2d(1, 2, 3, padding=1)(torch.randn(b, 1, d, t))
    x, _ = nn.LSTM(2 * d, d, bidirectional=True)(x.view(b, -1, t).permute(2, 0, 1))
    x = nn.BatchNorm1d(d)(x.view(t, b, 2, d).sum(2).view(t * b, d)).view(t, b, d)
    F.ctc_loss(x.log_softmax(2), torch.ones(b, 1).long(), [t] * b, [1] * b)


@valid
def test_few_shot_episodes(b, t, d):
    support, queries = dense(torch.randn(t * b, d)), dense(torch.randn(t * b, d))
    centres, labels = support.view(t, b, d).mean(1), torch.arange(t).repeat_interleave(b)
    log_p = (-(queries[:, None] - centres).square().sum(2)).log_softmax(1)
    F.nll_loss(log_p, labels) + log_p.view(t, b, t).gather(2, labels.view(t, b, 1)).mean()
    F.cross_entropy((centres @ queries.T).T, labels)
    F.nll_loss((centres @ queries.T).log_softmax(0).T, labels)


@valid
def test_weights_on_the_left(b, t, d):
    weight, columns = nn.Parameter(torch.randn(t, d)), torch.randn(d, t)
    logits = weight @ columns + nn.Parameter(torch.zeros(t, 1))
    labels = torch.randint(t, (t,))
    F.nll_loss(logits.log_softmax(0).T, labels) + F.cross_entropy(logits.T, labels)
    (logits.argmax(0) == labels).sum()
    logits = dense(torch.randn(t, d), t).T
    (logits.argmax(0) == labels).sum() + F.nll_loss(logits.log_softmax(0).T, labels)


@valid
def test_routing_to_experts(b, t, d):
    x = embedded(b, t, d).view(-1, d)
    weights, chosen = dense(x, 2).softmax(1).topk(1)
    out = torch.zeros_like(x)
    for expert in range(2):
        rows, slot = torch.where(chosen == expert)
        out.index_add_(0, rows, dense(x[rows]) * weights[rows, slot, None])
    dispatch = dense(x, t).softmax(0)
    classify((out + dense(x, t).softmax(1) @ (dispatch.T @ x)).view(b, t, d))
    x = dense(torch.randn(t, d))
    share, rows = dense(x, 2).softmax(0).topk(1, dim=0)
    classify(x.index_add(0, rows.flatten(), x[rows.flatten()] * share.T))


@valid
def test_metrics_and_regularizers(b, t, d):
    logits, labels = dense(torch.randn(t, d), t), torch.randint(t, (t,))
    logits.topk(2).indices.T.eq(labels.view(1, -1)).sum()
    (logits.topk(2).indices == labels[:, None]).any(1).float().mean()
    (logits.argmax(1, keepdim=True) == labels.view(-1, 1)).sum()
    table = F.one_hot(labels, t).T.float() @ F.one_hot(logits.argmax(1), t).float()
    table / table.sum(0) + table / table.sum(1, keepdim=True) + table.diag() / table.sum(1)[:, None]
    (logits.log_softmax(1) * F.one_hot(labels, t) * torch.rand(t)).sum(1).mean()
    (logits > logits.gather(1, labels[:, None])).sum(1)
    mixed = torch.rand(t, 1) * logits + logits[torch.randperm(t)]
    torch.autograd.grad(mixed.sum(), mixed)[0].norm(dim=1).sub(1).square().mean()
    nn.utils.parametrizations.spectral_norm(nn.Linear(t, t))(logits)
    nn.utils.parametrizations.weight_norm(nn.Conv1d(t, t, 1))(logits[..., None])
    nn.utils.parametrizations.orthogonal(nn.Linear(t, t))(logits)


@valid
def test_images_prepared_by_hand(b, t, d):
    image = torch.rand(b, t, 3, 3)
    image = ((image - torch.rand(3)) / image.std((0, 1, 2))).permute(0, 3, 1, 2)
    x = nn.Conv2d(3, t, 3, padding=1)(image)
    x = x * dense(x.mean((2, 3))).sigmoid().view(b, t, 1, 1) * x.amax(1, keepdim=True).sigmoid()
    gram = x.reshape(b * t, -1) @ x.reshape(b * t, -1).T
    F.mse_loss(gram, torch.rand_like(gram))
    grid = torch.stack(torch.meshgrid(torch.arange(t), torch.arange(3), indexing="ij"))
    (x.flatten(2).softmax(2).view_as(x)[:, :, None] * grid).sum((3, 4))
    F.cross_entropy(x, torch.randint(t, (b, t, 3)))
    F.nll_loss(x.log_softmax(1).flatten(2), torch.randint(t, (b, t, 3)).flatten(1))
    (x.softmax(1) * F.one_hot(torch.randint(t, (b, t, 3)), t).permute(0, 3, 1, 2)).sum((2, 3))
