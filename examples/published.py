"""Loads published weights from Hugging Face under a model's own names. Needs `huggingface_hub`."""

import re
from collections.abc import Callable, Mapping
from typing import TypeVar

from torch import Tensor, nn

import ranvier as rv

Weights = dict[str, Tensor]
Module = TypeVar("Module", bound=nn.Module)


def renamed(weights: Weights, renames: Mapping[str, str | None]) -> Weights:
    """Apply each regular expression to the names in turn. None drops what it matches."""
    for old, new in renames.items():
        if new is None:
            weights = {key: value for key, value in weights.items() if not re.search(old, key)}
        else:
            weights = {re.sub(old, new, key): value for key, value in weights.items()}
    return weights


def load(model: Module, repository: str, convert: Callable[[Weights], Weights]) -> Module:
    """Fill `model` from a repository's safetensors file, and put it in eval mode."""
    from huggingface_hub import hf_hub_download

    rv.load_weights(model, hf_hub_download(repository, "model.safetensors"), convert=convert)
    return model.eval()
