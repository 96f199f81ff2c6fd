import copy

import pytest
import torch
from torch.export import Dim
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import ranvier as rv
from ranvier import functional as F, layers as L

from .common import assert_same, cnn, images, language_model, nested, roughened, tokens, vectors

FORMS = {"plain": lambda m: m, "optimized": rv.optimize, "lora": rv.lora, "int8": rv.quantize}


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters()}


def test_a_dozen_models_each_compile_as_one_graph_in_one_process():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for width in range(2, 14):
        last = L.Activation(["relu", "tanh", "gelu"][width % 3])
        model, x = rv.Sequential("batch 4", L.Dense(width), last), vectors()
        y = torch.compile(model, fullgraph=True, backend=backend)(x)
        assert_same(y, last(model.dense_0(x)))
        torch.testing.assert_close(y, model(x))  # on its own, the model picks another GELU kernel
    assert len(graphs) == 12


def test_tensor_methods_compile_as_one_graph():
    x = rv.Input("batch 4")
    model, given = rv.Model(x, x.transpose(0, 1)[1:].sum(0)), vectors()
    assert_same(torch.compile(model, fullgraph=True, backend="eager")(given), model(given))


def test_a_compiled_model_trains_as_the_eager_one_does():
    model, x = roughened(nested()), vectors()
    twin = copy.deepcopy(model)
    torch.compile(model, fullgraph=True, backend="aot_eager")(x).square().sum().backward()
    twin(x).square().sum().backward()
    torch.testing.assert_close(gradients(model), gradients(twin), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("form", ["plain", "optimized"])
def test_export_keeps_the_named_axes_dynamic(form):
    model = FORMS[form](roughened(cnn())).eval()
    axes = {0: Dim("batch"), 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}
    exported = torch.export.export(model, (images(),), dynamic_shapes={"image": axes}).module()
    # torch 2.11 exports any max pool, nn.MaxPool2d too, only for sizes of the example's parity.
    x = torch.randn(5, 2, 9 if torch.__version__ >= "2.13" else 10, 12)
    torch.testing.assert_close(exported(x), model(x), atol=1e-4, rtol=1e-4)


def test_export_keeps_a_sequences_length_dynamic():
    model, axes = language_model().eval(), {0: Dim("batch"), 1: Dim("seq")}
    exported = torch.export.export(model, (tokens(),), dynamic_shapes=(axes,)).module()
    x = torch.randint(11, (2, 9))
    torch.testing.assert_close(exported(x), model(x))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("make", "sample"), [(cnn, images), (language_model, tokens), (nested, vectors)]
)
def test_autocast_computes_in_bfloat16_and_stays_close(make, sample, form):
    model, x = FORMS[form](make(seed=0)).eval(), sample()
    with torch.autocast("cpu", torch.bfloat16):
        y = model(x)
    assert y.dtype == torch.bfloat16
    assert (y - model(x)).norm() < 0.05 * y.norm()


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_gives_the_same_gradients(reentrant):
    model, x = roughened(cnn()), images().requires_grad_()
    twin = copy.deepcopy(model)
    torch.manual_seed(1)
    checkpoint(model, x, use_reentrant=reentrant).square().sum().backward()
    torch.manual_seed(1)
    twin(x).square().sum().backward()
    assert_same(gradients(model), gradients(twin))


def test_checkpointing_can_wrap_the_layers_of_a_model():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
        apply_activation_checkpointing,
    )

    model, x, calls = language_model(), tokens(), []
    twin = copy.deepcopy(model)
    model.block.attention.register_forward_pre_hook(lambda *_: calls.append(1))
    apply_activation_checkpointing(model, check_fn=lambda m: isinstance(m, L.TransformerBlock))
    for each in (model, twin):
        each(x).square().sum().backward()
    assert len(calls) == 2
    assert_same(list(gradients(model).values()), list(gradients(twin).values()))


@pytest.mark.interop
@pytest.mark.parametrize(
    ("make", "sample", "form"),
    [
        (cnn, images, "plain"),
        (cnn, images, "optimized"),
        (language_model, tokens, "plain"),
        (language_model, tokens, "optimized"),
        (nested, vectors, "optimized"),
        (nested, vectors, "lora"),
        (nested, vectors, "int8"),
    ],
)
def test_onnx_runs_at_two_batch_sizes(make, sample, form, tmp_path):
    import onnxruntime

    model, path = FORMS[form](roughened(make())).eval(), tmp_path / "model.onnx"
    torch.onnx.export(model, (sample(),), path, dynamic_shapes=({0: "batch"},), verbose=False)
    session = onnxruntime.InferenceSession(path)
    for x in (sample(1), sample(5)):
        (y,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
        torch.testing.assert_close(torch.from_numpy(y), model(x), atol=1e-4, rtol=1e-4)


@pytest.fixture
def task():
    """A model with a frozen batch norm, batches, and the weights that a plain loop reaches."""
    model = rv.freeze(nested(), "*.batch_norm_0")
    batches = DataLoader(TensorDataset(vectors(12), torch.randint(2, (12,))), batch_size=4)
    twin = copy.deepcopy(model)
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.1)
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(twin(x), y).backward()
        optimizer.step()
    return model, batches, twin.state_dict()


@pytest.mark.interop
def test_lightning_trains_and_checkpoints_it(task, tmp_path):
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return F.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    model, batches, expected = task
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", barebones=True)
    trainer.fit(Classifier(model), batches)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    restored = Classifier.load_from_checkpoint(tmp_path / "last.ckpt", model=nested())
    torch.testing.assert_close(restored.model.state_dict(), expected)


@pytest.mark.interop
def test_accelerate_trains_it_and_it_still_saves(task, tmp_path):
    from accelerate import Accelerator

    model, batches, expected = task
    accelerator, optimizer = Accelerator(cpu=True), torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer, batches = accelerator.prepare(model, optimizer, batches)
    for x, y in batches:
        optimizer.zero_grad()
        accelerator.backward(F.cross_entropy(model(x), y))
        optimizer.step()
    rv.save(accelerator.unwrap_model(model), tmp_path / "file")
    torch.testing.assert_close(rv.load(tmp_path / "file").state_dict(), expected)
