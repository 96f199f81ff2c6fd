"""Attention masks that hide queries instead of keys, or land on the heads."""

from dataclasses import dataclass

import torch

from ....ops.signature import Removal, Role
from ..axes import Axes, Event
from ..followers.layers import attention_scores
from ..records import Kind, Record, Suspicion
from ..step import Step, is_readable
from . import alignment
from .subscriptions import check, check_pairs

_HIDING = -1e3
_KEYS_HINT = "put the positions of a padding mask on the last axis, as in mask[:, None, None, :]"


@dataclass(frozen=True)
class KeysMasked(Suspicion):
    """Padded keys are hidden, so it does no harm to mask padded queries as well."""

    def on_removal(self, step: Step, record: Record, axes: Axes, removal: Removal) -> None:
        return None


@dataclass(frozen=True)
class QueriesMasked(Suspicion):
    """Whole rows of scores were masked, which hides nothing from a softmax along the rows."""

    fact: str
    shaped: Event  # what gave the mask its shape

    def on_removal(self, step: Step, record: Record, axes: Axes, removal: Removal) -> None:
        keys_too = any(isinstance(each, KeysMasked) for each in record.suspicions)
        if removal is Removal.NORMALIZED and axes == record.axes[-1:] and not keys_too:
            fact = f"{self.fact}, so {step} still attends to every key"
            step.flag("mask-axis", fact, _KEYS_HINT, at=self.event, causes=[self.shaped])


@check_pairs("mask-axis")
def _masked_scores(step: Step, first: Record, second: Record) -> None:
    """Look at a mask that is filled into, or added to, attention scores."""
    result = step.result
    if step.op not in ("masked_fill", "where", "add", "sub") or len(result.axes) < 3:
        return
    for scores, mask in ((first, second), (second, first)):
        is_mask = mask.kind is Kind.MASK or step.tensor(mask).dtype is torch.bool
        if mask.kind is Kind.SCORES or scores.shape != result.shape:
            continue
        if is_mask and (_check_heads(step, scores, mask) or _check_lengths(step, scores, mask)):
            return
        queries, keys = scores.axes[-2:]
        if keys.is_feature or keys.size != queries.size or not _is_per_sample(mask):
            continue
        if mask.axes[-1].varies:
            result.suspect(KeysMasked(step.event))
        elif mask.axes[-2].varies and (is_mask or not mask.learned) and _hides(step, mask):
            fact = f"the mask {mask} varies along the queries of {scores} and not along the keys"
            result.suspect(QueriesMasked(step.event, fact, mask.shaped))


@check_pairs()
def _zeroing(step: Step, first: Record, second: Record) -> None:
    """Report a mask made from lengths that zeroes features, and leaves every position alone."""
    if step.op != "mul" or not len(first.axes) == len(second.axes) == 3:
        return
    for x, mask in ((first, second), (second, first)):
        roles = [axis.role for axis in mask.axes]
        if mask.kind is Kind.MASK and roles == [Role.DATA, Role.INSERTED, Role.RANGE]:
            lands_on_features = x.axes[2].is_feature and x.shape[1] == x.shape[2] == mask.shape[2]
            if lands_on_features and x.kind is not Kind.PROBABILITIES and x.shape[1] > 1:
                fact = f"the positions of the mask {mask} land on the features of {x}"
                step.flag("mask-axis", fact, "use mask.unsqueeze(-1)", causes=[mask.shaped])


def _is_per_sample(mask: Record) -> bool:
    return len(mask.axes) > 2 and mask.axes[0].role is Role.DATA


def _hides(step: Step, mask: Record) -> bool:
    """Whether the operation puts something like minus infinity where the mask says."""
    if step.op in ("masked_fill", "where"):
        values = [*step.args, *step.kwargs.values()]
        scalars = [t for t in step.tensors if t.ndim == 0 and is_readable(t)]
        numbers = [v for v in values if isinstance(v, int | float)] + [t.item() for t in scalars]
        return any(number < _HIDING for number in numbers)
    tensor = step.tensor(mask)
    usable = tensor.is_floating_point() and is_readable(tensor)
    return usable and bool(tensor.detach().abs().max() > -_HIDING)


def _check_heads(step: Step, scores: Record, mask: Record) -> bool:
    """Report a padding mask of `(batch, 1, keys)` whose batch meets the heads."""
    if len(scores.axes) != 4 or len(mask.axes) != 3 or not scores.axes[1].is_heads:
        return False
    batch, queries, keys = mask.axes
    if not (batch.role is Role.DATA and batch.size == scores.axes[0].size > 1):
        return False
    from_padding = keys.born is batch.born and len(batch.born.after) == 2
    if not (keys.varies and (from_padding or queries.role is Role.INSERTED)):
        return False
    step.flag(
        "mask-axis",
        f"{step.op} broadcasts the mask {mask} against scores of {scores}, "
        "so its batch axis lands on the heads",
        "give the mask an axis for the heads: mask[:, None]",
        causes=[mask.shaped],
    )
    return True


def _is_from_lengths(mask: Record) -> bool:
    """Whether this is a `(batch, keys)` mask made by comparing positions with lengths."""
    return [axis.role for axis in mask.axes] == [Role.DATA, Role.RANGE] and mask.shape[0] > 1


def _check_lengths(step: Step, scores: Record, mask: Record) -> bool:
    """Report a padding mask of `(batch, keys)` whose batch meets the queries."""
    if len(scores.axes) < 3 or not _is_from_lengths(mask) or scores.axes[-1].is_feature:
        return False
    if mask.shape[0] != scores.shape[0] or mask.axes[0].same(scores.axes[-2]):
        return False
    fact = f"{step.op} broadcasts the mask {mask} against {scores}: its batch lands on the queries"
    step.flag("mask-axis", fact, _KEYS_HINT, causes=[mask.shaped])
    return True


@check("attention")
def _attention_mask(step: Step) -> None:
    """Check the mask of `scaled_dot_product_attention` against its internal scores."""
    if not (mask := step.optional("attn_mask")):
        return
    scores = attention_scores(step)
    is_boolean = mask.kind is Kind.MASK or step.tensor(mask).dtype is torch.bool
    if is_boolean and (_check_heads(step, scores, mask) or _check_lengths(step, scores, mask)):
        return
    by_query = _is_per_sample(mask) and mask.axes[-2].role is Role.DATA and not mask.axes[-1].varies
    if by_query and mask.shape[-2] == scores.shape[-1] > 1:
        fact = f"the mask {mask} varies along the queries and not the keys, so it hides no key"
        step.flag("mask-axis", fact, _KEYS_HINT, causes=[mask.shaped])
    else:
        alignment.check_alignment(step, scores, mask)


@check("multi_head_attention")
def _layer_masks(step: Step) -> None:
    """Check the masks of `nn.MultiheadAttention`, which have the batch first in either layout."""
    if len(step.first.axes) != 3:
        return
    key, batch = step.operand("key"), step.first.axes[1]
    padding, mask = step.optional("key_padding_mask"), step.optional("attn_mask")
    if padding and len(padding.axes) == 2 and batch.size > 1:
        rows, columns = padding.axes
        if rows.same(key.axes[0]) and columns.same(batch) and not rows.same(columns):
            step.flag(
                "mask-axis",
                f"key_padding_mask {padding} has the layer's sequence first and its batch second",
                "the mask is always (batch, keys): transpose it, or correct batch_first",
                causes=[padding.shaped],
            )
    if mask and len(mask.axes) == 2 and mask.shape[0] == batch.size > 1:
        is_padding = mask.axes[0].same(batch) or _is_from_lengths(mask)
        if is_padding and not batch.same(key.axes[0]):
            fact = f"attn_mask {mask} is (queries, keys), but its first axis is the batch"
            step.flag("mask-axis", fact, "pass a padding mask as key_padding_mask")
    if mask and len(mask.axes) == 3 and len(mask.axes[0].parts) == 2:
        copies, copied = mask.axes[0].parts
        # One bias per head is rightly repeated for each sample.
        per_sample = copied.same(batch) or copies.size != batch.size
        if copies.role is Role.INSERTED and copied.size == batch.size and per_sample:
            step.flag(
                "mask-axis",
                f"attn_mask {mask} repeats the whole batch for each head, "
                "but the layer takes each sample's heads to lie together",
                "use repeat_interleave(heads, dim=0) instead of repeat",
                causes=[mask.axes[0].born],
            )
