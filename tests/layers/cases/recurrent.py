from functools import partial

import torch
from torch import nn
from torch.nn import functional as T

from ranvier import layers as L

from . import Case


def twin(make, m, *args):
    """Run a torch.nn module on the layer's parameters, which must have exactly its names."""
    return torch.func.functional_call(make(), dict(m.named_parameters()), args, strict=True)


def each_alone(make, m, x, state, mask):
    """Run torch.nn on each sample's kept steps. A state lists `(batch, directions, units)`."""
    outputs, finals = [], []
    for sample, kept in enumerate(mask):
        y = x.new_zeros(len(kept), state[0][0].numel())
        final = [part[sample] for part in state]
        if kept.any():
            y[kept], final = twin(make, m, x[sample, kept], final if final[1:] else final[0])
        outputs.append(y)
        finals.append([final] if torch.is_tensor(final) else final)
    return torch.stack(outputs), [torch.stack(parts) for parts in zip(*finals, strict=True)]


def masked_lstm(m, x, state, mask):
    y, final = each_alone(partial(nn.LSTM, 4, 3), m, x, [s[:, None] for s in state], mask)
    return y, [part[:, 0] for part in final]


def masked_bidirectional_lstm(m, x, mask):
    make = partial(nn.LSTM, 4, 3, bidirectional=True)
    return each_alone(make, m, x, [x.new_zeros(len(x), 2, 3)] * 2, mask)[1][0].flatten(1)


def masked(make):
    return lambda m, x, mask: each_alone(make, m, x, [x.new_zeros(len(x), 1, 3)], mask)[0]


def bidirectional_gru(m, x, state):
    make = partial(nn.GRU, 4, 3, batch_first=True, bidirectional=True)
    y, final = twin(make, m, x, torch.stack(state))
    return y, final.unbind()


def conv_step(x, h, c, weight_ih, weight_hh, bias_ih, bias_hh):
    conv = T.conv1d if x.ndim == 3 else T.conv2d
    weight = torch.cat([weight_ih, weight_hh], 1)
    i, f, g, o = conv(torch.cat([x, h], 1), weight, bias_ih + bias_hh, padding=1).chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def conv_steps(frames, weights):
    h = c = frames.new_zeros(len(frames), 3, *frames.shape[3:])
    outputs = []
    for frame in frames.unbind(1):
        h, c = conv_step(frame, h, c, *weights)
        outputs.append(h)
    return outputs


def masked_conv_lstm(m, x, mask):
    y = x.new_zeros(*x.shape[:3], 3)
    for sample, kept in enumerate(mask):
        if kept.any():
            y[sample, kept] = torch.cat(conv_steps(x[sample, kept][None].mT, [*m.parameters()])).mT
    return y


def bidirectional_conv_lstm(m, x):
    weights = list(m.parameters())
    ahead, back = conv_steps(x, weights[:4]), conv_steps(x.flip(1), weights[4:])[::-1]
    return torch.cat([torch.stack(ahead, 1), torch.stack(back, 1)], 2)


MASK = {"mask": "b t: bool"}

CASES = [
    Case(
        lambda: L.RNN(3, bias=False),
        "b t 4",
        lambda m, x: twin(partial(nn.RNN, 4, 3, bias=False, batch_first=True), m, x)[0],
        "b 4",
    ),
    Case(
        lambda: L.RNN(3, activation="relu"),
        "b t 4",
        masked(partial(nn.RNN, 4, 3, nonlinearity="relu")),
        "b t 5",
        MASK,
    ),
    Case(lambda: L.GRU(3), "b t 4", masked(partial(nn.GRU, 4, 3)), "b t 4: int64", MASK),
    Case(
        lambda: L.LSTM(3, return_sequences=False),
        "b t 4",
        lambda m, x: twin(partial(nn.LSTM, 4, 3, batch_first=True), m, x)[0][:, -1],
        "b t 3",
    ),
    Case(
        lambda: L.LSTM(3, return_state=True),
        ("b t 4", ("b 3", "b 3")),
        masked_lstm,
        ("b t 4", ("1 b 3", "1 b 3")),
        MASK,
    ),
    Case(
        lambda: L.Bidirectional(L.GRU(3, return_state=True)),
        ("b t 4", ("b 3", "b 3")),
        bidirectional_gru,
        ("b t 4", "b 3"),
    ),
    Case(
        lambda: L.Bidirectional(L.LSTM(3, return_sequences=False)),
        "b t 4",
        masked_bidirectional_lstm,
        "b t 3",
        MASK,
    ),
    Case(
        lambda: L.Bidirectional(L.ConvLSTM(3, 3)), "b 3 2 h w", bidirectional_conv_lstm, "b 3 1 h w"
    ),
    Case(lambda: L.ConvLSTM(3, 3, channels="last"), "b t w 2", masked_conv_lstm, "b t 2", MASK),
    Case(lambda: L.RNNCell(3), "b 4", partial(twin, partial(nn.RNNCell, 4, 3)), "b t 4"),
    Case(
        lambda: L.RNNCell(3, activation="relu", bias=False),
        ("b 4", "b 3"),
        partial(twin, partial(nn.RNNCell, 4, 3, False, "relu")),
        ("b 4", "b 4"),
    ),
    Case(
        lambda: L.GRUCell(3),
        ("b 4", "b 3"),
        partial(twin, partial(nn.GRUCell, 4, 3)),
        ("b 4", ("b 3", "b 3")),
    ),
    Case(
        lambda: L.LSTMCell(3),
        ("b 4", ("b 3", "b 3")),
        partial(twin, partial(nn.LSTMCell, 4, 3)),
        ("b 4", "b 3"),
    ),
    Case(
        lambda: L.ConvLSTMCell(3, 3),
        ("b 2 h w", ("b 3 h w", "b 3 h w")),
        lambda m, x, state: conv_step(x, *state, *m.parameters()),
        ("b 2 h w", ("b 2 h w", "b 2 h w")),
    ),
]
