"""Torch's private interfaces, each with the reason that no public one will do.

Only `graph/fake/` and the three files that `tests/test_layout.py` names use any others.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn
from torch._compile import _disable_dynamo
from torch.nn.modules import module as torch_module
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _pytree

Function = TypeVar("Function", bound=Callable[..., Any])

# No public function says whether a transform, a mode or a global hook is active.
are_transforms_active = torch._C._are_functorch_transforms_active
is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor
count_dispatch_modes = torch._C._len_torch_dispatch_stack
has_function_mode = torch._C._is_torch_function_mode_enabled
has_global_hooks: Callable[[], Any] = torch_module._has_any_global_hook

# `torch.autocast(enabled=False)` covers one device, and nothing public turns off function modes.
no_autocast, no_torch_function = torch._C._DisableAutocast, torch._C.DisableTorchFunction

# A custom Function's `needs_input_grad` is true even for what `autograd.grad` did not ask for.
will_engine_execute = torch._C._will_engine_execute_node

# Other libraries register their containers here.
pytree = _pytree

# The only assertion on values that compiles, and does not wait for the device.
assert_async = torch._assert_async

# The class by which `update_bn` and `convert_sync_batchnorm` know a batch norm.
BatchNormBase = nn.modules.batchnorm._BatchNorm

# One kernel launch for a list of tensors. Their public forms are inside torch's optimizers.
foreach_copy_, foreach_norm = torch._foreach_copy_, torch._foreach_norm
foreach_mul, foreach_mul_ = torch._foreach_mul, torch._foreach_mul_
foreach_div, foreach_div_ = torch._foreach_div, torch._foreach_div_
foreach_check_finite_ = torch._amp_foreach_non_finite_check_and_unscale_

# `torch.compiler.disable`, which would import the compiler at once.
disable_compiler = _disable_dynamo

# The compiler cannot trace the functions that register global hooks.
GLOBAL_PRE_HOOKS = torch_module._global_forward_pre_hooks
GLOBAL_HOOKS = torch_module._global_forward_hooks
GLOBAL_HOOKS_ALWAYS_CALLED = torch_module._global_forward_hooks_always_called

# Nothing public says whether a hook is registered for every optimizer.
GLOBAL_STEP_HOOKS = _global_optimizer_pre_hooks, _global_optimizer_post_hooks

# The `__module__` of torch's operators, and the modules that dispatch them to a function mode.
OPERATOR_MODULES = {"torch", "torch._C", "torch._tensor", "torch.functional", "torch.nn.functional"}
OPERATOR_MODULES |= {f"torch._C._{name}" for name in ("nn", "special", "linalg", "sparse", "fft")}
DISPATCHING_MODULES = ("torch.overrides", "torch._tensor")


def is_compiler_loaded() -> bool:
    """True if dynamo has been imported. Importing it to ask would take two seconds."""
    return "torch._dynamo" in sys.modules


def remove_function_mode(mode: torch.overrides.TorchFunctionMode) -> None:
    """Leave `mode`, and keep the modes entered since. A mode's own exit pops whichever is last."""
    for later in reversed(list(iter(torch.overrides._pop_mode, mode))):
        torch.overrides._push_mode(later)


def assume(condition: Any) -> bool:
    """While compiling: False if `condition` is known to be. Otherwise the graph will check it.

    Nothing public can test a size that depends on values.
    """
    from torch.fx.experimental.symbolic_shapes import guard_or_true

    if not guard_or_true(condition):
        return False
    torch._check(condition)
    return True


@contextmanager
def without_function_modes(kind: type) -> Iterator[None]:
    """Leave the active modes of one class for a while. Others, such as a default device, stay."""
    count = torch._C._len_torch_function_stack
    modes = [torch.overrides._pop_mode() for _ in range(count())][::-1]
    try:
        for mode in (mode for mode in modes if not isinstance(mode, kind)):
            torch.overrides._push_mode(mode)
        yield
    finally:
        while count():
            torch.overrides._pop_mode()
        for mode in modes:
            torch.overrides._push_mode(mode)


def constant(function: Function) -> Function:
    """Have the compiler call `function` while it traces, and keep only the result.

    This is `torch.compiler.assume_constant_result`, which takes two seconds to import.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


@contextmanager
def swappable(model: nn.Module) -> Iterator[None]:
    """Drop the weak references of torch's RNNs for a while, since `swap_tensors` refuses them."""
    recurrent = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
    for module in recurrent:
        module._flat_weight_refs = []
    try:
        yield
    finally:
        for module in recurrent:
            module._init_flat_weights()
