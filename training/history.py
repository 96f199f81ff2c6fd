"""The losses and metrics of each epoch."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..shapes.errors import printable, unknown_name


class History(Mapping[str, list[float]]):
    """What `fit` returns: each loss and metric by name, with one value per finished epoch.

    Validation's names start with `val_`.

    Examples:
        >>> history = rv.training.History([{"loss": 0.9}, {"loss": 0.4}])
        >>> history["loss"]
        [0.9, 0.4]
    """

    def __init__(self, epochs: Iterable[Mapping[str, float]] = ()) -> None:
        self.epochs = [dict(values) for values in epochs]
        """The same values, as one dict per epoch."""

    def __getitem__(self, name: str) -> list[float]:
        if not any(name in values for values in self.epochs):
            raise KeyError(str(unknown_name("name", name, self)))
        return [values.get(name, math.nan) for values in self.epochs]

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(name for values in self.epochs for name in values))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        last = f", ending at {format_values(self.epochs[-1])}" if self.epochs else ""
        return f"<History of {len(self.epochs)} epochs{last}>"

    def plot(self, *names: str) -> Any:
        """Draw `names`, or all of them, with their validation curves, as a matplotlib figure."""
        try:
            from matplotlib import pyplot, ticker
        except ModuleNotFoundError as error:
            error.add_note("  hint: plotting needs the extra ranvier[plot]")
            raise
        if not self.epochs:
            raise ValueError("there is nothing to plot before the first epoch has finished")

        twins = {f"val_{name}" for name in self}
        panels = {
            name: {key: self[key] for key in (name, f"val_{name}") if key == name or key in self}
            for name in names or [name for name in self if name not in twins]
        }
        columns = min(3, len(panels))
        rows = math.ceil(len(panels) / columns)
        figure = pyplot.figure(figsize=(4 * columns, 3 * rows), layout="constrained")
        for index, (name, curves) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(rows, columns, index)
            for key, values in curves.items():
                label = "validation" if key.startswith("val_") else "training"
                axes.plot(range(1, len(values) + 1), values, marker=".", label=label)
            axes.set_title(name, parse_math=False)
            axes.set_xlabel("epoch")
            axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
            axes.legend()
        return figure


def format_values(values: Mapping[str, float]) -> str:
    """Print named numbers on one line, with counts in full."""
    return "  ".join(f"{printable(str(name))} {_format(value)}" for name, value in values.items())


def require_distinct(names: Iterable[str]) -> None:
    """Raise a `ValueError` if a name occurs twice."""
    for name, count in Counter(map(str, names)).items():
        if count > 1:
            raise ValueError(
                f"two values would be logged as {name!r}\n  hint: rename that loss or metric"
            )


def require_loggable(names: Sequence[str]) -> None:
    """Check that the names differ from each other, and from those that the loggers add."""
    require_distinct(["epoch", *names, *(f"step/{name}" for name in names)])


def _format(value: float) -> str:
    if 1 < abs(value) < 1e12 and value == int(value):
        return f"{value:.0f}"
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e6 else f"{value:.3e}"
