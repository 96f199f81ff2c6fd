from ranvier import layers as L

from . import Case


def standardized(x, axes, eps=1e-5):
    centred = x - x.mean(axes, keepdim=True)
    return centred / (centred.square().mean(axes, keepdim=True) + eps).sqrt()


def batch_norm(m, x):
    """For channels last."""
    if m.training:
        y = standardized(x, tuple(range(x.ndim - 1)), m.eps)
    else:
        y = (x - m.running_mean) / (m.running_var + m.eps).sqrt()
    return y if m.weight is None else y * m.weight + m.bias


def grouped(x, groups):
    return standardized(x.reshape(len(x), groups, -1), -1).reshape(x.shape)


CASES = [
    Case(
        L.BatchNorm,
        "b 3 h 2",
        lambda m, x: batch_norm(m, x.movedim(1, -1)).movedim(-1, 1),
        "b 4 h w",
    ),
    Case(lambda: L.BatchNorm(channels="last", affine=False, eps=0.1), "b 2 3", batch_norm, "b 3 2"),
    Case(L.LayerNorm, "b t 4", lambda m, x: standardized(x, -1) * m.weight + m.bias, "b t 5"),
    Case(
        lambda: L.LayerNorm(dim=(1, 2), bias=False),
        "b 3 2 w",
        lambda m, x: standardized(x, (1, 2)) * m.weight[..., None],
        "b 2 3 w",
    ),
    Case(
        lambda: L.RMSNorm(eps=0.1),
        "b t 4",
        lambda m, x: x / (x.square().mean(-1, keepdim=True) + 0.1).sqrt() * m.weight,
        "b t 5",
    ),
    Case(
        lambda: L.RMSNorm(dim=1, affine=False),
        "b c h w",
        lambda m, x: x / x.square().mean(1, keepdim=True).sqrt(),
        "b",
    ),
    Case(
        lambda: L.GroupNorm(2),
        "b 6 h w",
        lambda m, x: grouped(x, 2) * m.weight[:, None, None] + m.bias[:, None, None],
        "b 4 h w",
    ),
    Case(
        lambda: L.GroupNorm(3, affine=False, channels="last"),
        "b t 3",
        lambda m, x: grouped(x.mT, 3).mT,
        "b t 4",
    ),
    Case(L.InstanceNorm, "b c h w", lambda m, x: standardized(x, (2, 3)), "b 3 1 1"),
    Case(
        lambda: L.InstanceNorm(affine=True, channels="last"),
        "b t 3",
        lambda m, x: standardized(x, 1) * m.weight + m.bias,
        "b 3",
    ),
]
