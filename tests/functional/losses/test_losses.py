"""Every loss against an independent oracle, and the contract that they all share."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from scipy import special, stats
from scipy.spatial import distance
from sklearn import metrics as sk
from torch.nn import functional as nnf

import ranvier as rv
from ranvier import functional as F
from ranvier.functional.losses.totals import Ledger


def real(*shape):
    return torch.randn(shape, dtype=torch.float64)


def reals():
    return 2 * real(6, 4), real(6, 4)


def indices():
    return real(6, 4), torch.tensor([0, 3, 1, 2, 3, 3])


def padded():
    return real(6, 4), torch.tensor([0, 3, 1, 2, 1, 1])


def distributions():
    return real(6, 4), real(6, 4).softmax(1)


def bits():
    return real(6, 4), (real(6, 4) > 0).double()


def signs():
    return real(6, 4), real(6, 4).sign()


def counts():
    return real(6, 4), torch.randint(5, (6, 4)).double()


def transcripts():
    return real(6, 7, 4), torch.tensor([[1, 2, 2], [3, 1, 0], [2, 0, 0]] * 2)


def torch_ctc(x, y, reduction):
    log_probabilities = x.log_softmax(2).transpose(0, 1)
    return nnf.ctc_loss(log_probabilities, y, [7] * 6, [3, 2, 1] * 2, reduction=reduction)


def each(values):
    """An oracle from the unreduced values."""
    reduce = {"none": lambda v: v, "sum": torch.sum, "mean": torch.mean}
    return lambda x, y, reduction: reduce[reduction](torch.as_tensor(values(x, y)))


@dataclass
class Row:
    name: str
    data: Callable
    oracle: Callable
    options: dict = field(default_factory=dict)
    forwarded: bool = False  # Whether the oracle takes the same options.

    def __call__(self, x, y, **more):
        x = (x, x.flip(-1) / 2) if self.name == "margin_ranking" else x
        return getattr(F, self.name)(x, y, **self.options, **more)

    def expected(self, x, y, reduction):
        return self.oracle(x, y, reduction=reduction, **(self.options if self.forwarded else {}))


WEIGHT = torch.tensor([0.5, 2.0, 0.0, 1.5], dtype=torch.float64)
ALL = {"weight": WEIGHT, "ignore_index": 1, "label_smoothing": 0.2}
BCE = nnf.binary_cross_entropy_with_logits

TABLE = [
    Row("cross_entropy", indices, nnf.cross_entropy),
    Row("cross_entropy", padded, nnf.cross_entropy, {"ignore_index": 1}, True),
    Row("cross_entropy", indices, nnf.cross_entropy, {"weight": WEIGHT}, True),
    Row("cross_entropy", padded, nnf.cross_entropy, ALL, True),
    Row("cross_entropy", distributions, nnf.cross_entropy),
    Row("cross_entropy", distributions, nnf.cross_entropy, ALL | {"ignore_index": -100}, True),
    Row("binary_cross_entropy", bits, BCE),
    Row("binary_cross_entropy", bits, BCE, {"pos_weight": WEIGHT, "weight": WEIGHT[None]}, True),
    Row("mean_squared_error", reals, each(lambda x, y: (x.numpy() - y.numpy()) ** 2)),
    Row("mean_absolute_error", reals, each(lambda x, y: np.abs(x.numpy() - y.numpy()))),
    Row("huber", reals, each(lambda x, y: special.huber(1, (x - y).numpy()))),
    Row("huber", reals, each(lambda x, y: special.huber(0.3, (x - y).numpy())), {"delta": 0.3}),
    Row("log_cosh", reals, each(lambda x, y: np.log(np.cosh((x - y).numpy())))),
    Row(
        "hinge", signs, each(lambda x, y: nnf.margin_ranking_loss(x, 0 * x, y, 1, reduction="none"))
    ),
    Row(
        "categorical_hinge",
        indices,
        each(
            lambda x, y: (
                [
                    sk.hinge_loss([label], row[None], labels=range(4))
                    for row, label in zip(x.numpy(), y.tolist(), strict=True)
                ]
                * np.ones(6)
            )
        ),
    ),
    Row(
        "kl_divergence",
        distributions,
        each(lambda x, y: stats.entropy(y.numpy(), special.softmax(x.numpy(), 1), axis=1)),
    ),
    Row(
        "poisson",
        counts,
        each(lambda x, y: -stats.poisson.logpmf(y, x.exp()) - special.gammaln(y.numpy() + 1)),
    ),
    Row(
        "poisson",
        lambda: (real(6, 4).exp(), counts()[1]),
        nnf.poisson_nll_loss,
        {"log_input": False},
        True,
    ),
    Row(
        "margin_ranking",
        signs,
        lambda x, y, **options: nnf.margin_ranking_loss(x, x.flip(-1) / 2, y, **options),
        {"margin": 0.4},
        True,
    ),
    Row("soft_margin", signs, nnf.soft_margin_loss),
    Row(
        "cosine_similarity_loss",
        reals,
        each(lambda x, y: np.diag(distance.cdist(x, y, "cosine")).copy()),
    ),
    Row("ctc", transcripts, torch_ctc),
]

rows = pytest.mark.parametrize("row", TABLE, ids=lambda row: "-".join([row.name, *row.options]))


def test_every_loss_has_a_row():
    functions = {name: getattr(F, name) for name in F.__all__}
    losses = {
        name
        for name, function in functions.items()
        if inspect.isfunction(function)
        and {"target", "reduction"} <= set(inspect.signature(function).parameters)
    }
    assert losses == {row.name for row in TABLE}
    assert losses == set(rv.training.objective.terms.LOSSES)


@rows
def test_matches_the_oracle(row):
    x, y = row.data()
    for reduction in ("mean", "sum", "none"):
        torch.testing.assert_close(row(x, y, reduction=reduction), row.expected(x, y, reduction))


@rows
def test_gradient_matches_finite_differences(row):
    x, y = row.data()
    assert torch.autograd.gradcheck(lambda x: row(x, y), x.requires_grad_(), fast_mode=True)


@rows
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_computed_in_float32(row, dtype):
    x, y = row.data()
    x = x.to(dtype)
    result = row(x, y)
    assert result.dtype == torch.float32
    torch.testing.assert_close(result, row.expected(x.double(), y, "mean").float())


@rows
def test_tallies_of_uneven_parts_give_the_whole(row):
    x, y = row.data()
    with Ledger() as ledger:
        parts = [ledger.find(row(x[part], y[part])) for part in (slice(1), slice(1, None))]
    combined = sum(part.total for part in parts) / sum(part.count for part in parts)
    torch.testing.assert_close(combined, row.expected(x, y, "mean"))


@rows
def test_nothing_broadcasts(row):
    x, y = row.data()
    for wrong in (y[:1], y.unsqueeze(-1), y.unsqueeze(0), y[0]):
        with pytest.raises(rv.ShapeError, match=f"^{row.name}: "):
            row(x, wrong)


@rows
def test_bad_arguments_are_named(row):
    x, y = row.data()
    with pytest.raises(ValueError, match="unknown reduction 'meen'; did you mean 'mean'"):
        row(x, y, reduction="meen")
    with pytest.raises(TypeError, match="the target to be a tensor, got NoneType"):
        row(x, None)
    if row.name != "margin_ranking":
        with pytest.raises(rv.ShapeError, match="floating prediction, got int64"):
            row(x.long(), y)


@rows
def test_needs_no_values_on_the_host(row):
    if row.name == "ctc":
        pytest.skip("torch's kernel reads the lengths on the host")
    x, y = row.data()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        row(x, y)
    waits = {"aten::item", "aten::is_nonzero", "aten::nonzero"}
    assert not [event for event in profile.events() if event.name in waits and not event.cpu_parent]


@rows
def test_works_on_symbols(row):
    x, y = row.data()
    inputs = [rv.Input(("batch", *tensor.shape[1:]), tensor.dtype) for tensor in (x, y)]
    output = row(*inputs, reduction="none")
    assert output.shape[0] == inputs[0].shape[0]
    torch.testing.assert_close(rv.Model(inputs, output)(x, y), row.expected(x, y, "none"))


def test_losses_compile_as_one_graph():
    cases = [(row, *row.data()) for row in TABLE if row.name != "ctc"]
    calls = [
        (getattr(F, r.name), r.options, x, y) for r, x, y in cases if r.name != "margin_ranking"
    ]

    def everything():
        return [loss(x, y, **options) for loss, options, x, y in calls]

    compiled = torch.compile(everything, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(), everything())


def test_a_column_against_a_vector_gives_the_fix():
    with pytest.raises(rv.ShapeError) as error:
        F.mean_squared_error(torch.zeros(8, 1), torch.zeros(8))
    assert str(error.value) == (
        "mean_squared_error: prediction (8, 1) and target (8,) must have the same shape\n"
        "  hint: use prediction.squeeze(1) or target.unsqueeze(1)"
    )


@pytest.mark.parametrize(
    ("prediction", "target", "options", "message"),
    [
        ((4, 4, 4), torch.zeros(4, 4).long(), {}, "cannot tell which is the class axis"),
        ((5,), torch.tensor(1), {}, r"prediction.unsqueeze\(0\)"),
        ((4, 1), torch.zeros(4).long(), {}, "binary_cross_entropy"),
        ((4, 3), torch.zeros(4), {}, r"target.long\(\)"),
        ((4, 3), torch.zeros(4, 3).long(), {}, r"target.float\(\)"),
        ((4, 3), torch.zeros(4, 1).long(), {}, r"target.squeeze\(1\)"),
        ((4, 5, 3), torch.zeros(4, 5).long(), {"dim": 1}, "pass dim=2"),
        ((4, 3), torch.zeros(4).long(), {"dim": 2}, "has no axis 2"),
        ((4, 3), torch.zeros(4).long(), {"weight": [1, 2]}, r"one weight per class, \(3,\)"),
        ((4, 3), torch.zeros(4, 3), {"ignore_index": 0}, "ignore_index needs class indices"),
        ((4, 3), torch.zeros(4).long(), {"label_smoothing": -0.1}, "from 0 to 1"),
    ],
)
def test_cross_entropy_guesses_nothing(prediction, target, options, message):
    with pytest.raises(ValueError, match=message):
        F.cross_entropy(torch.zeros(prediction), target, **options)


@pytest.mark.parametrize("dim", [0, 1, 2, -1])
@pytest.mark.parametrize("soft", [False, True])
def test_the_class_axis_may_be_anywhere(dim, soft):
    x = real(3, 4, 5, 2)
    y = real(3, 4, 5, 2).softmax(1) if soft else torch.randint(4, (3, 5, 2), dtype=torch.uint8)
    expected = nnf.cross_entropy(x, y if soft else y.long(), reduction="none")
    moved = y.movedim(1, dim) if soft else y
    result = F.cross_entropy(x.movedim(1, dim), moved, dim=dim, reduction="none")
    torch.testing.assert_close(result, expected)


def test_a_class_out_of_range_says_how_many_there_are():
    with pytest.raises(IndexError, match="has 3 classes, numbered from 0"):
        F.cross_entropy(torch.zeros(1, 3), torch.tensor([3]))


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1, "weight": WEIGHT}])
def test_a_batch_of_only_padding_costs_nothing(options):
    x = real(2, 4).requires_grad_()
    loss = F.cross_entropy(x, torch.tensor([-100, -100]), **options)
    loss.backward()
    assert loss == 0
    assert not x.grad.any()


def test_a_weight_is_never_matched_to_an_axis_by_its_size():
    images = torch.zeros(2, 4, 4, 4)
    with pytest.raises(rv.ShapeError, match="give pos_weight the prediction's rank"):
        F.binary_cross_entropy(images, images, pos_weight=WEIGHT)
    loss = F.binary_cross_entropy(images, images + 1, pos_weight=3)
    assert loss.item() == pytest.approx(3 * math.log(2))


@pytest.mark.parametrize("loss", [F.hinge, F.soft_margin])
def test_every_spelling_of_the_negative_class_agrees(loss):
    x, y = signs()
    assert loss(x, y) == loss(x, y > 0) == loss(x, (y > 0).long())


def test_categorical_hinge_takes_one_hot_rows_and_negative_scores():
    x = torch.tensor([[-5.0, -3.0, -4.5]])
    assert F.categorical_hinge(x, torch.tensor([[0.0, 1.0, 0.0]])) == 0
    assert F.categorical_hinge(x, torch.tensor([0])) == 3


def test_extreme_values_stay_accurate():
    x = torch.tensor([0.0, 1e-5, -30.0, 1e4], requires_grad=True)
    losses = F.log_cosh(x, torch.zeros(4), reduction="none")
    expected = torch.tensor([0, 5e-11, 30 - math.log(2), 1e4 - math.log(2)])
    torch.testing.assert_close(losses, expected, rtol=1e-5, atol=0)
    torch.testing.assert_close(torch.autograd.grad(losses.sum(), x)[0], x.tanh())
    assert F.soft_margin(torch.tensor([1e4]), torch.tensor([-1])) == 1e4
    assert F.mean_squared_error(torch.full((9,), 300.0).half(), torch.zeros(9).half()) == 90_000


def test_kl_divergence_ignores_masked_classes():
    x = torch.tensor([[0.0, 0.0, -math.inf]], requires_grad=True)
    y = torch.tensor([[1.0, 0.0, 0.0]], requires_grad=True)
    loss = F.kl_divergence(x, y)
    loss.backward()
    assert loss.item() == pytest.approx(math.log(2))
    assert x.grad.tolist() == [[-0.5, 0.5, 0]]
    assert y.grad.isfinite().all()


def test_ctc_takes_lengths_and_another_blank():
    x, y = real(2, 6, 4), torch.tensor([[0, 1, 2], [2, -100, -100]])
    expected = nnf.ctc_loss(x.log_softmax(2).transpose(0, 1), y.clamp(min=0), [6, 4], [3, 1], 3)
    torch.testing.assert_close(F.ctc(x, y, prediction_lengths=[6, 4], blank=3), expected)
    assert F.ctc(x[:, :2], y, blank=3) == math.inf
    assert F.ctc(x[:, :2], y, blank=3, zero_infinity=True).isfinite()


def test_ctc_refuses_what_torch_would_misread():
    x, y = transcripts()
    with pytest.raises(rv.ShapeError, match=r"prediction.transpose\(0, 1\)"):
        F.ctc(x.transpose(0, 1), y)
    with pytest.raises(ValueError, match="a label must be a class below 4"):
        F.ctc(x, y + 2)
    with pytest.raises(rv.ShapeError, match=r"target_lengths to be integers of shape \(6,\)"):
        F.ctc(x, y, target_lengths=[1])


def test_a_loss_changed_in_place_has_no_tally():
    with Ledger() as ledger:
        loss = F.huber(*reals())
        loss += 1
    assert ledger.find(loss) is None


def test_a_loss_on_symbols_is_a_checked_part_of_a_model():
    logits, labels = rv.Input("batch seq 4"), rv.Input("batch seq: int64")
    each = F.cross_entropy(logits, labels, dim=-1, reduction="none")
    assert each.shape == labels.shape
    model = rv.Model([logits, labels], [each, F.cross_entropy(logits, labels, dim=-1)])
    x, y = torch.randn(2, 3, 4), torch.randint(4, (2, 3))
    expected = nnf.cross_entropy(x.mT, y, reduction="none")
    torch.testing.assert_close(model(x, y), [expected, expected.mean()])
    with pytest.raises(rv.ShapeError, match=r"prediction.squeeze\(1\)"):
        F.huber(rv.Input("batch 1"), rv.Input("batch"))
