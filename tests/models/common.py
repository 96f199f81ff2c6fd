import torch

import ranvier as rv
from ranvier import layers as L


def roughened(model):
    """Give every weight and statistic a value that hides nothing."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) / 4)
        for name, buffer in model.named_buffers():
            if "running" in name:
                buffer.add_(torch.rand_like(buffer))
    return model


def cnn(**options):
    image = rv.Input("batch 2 h w", name="image")
    x = L.Chain(L.Conv(4, 3, padding="same"), L.BatchNorm(), L.Activation("relu"), name="stem")(
        image
    )
    x = L.MaxPool(2, name="pool")(x)
    body = L.Conv(4, 3, padding=1, bias=False), L.BatchNorm(), L.DropPath(0.2)
    x = L.Residual(*body, activation="relu", name="block")(x)
    x = L.Dropout(0.5)(L.GlobalAvgPool()(x))
    return rv.Model(image, L.Dense(3, name="head")(x), **options)


def language_model(**options):
    table = L.Embedding(11, 8, name="table")
    attention = L.MultiHeadAttention(2, kv_heads=1, causal=True, rotary=True)
    block = L.TransformerBlock(attention, L.FeedForward(16, gated=True), name="block")
    head = L.TiedHead(table, name="head")
    return rv.Sequential("batch seq: int64", table, block, L.RMSNorm(), head, **options)


def nested(**options):
    encoder = rv.Sequential("n 4", L.Dense(6), L.BatchNorm(), L.Activation("tanh"), name="encoder")
    return rv.Sequential("batch 4", encoder, L.Dense(2, name="head"), **options)


def images(batch=3):
    return torch.randn(batch, 2, 6, 8)


def tokens(batch=3):
    return torch.randint(11, (batch, 5))


def vectors(batch=3):
    return torch.randn(batch, 4)


EXAMPLES = [(cnn, images), (language_model, tokens), (nested, vectors)]


def snapshot(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def train_a_step(model, x):
    model.train()
    model(x).square().sum().backward()
    torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.01).step()


def names(model):
    return [name for name, _ in model.named_children()]


def trainable(model):
    return [name for name, p in model.named_parameters() if p.requires_grad]


def reloaded(model, folder, **options):
    rv.save(model, folder / "model.safetensors")
    return rv.load(folder / "model.safetensors", **options)
