"""The branches on values that a model can keep: checks that only raise, and layer drop."""

from __future__ import annotations

import operator
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from ....ops.table import operation_name
from ....shapes.callsite import user_frame, user_site
from ..errors import ConversionError
from ..operations import check_all
from .recorder import Recorder
from .sizes import NEEDS_VALUES, SizeLog, TracedFloat
from .trace import Call, Value, identity, values_in


class UnknownBranch(ConversionError):
    """The code branches on values at a `place` that has not been found to be a check."""

    def __init__(self, place: Hashable) -> None:
        super().__init__("it branches on a tensor's values", NEEDS_VALUES)
        self.place, self.code = place, user_frame().f_code


class ValueBranches:
    """Answers `bool(tensor)` in one trace.

    Args:
        answers: By place, the answer with which the code goes on where the other makes it raise.
        unlikely: The positions of the random branches that go as they would for a low draw.
    """

    def __init__(
        self, record: Recorder, answers: Mapping[Hashable, bool], unlikely: Collection[int]
    ) -> None:
        self._record, self._answers, self._unlikely = record, answers, unlikely
        self._checked: dict[int, bool] = {}

    def answer(self, condition: Value) -> bool:
        if (answer := self._random(condition)) is not None:
            return answer
        if condition.key in self._checked:
            return self._checked[condition.key]
        frame = user_frame()
        place = self._record.modules[-1], frame.f_code, frame.f_lasti
        if place not in self._answers:
            raise UnknownBranch(place)
        self.check(self._record(torch.ne if self._answers[place] else torch.eq, condition, 0))
        return self._checked.setdefault(condition.key, self._answers[place])

    def check(self, condition: Value) -> None:
        self._record(check_all, condition, f"the check at {user_site()} failed")

    def _random(self, condition: Value) -> bool | None:
        """The answer if `condition` compares one uniform draw with a number, as layer drop does."""
        call = _maker(condition)
        name = operation_name(call.target) if call else ""
        if call is None or name not in ("lt", "le", "gt", "ge") or len(values_in(call.args)) != 1:
            return None
        draw, rate = call.args[0], call.args[-1]
        is_uniform = isinstance(draw, Value) and getattr(_maker(draw), "target", None) is torch.rand
        if not is_uniform or not isinstance(rate, int | float):
            return None
        low, high = (getattr(operator, name)(end, rate) for end in (1e-30, 1 - 1e-12))
        if low == high:
            return bool(high)
        branches = self._record.trace.random_branches
        answer = low if len(branches) in self._unlikely else high
        return branches.setdefault(call.results[0], answer)


def _maker(value: Value) -> Call | None:
    """The call that computed `value`, before it was passed on or moved."""
    while isinstance(call := value.source, Call) and call.target in (identity, Tensor.to):
        value = call.args[0]
    return call if isinstance(call, Call) else None


def _compared(function: Any) -> Any:
    return lambda self, other: function(self.tensor, getattr(other, "tensor", other))


class TracedItem(TracedFloat):
    """What `tensor.item()` gives. It can only be compared, as a check does, or printed."""

    def __init__(self, tensor: Tensor, log: SizeLog) -> None:
        self.tensor, self.log, self._site = tensor, log, user_site()

    @property
    def formula(self) -> NoReturn:
        self.log.refuse(ConversionError("it reads a tensor's values", NEEDS_VALUES, self._site))

    __eq__, __ne__ = _compared(operator.eq), _compared(operator.ne)
    __lt__, __le__ = _compared(operator.lt), _compared(operator.le)
    __gt__, __ge__ = _compared(operator.gt), _compared(operator.ge)

    def __format__(self, spec: str = "") -> str:
        return "a tensor's value"

    __repr__ = __format__
