"""What a loss ignores adds nothing to it, whatever the prediction holds there."""

import itertools
from math import inf, nan

import pytest
import torch
from torch.nn import functional as nnf
from torch.testing import assert_close

import ranvier as rv
from ranvier import functional as F

garbage = pytest.mark.parametrize("garbage", [-inf, inf, nan])
WEIGHT = torch.tensor([0.5, 2.0, 1.5, 0.0])


def by_autograd(loss, *inputs):
    inputs = [x.clone().requires_grad_() for x in inputs]
    value = loss(*inputs)
    return value, *torch.autograd.grad(value, inputs)


def by_transform(loss, *inputs):
    """Under `vmap`, where no branch may depend on values."""
    both = torch.func.grad_and_value(loss, tuple(range(len(inputs))))
    gradients, value = torch.vmap(both)(*[x[None] for x in inputs])
    return value[0], *[gradient[0] for gradient in gradients]


each_way = pytest.mark.parametrize("run", [by_autograd, by_transform])


@each_way
@garbage
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_an_ignored_row_may_hold_anything(run, garbage, dtype):
    clean, target = torch.randn(2, 4, 3).to(dtype), torch.tensor([[0, -100, 2], [1, 1, -100]])
    dirty = clean.masked_fill(target[:, None] == -100, garbage)
    for weight, smoothing, last in itertools.product([None, WEIGHT], [0, 0.1, 1], [False, True]):
        options = {"weight": weight, "label_smoothing": smoothing}

        def ours(x, options=options, last=last):
            return F.cross_entropy(x.mT if last else x, target, dim=-1 if last else 1, **options)

        expected = by_autograd(
            lambda x, o=options: nnf.cross_entropy(x.float(), target, **o), clean
        )
        assert_close(run(ours, dirty), expected)


@each_way
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("soft", "options"),
    [
        (True, {}),
        (True, {"weight": WEIGHT, "label_smoothing": 0.2}),
        (False, {"weight": WEIGHT}),
        (False, {"weight": WEIGHT, "label_smoothing": 0.2}),
    ],
)
def test_a_masked_class_that_counts_for_nothing_is_one_of_very_low_logit(
    run, reduction, soft, options
):
    x = torch.randn(4, 4)
    target = nnf.pad(torch.rand(4, 3).softmax(1), (0, 1)) if soft else torch.arange(4)

    def with_last(loss, logit):
        masked = x.index_fill(1, torch.tensor(3), logit)
        return run(lambda x: loss(x, target, reduction=reduction, **options).sum(), masked)

    assert_close(with_last(F.cross_entropy, -inf), with_last(nnf.cross_entropy, -1e4))


@each_way
@garbage
@pytest.mark.parametrize("loss", [F.cross_entropy, F.kl_divergence])
def test_a_row_of_zero_probabilities_may_hold_anything(run, garbage, loss):
    x, target = torch.randn(3, 4), torch.rand(3, 4).softmax(1)
    x[2], target[2] = garbage, 0
    expected = by_autograd(lambda x: loss(x[:2], target[:2], reduction="sum"), x)
    assert_close(run(lambda x: loss(x, target, reduction="sum"), x), expected)


@each_way
@pytest.mark.parametrize("loss", [F.cross_entropy, F.kl_divergence])
def test_a_teacher_with_the_same_masked_class_gets_its_gradient(run, loss):
    def distil(student, teacher):
        return loss(student, teacher.softmax(1))

    pair = nnf.pad(torch.randn(2, 3, 4), (0, 1), value=-inf)
    assert_close(run(distil, *pair), by_autograd(lambda s, t: distil(s[:, :4], t[:, :4]), *pair))


@pytest.mark.parametrize("smoothing", [0, 0.1, 1])
def test_what_counts_is_not_hidden(smoothing):
    x, target = torch.tensor([[0, -inf], [nan, 0]]), torch.tensor([1, 1])
    for given in (target, nnf.one_hot(target).float()):
        losses = F.cross_entropy(x, given, label_smoothing=smoothing, reduction="none")
        assert_close(losses, torch.tensor([inf, nan]), equal_nan=True)
    assert F.binary_cross_entropy(x[1], target, weight=torch.ones(2)).isnan()
    assert F.poisson(x[1], 0 * target).isnan()


@pytest.mark.parametrize("label", [-1, 4])
def test_a_label_out_of_range_is_not_taken_for_a_weightless_class(label):
    with pytest.raises(IndexError, match="has 4 classes"):
        F.cross_entropy(torch.zeros(1, 4), torch.tensor([label]), weight=WEIGHT)


def test_an_ignored_row_has_zero_second_derivatives():
    x, target = torch.tensor([[0.0, 1.0], [-inf, -inf]]), torch.tensor([0, -100])
    hessian = torch.autograd.functional.hessian
    expected = hessian(lambda x: nnf.cross_entropy(x[:1], target[:1]), x)
    assert_close(hessian(lambda x: F.cross_entropy(x, target), x), expected)
    assert_close(F.hessian(F.cross_entropy)(x, target), expected)


@each_way
@pytest.mark.parametrize("pos_weight", [None, 0.0, 3.0])
@pytest.mark.parametrize("weight", [None, 0.0, 2.0])
def test_binary_cross_entropy_takes_its_limits(run, pos_weight, weight):
    x, target = torch.cartesian_prod(torch.tensor([-inf, inf, 0.5]), torch.tensor([0, 0.3, 1])).T
    options = {"weight": weight, "pos_weight": pos_weight}
    tensors = {name: None if v is None else torch.tensor(v) for name, v in options.items()}
    far, torchs = x.clamp(-1e3, 1e3), nnf.binary_cross_entropy_with_logits
    expected = torchs(far, target, reduction="none", **tensors)
    losses = F.binary_cross_entropy(x, target, reduction="none", **options)
    assert_close(losses, expected.masked_fill(expected > 100, inf))
    slopes = run(lambda x: F.binary_cross_entropy(x, target, **options), x)[1]
    assert_close(slopes, by_autograd(lambda x: torchs(x, target, **tensors), far)[1])


@each_way
@garbage
@pytest.mark.parametrize("which", [0, 1], ids=["logit", "target"])
def test_an_element_of_weight_zero_may_hold_anything(run, garbage, which):
    pair = torch.rand(2, 4)
    pair[which, 3] = garbage

    def torchs(x, y):
        return nnf.binary_cross_entropy_with_logits(x[:3], y[:3], WEIGHT[:3], reduction="sum")

    actual = run(lambda x, y: F.binary_cross_entropy(x, y, weight=WEIGHT, reduction="sum"), *pair)
    assert_close(actual, by_autograd(torchs, *pair))


@each_way
@pytest.mark.parametrize("log_input", [True, False])
def test_poisson_takes_its_limits(run, log_input):
    rates, counts = torch.tensor([0, 0, inf, inf, 1]), torch.tensor([0, 2, 0, 2, 2])
    x, options = rates.log() if log_input else rates, {"log_input": log_input, "eps": 0}
    assert F.poisson(x, counts, reduction="none", **options).tolist() == [0, inf, inf, inf, 1]
    slope = run(lambda x: F.poisson(x, counts[:1], **options), x[:1])[1]
    assert slope.item() == (0 if log_input else 1)


@garbage
def test_ctc_ignores_padded_frames_and_masked_classes(garbage):
    x, target = torch.randn(2, 6, 5), torch.tensor([[1, 2], [3, 3]])
    x[..., 4], x[1, 4:] = -inf, garbage

    def torchs(x):
        logits = torch.stack([x[0, :, :4], nnf.pad(x[1, :4, :4], (0, 0, 0, 2))], 1)
        return nnf.ctc_loss(logits.log_softmax(2), target, [6, 4], [2, 2])

    actual = by_autograd(lambda x: F.ctc(x, target, prediction_lengths=[6, 4]), x)
    assert_close(actual, by_autograd(torchs, x))


def test_a_compiled_loss_ignores_the_same():
    def losses(x):
        hard = F.cross_entropy(x, torch.tensor([0, -100]))
        soft = torch.tensor([[0.5, 0.5, 0], [0, 0, 0]])
        return hard + F.cross_entropy(x, soft) + F.binary_cross_entropy(x, soft)

    x = torch.tensor([[0, 1, -inf], [-inf, -inf, -inf]])
    actual = by_autograd(torch.compile(losses, fullgraph=True, backend="aot_eager"), x)
    assert_close(actual, by_autograd(losses, x.clamp(min=-1e4)))


@pytest.mark.parametrize("loss", ["indices", "probabilities", "binary"])
def test_the_watcher_still_sees_probabilities_given_as_logits(loss):
    x = torch.nn.Linear(3, 4)(torch.tensor([[1.0, 2, 3], [nan, nan, nan]]))
    soft = torch.tensor([[1.0, 0, 0, 0], [0, 0, 0, 0]])
    with rv.watch(quiet=True) as watcher:
        if loss == "binary":
            F.binary_cross_entropy(x.sigmoid(), soft, weight=soft)
        else:
            F.cross_entropy(x.softmax(1), torch.tensor([0, -100]) if loss == "indices" else soft)
    assert [finding.rule for finding in watcher.findings] == ["logits"]
