import inspect
import multiprocessing.process
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

import ranvier as rv

pytestmark = pytest.mark.filterwarnings("ignore")


def shares(x):
    return x / x.sum(1)


def counting_compiler():
    """A compiled `shares`, and the list of the graphs that were compiled for it."""
    torch.compiler.reset()
    graphs = []
    return torch.compile(shares, backend=lambda g, _: graphs.append(g) or g.forward), graphs


def test_code_that_was_already_compiled_is_watched_and_then_compiled_again():
    compiled, graphs = counting_compiler()
    compiled(torch.rand(3, 3))
    with rv.watch(quiet=True) as watcher:
        compiled(torch.rand(3, 3))
        compiled(torch.rand(4, 4))
    assert ([f.rule for f in watcher.findings], len(graphs)) == (["keepdim"], 1)
    compiled(torch.rand(5, 5))
    assert len(graphs) == 2


def test_a_compiled_module_keeps_its_state_dicts_keys():
    with rv.watch():
        keys = list(torch.compile(nn.Linear(2, 2), backend="eager").state_dict())
    assert keys == ["_orig_mod.weight", "_orig_mod.bias"]


def test_a_block_inside_compiled_code_says_that_it_is():
    def program(x):
        with inner:
            return shares(x)

    inner = rv.watch(quiet=True)
    torch.compile(program, backend="eager")(torch.rand(3, 3))
    assert list(inner.unwatched) == ["the compiled code that this block is in"]
    with rv.watch(quiet=True) as watcher:
        torch.compile(program, backend="eager")(torch.rand(3, 3))
    assert [finding.rule for finding in watcher.findings] == ["keepdim"]


def test_overlapping_watchers_on_two_threads_leave_nothing_behind():
    def state():
        owners = multiprocessing.process.BaseProcess, subprocess.Popen, torch.ScriptMethod
        return [dict(vars(owner)) for owner in owners], threading.getprofile()

    before, late = state(), rv.watch(quiet=True)
    compiled, graphs = counting_compiler()
    with ThreadPoolExecutor(1) as pool:
        with rv.watch(quiet=True):
            pool.submit(late.__enter__).result()
        pool.submit(lambda: compiled(torch.rand(3, 3))).result()
        pool.submit(late.__exit__, None, None, None).result()
    assert ([f.rule for f in late.findings], late.unwatched) == (["keepdim"], {})
    compiled(torch.rand(3, 3))
    assert (state(), len(graphs)) == (before, 1)


class Image(torch.Tensor):
    pass


def in_a_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(function, *args).result()


UNSEEN = [
    ("worker processes", lambda x: list(DataLoader(x, num_workers=1))),
    ("Python subprocesses", lambda x: subprocess.run([sys.executable, "-S", "-c", ""])),
    ("other threads", lambda x: in_a_thread(lambda: x.sum())),
    ("other threads", lambda x: in_a_thread(lambda: torch.ones(2))),
    ("TorchScript", lambda x: torch.jit.script(shares)(x)),
    ("TorchScript", lambda x: torch.jit.trace(nn.Tanh(), x, check_trace=False)(x)),
    ("tensors of the class Image", lambda x: x.as_subclass(Image) + 1),
    ("nested tensors", lambda x: torch.nested.nested_tensor([x, x[:1]]) * 2),
]


@pytest.mark.parametrize(("kind", "program"), UNSEEN)
def test_code_out_of_sight_is_named_once_with_its_line(kind, program, capsys):
    watcher = rv.watch()
    for _ in range(2):
        with watcher:
            program(torch.rand(3, 3))
    line = inspect.getsourcelines(program)[1]
    assert watcher.unwatched == {kind: (__file__, line)}
    said = f"ranvier: not watched: {kind}, first at test_unwatched.py:{line}\n"
    assert capsys.readouterr().err == said


def test_ordinary_code_leaves_nothing_unwatched():
    with rv.watch() as watcher:
        in_a_thread(sorted, [2, 1])
        subprocess.run(["git", "--version"], capture_output=True)
        nn.LazyLinear(2)(torch.ones(3, 4))
        rv.Sequential("batch 4", rv.layers.Wrap(nn.Softmin(-1)))(torch.ones(3, 4))
    assert watcher.unwatched == {}


def test_calls_are_counted():
    with rv.watch() as watcher:
        assert watcher.calls == 0
        torch.ones(2).exp()
    assert watcher.calls == 2


def test_a_mode_that_is_entered_in_the_block_outlasts_it():
    class Constant(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return 7

    with rv.watch():
        mode = Constant().__enter__()
    answer = torch.ones(2)
    mode.__exit__(None, None, None)
    assert answer == 7
    assert not torch.overrides.has_torch_function((torch.ones(2),))
