"""A table of any module's layers: output shapes, parameters, multiply-adds and memory."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ...functional.trees.containers import deep_flatten, deep_new
from ...functional.trees.leaves import tensors_in
from ...graph.builder import symbolic_arguments
from ...graph.data_dependent import PlainNames
from ...graph.inputs import Input
from ...graph.layer import Layer
from ...graph.model import Model
from ...graph.module_state import preserved
from ...graph.symbol import symbols_in
from ...shapes.dims import Dim, Size, evaluate
from ...shapes.errors import printable
from ...shapes.requirements import collecting
from .calls import Call, recording, specs_in
from .number_formats import format_bytes, format_count, size_in_bytes
from .rows import Row, rows_of, total_cost
from .tables import as_html, as_text, cells_of
from .tracing import Arguments, Keywords, safe_to_trace, trace


class Summary:
    """What `rv.summary` returns. Print it, or let a notebook display it.

    Attributes:
        rows: The inputs, and then each call in order.
        parameters: How many the module holds, with tied ones counted once.
        trainable: How many of them are not frozen.
        multiply_adds: For one call. A formula if the input has named sizes; None if some layer
            could not be counted.
        error: What the module raised, or None if it ran to its end.
    """

    def __init__(
        self, root: Call, inputs: list[Row], error: Exception | None, depth: int | None
    ) -> None:
        module = root.target
        self.rows = tuple(
            row
            for row in (*inputs, *rows_of(root))
            if depth is None or row.depth < depth or "failed" in row.marks
        )
        self.parameters = sum(p.numel() for p in module.parameters())
        self.trainable = sum(p.numel() for p in module.parameters() if p.requires_grad)
        self.multiply_adds: Size | None = total_cost(root)
        self.error = error

        self._batch = _batch_axis(inputs)
        self._weight_bytes = size_in_bytes(specs_in(_weights(module)))
        leaves = [call for call in root.walk() if not call.children]
        self._output_bytes = size_in_bytes([x for call in leaves for x in call.outputs or ()])
        self._assumptions = sorted({fixed for call in root.walk() for fixed in call.assumptions})

    def __repr__(self) -> str:
        return as_text(cells_of(self.rows, self._batch), self._footer())

    def __str__(self) -> str:
        # `print` would raise on a stream that lacks a character, as a pipe on Windows does.
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        return as_text(cells_of(self.rows, self._batch), self._footer(), encoding)

    def _repr_html_(self) -> str:
        return as_html(cells_of(self.rows, self._batch), self._footer())

    def _footer(self) -> list[str]:
        frozen = self.parameters - self.trainable
        split = f" ({self.trainable:,} trainable, {frozen:,} frozen)" if frozen else ""
        lines = [f"Parameters: {self.parameters:,}{split}"]
        if self.error is not None:
            message = "".join(traceback.format_exception_only(self.error)).splitlines()
            name = type(self.error).__name__
            message[0] = f"Failed with {name}{message[0].partition(name)[2]}"
            return [*lines, *map(printable, message)]
        scope = f" for {self._batch} = 1" if self._batch else ""
        lines += [
            f"Multiply-adds{scope}: {format_count(self.multiply_adds, self._batch)}",
            f"Memory{scope}: {format_bytes(self._weight_bytes)} of weights, "
            f"{format_bytes(self._output_bytes, self._batch)} of layer outputs",
        ]
        if self._assumptions:
            fixed = " and ".join(self._assumptions)
            lines.append(f"The code uses a named size as a plain number; the table is for {fixed}")
        return lines


def summary(
    module: nn.Module,
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    depth: int | None = None,
) -> Summary:
    """Tabulate what a module does in evaluation mode, and leave it as it was.

    If the module fails, nothing is raised: the table ends at the layer that failed, with the error.

    Args:
        module: Any `nn.Module`.
        inputs: A pattern or an example tensor for each positional argument, as for `rv.build`.
            With patterns nothing is computed. A `Model` needs none.
        kwargs: Keyword arguments. Text is passed as text; use `rv.Input(pattern)` for a pattern.
        depth: How many levels of nested modules to list; by default, all.

    Examples:
        >>> table = rv.summary(rv.Sequential("batch 4", L.Dense(8), L.Dense(2)))
        >>> table.parameters, table.multiply_adds
        (58, 48*batch)
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"summary takes an nn.Module, not {type(module).__name__}")
    if depth is not None and (not isinstance(depth, int) or depth < 1):
        raise ValueError(f"depth must be a positive integer or None, not {depth!r}")
    if not inputs and not kwargs:
        inputs = _declared_inputs(module)
    symbols = _in_dtype_of(module, symbolic_arguments(inputs, kwargs))

    tensors = tensors_in((inputs, kwargs))
    computes = len(tensors) == len(symbols_in(symbols)) and not isinstance(module, Layer)
    computes = computes and not any(x.is_meta for x in (*tensors, *_weights(module)))
    if (traced := safe_to_trace(module)) is not module:
        module, computes = traced, False

    root, error = Call(module), None
    in_eval_mode = preserved(module, tensors, training=False, copy_buffers=computes)
    with in_eval_mode, collecting(), torch.no_grad():
        try:
            if computes:
                _compute(root, inputs, dict(kwargs or {}))
            else:
                trace(root, *symbols)
        except Exception as raised:
            error = raised
        names = PlainNames(symbols)
        for call in (*[*root.walk()][1:], root):
            call.outputs = call.outputs and [*map(names.spec, call.outputs)]
            call.multiply_adds = evaluate(call.multiply_adds, names)
        return Summary(root, _input_rows(*symbols), error, depth)


def _compute(root: Call, args: Arguments, kwargs: Keywords) -> None:
    args, kwargs = deep_new((args, kwargs), lambda x: x.clone() if torch.is_tensor(x) else x)
    with recording([root]):
        root.outputs = specs_in(root.target(*args, **kwargs))
    if any(isinstance(part, torch.jit.ScriptModule) for part in root.target.modules()):
        root.multiply_adds = None  # its operations cannot be seen


def _weights(module: nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(), *module.buffers()]


def _declared_inputs(module: nn.Module) -> Arguments:
    if not isinstance(module, Model):
        raise TypeError(
            f"summary needs a pattern or a tensor for each input of {type(module).__name__}: "
            'rv.summary(module, "batch 3 224 224")'
        )
    inputs = [Input(port.pattern, name=port.name) for port in module._entry.ports]
    return tuple(deep_new(module._entry.arguments, inputs.__getitem__))


def _in_dtype_of(module: nn.Module, arguments: Any) -> tuple[Arguments, Keywords]:
    """Give the module's dtype to each input whose pattern says only that it is floating."""
    dtype = next((p.dtype for p in module.parameters() if p.is_floating_point()), None)

    def convert(x: Any) -> Any:
        if dtype is not None and isinstance(x, Input) and x.pattern.dtype == "float":
            return Input(x.pattern, dtype, x.name)
        return x

    args, kwargs = deep_new(arguments, convert)
    return args, kwargs


def _input_rows(args: Arguments, kwargs: Keywords) -> list[Row]:
    rows = []
    for (_, key, *rest), x in deep_flatten((args, kwargs))[0].items():
        if specs := specs_in(x):
            path = [part for part in (key, *rest) if isinstance(part, str)]
            rows.append(
                Row(getattr(x, "name", None) or ".".join(path) or "input", "Input", 0, tuple(specs))
            )
    return rows


def _batch_axis(inputs: list[Row]) -> str | None:
    """The axis that the table sets to 1: `batch`, or else the first input's first named axis."""
    shapes = [row.outputs[0].shape for row in inputs]
    if any(Dim.named("batch") in shape for shape in shapes):
        return "batch"
    first = shapes[0][0] if shapes and shapes[0] else None
    return str(first) if isinstance(first, Dim) and str(first).isidentifier() else None
