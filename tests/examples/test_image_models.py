from functools import partial

import pytest
import torch
from torch.testing import assert_close

import ranvier as rv
from examples import resnet, unet
from ranvier.runtime import normalization


def test_unet_runs_at_sizes_that_its_poolings_divide():
    model = unet.unet(width=2)
    assert model(torch.randn(2, 3, 64, 64)).shape == (2, 2, 64, 64)
    assert model(torch.randn(1, 3, 96, 104)).shape == (1, 2, 96, 104)


def test_unet_refuses_other_sizes_before_any_layer_runs():
    model, ran = unet.unet(width=2), []
    model.chain_0.register_forward_pre_hook(lambda *_: ran.append(True))
    with pytest.raises(rv.ShapeError) as caught:
        model(torch.randn(1, 3, 100, 100))
    for part in ("h is 100", "join_2, Concatenate(1) at", "unet.py:", "for h are 96 and 104"):
        assert part in str(caught.value)
    assert not ran


@pytest.mark.parametrize(
    ("depths", "bottleneck", "published"),
    [((2, 2, 2, 2), False, 11_689_512), ((3, 4, 6, 3), True, 25_557_032)],
    ids=["18", "50"],
)
def test_resnets_have_their_published_sizes(depths, bottleneck, published):
    model = resnet.resnet(depths, bottleneck, device="meta")
    assert sum(parameter.numel() for parameter in model.parameters()) == published


def test_resnet_stays_channels_last_from_stem_to_pooling(monkeypatch, own_batch_norm):
    seen = []

    def spy(batch_norm, x, *args, **options):
        seen.append(x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous())
        return batch_norm(x, *args, **options)

    model = resnet.resnet((1, 1), classes=3)
    for name in ("batch_norm", "batch_norm_max_pool2d"):
        monkeypatch.setattr(normalization, name, partial(spy, getattr(normalization, name)))
    assert model(torch.randn(2, 3, 32, 24)).shape == (2, 3)
    assert seen == [True] * 9


@pytest.mark.pretrained
def test_resnet_50_matches_transformers():
    from transformers import ResNetForImageClassification

    reference = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    model = resnet.pretrained()
    with torch.no_grad():
        for shape in [(2, 3, 224, 224), (1, 3, 97, 160)]:
            images = torch.randn(shape)
            assert_close(model(images), reference(images).logits, atol=1e-3, rtol=1e-4)
