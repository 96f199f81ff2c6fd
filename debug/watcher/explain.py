"""`explain`, which tells what the running watcher knows of a tensor's axes."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor, nn

from ...shapes.errors import format_shape, printable
from .axes import Axis
from .findings import Report
from .history import history


@dataclass(frozen=True)
class AxisOrigin:
    """One axis of a tensor.

    Attributes:
        name: From an assertion, an annotation or a model's input. None if nothing has named it.
        size: Its size.
        file: The file of the line that gave it that size, or None if the watcher did not see it.
        line: That line's number.
        history: A sentence for each operation that changed its size, latest first.
    """

    name: str | None
    size: int
    file: str | None
    line: int | None
    history: tuple[str, ...]


class Explanation(tuple[AxisOrigin, ...]):
    """What `explain` returns: an `AxisOrigin` for each axis. It prints as a table."""

    def __repr__(self) -> str:
        lines = [format_shape(f"{a.name}={a.size}" if a.name else a.size for a in self)]
        width = max((len(axis.name or "") for axis in self), default=0)
        for position, axis in enumerate(self):
            start = f"  {position}  {axis.name or '':{width}}" + "  " * bool(width)
            first, *rest = axis.history or [f"{axis.size} comes from code that was not watched"]
            lines += [start + first, *(" " * len(start) + each for each in rest)]
        return "\n".join(map(printable, lines))


def explain(tensor: Tensor) -> Explanation:
    """Give each axis of a tensor its name, its size and the line that it came from.

    It is meant for a breakpoint, and needs a running watcher: `watch`, `ranvier debug`,
    `ranvier shapes`, `pytest --ranvier` or `%load_ext ranvier`. In pdb, type `p rv.explain(x)`,
    since `rv` is also one of its commands.

    Examples:
        >>> with rv.watch():
        ...     x = torch.randn(8, 6)
        ...     sizes = rv.assert_shape(x, "batch 6")
        ...     axes = rv.explain(x.view(8, 2, 3))
        >>> axes
        (batch=8, 2, 3)
          0  batch  8 comes from randn at ..., which made (8, 6)
          1         2 is a piece of 6: view at ... took (8, 6) to (8, 2, 3)
          2         3 is a piece of 6: view at ... took (8, 6) to (8, 2, 3)
        >>> axes[0].name, axes[0].size, axes[0].line
        ('batch', 8, 2)
    """
    from .tracker import current_tracker

    if not isinstance(tensor, Tensor):
        raise TypeError(f"explain takes a tensor, not a {type(tensor).__name__}")
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_nested:
        kind = "a nested tensor" if tensor.is_nested else f"the class {type(tensor).__name__}"
        raise TypeError(f"the watcher does not follow the axes of {kind}")
    tracker = current_tracker()
    if tracker is None:
        raise RuntimeError(
            "explain needs a watcher on this thread: call it inside `with rv.watch():`, "
            "or run the program with `ranvier debug`"
        )
    return Explanation(_origin(axis, tracker.report) for axis in tracker.table[tensor].axes)


def name_of(axis: Axis) -> str | None:
    """An axis's name. One that was flattened from named axes has a product, such as `batch*4`."""
    root = axis.root
    if root.name or root.batch:
        return root.name or "batch"
    if any(map(name_of, axis.parts)):
        return "*".join(name_of(part) or str(part.size) for part in axis.parts)
    return None


def _origin(axis: Axis, report: Report) -> AxisOrigin:
    lines = history(axis) or history(axis.root)
    file, line = (lines and lines[0][1].place) or (None, None)
    sentences = tuple(report.worded(text) for text, _ in lines)
    return AxisOrigin(name_of(axis), axis.size, file, line, sentences)
