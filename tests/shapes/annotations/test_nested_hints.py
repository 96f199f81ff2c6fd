"""A shape is checked, with the call's names, wherever an annotation or a decorator hides it."""

import collections
import dataclasses
import functools
import sys
import textwrap
import types
import typing
from typing import Generic, NamedTuple, NewType, TypedDict, TypeVar

import pytest
import torch
from torch import Tensor, ones
from typeguard import TypeCheckError, check_type
from typing_extensions import ReadOnly, TypeAliasType

import ranvier as rv
from ranvier import optimizers
from ranvier.shapes.signatures import signature_of
from tests.shapes.annotations.test_checked import shaped, taking

T = TypeVar("T")
Row = shaped("n")


def since(minor):
    return pytest.mark.skipif(sys.version_info < (3, minor), reason=f"needs Python 3.{minor}")


def run(source, scope=None):
    """Run code that Python 3.11 could not parse or evaluate, and return its names."""
    scope = dict(globals()) if scope is None else scope
    exec(textwrap.dedent(source), scope)
    return scope


@dataclasses.dataclass
class Sample:
    row: Row
    mask: Row = None
    note: "Missing" = 0  # noqa: F821
    count: int = "only shapes are checked"


@dataclasses.dataclass
class Holder(Generic[T]):
    item: T


@dataclasses.dataclass
class Postponed:
    row: "Row"


class Labelled(NamedTuple, Generic[T]):
    row: Row
    label: T


class Entry(TypedDict, Generic[T]):
    item: ReadOnly[T]
    extra: "ReadOnly[typing.NotRequired[int]]"


# An annotation that holds `Row`, and how to put a tensor there.
HIDDEN = {
    "dataclass": (Sample, Sample),
    "optional field": (Sample, lambda x: Sample(ones(2), x)),
    "postponed field": (Postponed, Postponed),
    "generic dataclass": (Holder[Row], Holder),
    "nested dataclass": (Holder[Holder[Row]], lambda x: Holder(Holder(x))),
    "generic NamedTuple": (Labelled[str], lambda x: Labelled(x, "")),
    "NamedTuple's argument": (Labelled[Row], lambda x: Labelled(ones(2), x)),
    "ReadOnly": (Entry[Row], lambda x: {"item": x}),
    "bound": (TypeVar("Bound", bound=Row), lambda x: x),
    "postponed bound": (TypeVar("Bound", bound="Row"), lambda x: x),
    "constraint": (TypeVar("Either", Row, str), lambda x: x),
    "NewType": (NewType("Fresh", Row), lambda x: x),
    "alias": (TypeAliasType("Alias", Row), lambda x: x),
    "generic alias": (TypeAliasType("Many", list[T], type_params=(T,))[Row], lambda x: [x]),
    "ChainMap": (collections.ChainMap[str, Row], lambda x: collections.ChainMap({"x": x})),
}


@pytest.mark.parametrize(("hint", "wrap"), HIDDEN.values(), ids=HIDDEN)
def test_names_are_shared_with_a_hidden_shape(hint, wrap):
    function = taking(Row, hint)
    for _ in range(2):
        function(ones(2), wrap(ones(2)))
        with pytest.raises(rv.ShapeError, match="axis 0 is 3, but n is 2 in a"):
            function(ones(2), wrap(ones(3)))
        with pytest.raises(TypeCheckError):
            function(ones(2), 1)


@pytest.mark.parametrize(("hint", "wrap"), HIDDEN.values(), ids=HIDDEN)
def test_typeguard_checks_a_hidden_shape_in_every_item(hint, wrap):
    check_type([wrap(ones(2))] * 2, list[hint])
    with pytest.raises(rv.ShapeError):
        check_type([wrap(ones(2)), wrap(ones(3))], list[hint])
    with pytest.raises(rv.ShapeError):
        check_type(wrap(ones(2, 2)), hint)


@dataclasses.dataclass
class Image:
    pixels: shaped("n 2*{channels}")
    channels: int


def test_a_fields_reference_is_to_its_own_instance():
    @rv.checked
    def function(images: list[Image], x: shaped("n {channels}"), channels: int):
        pass

    function([Image(ones(5, 2), 1), Image(ones(5, 6), 3)], ones(5, 7), 7)
    with pytest.raises(rv.ShapeError, match=r"\{images\[1\].channels\} is 2"):
        function([Image(ones(5, 2), 1), Image(ones(5, 6), 2)], ones(5, 7), 7)


def test_a_dataclass_argument_and_a_broadcast_run_compile():
    function = taking(shaped("n *#rest"), Image, shaped("*#rest"))
    compiled = torch.compile(
        lambda x, y: function(x, Image(y, 1), x[0, :1]) + 1, fullgraph=True, backend="eager"
    )
    assert compiled(ones(5, 3), ones(5, 2)).sum() == 30
    with pytest.raises(Exception, match="axis 0 is 4, but n is 5 in a"):
        compiled(ones(5, 3), ones(4, 2))


def test_a_field_is_read_with_the_names_of_its_own_module(monkeypatch):
    other = types.ModuleType("other")
    monkeypatch.setitem(sys.modules, "other", other)
    vars(other).update(Row=shaped("n n"), dataclasses=dataclasses)
    run("@dataclasses.dataclass\nclass Square:\n    x: 'Row'", vars(other))
    function = taking(Row, other.Square)
    function(ones(2), other.Square(ones(2, 2)))
    with pytest.raises(rv.ShapeError):
        function(ones(2), other.Square(ones(2)))


def test_a_fields_alias_may_be_defined_after_the_function():
    @dataclasses.dataclass
    class Early:
        x: "Late"

    @rv.checked
    def function(early: Early):
        pass

    Late = shaped("2")
    with pytest.raises(rv.ShapeError):
        function(Early(ones(3)))


@dataclasses.dataclass
class Ring(Generic[T]):
    row: Row
    next: "Ring[T] | None" = None


def test_a_cycle_of_dataclasses_ends():
    ring = Ring(ones(2))
    ring.next = ring
    assert taking(Ring[int])(ring) is ring


def test_a_class_has_its_decorated_methods_checked():
    class Lazy(property):
        pass

    @rv.checked
    class Tools:
        Pair = shaped("2")

        def __init__(self, x):
            self.x = x

        @functools.cached_property
        def cached(self) -> "Pair":
            return self.x

        @functools.cache  # noqa: B019
        def remembered(self) -> Pair:
            return self.x

        def _scaled(self, factor) -> Pair:
            return factor * self.x

        doubled = functools.partialmethod(_scaled, 2)

        @functools.singledispatchmethod
        def dispatched(self, factor):
            raise NotImplementedError

        @dispatched.register
        def _(self, factor: int) -> Pair:
            return self.x

        @Lazy
        def value(self):
            return self.x

        @value.setter
        def value(self, x: Pair):
            self.x = x

    for use in [
        lambda tools: tools.cached,
        lambda tools: tools.remembered(),
        lambda tools: tools.doubled(),
        lambda tools: tools.dispatched(1),
        lambda tools: setattr(tools, "value", tools.x),
    ]:
        use(Tools(ones(2)))
        with pytest.raises(rv.ShapeError):
            use(Tools(ones(3)))
    tools = Tools(ones(2))
    assert tools.cached is vars(tools)["cached"]
    assert Tools.remembered.cache_info().currsize == 1
    assert type(Tools.value) is Lazy


def test_checked_may_stand_above_a_cached_property():
    class Grid:
        @rv.checked
        @functools.cached_property
        def points(self) -> shaped("2"):
            return ones(3)

    with pytest.raises(rv.ShapeError, match="Grid.points"):
        _ = Grid().points


@since(12)
def test_type_statements_are_opened():
    scope = run("""
        type Sized[T] = typing.Annotated[T, rv.Shape("n")]
        type Tree[T] = T | list[Tree[T]]
        type Growing[T] = T | list[Growing[list[T]]]
    """)
    for hint in (scope["Sized"][Tensor], scope["Tree"][Row], scope["Growing"][Row]):
        taking(Row, hint)(ones(2), ones(2))
    for hint in (scope["Sized"][Tensor], scope["Tree"][Row]):
        with pytest.raises(rv.ShapeError, match="n is 2 in a"):
            taking(Row, hint)(ones(2), ones(3))
    taking(scope["Tree"][Row])([[ones(2)]])
    with pytest.raises(rv.ShapeError):
        taking(scope["Tree"][Row])([[ones(2, 2)]])


@since(12)
@pytest.mark.parametrize(("on_class", "on_method"), [("@rv.checked", ""), ("", "@rv.checked")])
def test_a_postponed_annotation_sees_the_type_parameters_of_its_class(on_class, on_method):
    box = run(f"""
        {on_class}
        class Box[Item: Row]:
            {on_method}
            def put(self, item: "Item", like: "Row"): ...
    """)["Box"]()
    box.put(ones(2), ones(2))
    with pytest.raises(rv.ShapeError, match="n is 2 in item"):
        box.put(ones(2), ones(3))


@since(14)
@pytest.mark.parametrize(("on_class", "on_method"), [("@rv.checked", ""), ("", "@rv.checked")])
def test_an_unquoted_annotation_may_name_its_class_each_time_that_it_is_defined(
    on_class, on_method
):
    scope = dict(globals())
    for _ in range(2):
        cell = f"""
            {on_class}
            class Node:
                {on_method}
                def join(self, other: Node, x: Row) -> Node:
                    return other
        """
        node = run(cell, scope)["Node"]()
        assert node.join(node, ones(2)) is node
        with pytest.raises(TypeCheckError):
            node.join(1, ones(2))


@since(14)
def test_an_unquoted_name_may_be_defined_later_or_never():
    scope = run("""
        @rv.checked
        def later(x: list[Later]): ...

        @rv.checked
        def never(x: Row, y: Never): ...

        @rv.checked
        @dataclasses.dataclass
        class Link:
            x: Later
            rest: Link | None = None

        Later = shaped("2")
    """)
    scope["Link"](ones(2), scope["Link"](ones(2)))
    for call in (scope["Link"], lambda x: scope["later"]([x])):
        with pytest.raises(rv.ShapeError):
            call(ones(3))
    with pytest.raises(NameError, match="never: cannot resolve the annotation of y"):
        scope["never"](ones(2), 1)


@since(14)
def test_a_signature_is_read_without_the_names_in_its_annotations():
    factory = run("def factory(rate: Missing = 2.0): return optimizers.scale(rate)")["factory"]
    assert signature_of(factory).parameters["rate"].default == 2
    assert optimizers.inject_hyperparams(factory)().init(0.0).hyperparams == {"rate": 2}
