"""Reads signatures and annotations of users' code, in which a name may not be defined yet.

From Python 3.14 an annotation is evaluated when it is first read. `inspect.signature` then raises
`NameError` for a name that is defined later, or imported only under `TYPE_CHECKING`.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

if sys.version_info >= (3, 14):
    from annotationlib import Format

    def signature_of(function: Callable[..., Any]) -> inspect.Signature:
        """`inspect.signature`, with a `ForwardRef` for each name that is not defined."""
        return inspect.signature(function, annotation_format=Format.FORWARDREF)

    def annotations_of(owner: Any) -> dict[str, Any]:
        """`inspect.get_annotations`, with a `ForwardRef` for each name that is not defined."""
        return inspect.get_annotations(owner, format=Format.FORWARDREF)

else:
    signature_of: Callable[[Callable[..., Any]], inspect.Signature] = inspect.signature
    annotations_of: Callable[[Any], dict[str, Any]] = inspect.get_annotations
