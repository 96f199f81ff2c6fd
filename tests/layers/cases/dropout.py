from torch.nn import functional as T

from ranvier import layers as L

from . import Case

CASES = [
    Case(lambda: L.Dropout(0.3), "b t 4", lambda m, x: T.dropout(x, 0.3, m.training), "b: int64"),
]
