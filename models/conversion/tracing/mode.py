"""The `TorchFunctionMode` under which a `forward` runs on placeholders, and its calls are recorded.

A placeholder is a meta tensor that only stands for a `Value`. Its shape, like all else that code
asks of it, is answered here. So the only comparisons of sizes are those that the code itself makes.
"""

from __future__ import annotations

import operator
import sys
import traceback
from collections.abc import Hashable
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .... import functional as F, layers as L
from ....functional.trees.containers import deep_map, deep_new
from ....functional.trees.leaves import tensors_in
from ....functional.trees.nodes import split
from ....graph import Layer
from ....graph.fake.tracing_state import claiming, is_in_custom_function
from ....graph.symbol import INPUT_DEVICE
from ....ops.table import operation_name
from ....shapes.callsite import user_site
from ....shapes.symbolic import Symbolic
from ..errors import KEEP_AS_LAYER, ConversionError, UnsavableCall
from ..operations import IN_PLACE_ONLY, after, grouped_mm, updated
from .aliasing import Aliases, Traced, result_of
from .decompositions import DECOMPOSITIONS
from .index_loops import Indices, each_index, searched_vector
from .properties import PROPERTIES, property_of
from .recorder import Recorder
from .sizes import NEEDS_VALUES, SizeLog, formula_of
from .slices import with_plain_slices
from .trace import Call, Value, identity, map_arguments, shape_and_dtype
from .value_branches import TracedItem, ValueBranches

_FACTORIES = """
    tensor zeros ones empty full eye arange linspace logspace rand randn randint randperm normal
    tril_indices triu_indices hann_window hamming_window fft_fftfreq fft_rfftfreq
""".split()  # noqa: SIM905
_NEEDS_VALUES = "bool item tolist int float index complex numpy array contains equal allclose"
_RESHAPING = ("squeeze_", "unsqueeze_", "transpose_", "t_", "swapaxes_", "swapdims_", "detach_")
_IN_PLACE_OPERATORS = {
    f"__i{name.rstrip('_')}__": getattr(operator, name)
    for name in "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift".split()  # noqa: SIM905
} | {"__idiv__": operator.truediv}
_LITERALS = (int, float, complex, str, Symbolic, torch.dtype, torch.memory_format)
_CPU = torch.device("cpu")
_IGNORED = ("requires_grad", "pin_memory", "non_blocking", "layout")
_POOLS = (L.MaxPool, L.AvgPool, L.AdaptiveAvgPool)
_PYTHON_DTYPES = {float: torch.float64, int: torch.int64, bool: torch.bool}


class RecordingMode(TorchFunctionMode):
    """Turns each torch call into calls of `record`.

    Args:
        autocast: Whether the whole call is made under autocast.

    Attributes:
        skips_first_index: Whether loops over nonzero entries leave out index 0.
        refusal: The first `ConversionError`, even if the traced code caught it.
    """

    def __init__(
        self, record: Recorder, examples: dict[str, int], autocast: bool, branches: ValueBranches
    ) -> None:
        super().__init__()
        self.record, self.sizes = record, SizeLog(examples, self.refuse)
        self.is_under_autocast, self.skips_first_index = autocast, False
        self.refusal: ConversionError | None = None
        self._aliases, self._branches = Aliases(record), branches
        self._tensors: dict[int, tuple[Tensor, Traced]] = {}  # a reference keeps each id in use

    def refuse(self, error: ConversionError) -> NoReturn:
        self.refusal = self.refusal or error
        raise error

    def start_again(self) -> None:
        """Start the trace of a further call."""
        self.record.start_again()
        self._aliases.reset_buffers()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        try:
            with claiming(compiling=False, exporting=False):
                if getattr(func, "__self__", None) is self:
                    return func(*args, **kwargs)
                return self._call(func, args, dict(kwargs or {}))
        except ConversionError as error:
            self.refuse(error)

    def placeholder(self, traced: Traced) -> Tensor:
        x = torch.empty((1,) * traced.value.ndim, dtype=traced.value.dtype, device="meta")
        if (vector := searched_vector(traced.value)) is not None:
            x = x.as_subclass(Indices)
            x.loop = partial(
                each_index, self, self.placeholder(Traced(vector)), traced.value.ndim - 1
            )
        self._tensors[id(x)] = x, traced
        return x

    def _traced(self, x: Tensor) -> Traced:
        if id(x) not in self._tensors:
            value = self.record.weight(x)
            is_own = self.record.members.tensors[str(value.source)] is x
            owner = str(value.source) if is_own else "a tensor that it did not make"
            self._tensors[id(x)] = (
                x,
                Traced(value, owner=owner, is_updatable=id(x) in self.record.members.updatable),
            )
        return self._tensors[id(x)][1]

    def read(self, x: Tensor) -> Value:
        return self._aliases.read(self._traced(x))

    def pass_through(self, tree: Any, label: Hashable) -> Any:
        """Record that the tensors in `tree` enter or leave a module. Returns their values."""

        def value_of(x: Any) -> Any:
            traced = self._tensors.get(id(x), (None, None))[1]
            if traced is None or traced.owner is not None or traced.unknown_after is not None:
                return None
            traced.value = self.record.record(
                identity, (self._aliases.read(traced),), {}, label=label
            )
            return traced.value

        return deep_new(_plain(tree), value_of)

    def leave_module(self, result: Any, path: str) -> Any:
        """Write the buffers that a module has changed, then `pass_through` its result."""
        if assigned := self._aliases.assign_buffers(path):
            # The writes then run with the steps of this module, and so follow its mode.
            for x in map(self._traced, tensors_in(result)):
                if x.owner is None:
                    x.value = self.record(after, self._aliases.read(x), *assigned)
        return self.pass_through(result, ("out of", path))

    def replace_buffer(self, old: Any, new: Any) -> bool:
        """Record `self.buffer = new` as a write to the `old` one. Returns False if it cannot."""
        is_updatable = (
            id(old) in self.record.members.updatable and self.record.members.root.training
        )
        if not is_updatable or not isinstance(new, Tensor):
            return False
        before, now = self.read(old), self.read(new)
        if before.key == now.key or shape_and_dtype(before) != shape_and_dtype(now):
            return False
        self._write(old, new)
        return True

    def call_layer(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Record a call of `module`'s layer. Returns `[result]`, or `[]` if it cannot take it."""
        found = self.record.members.layers[module]
        layer = found.layer
        if not isinstance(module, Layer):
            is_usual = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
            if not is_usual or not found.takes(self.read(args[0])):
                return []
        if not module.training:
            self.record.trace.in_eval_mode.add(layer)
        has_state = any(True for _ in layer.buffers()) or bool(vars(layer).get("rate"))
        is_new = bool(layer._parameters) and type(layer).__module__.startswith(L.__name__)
        is_new |= vars(layer).get("activation") is not None or type(layer) in _POOLS
        result = self._record(
            layer, args, kwargs, may_share=not is_new, has_effect=has_state and module.training
        )
        return [self._write(args[0], result) if vars(module).get("inplace") else result]

    def _call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        own_name, name = getattr(func, "__name__", ""), operation_name(func)
        if own_name in ("__get__", "__set__"):
            name = func.__self__.__name__
        if own_name == "__set__" or name == "requires_grad_":
            return self._set(name.rstrip("_"), *args, *kwargs.values())
        if own_name == "__get__" and name in ("real", "imag"):
            func = getattr(torch, name)
        if name == "data" and id(args[0]) in self.record.members.updatable:
            return args[0]
        if name in DECOMPOSITIONS and args:
            with self:
                result = DECOMPOSITIONS[name](*args, **kwargs)
            if result is not NotImplemented:
                return result
        if not tensors_in(args, kwargs):
            is_factory = name in _FACTORIES
            return self._make(func, args, kwargs) if is_factory else func(*args, **kwargs)
        is_conversion = own_name.startswith("__") or name not in ("bool", "int", "float")
        if name in _NEEDS_VALUES.split() and is_conversion:
            return self._on_values(func, name, args, kwargs)
        if name in PROPERTIES:
            return self._property(func, name, args, kwargs)
        if name in ("getitem", "setitem"):
            args = args[0], self._index(*args[:2]), *args[2:]
        if own_name in (*_IN_PLACE_OPERATORS, "__setitem__") or name.endswith("_"):
            return self._in_place(func, own_name, args, kwargs)
        out = args[0] if kwargs.pop("inplace", False) else kwargs.pop("out", None)
        result = self._compute(func, name, args, kwargs)
        return result if out is None else deep_map(self._write, out, result)

    def _compute(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name == "_is_all_true":  # torch's own checks, which the model goes on making
            self._branches.check(self.read(args[0]))
            return True
        if name == "_nested_tensor_from_mask_left_aligned":  # it only chooses a kernel
            return False
        if "dropout" in name and not (kwargs.get("training", True) and kwargs.get("p", True)):
            return self._record(identity, args[:1], {}, label=func)
        if name == "_grouped_mm":  # its public form is not shown to a function mode
            func = grouped_mm
        if func is nn.functional.batch_norm:
            return self._record(F.batch_norm, args, kwargs, has_effect=kwargs["training"])
        return self._record(operator.getitem if name == "getitem" else func, args, kwargs)

    def _record(
        self,
        target: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        may_share: bool = False,
        **options: Any,
    ) -> Any:
        given = [self._traced(x) for x in tensors_in(args, kwargs)]
        if kwargs.get("device") is not None and kwargs["device"] is not _CPU:
            kwargs["device"] = INPUT_DEVICE
        kwargs = {key: value for key, value in kwargs.items() if key not in _IGNORED}
        args, kwargs = map_arguments((args, kwargs), self._argument)
        if torch.is_autocast_enabled(self.record.members.device.type) > self.is_under_autocast:
            hint = f"turn autocast on around the model instead, or {KEEP_AS_LAYER}"
            raise ConversionError("it turns autocast on for this call", hint)
        result = self.record.record(target, args, kwargs, **options)

        def as_placeholder(leaf: Any) -> Any:
            if not isinstance(leaf, Value):
                return self.sizes.number(leaf)
            traced = result_of(leaf, given, may_share=may_share)
            is_same_tensor = bool(given) and leaf.key == given[0].value.key
            if leaf.has_gradient and not torch.is_grad_enabled() and not is_same_tensor:
                if is_in_custom_function():
                    self.record.trace.custom_functions.append(user_site())
                else:
                    traced.value, traced.view = self.record(Tensor.detach, leaf), None
            return self.placeholder(traced)

        return deep_new(result, as_placeholder)

    def _argument(self, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            leaf = torch.from_numpy(leaf.copy())
        if isinstance(leaf, Tensor):
            return self.read(leaf)
        if isinstance(leaf, range):
            return list(leaf)
        leaf = _PYTHON_DTYPES.get(leaf, leaf) if isinstance(leaf, type) else formula_of(leaf)
        if leaf is None or leaf is ... or isinstance(leaf, (*_LITERALS, torch.device)):
            return leaf
        raise ConversionError(f"it passes a {type(leaf).__name__}, which a model cannot hold")

    def _index(self, x: Tensor, index: Any) -> tuple[Any, ...]:
        """An index with numbers in place of constant scalars, and slices that shape rules take."""

        def number(leaf: Any) -> Any:
            value = self.read(leaf) if isinstance(leaf, Tensor) else None
            is_number = value and not value.ndim and value.is_constant and value.dtype != torch.bool
            return self.record.evaluate(value).item() if value and is_number else leaf

        items = map_arguments(index if isinstance(index, tuple) else (index,), number)
        return with_plain_slices(items, self.read(x).shape, self.sizes, self.record.trace)

    def _property(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name == "format" and not args[0].ndim and self.read(args[0]).is_constant:
            return self._on_values(func, name, args, kwargs)
        if name == "data_ptr":  # torch's recurrent layers only compare these
            return id(args[0])
        if name == "requires_grad" and self._traced(args[0]).owner:
            return args[0].requires_grad
        given = [self._traced(x).value if isinstance(x, Tensor) else x for x in args]
        return property_of(func, name, given, kwargs, self.sizes, self.record.members.device)

    def _make(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """Record a factory with its dtype spelled out, since a model would give it its own."""
        stays_on_cpu = operation_name(func).startswith("rand") and kwargs.get("device") is None
        kwargs["device"] = _CPU if stays_on_cpu else INPUT_DEVICE  # each device draws other numbers
        x: Tensor = self._record(func, args, kwargs)
        value = self.read(x)
        if value.dtype.is_floating_point and isinstance(value.source, Call):
            value.source.kwargs["dtype"] = value.dtype
        if stays_on_cpu and value.ndim:
            return self.placeholder(Traced(self.record(Tensor.to, value, INPUT_DEVICE)))
        return x

    def _set(self, name: str, x: Tensor, value: Any = True) -> Tensor:
        if name == "data" and self.read(x).key == self.read(value).key:
            return x
        if name == "data" and self.replace_buffer(x, self._record(Tensor.detach, (value,), {})):
            return x
        if name != "requires_grad" or (self._traced(x).owner and x.requires_grad != value):
            raise ConversionError(f"it assigns to a tensor's {name}")
        return x

    def _in_place(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not args:
            raise UnsavableCall(name)
        x = args[0]
        if name in IN_PLACE_ONLY:
            result = self._write(x, self._record(updated, (x, name, *args[1:]), kwargs))
            return None if name == "__setitem__" else result
        twins = (getattr(space, name[:-1], None) for space in (Tensor, nn.functional, torch))
        pure = _IN_PLACE_OPERATORS.get(name) or next(filter(None, twins), None)
        if pure is None or name.startswith("resize"):
            raise ConversionError(f"it calls {name}, which has no out-of-place form")
        result = self._call(pure, args, kwargs)
        if name not in _RESHAPING:
            return self._write(x, result)
        if (owner := self._traced(x).owner) is not None:
            raise ConversionError(f"it changes {owner} in place")
        self._tensors[id(x)] = x, self._traced(result)
        return x

    def _write(self, x: Tensor, result: Tensor) -> Tensor:
        traced, value = self._traced(x), self.read(result)
        old = self._aliases.read(traced)
        is_untracked = not torch.is_grad_enabled() and not is_in_custom_function()
        if is_untracked and old.has_gradient and traced.owner is None:
            raise ConversionError("under no_grad, it changes in place a tensor that has a gradient")
        if value.dtype != old.dtype:
            value = self.record(Tensor.type_as, value, old)
        if value.shape != old.shape:
            value = self.record(Tensor.expand_as, value, old)
        self._aliases.write(traced, value)
        return x

    def _on_values(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Answer a call that turns tensors into Python values, if no input affects the answer."""
        values = [self.read(x) for x in tensors_in(args)]
        if all(value.is_constant for value in values):
            real = deep_new(
                args, lambda x: self.record.evaluate(self.read(x)) if torch.is_tensor(x) else x
            )
            return func(*real, **kwargs)
        if name == "bool":
            return not _is_causal_hint() and self._branches.answer(values[0])
        if name == "item":
            return TracedItem(args[0], self.sizes)
        raise ConversionError("it reads a tensor's values", NEEDS_VALUES)


def _is_causal_hint() -> bool:
    """True while torch's transformer asks whether its mask is causal, to choose a kernel."""
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_name == "_detect_is_causal_mask" for frame, _ in frames)


def _plain(tree: Any) -> Any:
    """The same leaves in tuples and dicts, which need none of the module's classes."""
    parts = split(tree)
    if parts is None or tree is None:
        return tree
    children = [_plain(child) for child in parts[1]]
    return (
        tuple(children)
        if isinstance(tree, tuple | list)
        else dict(zip(parts[0].keys, children, strict=True))
    )
