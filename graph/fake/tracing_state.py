"""The state by which code tells that torch is tracing it. No public function sets or reads it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def claiming(*, compiling: bool, exporting: bool) -> Iterator[None]:
    """Set what `torch.compiler.is_compiling` and `is_exporting` return, as `torch.export` does."""
    before = torch.compiler._is_compiling_flag, torch.compiler._is_exporting_flag
    torch.compiler._is_compiling_flag, torch.compiler._is_exporting_flag = compiling, exporting
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag, torch.compiler._is_exporting_flag = before


def is_in_custom_function() -> bool:
    """True in an `autograd.Function`'s forward, where forward-mode AD is off, unlike in no_grad."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
