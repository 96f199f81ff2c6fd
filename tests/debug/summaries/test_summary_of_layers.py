"""Every layer in the catalogue is summarized on symbols alone, at the cost that torch counts."""

import pytest
import torch

import ranvier as rv
from ranvier import functional as F, layers as L
from ranvier.debug.summaries import tracing
from ranvier.shapes.dims import evaluate, names_in
from tests.debug.summaries.test_summary import counted_by_torch
from tests.layers.cases import every_case


@pytest.mark.parametrize("case", every_case(), ids=lambda case: type(case.make()).__name__)
def test_a_layer_costs_what_torch_counts(case, monkeypatch):
    layer = case.make()
    patterns = (case.inputs,) if isinstance(case.inputs, str) else case.inputs
    args, kwargs = F.deep_new((patterns, case.kwargs), rv.Input)
    inputs = list(F.deep_flatten((args, kwargs))[0].values())
    model = rv.Model(inputs, layer(*args, **kwargs)).eval()
    if not any(isinstance(part, L.Wrap) for part in layer.modules()):
        monkeypatch.setattr(tracing, "_on_fakes", lambda *_: pytest.fail("needs fake tensors"))

    names = names_in(size for x in inputs for size in x.shape)
    choices = (dict.fromkeys(names, n) for n in range(3, 100))
    sizes = next(c for c in choices if all(need.holds(c) for need in model._graph.requirements))
    # A recurrent layer passes a mask to its kernel as one more feature, which is not counted.
    unmasked = args, {name: value for name, value in kwargs.items() if name != "mask"}
    args, kwargs = F.deep_new(
        unmasked, lambda x: torch.ones([evaluate(n, sizes) for n in x.shape], dtype=x.dtype)
    )
    table = rv.summary(model)
    assert table.error is None
    expected = counted_by_torch(layer, *args, **kwargs)
    if isinstance(layer, L.Bilinear):  # torch has no formula for it
        expected = args[0][..., 0].numel() * layer.weight.numel()
    if isinstance(layer, L.BlurPool):  # pooling is not counted, though this one is a convolution
        expected = 0
    assert evaluate(table.multiply_adds, sizes) == expected
