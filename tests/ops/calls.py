"""Random calls of each entry in the table, of which torch takes some and refuses others."""

import operator

import torch
from torch.nn import functional as nnf

from ranvier.ops.table import OPERATORS, operator_for

SPACES = (torch, nnf, torch.Tensor, torch.special, torch.linalg, torch.sparse, operator)
# Where the plain name is not the function's, or is that of another with other arguments.
SPELLED = {
    "log_sigmoid": nnf.logsigmoid,
    "sparse_mm": torch.sparse.mm,
    "pad_sequence": torch.nn.utils.rnn.pad_sequence,
    "pack_padded_sequence": torch._pack_padded_sequence,
    "rmatmul": torch.Tensor.__rmatmul__,
    "getitem": operator.getitem,
    "setitem": torch.Tensor.__setitem__,
    "where_indices": torch.where,
    "unfold": torch.Tensor.unfold,
    **{name: getattr(operator, f"{name}_") for name in ("and", "or")},
    **{name: operator.attrgetter(name) for name in ("T", "H", "mT", "mH", "data")},
    **{name: getattr(torch.Tensor, name) for name in ("float", "double", "half", "bfloat16")},
    **{name: getattr(torch.Tensor, name) for name in ("long", "int", "short", "bool", "cpu")},
}


def function_named(name):
    """The public function of that name, or its in-place form if there is no other."""
    if name in SPELLED:
        return SPELLED[name]
    spaces = (nnf, *SPACES) if OPERATORS[name].family not in ("cast", "elementwise") else SPACES
    found = (getattr(space, name + end, None) for end in ("", "_") for space in spaces)
    return next(f for f in found if callable(f) and operator_for(f, (0, 0, 0), {}))


class Draw:
    """Arguments that usually fit each other."""

    def __init__(self, name, random):
        self.name, self.random, self.pick = name, random, random.choice

    def size(self, usual=None):
        if usual is not None and self.random.random() < 0.9:
            return usual
        return self.random.randint(1, 4)

    def tensor(self, *shape, dtype=torch.float32):
        shape = [self.size(size) for size in shape]
        return (torch.rand(shape) if dtype.is_floating_point else torch.zeros(shape)).to(dtype)

    def indices(self, *shape):
        return self.tensor(*shape, dtype=torch.int64)

    def any(self, ranks=(0, 1, 2, 2, 3, 3, 4)):
        return self.tensor(*[None] * self.pick(ranks))

    def like(self, x, **options):
        return self.tensor(*x.shape, **options)

    def broadcasting(self, x, **options):
        shape = [self.pick([size, size, 1]) for size in x.shape]
        return self.tensor(*shape[self.pick([0, 0, 1]) :], **options)

    def dim(self, x):
        return self.random.randint(-x.ndim - 1, max(x.ndim, 1))

    def dims(self, x):
        return self.random.sample(range(x.ndim), x.ndim)

    def maybe(self, *args):
        return args[: self.random.randint(0, len(args))]


def elementwise(d, x):
    a, b, mask = d.broadcasting(x), d.broadcasting(x), d.broadcasting(x, dtype=torch.bool)
    whole, logic = x.long(), (x > 0, mask)
    return [
        *[(x,), (x, a), (x, a, b), (x, mask, 1.0), (mask, x, a), (x, 0.5, 1.0), (x, 0.5)],
        *[(whole,), (whole, a.long() + 1), logic, logic[:1], (x.cfloat(),)],
    ]


def along(d, x):
    dim = d.dim(x)
    return [(x,), (x, dim), (x, dim, True), (x, d.dims(x)[:2]), (x, 1, dim), (x, 0.5, dim, True)]


def shuffle(d, x):
    dim, index, mask = d.dim(x), d.like(x, dtype=torch.int64), d.like(x, dtype=torch.bool)
    return [
        *[(x,), (x, dim), (x, [dim]), (x, 1.0), (x, d.like(x)), (x, 2, dim, 1.0), (x, ..., 1.0)],
        *[(x, dim, index, d.like(x), *d.maybe("sum")), (x, dim, d.indices(None), 1.0)],
        *[(x, (d.indices(None),), d.tensor()), (x, mask, torch.ones(256)), (x, d.tensor(1))],
    ]


def products(d, x):
    k, lead = x.shape[-1:], x.shape[:-2]
    others = d.tensor(*k), d.tensor(*k, None), d.tensor(*lead, *k, None), d.tensor(None, *k)
    return [*((x, y) for y in others), *((d.tensor(), x, y) for y in others)]


def einsum(d, x):
    a, b = d.tensor(2, 3, 4), d.tensor(2, 4, 3)
    terms = "bij,bjk->bik", "...ij,...jk", "bij,bjk->bz", "bii,bjk->k", "ij,bjk->i", "bij->j"
    return [(d.pick(terms), a, b), ("...i->...", x)]


def convolution(d, x):
    rank = d.pick([1, 2, 3])
    return [(d.tensor(*d.maybe(2), 3, *[4] * rank), d.tensor(3, 3, *[2] * rank))]


def pool(d, x):
    x = d.tensor(2, 4, *[4] * d.pick([1, 2, 3]))
    return [(x, 2), (x, 2, 2), (x, d.like(x, dtype=torch.int64), 2)]


def cell(d, x):
    x, h, rows = d.tensor(2, 3), d.tensor(2, 4), 4 * d.pick([1, 3, 4])
    weights = d.tensor(rows, 3), d.tensor(rows, 4)
    return [(x, h, *weights), (x, (h, h), *weights), (x, h, d.tensor(2, 3, 4))]


def recurrent(d, x):
    """These kernels check nothing, so the sizes always fit."""
    h, first = torch.zeros(1, 2, 4), d.pick([True, False])
    rows = {"lstm": 16, "gru": 12}.get(d.name, 4)
    rest = [torch.ones(rows, 3), torch.ones(rows, 4)], False, 1, 0.0, False, False, first
    x = torch.ones(2, 5, 3) if first else torch.ones(5, 2, 3)
    return [(x, (h, h) if rows == 16 else h, *rest)]


def multi_head_attention(d, x):
    query, key = d.tensor(3, 2, 4), d.tensor(1, 2, 4)
    rest = torch.ones(12, 4), None, None, None, False, 0.0, torch.ones(4, 4), None
    return [(query, key, key, 4, 2, *rest)]


def losses(d, x):
    labels = d.indices(*x.shape[:1], *x.shape[2:])
    return [(x, labels), (x, d.like(x)), (x, d.like(x), 1.0)]


def sizes(d, x):
    shape = [d.pick([d.size(size), size, -1]) for size in (*d.maybe(2), *x.shape)]
    return [(x,), (x, shape), (x, shape[::-1]), (x, [-1]), (x, d.tensor(*d.maybe(2), *x.shape))]


def cuts(d, x):
    dim, n = d.dim(x), d.size()
    return [(x,), (x, dim), (x, n), (x, n, dim), (x, [1, n], dim), (x, dim, 0, 1), (x, [1, n])]


def two_dims(d, x):
    return [(x, *d.maybe(d.dim(x), d.dim(x))), (x, d.dims(x)), (x, d.dims(x)[:2], d.dims(x)[:2])]


def gather(d, x):
    index, dim = d.like(x, dtype=torch.int64), d.dim(x)
    return [(x, dim, index), (x, index, dim), (x, dim, d.indices(None))]


def getitem(d, x):
    items, axis = [], 0
    while axis < x.ndim and d.random.random() < 0.85:
        mask = d.tensor(*x.shape[axis : axis + d.pick([1, 2])]) > 0.5
        indices = [d.indices(), d.indices(2), d.indices(2, 1)]
        is_first = not any(torch.is_tensor(item) and item.ndim for item in items)
        items.append(d.pick([0, None, slice(None), slice(1, 3), *indices, *[mask] * 2 * is_first]))
        if items[-1] is mask:  # its count would have to match any other index
            return [(x, (*items, *d.maybe(None, 0))), (x, (*items, *d.maybe(..., d.indices(1))))]
        axis += items[-1] is not None
    return [(x, d.maybe(d.size() - 2, None, slice(1, d.size()), ..., 0)), (x, tuple(items))]


FAMILIES = {
    "factory": lambda d, x: [(x.shape,), (x.shape, 1), (x, [2, d.size() - 2]), (x, [2], 1.0)],
    "like": lambda d, x: [(x,), (x, 2)],
    "counted": lambda d, x: [(d.size(), *d.maybe(d.size(), d.size()))],
    "eye": lambda d, x: [(d.size(), *d.maybe(d.size() - 2))],
    "cast": lambda d, x: [(x,), (x, torch.float64), (x, 0.0, True)],
    "convert": lambda d, x: [(x, torch.int32), (x, x.double())],
    "elementwise": elementwise,
    **dict.fromkeys(["softmax", "reduction", "topk"], along),
    "shuffle": shuffle,
    "write_at": lambda d, x: [(x, d.dim(x), d.indices(*x.shape[:1]), d.like(x))],
    "bucketize": lambda d, x: [(x, d.any())],
    "multinomial": lambda d, x: [(x, d.size(), d.pick([True, False]))],
    "comparison": lambda d, x: [(x, d.broadcasting(x))],
    **dict.fromkeys(["diag", "diag_embed"], lambda d, x: [(x,), (d.tensor(2, 2),)]),
    **dict.fromkeys(["matmul", "outer", "cdist", "linear"], products),
    "tensordot": lambda d, x: [*products(d, x), (x, d.tensor(*x.shape[-1:], None), 1)],
    "einsum": einsum,
    **dict.fromkeys(["reshape", "expand", "repeat"], sizes),
    **dict.fromkeys(["flatten", "squeeze", "unsqueeze", "select"], two_dims),
    **dict.fromkeys(["permute", "t", "transpose", "movedim"], two_dims),
    "unflatten": lambda d, x: [(x, d.dim(x), [d.size(), d.pick([-1, 1, 2])])],
    **dict.fromkeys(["split", "chunk", "unbind", "resize", "repeat_interleave"], cuts),
    "unfold": lambda d, x: [(x, d.dim(x), d.size(), 1)],
    **dict.fromkeys(["cat", "stack"], lambda d, x: [([x, d.like(x)], d.dim(x))]),
    "getitem": getitem,
    **dict.fromkeys(["gather", "index_select"], gather),
    "nonzero": lambda d, x: [(x,), (x > 0.5,)],
    "masked_select": lambda d, x: [(x, d.broadcasting(x) > 0.5), (x, x)],
    # Torch's `unique_consecutive` mixes up its flags when they are given by position.
    "unique": lambda d, x: [(x, *d.maybe(True, True, True, d.dim(x)) * (d.name == "unique"))],
    "bincount": lambda d, x: [(x.long(),), (x.long(), d.like(x)), (x,)],
    "cell": cell,
    "embedding": lambda d, x: [(x.long(), d.tensor(3, 2))],
    "one_hot": lambda d, x: [(x.long(), d.size()), (x, 2)],
    "convolution": convolution,
    "pool": pool,
    "grid_sample": lambda d, x: [(d.tensor(2, 3, 4, 5), d.tensor(2, 3, 4, 2))],
    "normalization": lambda d, x: [(x,), (x, 2), (x, x.shape[-1:]), (x, *[d.tensor(2)] * 2)],
    "recurrent": recurrent,
    "pad_sequence": lambda d, x: [([d.tensor(None, 2), d.tensor(None, 2)], d.pick([True, False]))],
    "multi_head_attention": multi_head_attention,
    "attention": lambda d, x: [(d.tensor(2, 3, 4), d.tensor(2, 1, 4), d.tensor(2, 1, 3))],
    **dict.fromkeys(["class_loss", "elementwise_loss"], losses),
    "ctc_loss": lambda d, x: [(torch.ones(4, 2, 3), torch.ones(2, 1).long(), (4, 4), (1, 1))],
    "no_rule": lambda d, x: [
        (torch.ones(3, 2, 4), torch.tensor([3, 1]), False),
        (x, d.broadcasting(x)),
    ],
}


def calls_of(name, random):
    """Tuples of arguments. An entry of a new family needs a row above."""
    draw = Draw(name, random)
    return FAMILIES[OPERATORS[name].family](draw, draw.any())
