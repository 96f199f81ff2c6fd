"""The one-line shape mistakes that could be made at each expression."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

# For each method, the kind of mistake in its `dim`, and that argument's position.
_DIMS = {
    **dict.fromkeys(["softmax", "log_softmax"], ("softmax dim", 0)),
    **dict.fromkeys(["mean", "sum", "cumsum"], ("reduce dim", 0)),
    **dict.fromkeys(["cat", "concat"], ("cat/chunk dim", 0)),
    **dict.fromkeys(["chunk", "split"], ("cat/chunk dim", 1)),
    "unsqueeze": ("new axis", 0),
}
_MODULES = {"torch", "F", "nn.functional", "torch.nn.functional"}


class Edit(NamedTuple):
    kind: str
    node: ast.expr
    text: str  # to put in the node's place


def edits(node: ast.AST) -> Iterator[Edit]:
    match node:
        case ast.Call(ast.Attribute(owner, name)):
            yield from _call_edits(node, ast.unparse(owner), name)
        case ast.Subscript(value, ast.Tuple(indices), ast.Load()):
            items = _texts(indices)
            if "None" in items and set(items) <= {"None", ":", "..."}:
                for each in _swaps(items):
                    yield Edit("new axis", node, f"({ast.unparse(value)})[{each}]")
        case ast.Assign([target, *_], ast.Tuple(sizes)) if ast.unparse(target).endswith("shape"):
            yield from (Edit("swap sizes", node.value, f"({e})") for e in _swaps(_texts(sizes)))


def _call_edits(call: ast.Call, owner: str, name: str) -> Iterator[Edit]:
    args, keywords = call.args, {each.arg: each.value for each in call.keywords}
    is_method = owner not in _MODULES
    if name in _DIMS:
        kind, at = _DIMS[name]
        dim = keywords.get("dim") or next(iter(args[at + (not is_method) :]), None)
        if dim and (number := _integer(dim)) is not None:
            yield from (Edit(kind, dim, str(other)) for other in _other_dims(number))
    if "keepdim" in keywords and ast.unparse(keywords["keepdim"]) == "True":
        yield Edit("drop keepdim", keywords["keepdim"], "False")
    listed = args[0].elts if len(args) == 1 and isinstance(args[0], ast.Tuple | ast.List) else args
    texts, dims = _texts(listed), [n for n in map(_integer, listed) if n is not None]
    if is_method and name in ("transpose", "permute") and len(dims) == len(listed) > 0:
        # The sizes come from a meta tensor, so that no real transpose gives the answer away.
        moved = f"torch.empty(({owner}).shape, device='meta').{name}({', '.join(texts)})"
        yield Edit("drop transpose", call, f"({owner})")
        yield Edit("view for transpose", call, f"({owner}).reshape({moved}.shape)")
        a, b = dims[:2]
        pairs = [f"{a}, {d}" for d in _other_dims(b) if d != a]
        pairs += [f"{d}, {b}" for d in _other_dims(a) if d != b]
        for wrong in _swaps(texts) if name == "permute" else pairs:
            yield Edit("wrong transpose", call, f"({owner}).{name}({wrong})")
    if is_method and name in ("view", "reshape"):
        yield from (Edit("swap sizes", call, f"({owner}).{name}({e})") for e in _swaps(texts))
    if name in ("Linear", "Conv1d", "Conv2d"):
        for each in _swaps(texts[:2]):
            rest = map(ast.unparse, [*args[2:], *call.keywords])
            yield Edit("swap in/out", call, f"{owner}.{name}({', '.join([each, *rest])})")


def _texts(nodes: list[ast.expr]) -> list[str]:
    return [ast.unparse(node) for node in nodes]


def _integer(node: ast.expr) -> int | None:
    text = ast.unparse(node)
    return int(text) if text.removeprefix("-").isdigit() else None


def _other_dims(dim: int) -> list[int]:
    return {-1: [-2, 1, 0], 0: [1, -1], 1: [0, 2, -1]}.get(dim, [dim - 1, dim + 1])


def _swaps(items: list[str]) -> Iterator[str]:
    """`items` as arguments, with each two different neighbours exchanged."""
    for i in range(len(items) - 1):
        if items[i] != items[i + 1]:
            yield ", ".join([*items[:i], items[i + 1], items[i], *items[i + 2 :]])
