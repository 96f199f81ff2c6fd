"""What torch.nn and Keras call the layers, for the error on a name that is not here."""

import re
from collections.abc import Sequence

from ..functional.activations import ACTIVATIONS
from ..shapes.errors import unknown_name

_OURS = {
    "AveragePooling": "L.AvgPool",
    "BatchNormalization": "L.BatchNorm",
    "GlobalAveragePooling": "L.GlobalAvgPool",
    "GlobalMaxPooling": "L.GlobalMaxPool",
    "Identity": "L.Chain()",
    "Input": "rv.Input",
    "LayerNormalization": "L.LayerNorm",
    "Linear": "L.Dense",
    "MaxPooling": "L.MaxPool",
    "Sequential": "rv.Sequential for a model, or L.Chain for a layer",
    "SimpleRNN": "L.RNN",
    "TransformerDecoderLayer": "L.TransformerBlock",
    "TransformerEncoderLayer": "L.TransformerBlock",
    "UpSampling": "L.Resize",
    "Upsample": "L.Resize",
    "ZeroPadding": "L.Pad",
}


def no_such_layer(name: str, layers: Sequence[str]) -> AttributeError:
    """The error for `L.<name>`, which suggests Ranvier's name for that layer."""
    stem = re.sub(r"[123][dD]", "", name)  # the rank comes from the input
    ours = {layer.lower(): f"L.{layer}" for layer in layers}
    ours |= {key.replace("_", ""): f'L.Activation("{key}")' for key in ACTIVATIONS}
    ours |= {"dropout2d": "L.SpatialDropout", **{key.lower(): way for key, way in _OURS.items()}}
    way = ours.get(name.lower()) or ours.get(stem.lower())
    if way is None:
        return AttributeError(str(unknown_name("layer", name, layers)))
    return AttributeError(f"there is no layer {name!r}; write {way}")
