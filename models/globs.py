"""Picks parts of a module by glob."""

from __future__ import annotations

import difflib
import fnmatch
import re
from collections.abc import Collection, Sequence

from torch import nn

from ..graph.model import weight_owners


def matching(
    patterns: Sequence[str], paths: Collection[str], what: str = "layer or weight"
) -> set[str]:
    """The `paths` that a pattern matches, or that lie under a match. No pattern means all."""
    chosen = set() if patterns else set(paths)
    for pattern in patterns:
        if not isinstance(pattern, str):
            fix = "; unpack it with *" if isinstance(pattern, list | tuple) else ""
            raise TypeError(
                f'a pattern is text, like "encoder.*", not {type(pattern).__name__}{fix}'
            )
        regex = re.compile("|".join(map(fnmatch.translate, (pattern, f"{pattern}.*"))))
        found = set(filter(regex.match, paths))
        if not found:
            raise ValueError(f"{pattern!r} matches no {what}{_suggestion(pattern, paths)}")
        chosen |= found
    return chosen


def layers_matching(
    model: nn.Module, patterns: str | Sequence[str], kinds: Collection[type], what: str
) -> set[str]:
    """Every path of the layers of exactly these `kinds` that the patterns pick."""
    patterns = [patterns] if isinstance(patterns, str) else patterns
    modules = model.named_modules(remove_duplicate=False)
    read = weight_owners(model)  # the steps that read their weights would not see a change
    layers = {path: layer for path, layer in modules if type(layer) in kinds and layer not in read}
    if not layers:
        raise ValueError(f"the model has no {what}")
    # With the weight's path, "head.*" picks the layer, as it does for `freeze`.
    owners = {f"{path}.weight": layer for path, layer in layers.items()}
    chosen = {owners[path] for path in matching(patterns, owners, what)}
    return {path for path, layer in layers.items() if layer in chosen}


def _suggestion(pattern: str, paths: Collection[str]) -> str:
    bare = pattern.strip("*.")
    if any(f".{bare}." in f"{path}." for path in paths):
        return f"; it must match from the start of a path, as '*.{bare}' does"
    tops = list(dict.fromkeys(path.partition(".")[0] for path in paths))
    nearest = difflib.get_close_matches(bare, {*tops, *(p.rpartition(".")[0] for p in paths)})
    if nearest:
        return f"; did you mean {' or '.join(map(repr, nearest))}?"
    return f"; paths start with {', '.join(tops[:10])}{', ...' * (len(tops) > 10)}"
