from torch.nn import functional as T

from ranvier import layers as L

from . import Case

CASES = [
    Case(lambda: L.Dropout(0.3), "b t 4", lambda m, x: T.dropout(x, 0.3, m.training), "b: int64"),
    Case(
        lambda: L.AlphaDropout(0.3),
        "b t 4",
        lambda m, x: T.alpha_dropout(x, 0.3, m.training),
        "b: int64",
    ),
    Case(
        lambda: L.SpatialDropout(0.4), "b c h w", lambda m, x: T.dropout2d(x, 0.4, m.training), "b"
    ),
    Case(
        lambda: L.FeatureAlphaDropout(0.4, channels="last"),
        "b t c",
        lambda m, x: T.feature_alpha_dropout(x.mT, 0.4, m.training).mT,
        "b",
    ),
    Case(
        lambda: L.DropPath(0.5),
        "b t c",
        lambda m, x: T.dropout2d(x[:, None], 0.5, m.training)[:, 0],
        ("",),
    ),
]
