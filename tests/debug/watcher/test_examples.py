import pytest
import torch
import torch.nn.functional as F

import ranvier as rv
from examples import fashion_mnist, functional_training, maml, per_sample_gradients
from examples.bert import bert
from examples.digits import compose
from examples.gpt2 import gpt2
from examples.llama import llama
from examples.resnet import resnet
from ranvier import optimizers

pytestmark = pytest.mark.interop

# The batch, the length and the heads are all four.
TEXT = {"vocabulary": 16, "width": 16, "depth": 2, "heads": 4, "seed": 0}


def next_token(outputs, tokens):
    logits = next(iter(outputs.values())) if isinstance(outputs, dict) else outputs[0]
    return F.cross_entropy(logits.flatten(0, 1), tokens.flatten())


def fitted(model, inputs, targets, loss="cross_entropy"):
    data, adamw = (inputs, targets), optimizers.adamw(1e-2)
    rv.fit(model, data, loss=loss, optimizer=adamw, epochs=2, batch_size=4, seed=0)
    return rv.evaluate(model, data, loss=loss)["loss"]


def on_images(model, *shape):
    return fitted(model, torch.randn(8, *shape), torch.arange(8) % 4)


def on_text(model):
    return fitted(model, torch.randint(16, (8, 4)), torch.randint(16, (8, 4)), next_token)


EXAMPLES = {
    "digits": lambda: on_images(compose(), 1, 8, 8),
    "fashion_mnist": lambda: on_images(fashion_mnist.compose(), 1, 28, 28),
    "resnet": lambda: on_images(resnet((1, 1), bottleneck=False, classes=4, seed=0), 3, 16, 16),
    "bert": lambda: on_text(bert(**TEXT)),
    "gpt2": lambda: on_text(gpt2(**TEXT)),
    "llama": lambda: on_text(llama(**TEXT, kv_heads=2, hidden=16)),
    "functional_training": lambda: functional_training.main(steps=3),
    "maml": lambda: maml.main(steps=2),
    "per_sample_gradients": lambda: [g.tolist() for g in per_sample_gradients.main().values()],
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_gives_no_finding_and_the_same_losses(name):
    torch.manual_seed(0)
    expected = EXAMPLES[name]()
    torch.manual_seed(0)
    with rv.watch() as watcher:
        assert EXAMPLES[name]() == expected
    assert (watcher.findings, watcher.faults) == ([], [])
