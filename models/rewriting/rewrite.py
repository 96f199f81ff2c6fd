"""Replaces, inserts and removes layers."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from torch import nn

from ... import layers as L
from ...graph import Layer, Model
from ...graph.allocation import seed_for
from ...graph.layer import describe
from ...graph.recording import record
from ...graph.submodules.container import Container
from ...shapes.errors import ShapeError
from ..freezing import keeps_statistics
from .containers import call_as_layer, layer_names
from .replay import Call, Replay, as_layer, require_model

Part: TypeAlias = Callable[..., Any]
Replacement: TypeAlias = Part | Sequence[Part] | None


def rewrite(model: Model, fn: Callable[[str, Any], Replacement]) -> Model:
    """A copy of `model` with some layers changed, and its shapes checked again.

    The other layers keep their names, weights, ties and modes. `model` is left as it was.

    Args:
        fn: Called once for each layer of the copy, however deep, as `fn(path, layer)`. A layer's
            children come before it. It returns `None` to keep the layer; another layer, which
            takes its name; a list of layers to run in turn, which may hold `layer` or be empty;
            or a function that takes the call's symbols and returns its result.

    Examples:
        >>> model = rv.Sequential("batch 4", L.Dense(8), L.Dense(2, name="head"))
        >>> def new_head(path, layer):
        ...     return [L.Dropout(0.5), L.Dense(3, name="head")] if path == "head" else None
        >>> [name for name, _ in rv.rewrite(model, new_head).named_children()]
        ['dense_0', 'dropout_0', 'head']
    """
    require_model(model, "rewrite")
    rewriter = _Rewriter(model, fn)
    rewriter.rewrite_inside(rewriter.copy, "", None)
    rewriter.finish_new_layers(rewriter.copy, "")
    rewriter.refuse_broken_ties()
    return rewriter.copy


def replaced_children(module: nn.Module) -> set[str]:
    """The children of `module` that are not the ones that it was made with."""
    return vars(module).get("_replaced", set())  # type: ignore[no-any-return]


def replace_child(module: nn.Module, key: str, new: nn.Module) -> None:
    module._modules[key] = new
    vars(module)["_replaced"] = {*replaced_children(module), key}


class _Rewriter:
    def __init__(self, model: Model, fn: Callable[[str, Any], Replacement]) -> None:
        self._fn, self._originals = fn, set(model.modules())
        self._memo: dict[int, Any] = {}
        self.copy = copy.deepcopy(model, self._memo)
        self._mode_is_set = set(self.copy.modules())
        self._parts: dict[nn.Module, list[Part]] = {}
        self._as_modules: dict[nn.Module, nn.Module] = {}
        # What took the place of each constructor argument, by its id.
        self._successors: dict[int, list[nn.Module]] = defaultdict(list)

    def rewrite_inside(self, module: nn.Module, path: str, seed: int | None) -> None:
        if isinstance(module, Model):
            self._rewrite_model(module, path, seed if module.seed is None else module.seed)
            return
        for key, child in self._changed(module, path, seed):
            replace_child(module, key, self._as_one_module(f"{path}.{key}".lstrip("."), child))
        if isinstance(module, Layer):
            module._arguments = self._substituted(module._arguments, module)

    def _rewrite_model(self, model: Model, path: str, seed: int | None) -> None:
        replay = _Substitution(model)
        called = {model.get_submodule(name): name for name in layer_names(model)}
        called |= {model.get_submodule(c.path): c.path for c in model._graph.module_calls}
        for key, child in self._changed(model, path, seed):
            where, parts = f"{path}.{key}".lstrip("."), self._parts[child]
            if child not in called:
                owner, _, name = key.rpartition(".")
                replace_child(model.get_submodule(owner), name, self._as_one_module(where, child))
            elif isinstance(child, Container) and called[child] == key:
                replay.replace_container(key, child, parts)
            elif called[child] == key:
                replay.parts[key] = parts
            if child not in parts:
                _refuse_if_read(model, key, where)
        replay.apply(seed)

    def _changed(
        self, module: nn.Module, path: str, seed: int | None
    ) -> Iterator[tuple[str, nn.Module]]:
        """The children that `fn` replaces, and those of containers, by their paths in `module`."""
        for key, child in list(module._modules.items()):
            if child is None:
                continue
            where = f"{path}.{key}".lstrip(".")
            own_seed = None if seed is None else seed_for(seed, key)
            if isinstance(child, Container):
                yield from ((f"{key}.{k}", m) for k, m in self._changed(child, where, own_seed))
            elif child not in self._parts:
                self.rewrite_inside(child, where, own_seed)
            if child not in self._parts:
                self._parts[child] = self._replacement_for(where, child)
            if self._parts[child] != [child]:
                yield key, child

    def finish_new_layers(self, module: nn.Module, path: str) -> None:
        """Put each new layer in its parent's mode, and check that it was built."""
        for key, child in module.named_children():
            where = f"{path}.{key}".lstrip(".")
            if child not in self._mode_is_set:
                self._set_mode(child, module.training)
            if isinstance(child, Layer) and not child._declared:
                raise ValueError(
                    f"{describe(child, where)} was never called on symbols, so its sizes are "
                    "unknown; build it first, with rv.build(layer, pattern)"
                )
            self.finish_new_layers(child, where)

    def refuse_broken_ties(self) -> None:
        """Raise if an embedding was replaced while a head is still tied to the old one's weight."""
        holders = {p: path for path, p in self.copy.named_parameters()}
        kept = set(self.copy.modules())
        for old, parts in self._parts.items():
            if isinstance(old, L.Embedding | nn.Embedding) and old not in kept:
                new = {
                    p for part in parts if isinstance(part, nn.Module) for p in part.parameters()
                }
                table = old._parameters.get("weight")
                if table in holders and table not in new and any(p.requires_grad for p in new):
                    raise ValueError(
                        f"{describe(old)} was replaced, but {holders[table]} is still tied to its "
                        "table; replace that layer too, as with L.TiedHead(new_embedding)"
                    )

    def _replacement_for(self, path: str, layer: nn.Module) -> list[Part]:
        result = self._fn(path, layer)
        if result is None:
            return [layer]
        parts: list[Any] = list(result) if isinstance(result, list | tuple) else [result]
        for index, part in enumerate(parts):
            if isinstance(part, type) or not callable(part):
                raise TypeError(
                    f"for {path}, rewrite's function must return None, a layer, a list of layers "
                    f"or a function of symbols; got {part!r}"
                )
            if isinstance(part, nn.Module):
                if not self._originals.isdisjoint(part.modules()):
                    parts[index] = part = copy.deepcopy(part, self._memo)
                if part not in self._mode_is_set:
                    self._set_mode(part, layer.training)
        return parts

    def _set_mode(self, module: nn.Module, training: bool) -> None:
        module.training = training and not keeps_statistics(module)
        self._mode_is_set.add(module)

    def _as_one_module(self, path: str, old: nn.Module) -> nn.Module:
        """One module to take the place of a child that its parent's `forward` calls."""
        if old not in self._as_modules:
            parts = self._parts[old]
            if not all(isinstance(part, nn.Module) for part in parts):
                raise TypeError(
                    f"{path} is called by another layer's forward, so only layers can take its "
                    "place; join them with L.Chain, L.Residual or L.Parallel"
                )
            new: Any = parts[0] if len(parts) == 1 else L.Chain(*parts)
            if isinstance(old, Layer):
                new = as_layer(new)
                new.name = old.name
            self._as_modules[old] = new
            self._successors[id(old)].append(new)
            if isinstance(old, L.Wrap | L.Lambda):  # a Chain makes these of its arguments
                inner = old.module if isinstance(old, L.Wrap) else old.function
                self._successors[id(inner)].append(new)
        return self._as_modules[old]

    def _substituted(self, value: Any, owner: Layer) -> Any:
        """Constructor arguments that would give `owner` the children that it has now."""
        if type(value) in (tuple, list):
            return type(value)(self._substituted(item, owner) for item in value)
        if type(value) is dict:
            return {key: self._substituted(item, owner) for key, item in value.items()}
        successors = self._successors.get(id(value), ())
        return next((m for m in owner.modules() if m in successors), value) if successors else value


def _refuse_if_read(model: Model, key: str, path: str) -> None:
    for _, weight in model._graph.weights:
        if weight.startswith(f"{key}."):
            raise ValueError(
                f"{path} cannot be replaced, since the model also reads {weight} directly; change "
                "the torch module before you convert it"
            )


class _Substitution(Replay):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.parts: dict[str, list[Part]] = {}
        self._layers: dict[nn.Module, Layer] = {}
        self._followed: set[str] = set()  # the containers that stay, with new layers after them

    def replace_container(self, path: str, container: Container, parts: list[Part]) -> None:
        """Run `parts` in place of a container's steps or, if it is the first, after them."""
        stays = container in parts[:1]
        if stays:
            self._followed.add(path)
        self.parts[path] = parts[stays:]
        call_as_layer(self.model, path, after=stays)

    def call(self, call: Call) -> Any:
        if not isinstance(call.target, Layer) or call.path not in self.parts:
            try:
                return super().call(call)
            except ShapeError as error:
                if error.hint is None and getattr(call.target, "_weights", None):
                    error.hint = f"a built layer keeps its sizes, so replace {call.path} too"
                raise
        parts, args, kwargs = self.parts[call.path], call.args, call.kwargs
        if not parts and not args:
            raise ValueError(f"{call.path} has no positional argument to pass on in its place")
        for part in parts:
            if isinstance(part, nn.Module):
                layer = self._layers.setdefault(part, as_layer(part))
                is_only = len(parts) == 1 and call.path not in self._followed
                if layer is call.target or (is_only and layer.name is None):
                    self.names.give(layer, call.path)
                result = record(
                    layer, args, kwargs, call.site if layer is call.target else layer._site
                )
            else:
                result = part(*args, **kwargs)
            args, kwargs = (result,), {}
        self.names.give(call.target, call.path)  # a function may have called it
        return args[0]
