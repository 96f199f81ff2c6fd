"""`fit`: checks its arguments, assembles the parts of a run, and starts the loop."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import nn

from .accumulation import Accumulator
from .checkpoint.callback import Checkpoint, Saver, find_checkpoint
from .data.formats import DEFAULT_BATCH_SIZE, as_source
from .data.sources import Reader
from .deferred import DeferredRun, DeferredStepper
from .distributed import placement
from .distributed.cluster import Cluster
from .dry_run import dry_run, restoring_state, suggesting_drop_last
from .history import History, require_loggable
from .inference import measure_all
from .loop import Loop
from .modes import training_mode
from .objective import scalars
from .objective.meters import Meters
from .objective.terms import Loss, Metrics, Objective, named_metrics
from .optimizer_setup import PendingOptimizer
from .options import explains_misuse, require_choice, require_count, require_module
from .precision import Precision, PrecisionName
from .progress import display
from .randomness import RandomStream, derive
from .run import Callback, Run
from .snapshots import BufferBackup
from .step import Stepper

if TYPE_CHECKING:
    from ..optimizers import GradientTransformation


@explains_misuse
def fit(
    model: nn.Module,
    data: Any,
    *,
    loss: Loss,
    optimizer: GradientTransformation | torch.optim.Optimizer,
    epochs: int = 1,
    batch_size: int = DEFAULT_BATCH_SIZE,
    validation: Any = None,
    metrics: Metrics = (),
    loss_weights: Mapping[str, float] | None = None,
    callbacks: Iterable[Callback] | None = (),
    resume: bool = False,
    shuffle: bool = True,
    drop_last: bool = False,
    seed: int | None = None,
    accumulate: int = 1,
    precision: PrecisionName = None,
    compile: bool | Mapping[str, Any] = False,
    device: placement.Device = None,
    strategy: Literal["ddp", "fsdp"] = "ddp",
    check_finite: bool = True,
    progress: bool = True,
) -> History:
    """Train `model` in place, and return the losses and metrics of each epoch.

    Args:
        model: Any module. One on the meta device is given weights first.
        data: `(inputs, targets)` as tensors, arrays or containers of them, or a Dataset or a
            DataLoader of such pairs. Tuple inputs are passed by position and dict inputs by
            keyword. `targets` may be `None`.
        loss: The name of a loss in `functional`, or `loss(outputs, targets)`, which returns a
            scalar or a dict of scalars to be summed. For dict outputs, also a dict of losses.
        optimizer: A transformation from `optimizers`, or a torch optimizer.
        batch_size: Samples per batch, over all the processes. A DataLoader has its own.
        validation: Data to evaluate after each epoch. Its values are named `val_loss` and so on.
        metrics: Names from `functional`, functions like `loss`, or torchmetrics objects, as a list
            or as a dict by name.
        loss_weights: Factors for some of the terms that `loss` returns. The logs omit them.
        resume: Continue from the newest checkpoint of the `Checkpoint` callback, if there is one.
        shuffle: Whether tensors and Datasets get a new order each epoch. A DataLoader has its own.
        drop_last: Whether they leave out a last batch that is not full. Validation never does.
        seed: Fixes the order of the data, dropout and every other draw from the global generators
            of torch, NumPy and Python, which are left as they were. By default torch's draws it.
        accumulate: How many batches make one step.
        precision: "bfloat16" or "float16" runs under autocast, the latter with loss scaling. By
            default it is that of an autocast around the call.
        compile: Train through `torch.compile`. A dict holds its options.
        device: Where to move the model. By default it stays where it is.
        strategy: Under `torchrun`, whether each process holds the whole model or a shard of it.
        check_finite: Stop at a loss or gradient that is not finite, before the update.
        progress: Print each epoch's values, with a bar on a terminal.

    Raises:
        FloatingPointError: If a loss or a gradient is not finite. The message gives the step.

    Examples:
        >>> x = torch.randn(64, 3)
        >>> history = rv.fit(
        ...     nn.Linear(3, 1), (x, x.sum(1, keepdim=True)), loss="mean_squared_error",
        ...     optimizer=optimizers.sgd(0.1), epochs=20, progress=False,
        ... )
        >>> history["loss"][-1] < 0.001
        True
    """
    require_module(model)
    require_count("epochs", epochs, least=0)
    require_count("accumulate", accumulate)
    require_choice("strategy", strategy, ("ddp", "fsdp"))
    if not isinstance(compile, (bool, Mapping)):
        raise TypeError(
            f"compile is True, False or a dict of torch.compile's options, got {compile!r}"
        )
    if isinstance(data, Iterator) or isinstance(validation, Iterator):
        raise TypeError(
            "fit reads its data more than once, which an iterator does not allow\n"
            "  hint: put the generator in the __iter__ method of a class, and pass an instance"
        )
    if isinstance(validation, (int, float)):
        raise TypeError(
            f"validation is data to evaluate, got {validation!r}\n  hint: hold some out, and pass "
            "validation=(x[-n:], y[-n:]), or a part from torch.utils.data.random_split"
        )
    given, model = model, placement.unwrap(model)
    objective, functions = Objective(loss, loss_weights), named_metrics(metrics)
    pending = PendingOptimizer(optimizer, model)
    callbacks, checkpoint = _split_callbacks(callbacks or ())
    cluster = Cluster.join(placement.choose_device(model, device))
    custom = cluster.any(not all(_is_ours(type(callback)) for callback in callbacks))
    autocast = Precision(precision, cluster.device)

    saved = find_checkpoint(checkpoint, resume=resume)
    seed = saved.seed if saved is not None else _agree_on_seed(seed, cluster)
    reader = Reader(cluster.device, placement.array_dtype(model), seed, cluster.rank, cluster.size)
    source = as_source(data, reader, batch_size, shuffle=shuffle, drop_last=drop_last)
    held_out = None
    if validation is not None:
        held_out = as_source(validation, reader, batch_size, lenient=True)

    with contextlib.ExitStack() as stack:
        randomness = stack.enter_context(RandomStream(derive(seed, cluster.rank), cluster.device))
        stack.enter_context(autocast.suspended())
        example = (lambda: next(source.batches())) if strategy == "fsdp" else None
        placement.place(model, cluster, seed=seed, example=example)
        lock = stack.enter_context(training_mode(model))

        meters, validate = Meters(objective, functions, cluster), None
        with lock, restoring_state(model, objective, resuming=saved is not None) as changed:
            names = dry_run(given, source, objective, meters, autocast, training=True)
            if epochs and (last := source.tiny_last_batch()) is not None:
                # A user's callback may stop before that batch, or freeze batch norm.
                with suggesting_drop_last(certain=not custom):
                    dry_run(given, source, objective, meters, autocast, training=True, last=last)
            if held_out is not None:
                val_meters = Meters(objective, functions, cluster)
                logged = dry_run(model, held_out, objective, val_meters, autocast, training=False)
                names += [f"val_{name}" for name in logged]
                validate = functools.partial(measure_all, model, held_out, val_meters, autocast)
        require_loggable(names)

        forward: Any = placement.replicate(given, cluster)
        if compile is not False:
            forward = torch.compile(forward, **({} if compile is True else compile))
        # After a user's callback, several processes wait anyway, to agree whether it stopped them.
        defers = scalars.reads_later(cluster.device) and not (custom and cluster.size > 1)
        run = (DeferredRun if defers else Run)(
            model=model,
            optimizer=pending.bind(),
            epochs=epochs,
            names=tuple(names),
            rank=cluster.rank,
            batches=source.length,
        )
        accumulator = Accumulator(forward, objective, autocast, cluster, randomness)
        parts = accumulator, meters, BufferBackup(changed if check_finite else ())
        if isinstance(run, DeferredRun):
            watched = not all(_is_ours(callback.on_step_end) for callback in callbacks)
            stepper: Stepper = DeferredStepper(
                run, *parts, check_finite=check_finite, watched=watched
            )
        else:
            stepper = Stepper(run, *parts, check_finite=check_finite)
        loop = Loop(
            run, source, stepper, accumulate, validate, callbacks, cluster, lock, may_stop=custom
        )
        if checkpoint is not None:
            loop.observers.append(Saver(checkpoint, loop, saved))
        if progress and cluster.rank == 0:
            loop.observers.append(display())
        with torch.enable_grad():
            loop.train()
    model.zero_grad()
    return run.history


def _split_callbacks(given: Iterable[Callback]) -> tuple[list[Callback], Checkpoint | None]:
    callbacks: list[Callback] = [given] if isinstance(given, Callback) else list(given)
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise TypeError(f"expected an instance of training.Callback, got {callback!r}")
    checkpoints = [callback for callback in callbacks if isinstance(callback, Checkpoint)]
    if len(checkpoints) > 1:
        raise ValueError(f"a run has one Checkpoint to resume from, but got {len(checkpoints)}")
    return callbacks, checkpoints[0] if checkpoints else None


def _is_ours(code: object) -> bool:
    return str(getattr(code, "__module__", "")).startswith(f"{__package__}.")


def _agree_on_seed(seed: int | None, cluster: Cluster) -> int:
    if seed is None:
        seed = int(torch.randint(2**62, (), device="cpu"))
    require_count("seed", seed, least=0)
    return cluster.first(derive(int(seed)))
