"""Checks an annotation that has no shape with typeguard. It is imported on first use."""

from typing import Any

import typeguard
from typeguard import TypeCheckError, TypeCheckMemo

_THOROUGH = typeguard.TypeCheckConfiguration(
    forward_ref_policy=typeguard.ForwardRefPolicy.ERROR,
    collection_check_strategy=typeguard.CollectionCheckStrategy.ALL_ITEMS,
)


def type_error(
    value: Any, annotation: Any, label: str, scope: dict[str, Any], owner: type | None
) -> TypeCheckError | None:
    """typeguard's error for `value`, or None if it passes."""
    memo = TypeCheckMemo(scope, {}, self_type=owner, config=_THOROUGH)
    try:
        typeguard.check_type_internal(value, annotation, memo)
    except TypeCheckError as error:
        error.append_path_element(label)
        return error
    return None
