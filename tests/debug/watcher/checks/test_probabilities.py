import torch
import torch.nn.functional as F
from torch import nn

from tests.debug.watcher.programs import classify, dense, embedded, maps, mistake, valid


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


@mistake("one-unit")
def test_hand_written_loss_on_one_unit(wrong):
    logit = dense(torch.randn(5, 3), 1)
    p = logit.softmax(1) if wrong else logit.sigmoid()  # here
    (torch.rand(5, 1) * p.log()).mean()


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
def test_unreduced_likelihood_as_a_gather(b, t, d):
    x, labels = dense(torch.randn(t, d)), torch.randint(d, (t,))
    (F.nll_loss(x, labels, reduction="none") + x.logsumexp(1)).mean()
    (1 - (-F.nll_loss(x.softmax(1), labels, reduction="none")) ** 0.7).mean()


@mistake("logits", "log_softmax")
def test_weighted_likelihood_of_logits(wrong):
    x, labels = dense(torch.randn(5, 3)), torch.randint(3, (5,))
    losses = F.nll_loss(x if wrong else x.log_softmax(1), labels, reduction="none")  # here
    (losses * torch.rand(5)).mean()


@mistake("logits", "log_target=True")
def test_logarithms_as_the_target_of_a_divergence(wrong):
    x, y = dense(torch.randn(5, 3)).log_softmax(1), torch.randn(5, 3).log_softmax(1)
    F.kl_div(x, y, log_target=not wrong)  # here


@mistake("logits", r"\(5, 1\)")
def test_sigmoid_before_its_logarithmic_form(wrong):
    x = dense(torch.randn(5, 3), 1)
    F.logsigmoid(x.sigmoid() if wrong else x)  # here


@mistake("logits")
def test_pooled_probabilities_as_logits(wrong):
    x = maps(2, 3, 4)
    pooled = F.adaptive_avg_pool2d(x.softmax(1) if wrong else x, 1)
    F.cross_entropy(pooled.flatten(1), torch.randint(3, (2,)))  # here
