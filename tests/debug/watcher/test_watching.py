import gc
import subprocess
import sys
import threading
import warnings
import weakref
from typing import Annotated

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import ranvier as rv
from ranvier import layers as L
from ranvier.debug.watcher import axes, step
from ranvier.shapes import axis_names as names

from .programs import classify, dense, embedded, watched


def slip():
    counts = torch.rand(3, 3)
    return counts / counts.sum(1)


def rules(program, **options):
    return [finding.rule for finding in watched(program, **options)]


def test_a_finding_is_kept_and_printed_once_per_line(capsys):
    with rv.watch() as watcher:
        for _ in range(5):
            slip().requires_grad_().sum().backward()
        printed = capsys.readouterr().err
    (finding,) = watcher.findings
    assert (finding.file, finding.line) == (__file__, slip.__code__.co_firstlineno + 2)
    assert printed == f"{finding}\n"
    assert capsys.readouterr() == ("", "")


def test_a_finding_is_no_warning():
    with warnings.catch_warnings(), rv.watch() as watcher:
        warnings.simplefilter("error")
        slip()
    assert len(watcher.findings) == 1


def test_an_option_silences_a_rule():
    assert rules(slip, ignore="keepdim") == []
    assert rules(slip, ignore=["reshape", "error"]) == ["keepdim"]
    with pytest.raises(ValueError, match="did you mean 'keepdim'"):
        rv.watch(ignore="keepdims")


def test_a_comment_silences_its_statement():
    def program():
        x = torch.rand(3, 3)
        x / x.sum(1)  # ranvier: ignore
        x / x.sum(1)  # ranvier: ignore[reshape, keepdim]
        torch.div(
            x,
            x.sum(1),
        )  # ranvier: ignore[keepdim]
        x / x.sum(1)  # ranvier: ignore[reshape]

    assert [f.line - program.__code__.co_firstlineno for f in watched(program)] == [8]


def test_training_is_unchanged():
    def train():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(9, 4), nn.TransformerEncoderLayer(4, 2, 8))
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            tokens = torch.randint(4, (5, 2))
            F.cross_entropy(model(tokens).mT, tokens).backward()
            optimizer.step()
        return [*model.parameters(), torch.get_rng_state()]

    expected = train()
    for nan in (False, True):
        with rv.watch(nan=nan) as watcher:
            assert all(map(torch.equal, train(), expected))
        assert (watcher.findings, watcher.faults) == ([], [])


def test_nothing_is_left_installed():
    with pytest.raises(KeyError), rv.watch(nan=True) as watcher:
        x = torch.zeros(2, requires_grad=True)
        y = x.sqrt() * 0
        raise KeyError
    assert not torch.overrides.has_torch_function((x,))
    assert not names.listeners
    assert not weakref.getweakrefs(x)
    y.sum().backward()
    slip()
    assert x.grad.isnan().all()
    assert watcher.findings == []


def test_tensors_die_when_they_would_have():
    gc.disable()
    try:
        with rv.watch():
            x = dense(torch.randn(3, 3)).softmax(0)
            alive = weakref.ref(x)
            del x
            assert alive() is None
    finally:
        gc.enable()


def test_memory_stays_flat_while_state_is_carried():
    def run(steps):
        nonlocal state, cache
        for _ in range(steps):
            x = torch.randn(2, 6)
            state = (state + x.softmax(0)).view(3, 4).T.reshape(2, 6)
            cache = torch.cat([cache, x], 1)[:, 6:]
        gc.collect()
        return sum(type(each) in (axes.Axis, axes.Event) for each in gc.get_objects())

    state, cache = torch.zeros(2, 6), torch.zeros(2, 6)
    with rv.watch(quiet=True) as watcher:
        early, late = run(100), run(1000)
    assert late <= early + 50
    assert not watcher.faults


def test_a_fault_in_the_watcher_spares_the_program(monkeypatch):
    from ranvier.debug.watcher import tracker

    monkeypatch.setattr(step.Step, "computed", lambda *_: 1 / 0)
    monkeypatch.setattr(tracker.Failures, "raised", lambda *_: [][0])
    with rv.watch() as watcher:
        assert (torch.ones(2) + torch.ones(2)).tolist() == [2, 2]
        with pytest.raises(RuntimeError, match="must match"):
            torch.ones(2) + torch.ones(3)
    assert len(watcher.faults) == 2
    assert "ZeroDivisionError" in watcher.faults[0]


def test_a_failure_that_chooses_a_path_is_no_finding():
    def program():
        x = torch.randn(2, 3).T
        try:
            x.view(6)
        except RuntimeError:
            x.reshape(6)
        assert len(list(torch.utils.data.TensorDataset(x))) == 3

    assert rules(program) == []


def test_a_failure_is_kept_whether_it_is_caught_or_cleaned_up_after():
    with rv.watch() as caught, pytest.raises(RuntimeError):
        torch.ones(2, 3).view(4)
    with pytest.raises(RuntimeError), rv.watch() as escaped:
        try:
            torch.ones(2, 3).view(4)
        finally:
            torch.zeros(1)
    assert [f.rule for f in caught.findings + escaped.findings] == ["error", "error"]


def test_other_exceptions_pass_untouched():
    with pytest.raises(RuntimeError) as raised, rv.watch() as watcher:
        torch.ones(1, requires_grad=True).numpy()
    assert not hasattr(raised.value, "__notes__")
    assert watcher.findings == []


def test_a_shape_error_is_recorded_and_gets_no_note():
    with pytest.raises(rv.ShapeError) as raised, rv.watch() as watcher:
        rv.assert_shape(torch.ones(2), "3")
    assert not hasattr(raised.value, "__notes__")
    assert [(f.rule, f.file) for f in watcher.findings] == [("error", __file__)]


def test_watchers_nest_and_can_be_reused():
    with rv.watch(quiet=True) as outer:
        with pytest.raises(RuntimeError, match="already watching"), outer:
            pass
        with pytest.raises(RuntimeError, match="invalid") as raised, rv.watch(quiet=True) as inner:
            slip().view(2)
    assert len(raised.value.__notes__) == 1
    assert (
        {f.rule for f in inner.findings} == {f.rule for f in outer.findings} == {"keepdim", "error"}
    )
    with outer:
        F.cross_entropy(torch.rand(2, 3).softmax(1), torch.arange(2))
    assert outer.findings[-1].rule == "logits"


def test_other_threads_are_left_alone():
    def program():
        thread = threading.Thread(target=lambda: rv.assert_shape(slip(), "batch 3"))
        thread.start()
        thread.join()

    assert rules(program) == []


def test_annotations_lend_their_names():
    @rv.checked
    def encode(x: Annotated[torch.Tensor, rv.Shape("batch time 3")]):
        return nn.GRU(3, 3)(x)

    assert rules(lambda: encode(torch.randn(4, 4, 3))) == ["batch-first"]


def test_a_model_lends_its_names_and_composes_inside_the_watch():
    def program():
        x = rv.Input("batch 4")
        rv.Model(x, L.Wrap(nn.Tanh())(L.Dense(3)(x)).softmax(0))(torch.randn(5, 4))

    (finding,) = watched(program)
    assert (finding.rule, finding.file) == ("softmax-axis", __file__)
    assert "(batch=5, 3)" in finding.message


def test_a_model_trains_to_the_same_losses():
    def train():
        stem = [L.Conv(4, 3, activation="relu"), L.BatchNorm(), L.MaxPool(2), L.Flatten()]
        model = rv.Sequential("batch 4 10 10", *stem, L.Dense(4), seed=0)
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
        for _ in range(3):
            losses.append(F.cross_entropy(model(images), torch.arange(4)))
            losses[-1].backward()
            optimizer.step()
        return [loss.item() for loss in losses]

    images = torch.randn(4, 4, 10, 10)
    with rv.watch() as watcher:
        losses = train()
    assert (losses, watcher.findings, watcher.faults) == (train(), [], [])


@pytest.mark.parametrize("nan", [False, True])
def test_transforms_and_unusual_tensors_pass_through(nan):
    def program():
        layer, x = nn.Linear(3, 3), torch.randn(3, 3)
        slopes = torch.vmap(torch.func.grad(lambda row: layer(row).softmax(0)[0]))(x)
        assert slopes.shape == (3, 3)
        with torch.autocast("cpu"):
            classify(embedded(2, 3, 4))
        with torch.inference_mode():
            layer(x).relu_().unsqueeze_(0).transpose_(1, 2)
        with torch.device("meta"):
            dense(torch.randn(2, 3)).sum()
        with FakeTensorMode():
            torch.ones(3, 3) / torch.ones(3, 3).sum(1)
        checkpoint(layer, x, use_reentrant=False).sum().backward()
        torch.sparse.mm(x.to_sparse(), x) + x.to_sparse().sum()
        torch.nested.nested_tensor([x, x[:1]]) * 2
        torch.jit.trace(layer, x)(x)
        torch.empty(0, 3).view(0, 1, 3).sum(0)

    assert rules(program, nan=nan) == []


def test_compiled_code_runs_and_the_rest_is_still_watched():
    def program():
        layer, x = nn.Linear(3, 3), torch.randn(3, 3)
        whole = torch.compile(lambda x: layer(x).relu(), backend="eager", fullgraph=True)
        assert torch.equal(whole(x), layer(x).relu())

        @torch.compile(backend="eager")
        def broken_up(x):
            return layer(x * x.sum().item()).relu()

        assert torch.equal(broken_up(x), layer(x * x.sum().item()).relu())
        slip()

    assert rules(program) == ["keepdim"]


@pytest.mark.interop
def test_the_tracker_loads_only_when_it_is_used():
    code = "import ranvier, sys; sys.exit('ranvier.debug.watcher.tracker' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_tensors_can_still_be_swapped():
    def program():
        norm = nn.BatchNorm1d(3)
        norm(torch.randn(4, 3)).sum().backward()
        norm.double().load_state_dict(norm.state_dict())

    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        assert rules(program) == []
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
