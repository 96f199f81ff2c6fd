"""Explains why one of torch's layers, or its function in `torch.nn.functional`, raised."""

from __future__ import annotations

from torch import nn

from ....ops.signature import Role
from ....shapes.errors import format_shape
from ..history import lineage
from ..records import Record
from ..stack import outward, running_modules
from ..step import Step
from .hints import for_broadcast
from .operators import Diagnosis, clash_of, diagnoses, mismatch, out_of_range, wrong_width

_BATCH_FIRST = "if the data has its batch on the other axis, pass batch_first={}"


@diagnoses("linear")
def _linear(step: Step) -> Diagnosis | None:
    x, weight = step.records[:2]
    return wrong_width(x, -1, weight.shape[-1], "features", "in_features") if x.axes else None


@diagnoses("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def _cell(step: Step) -> Diagnosis | None:
    x, state, weight = step.first, step.records[1], step.of(step.args[2])
    diagnosis = wrong_width(x, -1, weight.shape[1], "features", "input_size")
    if diagnosis is None and x.shape[0] != state.shape[0]:
        hint = "a cell takes one step of the whole batch: x[:, t]"
        return mismatch(x, state, x.axes[0], state.axes[0], hint)
    return diagnosis


@diagnoses("convolution")
def _convolution(step: Step) -> Diagnosis | None:
    x, weight = step.records[:2]
    rank = int(step.op[-2])
    groups = step.arguments.get("groups", 1)
    wanted = weight.shape[0] if "transpose" in step.op else weight.shape[1] * groups
    if len(x.axes) not in (rank + 1, rank + 2):
        return _wrong_rank(x, rank + 2)
    diagnosis = wrong_width(x, len(x.axes) - rank - 1, wanted, "channels", "in_channels")
    if diagnosis and len(x.axes) == rank + 1 and wanted not in x.shape[1:]:
        hint = f"{x} is read as one sample; if it is a batch, add a channel axis with unsqueeze(1)"
        return diagnosis._replace(hint=hint)
    return diagnosis or _too_small(x, weight.shape[2:])


def _wrong_rank(x: Record, rank: int) -> Diagnosis:
    fact = f"it takes {rank} axes with the batch, but {x} has {len(x.axes)}"
    hint = "unsqueeze or unflatten" if len(x.axes) < rank else "squeeze or flatten"
    return Diagnosis(fact, f"{hint} the input, or use the layer for its rank", (), [x.shaped])


def _too_small(x: Record, kernel: tuple[int, ...]) -> Diagnosis | None:
    for axis, size in zip(x.axes[::-1], kernel[::-1], strict=False):
        if axis.size < size:
            sizes = " to ".join(str(each.size) for each in reversed(list(lineage(axis))))
            fact = f"a kernel of {size} does not fit in {axis.size}"
            fact += f", which shrank from {sizes}" * (axis.source is not None)
            return Diagnosis(fact, "use a larger input, more padding or fewer strides", [axis])
    return None


@diagnoses("max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d")
def _pooling(step: Step) -> Diagnosis | None:
    x, rank, kernel = step.first, int(step.op[-2]), step.arguments["kernel_size"]
    if len(x.axes) not in (rank + 1, rank + 2):
        return _wrong_rank(x, rank + 2)
    return _too_small(x, (kernel,) * rank if isinstance(kernel, int) else tuple(kernel))


@diagnoses("batch_norm instance_norm group_norm")
def _channel_norm(step: Step) -> Diagnosis | None:
    x = step.first
    if len(x.axes) < 2:
        return _wrong_rank(x, 2)
    for statistic in step.records[1:2]:
        if diagnosis := wrong_width(x, 1, statistic.shape[0], "channels", "num_features"):
            return diagnosis
    if x.shape[0] == 1 and step.op == "batch_norm":
        hint = "call eval() for one sample, or pass drop_last=True to the data loader"
        return Diagnosis("a batch of one has no variance", hint, x.axes[:1])
    return None


@diagnoses("layer_norm rms_norm")
def _feature_norm(step: Step) -> Diagnosis | None:
    x, wanted = step.first, step.arguments["normalized_shape"]
    if x.axes and (isinstance(wanted, int) or len(wanted) == 1):
        size = wanted if isinstance(wanted, int) else wanted[0]
        return wrong_width(x, -1, size, "features", "normalized_shape")
    return None


@diagnoses("embedding")
def _embedding(step: Step) -> Diagnosis | None:
    if step.tensors[0].is_floating_point():
        return Diagnosis("indices are integers", "convert the input with long()")
    indices, table = step.records[:2]
    return out_of_range(step, indices, table.axes[0], "embeddings") if table.axes else None


@diagnoses("scaled_dot_product_attention")
def _attention(step: Step) -> Diagnosis | None:
    query, key, value = step.records[:3]
    if min(len(record.axes) for record in (query, key, value)) < 2:
        return None
    for first, second, at in ((query, key, -1), (key, value, -2)):
        if first.shape[at] != second.shape[at]:
            hint = "each is (batch, heads, positions, width): transpose one"
            return mismatch(first, second, first.axes[at], second.axes[at], hint)
    for other in (key, value):
        if (clash := clash_of(query, other, skip=2)) and not step.arguments.get("enable_gqa"):
            grouped = clash[0].is_feature and clash[1].is_feature
            hint = "pass enable_gqa=True, or repeat_interleave the key and value heads"
            return mismatch(query, other, *clash, hint if grouped else "one side lacks a transpose")
    scores = Record((*query.axes[:-1], key.axes[-2]), step.event, step.event)
    if (mask := step.optional("attn_mask")) and (clash := clash_of(mask, scores)):
        fact = f"the mask {mask} does not broadcast to the scores, {scores}"
        padding = len(mask.axes) == 2 and mask.shape == (scores.shape[0], scores.shape[-1])
        fix = "use mask[:, None, None, :]" if padding else for_broadcast(mask, scores)
        return Diagnosis(fact, fix or "size the mask as (batch, 1, queries, keys)", clash[:1])
    return None


@diagnoses("multi_head_attention_forward")
def _attention_layer(step: Step) -> Diagnosis | None:
    query, key = step.records[:2]
    if diagnosis := wrong_width(query, -1, step.arguments["embed_dim"], "features", "embed_dim"):
        return diagnosis
    if len(query.axes) != 3 or len(key.axes) != 3:
        return None
    layer = next(running_modules(outward(step.frame)), None)
    batch_first = bool(getattr(layer, "batch_first", False))
    (length, batch, _), keys, heads = query.shape, key.shape[0], step.arguments["num_heads"]
    fact = f"with batch_first={batch_first} it sees a batch of {batch} and {length} positions"
    padding, mask = step.optional("key_padding_mask"), step.optional("attn_mask")
    hint = _BATCH_FIRST.format(not batch_first)
    if padding and padding.shape != (batch, keys):
        fact += f", so key_padding_mask must be {format_shape((batch, keys))}, not {padding}"
    elif mask and mask.shape not in ((length, keys), (batch * heads, length, keys)):
        fact += f", so attn_mask must be {format_shape((length, keys))}, not {mask}"
        if mask.shape == (batch, keys):
            hint = "pass a padding mask as key_padding_mask"
        elif mask.shape == (batch, length, keys):
            hint = "give the mask one copy per head, with repeat_interleave(heads, dim=0)"
    elif key.shape[1] != batch:
        fact += f", but the keys have a batch of {key.shape[1]}"
    else:
        return None
    return Diagnosis(fact, hint, query.axes[:2])


@diagnoses("pack_padded_sequence")
def _packing(step: Step) -> Diagnosis | None:
    x, lengths = step.records[:2]
    batch_first = bool(step.arguments.get("batch_first"))
    if len(x.axes) < 2 or lengths.shape != (x.shape[batch_first],) or x.shape[0] == x.shape[1]:
        return None
    fact = f"it reads the batch from axis {int(not batch_first)} of {x}"
    return Diagnosis(fact, _BATCH_FIRST.format(not batch_first))


def diagnose_module(step: Step, module: nn.Module) -> Diagnosis:
    """Explain an error from a torch layer's own Python code. `step` has `forward`'s arguments."""
    if step.args and isinstance(step.args[0], tuple):
        hint = "recurrent and attention layers return a tuple: pass on its first item"
        return Diagnosis("its input is a tuple", hint)
    events = [record.shaped for record in step.records]
    if not step.records or not step.first.axes:
        return Diagnosis(events=events)
    x = step.first
    if isinstance(module, nn.RNNBase):
        return _recurrent(step, module) or Diagnosis(events=events)
    ranks: dict[type, int] = {nn.BatchNorm1d: 3, nn.BatchNorm2d: 4, nn.BatchNorm3d: 5}
    if rank := ranks.get(type(module)):
        return _wrong_rank(x, rank)
    if isinstance(module, nn.Transformer):
        return Diagnosis("", _BATCH_FIRST.format(not module.batch_first), (), events)
    return Diagnosis(events=events)


def _recurrent(step: Step, layer: nn.RNNBase) -> Diagnosis | None:
    x = step.first
    if len(x.axes) > 3 or len(x.axes) < 2:
        return _wrong_rank(x, 3)
    if diagnosis := wrong_width(x, -1, layer.input_size, "features", "input_size"):
        return diagnosis
    if len(step.records) < 2 or len(x.axes) != 3:
        return None
    batch, time = x.axes[:2] if layer.batch_first else x.axes[1::-1]
    state = step.records[1]
    wanted = (layer.num_layers * (1 + layer.bidirectional), batch.size, layer.hidden_size)
    fact = f"the state is (layers · directions, batch, hidden): {format_shape(wanted)}, not {state}"
    if state.shape == (wanted[0], time.size, wanted[2]):
        hint = _BATCH_FIRST.format(not layer.batch_first)
        if batch.role is Role.INSERTED and x.shaped.place == step.place:
            given, dim = format_shape((time.size, x.shape[2])), int(layer.batch_first)
            hint = f"for one step of {given}, unsqueeze({dim}) adds the sequence axis"
    elif state.shape == (wanted[1], wanted[0], wanted[2]):
        hint = "batch_first does not apply to the state: transpose it"
    elif state.shape[::2] == wanted[::2]:
        hint = "size the state from each batch, since the last one may be smaller"
    else:
        hint = "leave the state out to start from zeros"
    return Diagnosis(fact, hint, [batch], [state.shaped])
