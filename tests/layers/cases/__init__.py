"""The table of layers. Each module here has `CASES`, and `test_contract.py` runs every one."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class Case:
    """One layer with one choice of options.

    Args:
        make: Constructs the layer.
        inputs: A pattern, or a tuple of arguments, each a pattern or a container of them. Integer
            inputs hold 0, 1 or 2.
        oracle: Computes the output without Ranvier, from `(layer, *inputs, **kwargs)`. It runs in
            both modes, from the same random state as the layer.
        wrong: Inputs like `inputs` that the built layer must refuse; None if it takes anything.
        kwargs: Patterns for keyword arguments.
    """

    make: Callable
    inputs: str | tuple
    oracle: Callable
    wrong: str | tuple | None
    kwargs: dict = field(default_factory=dict)


def every_case():
    modules = (
        importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)
    )
    return [case for module in modules for case in module.CASES]
