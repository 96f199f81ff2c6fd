"""The error for a module that cannot be converted."""

from __future__ import annotations

import linecache

from ...shapes.callsite import Site, user_site
from ...shapes.errors import printable

KEEP_AS_LAYER = "move that code into an rv.Layer, which from_torch keeps whole"


class ConversionError(ValueError):
    """A module does something that a model's steps cannot.

    Args:
        fact: What it does, as in "it branches on a tensor's values".
        hint: The way out.
        site: Where it does that. By default, the user's line that is running.
        who: The module's class.
    """

    def __init__(
        self,
        fact: str,
        hint: str = KEEP_AS_LAYER,
        site: Site | None = None,
        who: str = "the module",
    ) -> None:
        super().__init__(fact)
        self.fact, self.hint, self.site = fact, hint, site or user_site()
        self.who = who

    def __str__(self) -> str:
        source = printable(linecache.getline(*self.site).strip())
        place = f"at {self.site}: {source}" if source else f"at {self.site}"
        return f"cannot convert {self.who}: {self.fact}\n  {place}\n  hint: {self.hint}"


class UnsavableCall(ConversionError):
    """A module calls a function that is not on the list of those that a file may name."""

    def __init__(self, name: str) -> None:
        super().__init__(f"it calls {name}, which a saved model may not")
