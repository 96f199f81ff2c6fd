"""The names that layers go by in a model."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable

from .layer import Layer
from .symbol import Node


def name_layers(nodes: Iterable[Node]) -> dict[Layer, str]:
    """Each layer's own name, or else the next free one of `dense_0`, `dense_1` and so on."""
    layers = dict.fromkeys(node.target for node in nodes if isinstance(node.target, Layer))
    taken = {layer.name for layer in layers}
    counts: Counter[str] = Counter()
    names = {}
    for layer in layers:
        name = layer.name
        stem = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z]{2})(?=[A-Z][a-z])", "_", type(layer).__name__)
        while name is None or (name in taken and layer.name is None):
            name = f"{stem.lower().lstrip('_')}_{counts[stem.lower()]}"
            counts[stem.lower()] += 1
        names[layer] = name
    return names
