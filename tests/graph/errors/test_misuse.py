import pytest

import ranvier as rv
from ranvier import layers as L


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda: L.Dense(64, 32), r"^Dense got too many .* \(units, \*, activation.*\n.*inferred"),
        (lambda: L.BatchNorm(64), "^BatchNorm got too many"),
        (lambda: L.Flatten(1), r"^Flatten got too many .* \(\*, name\)"),
        (lambda: L.Concatenate(), "^Concatenate missing 1 required .*'dim'"),
        (lambda: L.Concatenate(axis=1), "write dim="),
        (lambda: L.Conv(4, 3, strides=2), "write stride="),
        (lambda: L.DepthwiseConv(3, use_bias=False), r"^DepthwiseConv [\s\S]*write bias="),
        (lambda: L.Dropout(p=0.1), "write rate="),
        (lambda: L.Dense(in_features=4, out_features=2), "inferred"),
        (lambda: L.LSTM(8, bidirectional=True), "L.Bidirectional"),
    ],
)
def test_arguments_written_for_another_library_get_ours(make, says):
    with pytest.raises(TypeError, match=says):
        make()


def test_a_type_error_in_a_constructors_body_is_left_as_it_is():
    class Faulty(rv.Layer):
        def __init__(self):
            super().__init__()
            len(1, 2)

    with pytest.raises(TypeError, match=r"^len\(\) takes"):
        Faulty()


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("Linear", "write L.Dense"),
        ("Conv2d", "write L.Conv"),
        ("Conv2DTranspose", "write L.ConvTranspose"),
        ("MaxPooling2D", "write L.MaxPool"),
        ("MultiheadAttention", "write L.MultiHeadAttention"),
        ("Dropout2d", "write L.SpatialDropout"),
        ("LeakyReLU", 'write L.Activation."leaky_relu".'),
        ("Embeding", "did you mean 'Embedding'"),
    ],
)
def test_a_layer_named_as_in_another_library_gets_our_name(name, says):
    with pytest.raises(AttributeError, match=says):
        getattr(L, name)
