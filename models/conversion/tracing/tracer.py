"""Runs a module's `forward` under the recording mode, and leaves the module as it was."""

from __future__ import annotations

import functools
import inspect
import pickle
import random
import traceback
from collections.abc import Callable, Collection, Hashable
from contextlib import ExitStack
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function

from ....functional.trees.containers import deep_flatten, deep_new, deep_unflatten
from ....functional.trees.nodes import format_path
from ....graph import Input
from ....graph.fake.tracing_state import claiming
from ....graph.graph import ModuleCall
from ....graph.module_state import preserved
from ....graph.symbol import symbols_in
from ....shapes.callsite import Site
from ..errors import KEEP_AS_LAYER, ConversionError
from ..members import Members
from ..operations import after, assign, check_all
from .aliasing import Traced
from .attributes import attributes, restoring_attributes
from .mode import RecordingMode
from .number_functions import NumberFunctions
from .recorder import LOOP_HINT, Memo, Recorder
from .sizes import PlainNumber
from .trace import Call, Trace, ancestors, identity, values_in
from .value_branches import UnknownBranch, ValueBranches


class FailedTrace(Exception):
    """The module raised `error`, or was refused with it, after the calls in `trace`."""

    def __init__(self, error: Exception, trace: Trace) -> None:
        self.error, self.trace = error, trace

    def is_raised_by(self, code: CodeType, before: Trace) -> bool:
        """Whether the function `code` raised the error itself, right after the trace `before`."""
        *_, (frame, _) = traceback.walk_tb(self.error.__traceback__)
        checks = [sum(c.target is check_all for c in trace.calls) for trace in (before, self.trace)]
        is_next = checks[1] == checks[0] + 1 and self.trace.comparisons == before.comparisons
        return frame.f_code is code and is_next


class Tracer:
    """Traces a call of `members.root`, in whose arguments `Input`s stand for tensors.

    Attributes:
        as_compiled: Whether the code is told that it is being compiled. It is always told that it
            is being exported. Libraries then skip the shortcuts that read a tensor's values.
    """

    def __init__(self, members: Members, args: Any, kwargs: dict[str, Any]) -> None:
        self.members, self.module, self._memo = members, members.root, Memo()
        self.arguments = args, kwargs
        self.inputs: list[Any] = symbols_in(self.arguments)
        self.as_compiled = True
        self._checks: dict[bool, dict[Hashable, bool]] = {False: {}, True: {}}  # by mode
        self._number_functions = NumberFunctions()

    def with_inputs(self, tensors: list[Any]) -> Any:
        """The call's `(args, kwargs)`, with `tensors` in place of the inputs."""
        given = dict(zip(self.inputs, tensors, strict=True))
        return deep_new(self.arguments, lambda x: given[x] if isinstance(x, Input) else x)

    def trace(
        self,
        training: bool,
        examples: dict[str, int],
        *,
        dtype: torch.dtype | None = None,
        autocast: bool = False,
        unlikely: Collection[int] = (),
        skips_first_index: bool = False,
        fixed: dict[str, int] | None = None,
    ) -> Trace:
        """Trace in one mode, as at the `examples`. Raises `FailedTrace`.

        Args:
            dtype: Trace as if the module had been converted to it.
            autocast: Trace under autocast, to see where the code turns that off.
            unlikely: The positions of the random branches that go as they would for a low draw.
            fixed: Sizes that the code gets as plain numbers.
            skips_first_index: Leave index 0 out of each loop over nonzero entries.
        """
        known = self._checks[training]

        def attempt(answers: dict[Hashable, bool]) -> Trace:
            record = Recorder(self.members, self._memo, dtype or self.members.dtype, fixed or {})
            branches = ValueBranches(record, answers, unlikely)
            mode = RecordingMode(record, examples, autocast, branches)
            mode.skips_first_index = skips_first_index
            return self._trace(mode, training)

        while True:
            try:
                return attempt(known)
            except FailedTrace as failure:
                if not self._learn_from(failure, known, attempt):
                    raise

    def _learn_from(
        self, failure: FailedTrace, known: dict[Hashable, bool], attempt: Callable[[Any], Trace]
    ) -> bool:
        """Find how the next attempt can get past a refusal. Returns False if it cannot."""
        error = failure.error
        if isinstance(error, PlainNumber):
            return self._number_functions.add(error)
        if not isinstance(error, UnknownBranch):
            return False
        for answer in (True, False):
            try:
                attempt(known | {error.place: not answer})
            except FailedTrace as other:
                if other.is_raised_by(error.code, failure.trace):
                    known[error.place] = answer
                    return True
        return False

    def _trace(self, mode: RecordingMode, training: bool) -> Trace:
        record, autocast = mode.record, mode.is_under_autocast
        with ExitStack() as stack:
            stack.enter_context(restoring_attributes(self.module))
            stack.enter_context(preserved(self.module, (), copy_buffers=False))
            for kind in self.members.device_types:
                stack.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
                torch.set_autocast_enabled(kind, autocast)
            stack.enter_context(self._number_functions.replaced())
            for module, path in self.members.paths.items():
                vars(module).update(forward=self._observed(module, mode), _compiled_call_impl=None)
                hooks = module._forward_pre_hooks  # their calls follow this module's mode
                hooks.update({key: record.inside(path)(hook) for key, hook in hooks.items()})
            try:
                with claiming(compiling=self.as_compiled, exporting=True), mode:
                    self.module.train(training)
                trace = self._stateless_call(mode)
                if mode.refusal is None:
                    return trace
                raise mode.refusal
            except Exception as error:
                record.trace.comparisons = list(mode.sizes.comparisons)
                raise FailedTrace(mode.refusal or error, record.trace) from None

    def _stateless_call(self, mode: RecordingMode) -> Trace:
        """Trace a call. If it assigns to attributes, as a cache does, the next must do the same."""
        before = attributes(self.module)
        first = self._call(mode)
        between = attributes(self.module)
        changed = [path for path, value in between.items() if before.get(path) is not value]
        if not changed:
            return first
        own = {value for value in ancestors(values_in(first.outputs)) if not value.is_constant}
        own = {
            v for v in own if isinstance(v.source, int) or getattr(v.source, "has_effect", False)
        }
        mode.start_again()
        second = self._call(mode)
        later = attributes(self.module)

        def lasts(path: str) -> bool:
            old, new = before.get(path), between[path]
            if torch.is_tensor(old) and id(old) in self.members.saved:
                return not torch.is_tensor(new) or mode.read(new).key != mode.read(old).key
            return type(new) in (int, float) and later.get(path) != new

        lasting = list(filter(lasts, changed))
        if lasting or not second.computes_as(first) or own & ancestors(values_in(second.outputs)):
            path = (lasting or changed)[0]
            source = mode.read(between[path]).source if torch.is_tensor(between[path]) else None
            *_, owner = (
                m for m, at in self.members.paths.items() if not at or path.startswith(f"{at}.")
            )
            raise ConversionError(
                f"it keeps state from one call to the next, in {path}",
                f"pass the state in and return it, or {KEEP_AS_LAYER}",
                source.site if isinstance(source, Call) else site_of(type(owner).forward),
            )
        return first

    def _call(self, mode: RecordingMode) -> Trace:
        record, trace = mode.record, mode.record.trace
        values = [record.input(position, x) for position, x in enumerate(self.inputs)]
        args, kwargs = self.with_inputs([mode.placeholder(Traced(value)) for value in values])
        with claiming(compiling=self.as_compiled, exporting=True), mode:
            result = self.module(*args, **kwargs)
        if record.iteration is not None:
            fact = "it leaves a loop over nonzero entries early"
            raise ConversionError(fact, LOOP_HINT, trace.calls[-1].site)
        leaves, structure = deep_flatten(result)
        for path, leaf in leaves.items():
            if not isinstance(leaf, Tensor):
                where = f" at {format_path(path)}" if path else ""
                raise ConversionError(
                    f"it returns a {type(leaf).__name__}{where}, and a model returns only tensors",
                    "turn that output off with kwargs, or convert a small module that calls this "
                    "one and returns the tensors",
                    site_of(type(self.module).forward),
                )
        if not leaves:
            site = site_of(type(self.module).forward)
            raise ConversionError("it returns no tensor", "return the result from forward", site)

        outputs = [mode.read(x) for x in leaves.values()]
        used = ancestors([*outputs, *trace.random_branches])
        unused = [c.results[0] for c in trace.calls if c.has_effect and used.isdisjoint(c.results)]
        for call in trace.calls:  # here they would follow the root's mode, and not their module's
            if call.target is assign and call.results[0] in unused:
                fact = f"{call.module or 'it'} updates a buffer, but returns nothing that is used"
                hint = f"have it return its input, and use that from then on, or {KEEP_AS_LAYER}"
                raise ConversionError(fact, hint, call.site)
        if unused or any(x.iteration for x in outputs):  # which then refuses a loop's tensor
            unused += [x for x in outputs if x.iteration]
            outputs[0] = record(after, outputs[0], *unused)
        trace.outputs = deep_unflatten(structure, [record(identity, x) for x in outputs])
        trace.comparisons = list(mode.sizes.comparisons)
        return trace

    def _observed(self, module: nn.Module, mode: RecordingMode) -> Callable[..., Any]:
        """A `forward` that records a call of the module's layer, or where its own calls are."""
        forward, path, record = module.forward, self.members.paths[module], mode.record

        @functools.wraps(forward)
        def observed(*args: Any, **kwargs: Any) -> Any:
            if module in self.members.layers and not self._needs_opening(module, mode):
                results = handle_torch_function(mode.call_layer, (), module, args, kwargs)
                if results:
                    return results[0]
            given = handle_torch_function(mode.pass_through, (), (args, kwargs), ("into", path))
            generators, buffers = _generators(module), dict(module._buffers)
            with record.inside(path):
                result = forward(*args, **kwargs)
                for name, old in buffers.items():
                    new = module._buffers.get(name)
                    if new is not old and handle_torch_function(mode.replace_buffer, (), old, new):
                        module._buffers[name] = old
                returned = handle_torch_function(mode.leave_module, (), result, path)
            if _generators(module) != generators:
                fact = "it draws random numbers with Python or NumPy"
                mode.refuse(ConversionError(fact, "draw them with torch", site_of(forward)))
            if path:
                record.trace.module_calls.append(ModuleCall(path, [*values_in(given)], returned))
            return result

        return observed

    def _needs_opening(self, module: nn.Module, mode: RecordingMode) -> bool:
        """A layer would follow autocast, so trace the `forward` of one that is called without."""
        is_off = not all(map(torch.is_autocast_enabled, self.members.device_types))
        if mode.is_under_autocast and is_off and any(p.ndim > 1 for p in module.parameters()):
            del self.members.layers[module]
        return module not in self.members.layers


def site_of(function: Any) -> Site | None:
    """Where a function is defined."""
    function = inspect.unwrap(getattr(function, "func", function))
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return code and Site(code.co_filename, code.co_firstlineno)


def _generators(module: nn.Module) -> bytes:
    """The state of Python's and NumPy's global generators, and of any that `module` holds."""
    kinds = random.Random, np.random.Generator, np.random.RandomState
    own = [value for value in vars(module).values() if isinstance(value, kinds)]
    return pickle.dumps((random.getstate(), np.random.get_state(), own))
