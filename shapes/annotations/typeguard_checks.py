"""Asks typeguard about an annotation that holds no shape. It is imported when one is met."""

from typing import Any

import typeguard
from typeguard import TypeCheckError, TypeCheckMemo

_THOROUGH = typeguard.TypeCheckConfiguration(
    forward_ref_policy=typeguard.ForwardRefPolicy.ERROR,
    collection_check_strategy=typeguard.CollectionCheckStrategy.ALL_ITEMS,
)


def objection(
    value: Any, annotation: Any, label: str, scope: dict[str, Any], owner: type | None
) -> TypeCheckError | None:
    """What typeguard has against `value`, if anything."""
    memo = TypeCheckMemo(scope, {}, self_type=owner, config=_THOROUGH)
    try:
        typeguard.check_type_internal(value, annotation, memo)
    except TypeCheckError as error:
        error.append_path_element(label)
        return error
    return None
