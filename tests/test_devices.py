"""A model's whole life on the device that `--device` names, against the same on the CPU.

The default device stays the CPU here, so a tensor that does not follow its inputs is an error.
"""

import copy
import dataclasses

import pytest
import torch
from torch import nn

import ranvier as rv
from ranvier import functional as F, layers as L, optimizers, training

from .functional.losses.test_losses import TABLE as LOSSES
from .layers.cases import every_case
from .layers.test_contract import Subject, leaves
from .models.common import EXAMPLES, nested, reloaded, roughened, vectors
from .optimizers import table
from .training.common import classifier
from .training.reads import counting_reads

each_layer = pytest.mark.parametrize("case", every_case(), ids=lambda c: type(c.make()).__name__)
each_loss = pytest.mark.parametrize("row", LOSSES, ids=lambda row: row.name)
each_optimizer = (
    table.each(  # partition's row has nested labels, where `as_optimizer` has dotted ones
        [row for row in table.plainest(table.ROWS) if row.descends and row.name != "partition"]
    )
)


@pytest.fixture
def there(request):
    return torch.device(request.config.getoption("--device"))


def moved(tree, device):
    return F.deep_new(tree, lambda x: x.detach().to(device) if torch.is_tensor(x) else x)


def assert_agrees(actual, expected, device):
    assert {x.device.type for x in leaves(actual)} <= {device.type}
    torch.testing.assert_close(moved(actual, "cpu"), expected, atol=2e-3, rtol=2e-3)


def layer_results(subject, sample, device):
    model = copy.deepcopy(subject.model).to(device)
    inputs = [x.requires_grad_(x.is_floating_point()) for x in leaves(moved(sample, device))]
    outputs = leaves(model(*inputs))
    loss = sum(y.sin().sum() for y in outputs)
    wanted = [x for x in (*inputs, *model.parameters()) if x.requires_grad and loss.requires_grad]
    return outputs, wanted and torch.autograd.grad(loss, wanted, materialize_grads=True)


def loss_results(row, data, device):
    x, y = moved(data, device)
    loss = dataclasses.replace(row, options=moved(row.options, device))(x.requires_grad_(), y)
    return loss, *torch.autograd.grad(loss, x)


def optimizer_results(row, start, gradients, device):
    params = table.trainable(moved(start, device))
    optimizer = optimizers.as_optimizer(row.make(optimizers), params)
    pure = table.train(row.make(optimizers), moved(start, device), moved(gradients, device))
    return pure, table.drive(optimizer, params, moved(gradients, device))


# The meta device holds no values, so whatever would wait for an accelerator's fails on it.


@each_layer
def test_a_layer_follows_its_input_and_never_reads_it(case, there):
    subject = Subject(case)
    sample = subject.sample()
    expected = layer_results(subject, sample, "cpu")
    assert_agrees(layer_results(subject, sample, there), expected, there)
    if not isinstance(subject.layer, L.Cond):  # which must read its predicate
        subject.model.train()
        assert all(x.is_meta for x in leaves(layer_results(subject, sample, "meta")))
        with counting_reads(subject.model.state_dict(), sample) as waits:
            subject.model(*leaves(sample))
        assert waits == []  # A blocking copy to the device is one too.


@each_loss
def test_a_loss_follows_its_input_and_never_reads_it(row, there):
    data = row.data()
    assert_agrees(loss_results(row, data, there), loss_results(row, data, "cpu"), there)
    if row.name != "ctc":  # torch's kernel reads the lengths
        assert all(x.is_meta for x in loss_results(row, data, "meta"))


@each_optimizer
def test_an_optimizer_follows_its_parameters_and_never_reads_them(row, there):
    given = row, table.random_tree(), [table.random_tree() for _ in range(3)]
    assert_agrees(optimizer_results(*given, there), optimizer_results(*given, "cpu"), there)
    assert all(x.is_meta for x in leaves(optimizer_results(*given, "meta")))


@pytest.mark.parametrize(("make", "sample"), EXAMPLES)
@pytest.mark.parametrize("rewrite", [copy.deepcopy, rv.optimize, rv.quantize, rv.lora])
def test_a_model_is_rewritten_saved_and_loaded_where_it_is(make, sample, rewrite, there, tmp_path):
    model, x = roughened(make()).eval(), sample()
    expected = rewrite(model).eval()(x)
    rewritten = rewrite(model.to(there)).eval()
    for each in (rewritten, reloaded(rewritten, tmp_path, device=there).eval()):
        assert_agrees(each(x.to(there)), expected, there)


def test_a_model_is_fitted_resumed_and_evaluated_from_data_on_the_cpu(there, tmp_path):
    start, data = nested(), (vectors(10), torch.arange(10) % 2)
    shared = {"loss": "cross_entropy", "metrics": ["accuracy"], "batch_size": 4}

    def results(device, folder):
        for epochs in (1, 2):
            model, optimizer = copy.deepcopy(start), optimizers.sgd(0.1, momentum=0.9)
            options = {"callbacks": [training.Checkpoint(folder)], "resume": True, "seed": 0}
            options |= {"optimizer": optimizer, "epochs": epochs, "device": device}
            rv.fit(model, data, **shared, **options)
        assert {p.device.type for p in model.parameters()} == {device.type}
        return rv.evaluate(model, data, **shared), rv.predict(model, data[0]).cpu()

    outcomes = results(there, tmp_path / "there"), results(torch.device("cpu"), tmp_path / "here")
    torch.testing.assert_close(*outcomes, atol=2e-3, rtol=2e-3)


def test_a_list_of_frequencies_reaches_the_device_with_no_wait():
    x = torch.ones(1, 2, 3, 4)
    with counting_reads(x) as waits:
        F.rotary(x, base=[1.0, 0.5])
    assert waits == []


def test_a_torch_module_is_converted_and_diagnosed_where_it_is(there):
    module, x = classifier(nn.BatchNorm1d(8), nn.Dropout()).to(there), vectors().to(there)
    model = rv.from_torch(module, "batch 4")
    assert_agrees(model.eval()(x), moved(module.eval()(x), "cpu"), there)
    assert rv.diagnose(module, x) == rv.diagnose(model) == []


def test_diagnosing_leaves_the_default_device_alone():
    tokens, mask = rv.Input("batch seq: int64"), rv.Input("batch seq: bool", name="mask")
    model = rv.Model([tokens, mask], L.MultiHeadAttention(2)(L.Embedding(9, 4)(tokens), mask=mask))
    expected = str(rv.diagnose(model, mask="mask", causal=1))
    with torch.device("meta"):
        assert str(rv.diagnose(model, mask="mask", causal=1)) == expected
