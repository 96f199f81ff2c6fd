import torch
from torch.testing import assert_close

import ranvier as rv
from examples import functional_training, maml, per_sample_gradients
from ranvier import functional as F, layers as L


def test_functional_training_learns():
    assert functional_training.main() > 0.95


def test_per_sample_gradients_equal_a_backward_pass_for_each():
    model = rv.Sequential("batch 1 4 4", L.Conv(2, 3), L.Flatten(), L.Dense(3))
    images, labels = torch.randn(3, 1, 4, 4), torch.arange(3)
    gradients = per_sample_gradients.per_sample_gradients(model, images, labels)
    torch.nn.functional.cross_entropy(model(images[1:2]), labels[1:2]).backward()
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert_close(F.deep_new(gradients, lambda each: each[1]), expected)


def test_per_sample_gradients_are_clipped():
    assert_close(per_sample_gradients.norms(per_sample_gradients.main(0.1)), torch.full((6,), 0.1))


def test_maml_learns_to_adapt():
    before, after = maml.main(steps=120)
    assert after < 0.75 * before
