import torch
import torch.nn.functional as F
from torch import nn

import ranvier as rv
from tests.debug.watcher.programs import classify, dense, embedded, heads, maps, mistake, valid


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
def test_positions_reweighted_and_never_summed(b, t, d):
    x = embedded(b, t, d)
    classify(x * dense(x, 1).softmax(1))
    x = torch.randn(t, d)
    rv.assert_shape(x, "batch d")
    dense(x, 2).softmax(0).T @ x


@mistake("softmax-axis", "pools over axis 1")
def test_pooling_along_another_axis_than_the_weights(wrong):
    x = embedded(3, 5, 4)
    (dense(x, 1).softmax(0 if wrong else 1) * x).sum(1)  # here


@mistake("softmax-axis", "labels")
def test_overlap_of_probabilities_along_the_width(wrong):
    p = maps(2, 3, 4).softmax(-1 if wrong else 1)  # here
    (p * F.one_hot(torch.randint(3, (2, 4, 4)), 3).movedim(-1, 1)).sum()


@mistake("softmax-axis", "batch")
def test_distillation_across_the_batch(wrong):
    student = dense(torch.randn(6, 3)).log_softmax(0 if wrong else 1)  # here
    F.kl_div(student, torch.randn(6, 3).softmax(0 if wrong else 1), reduction="batchmean")


@mistake("softmax-axis", "multinomial")
def test_actions_drawn_from_a_softmax_across_the_batch(wrong):
    dense(torch.randn(6, 3)).softmax(0 if wrong else 1).multinomial(1)  # here


@mistake("softmax-axis", "gather")
def test_token_likelihoods_normalized_over_time(wrong):
    logs = embedded(2, 5, 7).log_softmax(1 if wrong else 2)  # here
    logs.gather(2, torch.randint(7, (2, 5, 1)))


@valid
def test_pointers_and_heat_maps(b, t, d):
    logs = dense(embedded(b, t, d), 2).log_softmax(1)
    (logs * F.one_hot(torch.randint(t, (b, 2)), t).mT).sum()
    maps(b, d, t).flatten(2).log_softmax(-1).argmax(1)
