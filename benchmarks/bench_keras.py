"""A training step of each workload against Keras 3 on torch, given the same weights."""

import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from . import twins
from .harness import Comparison, Work
from .workloads import DECAY, RATE, Workload, agreeing, workloads

os.environ["KERAS_BACKEND"] = "torch"
import keras
from keras import layers as K


def call(layer: Any, weights: list[Tensor | None], *args: Any, **kwargs: Any) -> Any:
    """Apply a Keras layer, and give it `weights`."""
    y = layer(*args, **kwargs)
    given = [weight.detach().cpu().numpy() for weight in weights if weight is not None]
    layer.set_weights([w.reshape(v.shape) for w, v in zip(given, layer.weights, strict=True)])
    return y


def translate(m: Any, x: Any) -> Any:
    """Apply the Keras form of a twin's module to `x`. Images are channels-last, Keras's default."""
    match m:
        case nn.Sequential() | nn.ModuleList():
            for child in m:
                x = translate(child, x)
            return x
        case nn.Linear():
            return call(K.Dense(m.out_features), [m.weight.T, m.bias], x)
        case nn.Conv2d():
            same = m.stride == (1, 1)  # at other strides Keras pads on one side
            layer = K.Conv2D(
                m.out_channels,
                m.kernel_size,
                m.stride,
                "same" if same else "valid",
                use_bias=m.bias is not None,
            )
            x = x if same else K.ZeroPadding2D(m.padding)(x)
            return call(layer, [m.weight.permute(2, 3, 1, 0), m.bias], x)
        case nn.BatchNorm2d():
            layer = K.BatchNormalization(momentum=1 - m.momentum, epsilon=m.eps)
            return call(layer, [m.weight, m.bias, m.running_mean, m.running_var], x)
        case nn.LayerNorm():
            return call(K.LayerNormalization(epsilon=m.eps), [m.weight, m.bias], x)
        case nn.Embedding():
            return call(K.Embedding(*m.weight.shape), [m.weight], x)
        case nn.ReLU():
            return K.ReLU()(x)
        case nn.MaxPool2d():
            x = K.ZeroPadding2D(m.padding)(x) if m.padding else x  # it follows a ReLU
            return K.MaxPool2D(m.kernel_size, m.stride)(x)
        case nn.AdaptiveAvgPool2d():
            return K.GlobalAvgPool2D(keepdims=True)(x)
        case nn.Flatten():
            return K.Flatten()(K.Permute((3, 1, 2))(x))
        case nn.TransformerEncoderLayer():
            return translate_block(m, x)
        case twins.ResidualBlock():
            return K.ReLU()(translate(m.body, x) + translate(m.shortcut, x))
        case twins.GPT():
            positions = keras.ops.cumsum(keras.ops.ones_like(x), axis=1) - 1
            x = translate(m.words, x) + translate(m.positions, positions)
            return translate(nn.ModuleList([m.blocks, m.norm, m.head]), x)
        case twins.Recurrent():
            x = translate(m.words, x)
            for into, around, bias, more in m.lstm.all_weights:
                layer = K.LSTM(m.lstm.hidden_size, return_sequences=True)
                x = call(layer, [into.T, around.T, bias + more], x)
            return translate(m.head, x)
    raise TypeError(f"no Keras form of {type(m).__name__}")


def translate_block(m: Any, x: Any) -> Any:
    torchs = m.self_attn
    pairs = [*zip(torchs.in_proj_weight.chunk(3), torchs.in_proj_bias.chunk(3), strict=True)]
    pairs.append((torchs.out_proj.weight, torchs.out_proj.bias))
    weights = [tensor for weight, bias in pairs for tensor in (weight.T, bias)]
    normed = translate(m.norm1, x)
    attention = K.MultiHeadAttention(torchs.num_heads, torchs.head_dim)
    x = x + call(attention, weights, normed, normed, use_causal_mask=True)
    hidden = K.Activation("gelu")(translate(m.linear1, translate(m.norm2, x)))
    return x + translate(m.linear2, hidden)


def keras_step(load: Workload) -> Work:
    x = load.x.movedim(1, -1).contiguous() if load.x.ndim == 4 else load.x
    inputs = keras.Input(tuple(x.shape[1:]), dtype=str(x.dtype).removeprefix("torch."))
    model = keras.Model(inputs, translate(load.default, inputs))
    model.compile(
        keras.optimizers.AdamW(RATE, weight_decay=DECAY, epsilon=1e-8),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )

    def step() -> Any:
        model.reset_metrics()  # or the loss is a running mean
        return model.train_on_batch(x, load.y)

    return step


def comparisons(device: torch.device) -> Iterator[Comparison]:
    with keras.device(str(device)):
        for load in workloads(device):
            steps = agreeing(load.step(load.ours), keras_step(load))
            yield Comparison(f"{load.name}, training step", "Keras 3 on torch", *steps, 1.0)
