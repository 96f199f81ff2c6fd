"""Every metric against scikit-learn."""

import functools

import pytest
import torch
from sklearn import metrics as sk

import ranvier as rv
from ranvier import functional as F
from ranvier.functional.losses.totals import Ledger


def yes_or_no():
    return torch.randn(40), torch.randint(2, (40,))


def classes():
    return torch.randn(40, 7), torch.randint(7, (40,))


def cell(row, column):
    return lambda x, y: sk.confusion_matrix(y, x > 0)[row, column]


TABLE = {
    "accuracy": (classes, lambda x, y: sk.accuracy_score(y, x.argmax(1))),
    "top_k_accuracy": (classes, lambda x, y: sk.top_k_accuracy_score(y, x, k=5, labels=range(7))),
    "precision": (yes_or_no, lambda x, y: sk.precision_score(y, x > 0)),
    "recall": (yes_or_no, lambda x, y: sk.recall_score(y, x > 0)),
    "sensitivity": (yes_or_no, lambda x, y: sk.recall_score(y, x > 0)),
    "specificity": (yes_or_no, lambda x, y: sk.recall_score(y, x > 0, pos_label=0)),
    "true_negatives": (yes_or_no, cell(0, 0)),
    "false_positives": (yes_or_no, cell(0, 1)),
    "false_negatives": (yes_or_no, cell(1, 0)),
    "true_positives": (yes_or_no, cell(1, 1)),
    "mean_absolute_error": (yes_or_no, lambda x, y: sk.mean_absolute_error(y, x)),
}
names = pytest.mark.parametrize("name", TABLE)


def test_every_metric_has_a_row():
    exported = {
        n for n in F.__all__ if getattr(F, n).__module__ == "ranvier.functional.losses.metrics"
    }
    assert exported | {"mean_absolute_error"} == set(TABLE)


@names
def test_matches_scikit_learn(name):
    data, oracle = TABLE[name]
    x, y = data()
    assert getattr(F, name)(x, y).item() == pytest.approx(oracle(x.numpy(), y.numpy()))


@names
def test_tallies_of_uneven_parts_give_the_whole(name):
    data, oracle = TABLE[name]
    x, y = data()
    with Ledger() as ledger:
        values = map(getattr(F, name), x.split([3, 37]), y.split([3, 37]))
        totals, counts = zip(*map(ledger.find, values), strict=True)
    combined = sum(totals) / (1 if counts[0] is None else sum(counts))
    assert combined.item() == pytest.approx(oracle(x.numpy(), y.numpy()))


@names
def test_a_column_against_a_vector_gives_the_fix(name):
    x, y = TABLE[name][0]()
    with pytest.raises(rv.ShapeError, match=rf"(?s)^{name}: .*target.squeeze\(1\)"):
        getattr(F, name)(x, y[:, None])


def test_accuracy_reads_each_form_of_prediction():
    logits, bits = yes_or_no()
    expected = pytest.approx(sk.accuracy_score(bits, logits > 0))
    assert F.accuracy(logits, bits).item() == expected
    assert F.accuracy(logits[:, None], bits[:, None].float()).item() == expected
    assert F.accuracy(logits.sigmoid(), bits.bool(), threshold=0.5).item() == expected
    assert F.accuracy(logits.view(8, 5), bits.view(8, 5), threshold=0.0).item() == expected

    x, y = classes()
    expected = pytest.approx(sk.accuracy_score(y, x.argmax(1)))
    assert F.accuracy(x.argmax(1), y).item() == expected
    assert F.accuracy(x, torch.eye(7)[y]).item() == expected
    assert F.accuracy(x.view(8, 5, 7), y.view(8, 5), dim=-1).item() == expected
    assert F.accuracy(x.view(8, 5, 7).mT, y.view(8, 5), dim=1).item() == expected


@pytest.mark.parametrize("metric", [F.accuracy, functools.partial(F.top_k_accuracy, k=1)])
def test_ignored_targets_are_left_out(metric):
    x, y = classes()
    expected = sk.accuracy_score(y[y != 2], x[y != 2].argmax(1))
    assert metric(x, y, ignore_index=2).item() == pytest.approx(expected)
    assert metric(torch.eye(200)[156:157], torch.tensor([156], dtype=torch.uint8)) == 1


@pytest.mark.parametrize(
    ("metric", "prediction", "target", "message"),
    [
        (F.accuracy, (8, 1), (8,), r"prediction.squeeze\(1\)"),
        (F.accuracy, (8, 3), (8, 3), "threshold=0.0"),
        (F.accuracy, (8, 3, 3), (8, 3), "cannot tell which is the class axis"),
        (F.top_k_accuracy, (8, 3), (8,), "k must be from 1 to the 3 classes"),
        (F.precision, (8, 3), (8,), "one_hot"),
    ],
)
def test_nothing_is_guessed(metric, prediction, target, message):
    with pytest.raises(rv.ShapeError, match=message):
        metric(torch.zeros(prediction), torch.zeros(target, dtype=torch.long))


def test_several_labels_are_micro_averaged():
    x, y = torch.rand(20, 3), torch.randint(2, (20, 3))
    expected = sk.precision_score(y, x > 0.7, average="micro")
    assert F.precision(x, y, threshold=0.7).item() == pytest.approx(expected)


def test_a_ratio_of_nothing_is_zero():
    assert F.precision(-torch.ones(3), torch.ones(3)) == 0


def test_counts_and_thresholds_are_not_rounded_to_half_precision():
    x = torch.full((3001,), 0.3, dtype=torch.bfloat16)  # Stored as 0.3008.
    assert F.true_positives(x, torch.ones(3001), threshold=0.3) == 3001


def test_a_prediction_with_a_nan_is_never_right():
    x, y = torch.tensor([[torch.nan, 0.0], [-1.0, -2.0]]), torch.tensor([0, 0])
    assert F.accuracy(x, y) == F.top_k_accuracy(x, y, k=1) == F.accuracy(x[:, 0], y) == 0.5
