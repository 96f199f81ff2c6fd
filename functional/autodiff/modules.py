"""Calls modules under `torch.func`, in forward or reverse mode, without changing their buffers."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from ...shapes.compiler import with_own_code
from ...shapes.errors import ShapeError, format_shape, unknown_name
from ...shapes.torch_internals import GLOBAL_HOOKS, GLOBAL_HOOKS_ALWAYS_CALLED, GLOBAL_PRE_HOOKS
from ..trees.containers import deep_new

_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_BACKENDS: tuple[Any, ...] = (torch.backends.mkldnn, torch.backends.cudnn)


def as_function(module: nn.Module) -> tuple[dict[str, Tensor], Callable[..., Any]]:
    """Split a module into its trainable parameters and a pure function of them.

    Returns:
        `params`, a dict from name to tensor, detached but sharing the module's memory, in which a
        tied weight appears once; and `apply(params, *args, **kwargs)`, which calls the module with
        those values. Whatever `params` leaves out is the module's own. `apply` follows the module's
        current train or eval mode, and never changes its buffers.

    Examples:
        >>> model = nn.Linear(2, 1)
        >>> params, apply = F.as_function(model)
        >>> gradients = F.grad(lambda params, x: apply(params, x).sum())(params, torch.ones(3, 2))
        >>> gradients
        {'weight': tensor([[3., 3.]]), 'bias': tensor([3.])}
        >>> params = F.deep_merge(params, gradients, lambda p, g: p - 0.1 * g)
        >>> model.load_state_dict(params, strict=False)
        <All keys matched successfully>
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"as_function: expected a module, got {type(module).__name__}")
    tensors = [*module.named_parameters(), *module.named_buffers()]
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors}

    def apply(params: Mapping[str, Tensor], /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(params, Mapping):
            raise TypeError(f"apply: expected the parameters first, got {type(params).__name__}")
        for name, value in params.items():
            if name not in shapes:
                raise unknown_name("parameter", name, shapes)
            if value.shape != shapes[name]:
                wanted, got = format_shape(shapes[name]), format_shape(value.shape)
                raise ShapeError(f"expected {name} of shape {wanted}, got {got}", who="apply")
        scratch = {name: params.get(name, own).clone() for name, own in module.named_buffers()}
        return torch.func.functional_call(module, {**params, **scratch}, args, kwargs)

    params = {name: p.detach() for name, p in module.named_parameters() if p.requires_grad}
    return params, with_own_code(apply, "apply")


def call_isolated(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], *, fused: bool
) -> Any:
    """Call `fn`, giving each module that it calls scratch copies of its buffers.

    Args:
        fn: A function or a module.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        fused: Whether attention and recurrent layers may use their fused kernels, which have only
            a first derivative in reverse mode.
    """
    with _scratch_buffers():
        if fused:
            return fn(*args, **kwargs)
        with sdpa_kernel(SDPBackend.MATH):
            if torch.compiler.is_compiling():  # torch.compile decomposes recurrent kernels.
                return fn(*args, **kwargs)
            with _UnfusedRecurrence():
                return fn(*args, **kwargs)


class _UnfusedRecurrence(TorchFunctionMode):
    """Turns oneDNN and cuDNN off for recurrent layers alone, so that convolutions stay fast."""

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func not in _RECURRENT:
            return func(*args, **kwargs or {})
        # A packed sequence has its batch sizes before the state.
        at = 2 if isinstance(args[1], Tensor) and not args[1].is_floating_point() else 1
        # The unfused cells add to the state in place, so under `vmap` it must be batched too.
        zero = args[0].new_zeros(()) + args[at + 1][0].new_zeros(())
        args = (*args[:at], deep_new(args[at], lambda state: state + zero), *args[at + 1 :])
        with contextlib.ExitStack() as restore:
            for backend in _BACKENDS:
                restore.callback(setattr, backend, "enabled", backend.enabled)
                backend.enabled = False
            return func(*args, **kwargs or {})


class _HookState(threading.local):
    """The key of this thread's hooks, and whether they are in place."""

    def __init__(self) -> None:
        self.key = -threading.get_ident()  # torch numbers its own hooks from 0.
        self.active = False


_hooks = _HookState()


@contextlib.contextmanager
def _scratch_buffers() -> Iterator[None]:
    """Give each module called in this block copies of its buffers. Global hooks find them all."""
    if _hooks.active:  # An outer transform has installed the hooks already.
        yield
        return
    key = _hooks.key
    # Each call in progress, with the real buffers that it set aside for each module.
    calls: list[tuple[nn.Module, dict[nn.Module, dict[str, Any]]]] = []

    def enter(module: nn.Module, args: object) -> None:
        if _hooks.key != key:  # Another thread.
            return
        # The whole tree, since a parent may use its children's buffers without calling them.
        covered = any(module in saved for _, saved in calls)
        saved = {} if covered else {part: dict(part._buffers) for part in module.modules()}
        calls.append((module, saved))
        for part, real in saved.items():
            part._buffers.update({name: b.clone() for name, b in real.items() if b is not None})

    def leave(module: nn.Module, *_: object) -> None:
        if _hooks.key == key and calls and calls[-1][0] is module:
            for part, real in calls.pop()[1].items():
                part._buffers.update(real)

    # This is what torch's `register_*_hook` functions do, but torch.compile cannot trace those.
    entries: list[tuple[dict[int, Any], Any]] = [
        (GLOBAL_PRE_HOOKS, enter),
        (GLOBAL_HOOKS, leave),
        (GLOBAL_HOOKS_ALWAYS_CALLED, True),
    ]
    try:
        _hooks.active = True
        for table, entry in entries:
            table[key] = entry
        yield
    finally:
        _hooks.active = False
        for table, _ in entries:
            table.pop(key, None)
        while calls:  # An interrupt skips even the hooks that are always called.
            leave(calls[-1][0])
