"""What a checkpoint holds, when it is taken, and how a run continues from it."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..shapes.errors import format_shape
from . import storage
from .encoding import encode
from .history import History
from .loop import Loop
from .options import require_count
from .placement import sharded_parameter
from .randomness import RandomStream
from .run import Callback, Run


class Checkpoint(Callback):
    """Saves all that `fit(..., resume=True)` needs to reach the same weights, bit for bit.

    Args:
        directory: Holds the checkpoints of one run. Under `torchrun`, every process must see it.
        every: Save after every so many steps, and not after every epoch. The end of the run is
            saved in either case.
        keep: How many of the newest checkpoints stay. `None` keeps all of them.
    """

    def __init__(
        self, directory: str | os.PathLike[str], *, every: int | None = None, keep: int | None = 2
    ) -> None:
        for name, count in (("every", every), ("keep", keep)):
            if count is not None:
                require_count(name, count)
        self.directory, self.every, self.keep = Path(directory), every, keep


def find_checkpoint(checkpoint: Checkpoint | None, *, resume: bool) -> storage.Saved | None:
    """The checkpoint to continue from, if there is one."""
    if not isinstance(resume, bool) or (resume and checkpoint is None):
        raise ValueError(
            "resume is True or False, and continues from the folder of a Checkpoint callback\n"
            "  hint: pass resume=True, callbacks=[training.Checkpoint(directory)]"
        )
    found = [] if checkpoint is None else storage.finished(checkpoint.directory)
    if found and not resume:
        raise FileExistsError(
            f"{found[-1].parent} already holds the checkpoints of a run\n"
            "  hint: pass resume=True to continue it, or choose another folder"
        )
    return storage.Saved(found[-1]) if found else None


class Saver(Callback):
    """Does a `Checkpoint`'s work, which needs the whole loop and follows the other callbacks."""

    def __init__(
        self,
        options: Checkpoint,
        loop: Loop,
        randomness: RandomStream,
        seed: int,
        saved: storage.Saved | None,
    ) -> None:
        self._options, self._loop, self._randomness, self._seed = options, loop, randomness, seed
        self._callback_states: dict[str, Any] = {}
        self._random_state: dict[str, Any] | None = None
        options.directory.mkdir(parents=True, exist_ok=True)
        if saved is not None:
            self._restore(saved)

    def on_fit_start(self, run: Run) -> None:
        for name, callback in self._named_callbacks():
            if name in self._callback_states:
                callback.load_state_dict(self._callback_states.pop(name))
        if self._random_state is not None:
            self._randomness.load_state_dict(self._random_state)
        encode(self._shared_state(), {})  # State that cannot be saved should not cost an epoch.

    def on_step_end(self, run: Run) -> None:
        every = self._options.every
        if run.stopping or (every is not None and run.step % every == 0):
            self._save()

    def on_epoch_end(self, run: Run) -> None:
        if self._options.every is None or run.stopping or run.epoch == run.epochs:
            self._save()

    def _save(self) -> None:
        loop, options = self._loop, self._options
        own = {"random": self._randomness.state_dict(), "meters": loop.stepper.meters.state_dict()}
        storage.write(options.directory, self._shared_state(), own, loop.cluster, options.keep)

    def _shared_state(self) -> dict[str, Any]:
        loop, run = self._loop, self._loop.run
        states = {name: callback.state_dict() for name, callback in self._named_callbacks()}
        return {
            "seed": self._seed,
            "epoch": run.epoch,
            "step": run.step,
            "batch": run.batch,
            "data": loop.source.layout,
            "history": run.history.epochs,
            "model": run.model.state_dict(),
            "optimizer_kind": _kind(run.optimizer),
            "optimizer": run.optimizer.state_dict(),
            "scaler": loop.stepper.scaler.state_dict(),
            "callbacks": {name: state for name, state in states.items() if state},
        }

    def _restore(self, saved: storage.Saved) -> None:
        loop, run = self._loop, self._loop.run
        like = sharded_parameter(run.model)
        state = saved.shared(like)
        # With another number of processes, no stream of random numbers can be continued.
        own = saved.own(run.rank) if saved.processes == loop.cluster.size else None
        with saved.reading():
            faults = list(self._mismatches(state))
            optimizer = state["optimizer"]
            counters = int(state["epoch"]), int(state["step"]), int(state["batch"])
            history, scaler, callbacks = (
                History(state["history"]),
                state["scaler"],
                state["callbacks"],
            )
        if like is not None and not saved.sharded:
            faults.append("it was not saved with strategy='fsdp'")
        if faults:
            shown = [*faults[:10], f"and {len(faults) - 10} more"] if faults[11:] else faults
            raise ValueError(
                "\n  ".join([f"the checkpoint {saved.path} is of another run:", *shown])
            )

        run.optimizer.load_state_dict(optimizer)
        run.model.load_state_dict(state["model"])
        if scaler:
            loop.stepper.scaler.load_state_dict(scaler)
        run.epoch, run.step, run.batch = counters
        run.history, self._callback_states = history, callbacks
        if own is not None:
            self._random_state = own["random"]
            loop.stepper.meters.load_state_dict(own["meters"])

    def _mismatches(self, state: Mapping[str, Any]) -> Iterator[str]:
        run, layout = self._loop.run, self._loop.source.layout
        saved, current = state["model"], run.model.state_dict()
        for name in {**current, **saved}:
            if name not in saved or name not in current:
                yield f"{name} is only in the {'checkpoint' if name in saved else 'model'}"
            elif (old := _shape(saved[name])) != (new := _shape(current[name])):
                yield f"{name} is {old} in the checkpoint and {new} in the model"
        if (old := state["optimizer_kind"]) != (new := _kind(run.optimizer)):
            yield f"the optimizer was {old!r} and is now {new!r}"
        if state["batch"] and state["data"] != layout:
            yield f"it stopped within an epoch of {state['data']}, and the data is now {layout}"

    def _named_callbacks(self) -> Iterator[tuple[str, Callback]]:
        seen: Counter[str] = Counter()
        for callback in self._loop.callbacks:
            kind = type(callback).__name__
            yield f"{kind}_{seen[kind]}", callback
            seen[kind] += 1


def _kind(optimizer: Any) -> str:
    return "transformation" if hasattr(optimizer, "transformation") else type(optimizer).__name__


def _shape(value: Any) -> str:
    return format_shape(getattr(value, "shape", ()))
