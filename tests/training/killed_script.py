"""Trains with checkpoints in a child process, which dies of SIGKILL at each point that it is given.

python -m tests.training.killed_script FOLDER step:7 write:3 prune:1 finish
"""

import os
import shutil
import signal
import stat
import sys
from pathlib import Path

import torch
import torch._dynamo  # Optimizers import it, and it is slow: do that once, before forking.

from .checkpoint.test_checkpoints import Noisy, attempt
from .common import Hook


def die_at_call(module, name, number, before=lambda *args: None):
    original, calls = getattr(module, name), []

    def replacement(*args, **kwargs):
        calls.append(None)
        if len(calls) == number:
            before(*args)
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*args, **kwargs)

    setattr(module, name, replacement)


def die_while_removing_a_checkpoint(number):
    rmtree, old = shutil.rmtree, Hook(remove=shutil.rmtree)
    die_at_call(old, "remove", number, lambda path: (path / "run.json").unlink())
    shutil.rmtree = lambda path, **options: (
        old.remove if (path / "run.json").exists() else rmtree
    )(path, **options)


def cut_short(descriptor):
    if stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.ftruncate(descriptor, 50)


def run(folder, kind, number=0):
    hook = Hook()
    if kind == "step":
        die_at_call(hook, "on_step_end", int(number))
    elif kind == "write":  # The file that was being written is left cut short.
        die_at_call(os, "fsync", int(number), cut_short)
    elif kind == "rename":
        die_at_call(os, "rename", int(number))
    elif kind == "prune":
        die_while_removing_a_checkpoint(int(number))
    model, history = attempt(folder, hook, data=Noisy(), epochs=4, seed=5)
    torch.save((model.state_dict(), dict(history)), folder / "result.pt")


if __name__ == "__main__":
    for point in sys.argv[2:]:
        if (child := os.fork()) == 0:
            run(Path(sys.argv[1]), *point.split(":"))
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print(status, *sorted(os.listdir(sys.argv[1])), flush=True)
