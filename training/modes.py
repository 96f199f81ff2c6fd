"""Switches a model between training and evaluation mode and back, also from several threads.

Several threads may evaluate a model at once, and the last to finish restores its mode. Evaluation
never overlaps with a training step in another thread.
"""

from __future__ import annotations

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator, Mapping

from torch import fx, nn

from .distributed.placement import reshard

_changed = threading.Condition()
_locks: list[ModeLock] = []  # Held or waited for, in order of arrival.
_evaluations: Counter[nn.Module] = Counter()
_to_restore: dict[nn.Module, bool] = {}


class ModeLock:
    """While it is held, no other thread uses any submodule of `model` in the other mode."""

    def __init__(self, model: nn.Module, *, training: bool) -> None:
        self._modules, self._training = set(model.modules()), training
        self._thread = threading.get_ident()

    def __enter__(self) -> None:
        with _changed:
            _locks.append(self)
            try:
                _changed.wait_for(self._may_start)
            except BaseException:
                self.__exit__()
                raise

    def __exit__(self, *error: object) -> None:
        with _changed:
            _locks.remove(self)
            if _locks:
                _changed.notify_all()

    def _may_start(self) -> bool:
        if _locks[0] is self:
            return True
        earlier = [lock for lock in _locks[: _locks.index(self)] if lock._modules & self._modules]
        nested = any(lock._thread == self._thread for lock in earlier)
        return nested or all(lock._training == self._training for lock in earlier)


@contextlib.contextmanager
def training_mode(model: nn.Module) -> Iterator[ModeLock]:
    """Put `model` in training mode, and restore each submodule's mode on exit.

    Hold the lock that this yields during each step. Between steps, another thread may evaluate.
    """
    lock = ModeLock(model, training=True)
    with lock:
        before = {module: module.training for module in model.modules()}
        _train(model, True)
    try:
        yield lock
    finally:
        with lock:
            _restore(model, before)


@contextlib.contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Put `model` in evaluation mode, and restore each submodule's mode on exit."""
    modules = list(model.modules())
    with ModeLock(model, training=False):
        try:
            with _changed:
                switched = all(module in _evaluations for module in modules)
                _evaluations.update(modules)
                for module in modules:
                    _to_restore.setdefault(module, module.training)
                if not switched:
                    _train(model, False)
            yield
        finally:
            with _changed:
                for module in modules:
                    _evaluations[module] -= 1
                    if not _evaluations[module]:
                        del _evaluations[module]
                _restore_idle()


def _restore_idle() -> None:
    """Restore the mode of each module that has no submodule still being evaluated."""
    for root in list(_to_restore):
        if root in _to_restore and _evaluations.keys().isdisjoint(root.modules()):
            _restore(root, {part: _to_restore.pop(part, part.training) for part in root.modules()})


def _restore(model: nn.Module, modes: Mapping[nn.Module, bool]) -> None:
    reshard(model)
    # A module may override `train`, say to merge weights, so setting its flag is not enough.
    _train(model, modes[model])
    for _, module in model.named_modules(remove_duplicate=False):
        if module.training != modes.get(module, module.training):
            _train(module, modes[module])
            module.training = modes[module]


def _train(module: nn.Module, training: bool) -> None:
    try:
        module.train(training)
    except NotImplementedError:
        # A module from `torch.export` refuses, since its mode is part of its graph.
        if not training and isinstance(module, fx.GraphModule):
            _require_evaluation_graph(module)
        module.training = training
        for child in module.children():
            _train(child, training)


def _require_evaluation_graph(module: fx.GraphModule) -> None:
    for node in module.graph.nodes:
        bound = node.normalized_arguments(module, normalize_to_only_use_kwargs=True)
        given = bound.kwargs if bound and node.op == "call_function" else {}
        training = any(given.get(name) for name in ("train", "training", "use_input_stats"))
        matters = any(given.get(name) for name in ("p", "dropout", "running_mean"))
        if (training and matters) or given.get("dropout_p"):
            raise ValueError(
                f"the module was exported in training mode, so its {node.name} cannot evaluate\n"
                "  hint: call model.eval() before torch.export.export"
            )
