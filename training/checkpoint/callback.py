"""What a checkpoint holds, when it is taken, and how a run continues from it."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ...models.io.filesystem import local_path
from ...shapes.eager import is_sharded
from ..distributed.cluster import Cluster
from ..history import History
from ..loop import Loop
from ..options import require_count
from ..run import Callback, Run
from . import storage
from .mismatches import identity_of, mismatches
from .state_json import encode, with_versions


class Checkpoint(Callback):
    """Saves all that `fit(..., resume=True)` needs to reach the same weights, bit for bit.

    Args:
        directory: Holds the checkpoints of one run, which locks it while it trains. Under
            `torchrun`, every process must see it.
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
        self.directory, self.every, self.keep = local_path(directory, "Checkpoint"), every, keep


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
    """Saves and restores for a `Checkpoint`. It sees the loop, and runs after other callbacks."""

    def __init__(self, options: Checkpoint, loop: Loop, saved: storage.Saved | None) -> None:
        self._options, self._loop = options, loop
        self._randomness = loop.stepper.accumulator.randomness
        self._callback_states: dict[str, Any] = {}
        self._random_state: dict[str, Any] | None = None
        newest = None if saved is None else saved.path
        self._writer = storage.Writer(options.directory, loop.cluster, options.keep, newest)
        try:
            if saved is not None:
                self._restore(saved)
        except BaseException:
            self.close()
            raise

    def on_fit_start(self, run: Run) -> None:
        for name, callback in self._named_callbacks():
            if name in self._callback_states:
                callback.load_state_dict(self._callback_states.pop(name))
        if self._random_state is not None:
            self._randomness.load_state_dict(self._random_state)
        encode(self._shared_state(), {})  # Fail now if some state cannot be saved.

    def on_step_end(self, run: Run) -> None:
        every = self._options.every
        if run.stopping or (every is not None and run.step % every == 0):
            self._save()

    def on_epoch_end(self, run: Run) -> None:
        if self._options.every is None or run.stopping or run.epoch == run.epochs:
            self._save()

    def close(self) -> None:
        self._writer.close()

    def _save(self) -> None:
        loop = self._loop
        loop.stepper.read()
        own = {"random": self._randomness.state_dict(), "meters": loop.stepper.meters.state_dict()}
        self._writer.write(self._shared_state(), own)

    def _shared_state(self) -> dict[str, Any]:
        loop, run = self._loop, self._loop.run
        states = {name: callback.state_dict() for name, callback in self._named_callbacks()}
        return {
            "seed": loop.source.reader.seed,
            "epoch": run.epoch,
            "step": run.step,
            "batch": run.batch,
            **identity_of(loop),
            "history": run.history.epochs,
            "model": run.model.state_dict(),
            "optimizer": run.optimizer.state_dict(),
            "scaler": loop.stepper.scaler.state_dict(),
            "callbacks": {name: state for name, state in states.items() if state},
        }

    def _restore(self, saved: storage.Saved) -> None:
        loop, run = self._loop, self._loop.run
        current = run.model.state_dict()
        with storage.on_all_ranks(loop.cluster):
            saved.verify(loop.cluster)
            state = saved.shared(current)
            own = _own_state(saved, loop.cluster)
        with storage.on_all_ranks(loop.cluster):
            with saved.reading():
                faults = list(mismatches(state, loop))
                optimizer, scaler = state["optimizer"], state["scaler"]
                counters = int(state["epoch"]), int(state["step"]), int(state["batch"])
                history, callbacks = History(state["history"]), state["callbacks"]
            if any(map(is_sharded, current.values())) and not saved.sharded:
                faults.append("it was not saved with strategy='fsdp'")
            if faults:
                shown = [*faults[:10], f"and {len(faults) - 10} more"] if faults[11:] else faults
                raise ValueError(
                    "\n  ".join([f"the checkpoint {saved.path} is of another run:", *shown])
                )

        run.optimizer.load_state_dict(optimizer)
        # Format version 1 did not store the state dict's `_metadata`, so use the model's.
        versions = getattr(state["model"], "_metadata", getattr(current, "_metadata", {}))
        run.model.load_state_dict(with_versions(state["model"], versions))
        if scaler:
            loop.stepper.scaler.load_state_dict(scaler)
        run.epoch, run.step, run.batch = counters
        run.history, self._callback_states = history, callbacks
        self._random_state = own["random"]
        loop.stepper.meters.load_state_dict(own["meters"])

    def _named_callbacks(self) -> Iterator[tuple[str, Callback]]:
        seen: Counter[str] = Counter()
        for callback in self._loop.callbacks:
            kind = type(callback).__name__
            yield f"{kind}_{seen[kind]}", callback
            seen[kind] += 1


def _own_state(saved: storage.Saved, cluster: Cluster) -> dict[str, Any]:
    """This process's state. If the world size changed, the running sums are redistributed."""
    if saved.processes == cluster.size:
        return saved.own(cluster.rank)
    with saved.reading():
        mine = [saved.own(r)["meters"] for r in range(cluster.rank, saved.processes, cluster.size)]
        first = saved.own(0)["meters"]
        meters = {"torchmetrics": mine[0]["torchmetrics"] if mine else {}}
        for part in ("losses", "metrics"):
            meters[part] = {
                table: {name: sum(state[part][table][name] for state in mine) for name in names}
                for table, names in first[part].items()
            }
    return {"random": None, "meters": meters}  # Each random state belonged to one old rank.
