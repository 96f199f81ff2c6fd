"""Callbacks, logs, the display and the history."""

import copy
import csv
import io
import re
import sys

import pytest
import torch

from ranvier import optimizers, training
from ranvier.training import progress

from .common import Hook, assert_same_weights, classifier, points, train


def scripted(*values):
    """Replaces each epoch's loss, for the callbacks after it."""
    return Hook(on_epoch_end=lambda run: run.logs.update(loss=values[run.epoch - 1]))


def test_hooks_run_in_order_with_the_counters():
    calls = []
    names = ("on_fit_start", "on_epoch_start", "on_step_end", "on_epoch_end", "on_fit_end")
    hooks = {
        n: lambda run, n=n: calls.append((n[3:], run.epoch, run.step, run.batch)) for n in names
    }
    train(classifier(), batch_size=8, accumulate=2, callbacks=[Hook(**hooks)])
    assert calls == [
        ("fit_start", 0, 0, 0),
        ("epoch_start", 0, 0, 0),
        ("step_end", 0, 1, 2),
        ("step_end", 0, 2, 3),
        ("epoch_end", 1, 2, 0),
        ("fit_end", 1, 2, 0),
    ]


def test_stopping_within_an_epoch_takes_no_further_step():
    ends = []
    hook = Hook(on_step_end=lambda run: run.step == 7 and run.stop(), on_fit_end=ends.append)
    history = train(classifier(), batch_size=5, epochs=9, callbacks=[hook])
    assert (ends[0].step, len(history["loss"])) == (7, 1)


def test_callbacks_are_closed_after_an_error():
    closed = []
    hook = Hook(on_step_end=lambda run: 1 / 0, close=lambda: closed.append(True))
    with pytest.raises(ZeroDivisionError):
        train(classifier(), callbacks=[hook])
    assert closed == [True]


@pytest.mark.parametrize(
    ("values", "options", "epochs", "best"),
    [
        ((3, 1, 2, 1, 0, 0), {}, 4, 2),
        ((3, 1, 2, 0, 5), {}, 5, 4),
        ((3, 1, 0.95, 0.92, 0), {"min_delta": 0.1}, 4, 2),
        ((1, 3, 2, 2, 9), {"mode": "max"}, 4, 2),
        ((3, float("nan"), 4, 0), {}, 3, 1),
        ((3, 1, 2, 2, 0), {"restore_best": False}, 4, 4),
    ],
)
def test_early_stopping_ends_with_the_best_weights(values, options, epochs, best):
    stopping = training.EarlyStopping("loss", patience=2, **options)
    for _ in range(2):  # The same callback serves a second run afresh.
        model, copies = classifier(), []
        keep = Hook(on_epoch_end=lambda run, copies=copies: copies.append(copy.deepcopy(run.model)))
        history = train(model, epochs=len(values), callbacks=[scripted(*values), keep, stopping])
        assert len(history["loss"]) == epochs
        assert_same_weights(model, copies[best - 1], exactly=True)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda model: torch.optim.SGD(model.parameters(), 0.1),
        lambda model: optimizers.sgd(0.1),
        lambda model: optimizers.sgd(optimizers.constant_schedule(0.1)),
    ],
)
def test_reduce_on_plateau_shrinks_the_real_updates(optimizer):
    model, biases = classifier(), []
    watch = Hook(on_epoch_start=lambda run: biases.append(model[-1].bias[0].item()))
    plateau = training.ReduceOnPlateau("loss", factor=0.5, patience=2)
    callbacks = [scripted(2, 1, 1, 1, 1, 1, 0, 0), plateau, watch]
    options = {"epochs": 8, "callbacks": callbacks, "optimizer": optimizer(model)}
    train(model, loss=lambda outputs, _: outputs[:, 0].mean(), **options)
    rates = (-torch.tensor(biases).diff()).tolist()
    assert rates == pytest.approx([0.1] * 4 + [0.05] * 2 + [0.025], rel=1e-4)


def test_reduce_on_plateau_has_a_floor():
    model = classifier()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    plateau = training.ReduceOnPlateau("loss", patience=1, min_lr=0.004)
    train(model, optimizer=optimizer, epochs=4, callbacks=[scripted(1, 1, 1, 1), plateau])
    assert optimizer.param_groups[0]["lr"] == 0.004


@pytest.mark.parametrize(("per", "steps"), [("step", 6), ("epoch", 2)])
def test_a_torch_scheduler_is_stepped(per, steps):
    model = classifier()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    callback = training.Scheduler(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), per=per)
    train(model, optimizer=optimizer, epochs=2, batch_size=8, callbacks=[callback])
    assert optimizer.param_groups[0]["lr"] == 0.1 * 0.5**steps
    with pytest.raises(ValueError, match="not the one that fit was given"):
        train(model, callbacks=[callback])


def test_a_monitor_is_checked_before_training():
    model = classifier()
    with pytest.raises(ValueError, match="mode='max'"):
        train(model, metrics="accuracy", callbacks=[training.EarlyStopping("accuracy")])
    with pytest.raises(ValueError, match="there is no validation"):
        train(model, callbacks=[training.EarlyStopping()])
    with pytest.raises(ValueError, match="did you mean 'val_accuracy'"):
        stopping = training.EarlyStopping("val_acc", mode="max")
        train(model, validation=points(), metrics=["accuracy"], callbacks=[stopping])
    assert_same_weights(model, classifier(), exactly=True)


def test_the_csv_log_holds_the_history_and_no_formula(tmp_path):
    path = tmp_path / "logs" / "run.csv"
    metrics = {'=SUM(1,"2")': "accuracy"}
    history = train(classifier(), epochs=2, metrics=metrics, callbacks=[training.CSVLogger(path)])
    header, *rows = csv.reader(path.read_text().splitlines())
    assert header == ["epoch", "loss", "'" + '=SUM(1,"2")']
    expected = [[epoch, *values.values()] for epoch, values in enumerate(history.epochs, 1)]
    assert [[float(cell) for cell in row] for row in rows] == expected


def test_the_csv_log_is_current_after_every_epoch(tmp_path):
    path, seen = tmp_path / "run.csv", []
    read = Hook(on_epoch_end=lambda run: seen.append(path.read_text().splitlines()))
    train(classifier(), epochs=2, callbacks=[scripted(3, 2), training.CSVLogger(path), read])
    assert seen == [["epoch,loss", "1,3"], ["epoch,loss", "1,3", "2,2"]]


@pytest.mark.interop
def test_tensorboard_reads_the_log(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logger = training.TensorBoardLogger(tmp_path, every=2)
    history = train(classifier(), epochs=2, batch_size=8, validation=points(9), callbacks=[logger])
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [event.step for event in events.Scalars("step/loss")] == [2, 4, 6]
    assert [event.value for event in events.Scalars("val_loss")] == pytest.approx(
        history["val_loss"]
    )


def test_off_a_terminal_progress_is_plain_lines(capsys, monkeypatch):
    history = train(classifier(), epochs=2, progress=True)
    lines = [re.sub(r"  [\d.]+s$", "", line) for line in capsys.readouterr().out.splitlines()]
    assert lines == [f"epoch {n}/2  loss {loss:.4f}" for n, loss in enumerate(history["loss"], 1)]

    monkeypatch.setattr(progress.Lines, "interval", 0)
    train(classifier(), batch_size=12, progress=True)
    assert capsys.readouterr().out.startswith("epoch 1/1  batch 1/2  loss ")
    train(classifier(), progress=False)
    assert capsys.readouterr() == ("", "")


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_on_a_terminal_there_is_a_bar_and_the_cursor_comes_back(monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress.Bar, "interval", 0)
    fail = Hook(on_step_end=lambda run: 1 / (5 - run.step))
    with pytest.raises(ZeroDivisionError):
        loss = lambda outputs, _: {"[bold]": outputs.mean()}  # noqa: E731
        train(classifier(), loss=loss, batch_size=8, epochs=2, progress=True, callbacks=[fail])
    shown = terminal.getvalue()
    assert "━" in shown and "2/3" in shown and "epoch 1/2  loss" in shown
    assert shown.count("[bold]") > 1
    assert shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l")


def test_the_bar_leaves_standard_error_alone(monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress.Bar, "interval", 0)
    streams = {sys.stderr}
    look = Hook(on_step_end=lambda run: streams.add(sys.stderr))
    train(classifier(), batch_size=8, progress=True, callbacks=[look])
    assert "━" in terminal.getvalue() and len(streams) == 1


@pytest.mark.parametrize("name", ["a\x1b[0m", "a\nb", "a\rb", "a\x9bb", "a\u202eb"])
def test_a_name_is_printed_as_text(name, capsys):
    history = train(classifier(), loss=lambda y, _: {name: y.mean()}, progress=True)
    for text in (capsys.readouterr().out.removesuffix("\n"), repr(history)):
        assert text.isprintable() and repr(name)[1:-1] in text
    assert list(history) == ["loss", name]


def test_the_history_plots_each_value_with_its_validation(monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    from matplotlib import pyplot

    history = train(classifier(), epochs=3, validation=points(9), metrics=["accuracy"])
    figure = history.plot()
    assert [axes.get_title() for axes in figure.axes] == ["loss", "accuracy"]
    curves = [list(line.get_ydata()) for line in figure.axes[1].lines]
    assert curves == [history["accuracy"], history["val_accuracy"]]
    pyplot.close(figure)
    with pytest.raises(KeyError, match="did you mean 'accuracy'"):
        history.plot("acuracy")
