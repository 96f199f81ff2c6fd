"""`Model`: the `nn.Module` that runs a graph of symbols."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from ..functional.trees.containers import deep_new
from ..shapes.axis_names import announce, listeners
from ..shapes.compiler import with_own_code
from ..shapes.dims import evaluate
from ..shapes.eager import is_tracing
from ..shapes.matching import Sizes
from ..shapes.spec import Spec
from .allocation import allocate
from .data_dependent import sizes_for_a_call
from .entry import Entry, default_value, inputs_in
from .graph import Flattener
from .layer import ABOUT_FORWARD, Layer
from .model_dtype import choose_reference, reference_weight
from .steps import FIRST_VALUE, Step, fill, run
from .submodules.by_mode import needed_steps
from .submodules.container import INDEXING
from .submodules.paths import ByPath, add_weights, owner_of

_REMEMBERED_CALLS = 256
_classes: WeakValueDictionary[Any, type[Any]] = WeakValueDictionary()


class Model(Layer):
    """An ordinary module that computes `outputs` from `inputs`. It can be used as a layer.

    A call checks its inputs and the model's requirements once, before any layer runs.

    Args:
        inputs: An `Input` or a container of them. A list or tuple gives positional arguments.
            Named inputs, and the items of a dict, can also be passed by keyword.
        outputs: A symbol or a container of them.
        seed: With it, each new weight depends only on the seed and its own path.
        device: Where new weights go; `"meta"` allocates nothing. Built layers stay as they are.
        dtype: The dtype of new weights. It and `device` default to those of any built layer.

    Examples:
        >>> x = rv.Input("batch 4")
        >>> model = rv.Model(x, x + L.Dense(4, name="update")(x), seed=0)
        >>> model(torch.ones(3, 4)).shape, list(model.state_dict())
        (torch.Size([3, 4]), ['update.weight', 'update.bias'])
    """

    _declared_class: type[Model]
    # `runtime/` sets these two and uses `_plans`, since `graph/` may not import it.
    _run_chain: ClassVar[Callable[[Model, Any], Any]]
    _steps_for: ClassVar[Callable[[Model], Sequence[Step]]]
    _is_converted = False  # it keeps the paths and the `state_dict` keys of a torch module
    _plans: dict[bool, Any]
    _passed: dict[Any, Sizes]  # the named sizes of recent calls, by their shapes and dtypes

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return super().__new__(cls)  # keep no arguments, since they are symbols

    def __init__(
        self,
        inputs: Any,
        outputs: Any,
        *,
        seed: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        symbols = inputs_in(inputs)
        flat = Flattener(symbols, outputs)
        self.seed = seed
        self._graph = flat.graph
        self._plans, self._passed = {}, {}
        defaults = {f"default_{i}": x.default for i, x in enumerate(symbols)}
        buffers = flat.constants | {k: v.clone() for k, v in defaults.items() if torch.is_tensor(v)}
        for key, tensor in buffers.items():
            self.register_buffer(key, tensor)
        self._dtype = torch.get_default_dtype()
        self._add_layers(flat.layers)
        add_weights(self, flat.weights)
        self._reference = choose_reference(self, symbols)
        self._entry = Entry(inputs, flat.graph.requirements, self._current_dtype())
        self._specialize()

        device = allocate(self, seed=seed, device=device, dtype=dtype)
        self._dtype = dtype or self._current_dtype()
        for key, tensor in buffers.items():
            floating = (
                tensor.dtype == torch.get_default_dtype() and key not in flat.graph.fixed_dtype
            )
            self._buffers[key] = tensor.to(
                device=None if device.type == "meta" else device,  # a constant cannot be redrawn
                dtype=self._dtype if floating else None,
            )

    def _add_layers(self, layers: dict[Layer, str]) -> None:
        for layer, path in layers.items():
            owner, name = owner_of(self, path)
            if isinstance(other := owner._modules.get(name), Layer):
                raise ValueError(
                    f"two layers are named {name!r}, made at {other._site} and {layer._site}; to "
                    "share weights, call one layer twice"
                )
            if hasattr(owner, name):
                raise ValueError(
                    f"the layer made at {layer._site} cannot be named {name!r}: that name is "
                    "reserved, as an attribute of the model"
                )
            owner.add_module(name, layer)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        steps = self._steps_in_mode() if torch.compiler.is_compiling() else Model._steps_for(self)
        return self._run(steps, args, kwargs)

    def _steps_in_mode(self) -> Sequence[Step]:
        """The steps, without those that only the other of training and evaluation needs."""
        graph = self._graph
        if not graph.depends_on_mode:
            return graph.steps
        return needed_steps(graph.steps, graph.output_slots, ByPath(self))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and not torch.compiler.is_compiling():
            y = Model._run_chain(self, args[0])
            if y is not None:
                return y
        return Layer.__call__(self, *args, **kwargs)

    def _run(self, steps: Sequence[Step], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        values = self._enter(self._entry.gather(args, kwargs))
        run(steps, values, ByPath(self) if self._is_converted else self._modules)
        return fill(self._graph.outputs, values)

    def output_shape(self, *args: Any, **kwargs: Any) -> Any:
        """The outputs' shapes, with the model's axis names bound to the given symbols' sizes."""
        _, spec_of = self._bind(self._entry.gather(args, kwargs))
        return deep_new(self._graph.outputs, lambda slot: spec_of(self._graph.specs[slot.index]))

    def _bind(self, given: Sequence[Any]) -> tuple[Sizes, Callable[[Any], Spec]]:
        """Check symbolic inputs. Returns the named sizes, and a function that applies them."""
        sizes = self._entry.check(given, self._current_dtype())
        sizes |= sizes_for_a_call(self._graph.steps, given)
        ports = zip(self._entry.ports, given, strict=True)
        floats = {p.spec.dtype: x.dtype for p, x in ports if p.follows_model and x is not None}

        def spec_of(spec: Spec) -> Spec:
            shape = [evaluate(size, sizes) for size in spec.shape]
            return Spec(shape, floats.get(spec.dtype, spec.dtype))

        return sizes, spec_of

    def _enter(self, given: Sequence[Any]) -> list[Any]:
        """Check the inputs, and return the list of slots with inputs and constants filled in."""
        weight = reference_weight(self, self._reference)
        dtype = self._dtype if weight is None else weight.dtype
        sizes = self._checked_sizes(given, dtype)
        device = None
        for x in given:
            if x is not None:
                device = x.device
                if weight is not None and weight.is_meta and not x.is_meta:
                    raise RuntimeError(
                        "this model is on the meta device and has no weights; "
                        "call rv.initialize(model) or rv.load_weights(model, path)"
                    )
                break
        values = [sizes, device, dtype, *given]
        for index, port in enumerate(self._entry.ports):
            if given[index] is None:
                values[FIRST_VALUE + index] = default_value(port, sizes, self, device, dtype)
            elif listeners:
                announce(given[index], port.pattern)
        values += [None] * (len(self._graph.specs) - len(values))
        for slot, name in self._graph.constants.items():
            values[slot] = self._buffers[name]
        for slot, path in self._graph.weights:
            values[slot] = ByPath(self)[path]
        return values

    def _checked_sizes(self, given: Sequence[Any], dtype: torch.dtype) -> Sizes:
        if torch.compiler.is_compiling() or is_tracing():  # sizes are not numbers
            return self._entry.check(given, dtype)
        key = (dtype, *[(x.shape, x.dtype) if type(x) is Tensor else x is None for x in given])
        sizes = self._passed.get(key)
        if sizes is None:
            sizes = self._entry.check(given, dtype)
            # Tensor subclasses, and dtypes that only autocast allows, are checked every time.
            ports = zip(self._entry.ports, given, strict=True)
            is_exact = all(x is None or x.dtype == dtype for p, x in ports if p.follows_model)
            if is_exact and False not in key:
                if len(self._passed) >= _REMEMBERED_CALLS:
                    self._passed.clear()
                self._passed[key] = sizes
        return sizes

    def _has_accepted(self, x: Any) -> bool:
        """True if a single input like `x` has passed the checks, so `_enter` can be skipped."""
        weight = reference_weight(self, self._reference)
        if type(x) is not Tensor or listeners or weight is None or weight.is_meta:
            return False
        return (weight.dtype, (x.shape, x.dtype)) in self._passed

    def _current_dtype(self) -> torch.dtype:
        weight = reference_weight(self, self._reference)
        return self._dtype if weight is None else weight.dtype

    def _check_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Nothing: `forward` checks the inputs, after any pre-hook has changed them."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._dtype = fn(torch.empty(0, dtype=self._dtype, device="cpu")).dtype
        fixed: dict[str, Any] = {name: self._buffers[name] for name in self._graph.fixed_dtype}
        nn.Module._apply(self, fn, recurse)
        for name, old in fixed.items():
            new: Any = self._buffers[name]
            self._buffers[name] = new if new.dtype == old.dtype else old.to(new.device)
        return self

    def _specialize(self) -> None:
        """Switch to the subclass that all models of this architecture share.

        `torch.compile` caches by code object, and gives up at the ninth entry. `torch.export`
        reads the arguments from the class's `forward`, and ensembles need models of one class.
        """
        base = vars(type(self)).get("_declared_class", type(self))
        signature = self._entry.signature() if base.forward is Model.forward else None
        graph = self._graph
        steps = [(step.name, step.args, step.kwargs) for step in graph.steps]
        is_numbered = base is Model and any(map(str.isdigit, self._modules))
        key = base, is_numbered, hash(repr((signature, steps, graph.specs, graph.outputs)))
        cls = _classes.get(key)
        if cls is None:
            forward = with_own_code(base.forward, "forward")
            if signature is not None:
                vars(forward)["__signature__"] = signature
            members = {name: getattr(base, name, None) for name in ("__module__", *ABOUT_FORWARD)}
            members |= {"_declared_class": base, "__qualname__": base.__qualname__}
            members |= INDEXING if is_numbered else {}
            cls = _classes[key] = type(base.__name__, (base,), members | {"forward": forward})
        self.__class__ = cls

    def __setattr__(self, name: str, value: Any) -> None:
        self._note_replacement(name, value)
        super().__setattr__(name, value)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        self._note_replacement(name, module)
        super().add_module(name, module)

    def _note_replacement(self, name: str, value: Any) -> None:
        if self.__dict__.get("_modules", {}).get(name, value) is not value:
            vars(self)["output_shape"] = None  # the composed shapes may no longer be the true ones

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state: dict[str, Any] = {**nn.Module.__getstate__(self), "_plans": {}, "_passed": {}}
        return _blank, (self._declared_class,), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)
        self._specialize()


def is_plain_model(module: Any) -> bool:
    """True for a `Model` whose class does not override `forward`, so it only runs its steps."""
    return isinstance(module, Model) and module._declared_class.forward is Model.forward


def weight_owners(root: nn.Module) -> set[nn.Module]:
    """The modules in `root` that hold a parameter or buffer which some step reads directly."""
    return {
        model.get_submodule(path.rpartition(".")[0])
        for model in root.modules()
        if isinstance(model, Model)
        for _, path in model._graph.weights
    }


def _blank(cls: type[Model]) -> Model:
    return cls.__new__(cls)
