import copy
import dataclasses
import functools
import gc
import operator
import pickle
import weakref
from collections import OrderedDict, UserDict, defaultdict, deque
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from torch.utils import _pytree as pytree

from ranvier import Input, Model, ShapeError, functional as F
from ranvier.functional.trees.paths import leaves_by_path, with_leaves
from ranvier.shapes.symbolic import Symbolic


class Point(NamedTuple):
    x: object
    y: object


@dataclasses.dataclass(frozen=True)
class Frozen:
    weight: object
    bias: object = None


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


@dataclasses.dataclass
class Tagged:
    value: object
    tag: str


pytree.register_pytree_node(
    Tagged, lambda box: ([box.value], box.tag), lambda values, tag: Tagged(*values, tag)
)

CONTAINERS = {
    "dict": lambda a, b: {"z": a, "a": b, "none": None},
    "list": lambda a, b: [a, [], b],
    "tuple": lambda a, b: (a, (b,)),
    "namedtuple": Point,
    "OrderedDict": lambda a, b: OrderedDict(z=a, a=b),
    "defaultdict": lambda a, b: defaultdict(list, z=a, a=b),
    "dataclass": Frozen,
    "slots": lambda a, b: Slotted([a, b]),
    "registered": lambda a, b: Tagged((a, b), "tag"),
    "deque": lambda a, b: deque([a, b]),
    "UserDict": lambda a, b: UserDict(z=a, a=b),
    "structseq": lambda a, b: torch.return_types.max((a, b)),
}
each_container = pytest.mark.parametrize("make", CONTAINERS.values(), ids=CONTAINERS)

trees = st.recursive(
    st.integers(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.builds(Point, inner, inner)
        | st.dictionaries(st.text(max_size=2) | st.integers(), inner, max_size=3)
    ),
)


@each_container
def test_types_and_key_order_are_kept(make):
    tree = make(1, 2)
    assert repr(F.deep_new(tree, lambda x: 10 * x)) == repr(make(10, 20))
    assert repr(F.deep_merge(tree, make(10, 20), operator.sub)) == repr(make(-9, -18))
    assert repr(F.deep_map(lambda *xs: sum(xs), tree, tree, tree)) == repr(make(3, 6))
    assert F.deep_reduce(tree, [], lambda leaf, seen: [*seen, leaf]) == [1, 2]
    assert F.deep_map_reduce(tree, 5, lambda leaf, n: (n, n + leaf)) == (make(5, 6), 8)


@each_container
def test_a_structure_compares_copies_and_pickles(make):
    leaves, structure = F.deep_flatten(make(1, 2))
    assert structure.paths == tuple(leaves)
    assert structure != F.deep_flatten(make(1, [2]))[1]
    same = F.deep_flatten(make("a", "b"))[1]
    for twin in (same, copy.deepcopy(structure), pickle.loads(pickle.dumps(structure))):
        assert twin == structure
        assert hash(twin) == hash(structure)
        assert repr(F.deep_unflatten(twin, iter([3, 4]))) == repr(make(3, 4))


@given(trees)
def test_agrees_with_torchs_pytree(tree):
    leaves, structure = F.deep_flatten(tree)
    assert list(leaves.values()) == pytree.tree_leaves(tree)
    assert F.deep_unflatten(structure, dict(reversed(leaves.items()))) == tree
    other = pytree.tree_map(lambda x: x * x, tree)
    assert F.deep_merge(tree, other, operator.sub) == pytree.tree_map(operator.sub, tree, other)


@each_container
def test_leaves_are_read_and_replaced_by_path(make):
    leaves = leaves_by_path(make(1, 2))
    assert list(leaves.items()) == list(F.deep_flatten(make(1, 2))[0].items())
    assert repr(with_leaves(make(1, 2), {list(leaves)[1]: 5})) == repr(make(1, 5))


def test_paths_hold_keys_indices_and_field_names():
    leaves, structure = F.deep_flatten({"a": [Point(1, Frozen(2))], 7: (3,)})
    assert leaves == {("a", 0, "x"): 1, ("a", 0, "y", "weight"): 2, (7, 0): 3}
    assert (
        repr(structure) == "Structure({'a': [Point(x=*, y=Frozen(weight=*, bias=None))], 7: (*,)})"
    )


@pytest.mark.parametrize("right", [dict, OrderedDict, UserDict])
def test_mappings_pair_by_key(right):
    merged = F.deep_merge({"w": 1, "b": 2}, right(b=20, w=10), operator.add)
    assert repr(merged) == "{'w': 11, 'b': 22}"


def test_other_things_are_leaves():
    @dataclasses.dataclass
    class Symbol(Symbolic):
        shape: tuple

    things = ["ab", b"ab", slice(1), torch.Size([1, 2]), np.ones(2), {1}, Frozen, Symbol((1,))]
    for thing in [*things, torch.nn.Sequential(torch.nn.ReLU())]:
        assert F.deep_flatten(thing)[0][()] is thing


def test_a_dataclass_is_not_initialized_twice():
    @dataclasses.dataclass
    class Scaled:
        value: int
        factor: dataclasses.InitVar[int]

        def __post_init__(self, factor):
            self.value *= factor
            self.negated = -self.value

        @functools.cached_property
        def square(self):
            return self.value**2

    scaled = Scaled(1, 3)
    assert scaled.square == 9
    doubled = F.deep_new(scaled, lambda x: 2 * x)
    assert (doubled.value, doubled.negated, doubled.square) == (6, -6, 36)


@pytest.mark.parametrize(
    ("left", "right", "fact"),
    [
        ({"w": 1, "b": 2}, {"w": 1, "c": 2}, "only the first has 'b'; only the second has 'c'"),
        ({"w": 1}, defaultdict(int), "only the first has 'w'"),
        ([1], [1, 2], "list of length 1 against list of length 2"),
        ([1], (1,), "list of length 1 against tuple of length 1"),
        (1, [1], "a leaf (int) against list of length 1"),
        (None, 1, "None against a leaf (int)"),
        (Point(1, 2), Frozen(1, 2), "Point of length 2 against Frozen of length 2"),
        (Tagged(1, "a"), Tagged(1, "b"), "Tagged holds 'a' against 'b'"),
    ],
)
@pytest.mark.parametrize("count", [1, 2])
def test_a_mismatch_gives_its_path(left, right, fact, count):
    with pytest.raises(ValueError) as caught:
        F.deep_map(max, {"net": [0, left]}, *[{"net": [0, right]}] * count)
    assert str(caught.value) == f"containers differ at ['net'][1]: {fact}"


@pytest.mark.parametrize(
    "walk",
    [
        F.deep_flatten,
        F.zeros_like,
        lambda tree: F.deep_merge(tree, tree, max),
        leaves_by_path,
        lambda tree: with_leaves(tree, {}),
    ],
)
def test_a_cycle_is_refused_but_sharing_and_depth_are_not(walk):
    shared = deep = [1]
    for _ in range(50):
        deep = [shared, deep]
    assert walk(deep)
    tree = {"a": {"b": [1]}}
    tree["a"]["b"].append(tree["a"])
    with pytest.raises(ValueError, match=r"cycle: \['a'\]\['b'\]\[1\] leads back to \['a'\]$"):
        walk(tree)


@pytest.mark.parametrize(
    ("leaves", "message"),
    [
        ([1], "expected 2 leaves, got 1"),
        ([1, 2, 3], "expected 2 leaves, got 3"),
        ({(0,): 1}, r"no leaf was given for the path \(1,\)"),
        ({(0,): 1, (1,): 2, (2,): 3}, r"no leaf at the path \(2,\)"),
    ],
)
def test_unflatten_refuses_the_wrong_leaves(leaves, message):
    with pytest.raises(ValueError, match=message):
        F.deep_unflatten(F.deep_flatten([1, 2])[1], leaves)


def test_gradients_flow():
    x = torch.tensor(3.0, requires_grad=True)
    squares = F.deep_merge({"x": [x]}, F.deep_new({"x": [x]}, torch.clone), operator.mul)
    F.deep_reduce(squares, 0, operator.add).backward()
    assert x.grad == 6


def test_leaves_are_freed_without_the_garbage_collector():
    gc.disable()
    try:
        leaf = torch.ones(1)
        alive = weakref.ref(leaf)
        F.deep_map_reduce(F.deep_new([leaf], lambda x: x), 0, lambda x, n: (x, n))
        del leaf
        assert alive() is None
    finally:
        gc.enable()


def test_everything_compiles_to_one_graph():
    def work(tree):
        doubled = F.deep_merge(tree, F.deep_new(tree, torch.neg), operator.sub)
        leaves, structure = F.deep_flatten(F.deep_map(torch.addcmul, tree, tree, doubled))
        rebuilt = F.deep_unflatten(structure, leaves)
        F.assert_trees_equal_shapes(rebuilt, F.full_like(tree, 2))
        shifted, _ = F.deep_map_reduce(rebuilt, 0, lambda leaf, n: (leaf + n, n + 1))
        return shifted, F.deep_reduce(shifted, 0, operator.add)

    tree = [make(*torch.rand(2, 3)) for name, make in CONTAINERS.items() if name != "UserDict"]
    assert repr(torch.compile(work, fullgraph=True, backend="eager")(tree)) == repr(work(tree))


def test_compiled_code_keeps_what_post_init_stored():
    @dataclasses.dataclass
    class Derived:
        value: object

        def __post_init__(self):
            self.double = 2 * self.value

    negate = torch.compile(lambda tree: F.deep_new(tree, torch.neg), backend="eager")
    assert negate(Derived(torch.ones(1))).double == -2


@pytest.mark.interop
def test_a_hugging_face_output_survives_a_round_trip():
    from transformers.modeling_outputs import BaseModelOutput

    x = torch.ones(2)
    output = BaseModelOutput(last_hidden_state=x, attentions=(x, x))
    leaves, structure = F.deep_flatten(output)
    assert list(leaves) == [("last_hidden_state",), ("attentions", 0), ("attentions", 1)]
    rebuilt = F.deep_unflatten(pickle.loads(pickle.dumps(structure)), leaves)
    assert repr(rebuilt) == repr(output)
    assert rebuilt[0] is rebuilt.last_hidden_state is x
    summed = F.deep_merge(output, {"attentions": (1, 2), "last_hidden_state": 3}, operator.add)
    assert summed.attentions[1].tolist() == [3, 3]


class TestComparisons:
    def test_close_trees_may_differ_in_order_dtype_and_leaf_type(self):
        actual = {"a": torch.tensor([0.1]).half(), "b": 0.1, "c": "text", "d": torch.tensor(3)}
        F.assert_trees_close(actual, {"d": 3, "c": "text", "b": 0.1 + 1e-9, "a": np.array([0.1])})
        with pytest.raises(ValueError, match=r"at \['a'\]"):
            F.assert_trees_close(actual, {**actual, "a": np.array([0.1])}, rtol=0, atol=1e-9)

    @pytest.mark.parametrize(
        ("a", "b"), [(1.0, 1.0001), (2**53, 2**53 + 1), (np.nan, np.nan), ("a", "b"), ("a", 1)]
    )
    def test_a_difference_gives_its_path(self, a, b):
        with pytest.raises(ValueError, match=r"at \['x'\]\[0\], .* against "):
            F.assert_trees_close({"x": [a]}, {"x": [b]})

    def test_the_worst_element_is_named(self):
        with pytest.raises(ValueError, match=r"2 of 3 values differ.* 0.0 against 5.0 at \(2,\)"):
            F.assert_trees_close(torch.zeros(3), torch.tensor([1.0, 0.0, 5.0]))

    def test_tolerances_and_nans_can_be_allowed(self):
        F.assert_trees_close([1.0, np.nan], [1.05, np.nan], rtol=0.1, equal_nan=True)
        with pytest.raises(ValueError):
            F.assert_trees_close([1.0, np.nan], [1.05, np.nan], rtol=0.01, equal_nan=True)

    @pytest.mark.parametrize("check", [F.assert_trees_close, F.assert_trees_equal_shapes])
    def test_shapes_never_broadcast(self, check):
        with pytest.raises(ShapeError, match=r"at \['w'\], \(2,\) against \(2, 1\)"):
            check({"w": torch.ones(2)}, {"w": torch.ones(2, 1)})
        with pytest.raises(ValueError, match="only the second has 'b'"):
            check({"w": 1}, {"w": 1, "b": 2})

    def test_closeness_is_checked_when_compiled(self):
        def work(a, b):
            F.assert_trees_close({"x": a}, {"x": b})
            return a + b

        compiled = torch.compile(work, fullgraph=True, backend="eager")
        assert compiled(torch.ones(1), torch.ones(1)) == 2
        with pytest.raises(RuntimeError, match=r"differ at \['x'\]"):
            compiled(torch.ones(1), torch.zeros(1))


@pytest.mark.parametrize("odd", [(1, 2), (), (1,), (1, (2,)), (1, None), [1, 2], Point(1, 2), 1])
@pytest.mark.parametrize("outer", [list, tuple])
def test_many_rows_merge_as_few_do(outer, odd):
    left = outer([*[(i, -i) for i in range(40)], odd])
    right = F.deep_new(left, lambda x: 3 * x)
    assert repr(F.deep_merge(left, right, operator.sub)) == repr(F.deep_new(left, lambda x: -2 * x))
    with pytest.raises(ValueError, match=r"differ at \[40\]"):
        F.deep_merge(left, outer([*right[:-1], (1, 2, 3)]), operator.sub)
    assert F.deep_merge(outer([()] * 40), outer([()] * 40), operator.sub) == outer([()] * 40)


def test_a_defaultdict_subclass_keeps_its_own_factory():
    class Tree(defaultdict):
        def __init__(self):
            super().__init__(Tree)

    tree = Tree()
    tree["a"]["b"] = 1
    mapped = F.deep_new(tree, operator.neg)
    assert mapped == {"a": {"b": -1}}
    assert type(mapped) is type(mapped["new"]) is Tree


@pytest.mark.parametrize(("base", "items"), [(dict, {"a": 1}), (list, [1])])
def test_a_container_that_cannot_be_rebuilt_is_refused(base, items):
    class Named(base):
        def __init__(self, name, items=()):
            super().__init__(items)

    class Sized(base):
        def __init__(self, size, items):
            super().__init__(items)

    for cls in (Named, Sized):
        with pytest.raises(TypeError, match=f"{cls.__name__}.*register_pytree_node"):
            F.deep_new(cls(0, items), operator.neg)


@pytest.mark.parametrize("options", [{"atol": 0.5}, {"equal_nan": True}])
def test_large_integers_are_compared_exactly(options):
    with pytest.raises(ValueError, match="against"):
        F.assert_trees_close(2**60, 2**60 + 1, **options)
    F.assert_trees_close(torch.tensor(1, dtype=torch.uint8), np.uint8(2), atol=1)


class Batch(dict):
    def __init__(self, items, source=None):
        super().__init__(items)
        self.source = source


class Wrapped(UserDict):
    source = None


class Pairs(Mapping):
    """Keeps its items in an attribute that is no mapping."""

    def __init__(self, items):
        self.pairs = list(items.items())

    def __getitem__(self, key):
        return dict(self.pairs)[key]

    def __iter__(self):
        return iter(dict(self.pairs))

    def __len__(self):
        return len(self.pairs)


class Mirrored(dict):
    def __init__(self, items):
        super().__init__(items)
        self.__dict__.update(items)

    @functools.cached_property
    def double(self):
        return 2 * self.a


WITH_ATTRIBUTES = {
    "OrderedDict": lambda: OrderedDict(a=1),
    "dict": lambda: Batch({"a": 1}),
    "slots": lambda: type("Slots", (dict,), {"__slots__": ("source",)})(a=1),
    "defaultdict": lambda: type("Counts", (defaultdict,), {})(int, a=1),
    "UserDict": lambda: Wrapped(a=1),
    "Mapping": lambda: Pairs({"a": 1}),
    "mirrored": lambda: Mirrored({"a": 1}),
    "list": lambda: type("Items", (list,), {})([1]),
    "named tuple": lambda: type("Place", (Point,), {})(1, None),
}


@pytest.mark.parametrize("kind", WITH_ATTRIBUTES)
def test_a_container_keeps_its_attributes_and_gets_the_new_leaves(kind):
    tree = WITH_ATTRIBUTES[kind]()
    tree.source = torch.ones(2)
    other = F.deep_new(tree, lambda x: 3 * x)
    assert other.source is tree.source
    other.source = torch.zeros(2)
    structure = F.deep_flatten(tree)[1]
    assert structure == F.deep_flatten(other)[1]
    for result in (F.deep_merge(tree, other, operator.add), F.deep_unflatten(structure, [4])):
        assert type(result) is type(tree)
        assert result.source is tree.source
        assert [[*F.deep_flatten(x)[0].values()] for x in (tree, result)] == [[1], [4]]


def test_attributes_that_repeat_the_items_are_not_carried_over():
    tree = Mirrored({"a": 1})
    assert tree.double == 2
    mapped = F.deep_new(tree, operator.neg)
    assert (mapped.a, mapped.double) == (-1, -2)


def test_a_structure_keeps_no_leaf_alive():
    leaf = torch.ones(1)
    structure, reference = F.deep_flatten(Wrapped(a=leaf))[1], weakref.ref(leaf)
    del leaf
    assert reference() is None
    assert F.deep_unflatten(structure, [2]) == {"a": 2}


def test_a_mapped_state_dict_is_not_read_as_one_of_an_old_version():
    state = torch.nn.Sequential(torch.nn.BatchNorm1d(2)).state_dict()
    assert F.zeros_like(state)._metadata["0"] == {"version": 2}


@pytest.mark.parametrize("kind", [OrderedDict, functools.partial(defaultdict, list)])
def test_the_standard_mappings_compile(kind):
    def negated(tree):
        leaves, structure = F.deep_flatten(tree)
        return F.deep_new(F.deep_unflatten(structure, leaves), torch.neg)

    result = torch.compile(negated, fullgraph=True, backend="eager")(kind(w=torch.ones(())))
    assert (type(result), result) == (type(kind()), {"w": -1})


@pytest.mark.parametrize(
    ("tree", "path"),
    [
        ({"a": [1, {"b": 0}]}, "['a'][1]['b']"),
        ({"a": [1, 0]}, "['a'][1]"),
        (Point(1, Fraction(0)), "['y']"),
        ({"rows": [(1, 1)] * 20 + [(1, 0)]}, "['rows'][20][1]"),
    ],
)
def test_an_error_at_a_leaf_gets_one_note_with_its_path(tree, path):
    def invert(x, *_):
        return 1 / x, None

    for call in (
        lambda: F.deep_new(tree, invert),
        lambda: F.deep_merge(tree, tree, invert),
        lambda: F.deep_map(invert, tree, tree, tree),
        lambda: F.deep_reduce(tree, None, invert),
        lambda: F.deep_map_reduce(tree, None, invert),
    ):
        with pytest.raises(ZeroDivisionError) as caught:
            call()
        assert caught.value.__notes__ == [f"at the leaf {path}"]


@pytest.mark.parametrize("make", CONTAINERS.values(), ids=CONTAINERS)
@pytest.mark.parametrize("only", [float, (torch.Tensor, float), float | bytes])
def test_only_keeps_leaves_of_other_types(make, only):
    tree, doubled = make("name", [1.5, 2]), repr(make("name", [3.0, 2]))
    other = make("other", [1.5, 7])
    assert repr(F.deep_new(tree, lambda x: 2 * x, only=only)) == doubled
    assert repr(F.deep_merge(tree, other, operator.add, only=only)) == doubled
    assert repr(F.deep_map(lambda *xs: sum(xs[1:]), tree, other, other, only=only)) == doubled
    assert F.deep_reduce(tree, 1, operator.add, only=only) == 2.5
    mapped, count = F.deep_map_reduce(tree, 0, lambda x, n: (2 * x, n + 1), only=only)
    assert (repr(mapped), count) == (doubled, 1)
    leaves, structure = F.deep_flatten(tree, only=only)
    assert list(leaves.values()) == [1.5] and structure.paths == tuple(leaves)
    assert repr(F.deep_unflatten(structure, [3.0])) == doubled


def test_structures_compare_without_the_leaves_that_they_keep():
    a, b = (F.deep_flatten([1, np.arange(n)], only=int)[1] for n in (2, 3))
    assert a == b != F.deep_flatten([1, 2], only=int)[1]
    assert repr(a) == "Structure([*, array([0, 1])])"


def test_only_tensors_takes_symbols_and_compiles():
    def negated(tree):
        leaves, structure = F.deep_flatten(tree, only=torch.Tensor)
        return F.deep_new(F.deep_unflatten(structure, leaves), torch.neg, only=torch.Tensor)

    x, batch = Input("n"), {"x": torch.ones(()), "file": "cat.png"}
    model = Model(x, negated({**batch, "x": x})["x"])
    assert model(torch.ones(1)) == -1
    assert torch.compile(negated, fullgraph=True, backend="eager")(batch) == {**batch, "x": -1}


@pytest.mark.parametrize("only", ["tensor", torch.tensor, [int], dict, (int, list)])
def test_only_refuses_what_no_leaf_can_be(only):
    with pytest.raises(TypeError, match="^only "):
        F.deep_new([], abs, only=only)
