"""The functions behind layers, each of which says what it takes its input's axes for."""

from __future__ import annotations

from torch import nn

from . import rule_features, rule_layout, rule_masks, rule_pairing, rule_reshape, rule_sequence
from .axes import Axis, Role, Use, broadcast, distinct, unify
from .ops_product import contract
from .records import Fate, Kind, Record
from .stack import outward, running_modules
from .step import Step, family


def _ranked(names: str) -> str:
    return " ".join(f"{name}{rank}d" for name in names.split() for rank in (1, 2, 3))


def _features(step: Step, dim: int = -1, result: int = 0) -> Axis:
    return step.new(step.results[result].shape[dim], Role.FEATURE)


def _made_by_layer(record: Record, kind: Kind | None = None) -> Record:
    record.learned, record.arranged, record.kind = True, False, kind
    return record


@family("linear")
def linear(step: Step) -> None:
    x, weight = step.first, step.operand(1, "weight")
    if weight is None or len(weight.axes) != 2:
        return
    leading = range(len(x.axes) - 1)
    if weight.axes[1].is_feature:  # not a weight, but a second set of activations
        contract(step, [(x, [*leading, "k"]), (weight, "jk")], [*leading, "j"])
        return
    rule_layout.check_features(step, x, len(x.axes) - 1)
    suspicions = step.surviving(x, x.axes[-1:], Fate.CONTRACTED)
    _made_by_layer(step.computed([*x.axes[:-1], _features(step)], suspicions), Kind.LOGITS)


@family("bilinear lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def cell(step: Step) -> None:
    x = step.first
    rule_reshape.check_used(step, x.axes[-1:], Use.FEATURES)
    suspicions = step.surviving(x, x.axes[-1:], Fate.CONTRACTED)
    for i in range(len(step.results)):
        _made_by_layer(step.computed([*x.axes[:-1], _features(step, -1, i)], suspicions, i))


@family("embedding one_hot")
def lookup(step: Step) -> None:
    result = step.computed([*step.first.axes, _features(step)], ())
    result.arranged = False


@family(_ranked("conv conv_transpose"))
def convolution(step: Step) -> None:
    x, shape = step.first, step.event.after
    dim = len(x.axes) - int(step.op[-2]) - 1
    positions = x.axes[dim + 1 :]
    # A kernel of one over the tokens is how mixers are written, so only wider ones are checked.
    pointwise = step.records[1].shape[2:] == (1,)
    rule_layout.check_features(step, x, dim, anywhere=pointwise)
    rule_reshape.check_used(step, positions, Use.POSITIONS)
    resized = [a.resized(n, step.event) for a, n in zip(positions, shape[dim + 1 :], strict=True)]
    for axis, kernel in zip(resized, step.records[1].shape[2:], strict=True):
        if kernel > 1:
            axis.root.ordered = step.event
    suspicions = step.surviving(x, (x.axes[dim],), Fate.CONTRACTED)
    result = step.computed([*x.axes[:dim], _features(step, dim), *resized], suspicions)
    _made_by_layer(result, Kind.LOGITS)


@family(
    _ranked("max_pool avg_pool lp_pool adaptive_max_pool adaptive_avg_pool max_unpool")
    + " max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices"
    + " interpolate pixel_shuffle pixel_unshuffle channel_shuffle"
)
def resampling(step: Step) -> None:
    x = step.first
    axes = [a.resized(n, step.event) for a, n in zip(x.axes, step.event.after, strict=True)]
    changed = tuple(axis for axis in x.axes if axis not in axes)
    rule_reshape.check_used(step, changed, Use.POSITIONS)
    fate = Fate.REDUCED if step.event.after[-1] == 1 else Fate.SELECTED
    for i in range(len(step.results)):
        result = step.computed(axes, step.surviving(x, changed, fate), i)
        if step.op == "interpolate" or ("avg" in step.op and x.kind is Kind.PROBABILITIES):
            result.stay_probabilities([x], x.over)
        if fate is Fate.REDUCED:
            rule_features.suspect_pooled(step, changed, result)


@family("batch_norm instance_norm group_norm layer_norm rms_norm")
def normalization(step: Step) -> None:
    x = step.first
    if step.op in ("layer_norm", "rms_norm"):
        normalized = step.arg(1, "normalized_shape")
        dim = len(x.axes) - 1 if isinstance(normalized, int) or len(normalized) == 1 else None
    else:
        dim = 1
    # Without parameters or statistics, a norm may be meant for any axis.
    if dim is not None and len(step.records) > 1:
        rule_layout.check_features(step, x, dim)
    step.computed(x.axes)


@family("lstm gru rnn_tanh rnn_relu")
def recurrence(step: Step) -> None:
    x = step.first
    if len(x.axes) != 3:  # packed
        return
    batch_first = bool(step.arg(8, "batch_first"))
    batch, time = x.axes[:2] if batch_first else x.axes[1::-1]
    rule_layout.check_features(step, x, 2)
    suspicions = step.surviving(x, x.axes[-1:], Fate.CONTRACTED)
    results = [step.computed([*x.axes[:2], _features(step)], suspicions)]
    for i, state in enumerate(step.results[1:], 1):
        # Layers and directions belong beside the features, just as heads do.
        stacked = Axis(state.shape[0], step.event, Role.FEATURE, piece=(0, 2))
        axes = [stacked, batch, _features(step, -1, i)]
        results.append(step.computed(axes, suspicions, i))
    for result in results:
        _made_by_layer(result)
    rule_sequence.check_sequence(step, time, batch, batch_first, results)


@family("pad_sequence")
def padded_batch(step: Step) -> None:
    axes = [step.new(size) for size in step.event.after[:2]]
    axes[int(bool(step.arg(1, "batch_first")))].ordered = step.event
    step.computed([*axes, *step.first.axes[1:]], ())


@family("multi_head_attention_forward")
def attention_layer(step: Step) -> None:
    query, key = step.first, step.operand(1, "key")
    layer = next(running_modules(outward(step.frame)), None)
    batch_first = isinstance(layer, nn.MultiheadAttention) and layer.batch_first
    if key is None:
        return
    batched = len(query.axes) == 3
    batch = query.axes[1] if batched else step.new(1, Role.INSERTED)
    rule_layout.check_features(step, query, len(query.axes) - 1)
    rule_masks.check_layer_masks(step, key, batch)
    if batched and not rule_pairing.check_crossed(step, query, key, [(batch, key.axes[1])]):
        unify(batch, key.axes[1])
    result = _made_by_layer(step.computed([*query.axes[:-1], _features(step)]))
    # In the wrong layout both lead with the batch, and it is the queries' that reaches the loss.
    time = key.axes[0]
    if time.size == query.shape[0] and not (time.root.batch or time.root.ordered):
        time = query.axes[0]
    rule_sequence.check_sequence(step, time, batch, batch_first, [result])


@family("scaled_dot_product_attention")
def attention(step: Step) -> None:
    query, key, value = (
        step.of(step.arg(i, name)) for i, name in enumerate(("query", "key", "value"))
    )
    for record in (query, key, value):
        rule_reshape.check_used(step, record.axes[-2:-1], Use.POSITIONS)
        rule_reshape.check_used(step, record.axes[-1:], Use.FEATURES)
    for other in (key, value):
        pairs = list(zip(query.axes[-3::-1], other.axes[-3::-1], strict=False))
        if not rule_pairing.check_crossed(step, query, other, pairs):
            for pair in pairs:
                unify(*pair)
    rule_layout.check_keys(step, key, key.axes[-2])

    if step.arg(7, "enable_gqa"):
        leading = query.axes[:-2]
    else:
        leading = broadcast([record.axes[:-2] for record in (query, key, value)])
    if mask := step.operand(3, "attn_mask"):
        scores = distinct([*leading, query.axes[-2], key.axes[-2]])
        rule_masks.check_attention_mask(step, Record(scores, step.event, step.event), mask)
    step.computed(distinct([*leading, query.axes[-2], value.axes[-1]]))
