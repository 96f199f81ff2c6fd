"""Reads weights in the forms that they are published in, without running anything in a file."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch

from .converted import UNSAVED
from .safetensors_files import TensorFile

_TORCH_OPENINGS = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")  # the zip format, and the one before it


def read_weights(path: Path) -> Any:
    """What a safetensors file, a torch file, an index of shards or a folder of them holds."""
    path = _only_weights(path) if path.is_dir() else path
    return _read_shards(path) if path.suffix.lower() == ".json" else _read_file(path)


def is_torch_file(path: Path) -> bool:
    with path.open("rb") as file:
        opening = file.read(9)
    return opening.startswith(_TORCH_OPENINGS) and opening[8:] != b"{"


def _read_file(path: Path) -> Any:
    if not is_torch_file(path):
        file = TensorFile(path)
        file.verify()
        return {name: x for name, x in file.tensors.items() if not name.startswith(UNSAVED)}
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise ValueError(
            f"{path} is damaged, or holds more than tensors and would have to be unpickled. "
            "Save model.state_dict(), not the model."
        ) from error


def _only_weights(folder: Path) -> Path:
    def matching(pattern: str) -> list[Path]:
        # macOS keeps a file's attributes in `._name` on disks that have no place for them.
        return sorted(path for path in folder.glob(pattern) if not path.name.startswith("._"))

    if not (found := matching("*.safetensors.index.json")):
        variants = matching("*.safetensors.index.*.json")  # such as `index.fp16.json`
        shards = {shard for index in variants for shard in _weight_map(index).values()}
        found = variants + [path for path in matching("*.safetensors") if path.name not in shards]
    if len(found) != 1:
        holds = ", ".join(path.name for path in found) or "no safetensors file"
        raise ValueError(f"{folder} holds {holds}; pass the path of the file to load")
    return found[0]


def _weight_map(index: Path) -> dict[str, str]:
    """The name of the file that holds each tensor."""
    try:
        content = json.loads(index.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{index} is not valid JSON: {error}") from None
    shards = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(shards, dict):
        raise ValueError(f"{index} is not an index of shards: it has no weight_map")
    for name, shard in shards.items():
        if not isinstance(shard, str) or not shard:
            raise ValueError(f"{index} gives {shard!r} for {name}, and not the name of a file")
        if Path(shard).parent != Path():
            raise ValueError(f"{index} names a shard outside its own folder: {shard!r}")
    return {name: Path(shard).name for name, shard in shards.items()}


def _read_shards(index: Path) -> dict[str, Any]:
    shards, weights = _weight_map(index), dict[str, Any]()
    for shard in sorted(set(shards.values())):
        if not (index.parent / shard).is_file():
            raise FileNotFoundError(f"{index} names the shard {shard!r}, which is not beside it")
        part = _read_file(index.parent / shard)
        if repeated := weights.keys() & part.keys():
            raise ValueError(f"{min(repeated)} is in {shard} and in another shard")
        weights |= part
    if absent := shards.keys() - weights.keys():
        name = min(absent)
        raise ValueError(f"{index} puts {name!r} in {shards[name]}, which does not hold it")
    return weights
