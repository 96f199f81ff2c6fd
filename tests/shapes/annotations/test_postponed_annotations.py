from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Annotated

import pytest
import torch
from torch import Tensor, ones
from typeguard import TypeCheckError, check_type, typechecked

import ranvier as rv

if TYPE_CHECKING:
    from decimal import Decimal

Vector = Annotated[Tensor, rv.Shape("n")]


def test_local_and_class_names_resolve_even_when_defined_later():
    def make():
        Row = Annotated[Tensor, rv.Shape("1 n")]

        class Table:
            Column = Annotated[Tensor, rv.Shape("n 1")]

            def list(self):
                pass

            @rv.checked
            def join(self, row: Row, columns: list[Column]) -> Table:
                return self

        return Table()

    table = make()
    table.join(ones(1, 2), [ones(2, 1)])
    with pytest.raises(rv.ShapeError, match="n is 2 in row"):
        table.join(ones(1, 2), [ones(3, 1)])


def test_a_name_defined_later_resolves_when_the_first_call_is_compiled():
    @rv.checked
    def double(x: Later) -> Later:
        return 2 * x

    Later = Annotated[Tensor, rv.Shape("2")]
    compiled = torch.compile(double, fullgraph=True, backend="eager")
    assert compiled(ones(2)).sum() == 4
    with pytest.raises(Exception, match="axis 0 is 3, not 2"):
        compiled(ones(3))


def test_an_annotation_that_cannot_be_resolved_is_reported_at_every_call():
    @rv.checked
    def price(x: Vector, amount: Decimal):
        pass

    for _ in range(2):
        with pytest.raises(NameError, match="price: cannot resolve the annotation of amount"):
            price(ones(1), 1)


def test_a_dataclass_inherits_fields_and_may_name_itself():
    @dataclasses.dataclass
    class Base:
        x: Vector

    @rv.checked
    @dataclasses.dataclass
    class Link(Base):
        y: Vector
        rest: Link | None = None

        def __post_init__(self):
            self.y = torch.as_tensor(self.y)

    Link(ones(1), [1.0], Link(ones(2), ones(2)))
    with pytest.raises(rv.ShapeError, match="n is 1 in x"):
        Link(ones(1), [1.0, 2.0])


@typechecked
def stack(first: Vector, rest: list[Vector], cut: int = 0) -> Annotated[Tensor, rv.Shape("_ n")]:
    return torch.stack([first, *rest])[:, cut:]


def test_typechecked_binds_names_across_items_arguments_and_the_result():
    for n in (2, 3):
        stack(ones(n), [ones(n)])
    with pytest.raises(TypeCheckError, match=r"rest\[1\] has shape \(3,\).* n is 2 in first"):
        stack(ones(2), [ones(2), ones(3)])
    with pytest.raises(rv.ShapeError, match="the return value .* n is 2 in first"):
        stack(ones(2), [], 1)
    with pytest.raises(TypeCheckError, match="not an instance of torch.Tensor"):
        stack([1.0], [])
    with rv.checks(False):
        assert stack(ones(2), [], 1).shape == (1, 1)


def test_typechecked_follows_references_and_forgets_failed_arms():
    class Block:
        width = 3

        @typechecked
        def forward(
            self,
            x: Annotated[Tensor, rv.Shape("n 1")] | Annotated[Tensor, rv.Shape("_ {self.width}")],
            y: Vector,
        ):
            pass

    Block().forward(ones(2, 3), ones(5))
    with pytest.raises(TypeCheckError, match=r"\{self.width\} is 3"):
        Block().forward(ones(2, 4), ones(5))


def test_separate_check_type_calls_share_no_names():
    assert [len(check_type(ones(n), Vector)) for n in (2, 3)] == [2, 3]
    with pytest.raises(TypeCheckError):
        check_type(ones(2, 2), Vector)


def test_running_a_notebook_cell_again_uses_the_new_class():
    cell = """
class Node:
    @rv.checked
    def same(self) -> "Node":
        return self

node = Node()
"""
    namespace = {"rv": rv}
    for _ in range(2):
        exec(cell, namespace)
        assert namespace["node"].same() is namespace["node"]
