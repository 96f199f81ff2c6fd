"""Reads and writes files of tensors, without running anything that a file holds."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import torch

PathLike: TypeAlias = "str | os.PathLike[str]"

_INDEX = "*.safetensors.index.json"
_TORCH_OPENINGS = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")  # the zip format, and the one before it


def read_weights(path: Path) -> Any:
    """What a safetensors file, a torch file, an index of shards or a folder of them holds."""
    if path.is_dir():
        return read_weights(_only_checkpoint(path))
    if path.match(_INDEX):
        return _read_shards(path)
    if is_torch_file(path):
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:
            raise ValueError(
                f"{path} is damaged, or holds more than tensors and would have to be unpickled. "
                "Save model.state_dict(), not the model."
            ) from error
    with opened(path) as file:
        return {key: file.get_tensor(key) for key in file.offset_keys()}


def is_torch_file(path: Path) -> bool:
    with path.open("rb") as file:
        opening = file.read(9)
    return opening.startswith(_TORCH_OPENINGS) and opening[8:] != b"{"


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """A safetensors file whose header agrees with its length. Its tensors are mapped, not read."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a safetensors file ({error})") from None


def write_tensors(
    path: Path, tensors: Mapping[str, torch.Tensor], metadata: dict[str, str]
) -> None:
    """Write a safetensors file beside `path`, and move it there once it is whole on disk."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    path = path.resolve()  # so that a link stays a link
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: its folder does not exist")
    if path.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder")
    partial = path.with_name(f".{os.urandom(6).hex()}.partial")
    partial.touch(exist_ok=False)
    try:
        mode = (path if path.exists() else partial).stat().st_mode
        save_file(_apart(tensors), partial, metadata)
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.chmod(mode)
        partial.replace(path)
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from None
    finally:
        partial.unlink(missing_ok=True)


def _apart(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Safetensors takes only contiguous tensors that share no memory."""
    result, seen = {}, set()
    for name, tensor in tensors.items():
        memory = tensor.untyped_storage().data_ptr()
        result[name] = (tensor.clone() if memory in seen else tensor).contiguous()
        seen.add(memory)
    return result


def _only_checkpoint(folder: Path) -> Path:
    found = sorted(folder.glob(_INDEX)) or sorted(folder.glob("*.safetensors"))
    if len(found) != 1:
        holds = ", ".join(path.name for path in found) or "no safetensors file"
        raise ValueError(f"{folder} holds {holds}; pass the path of the file to load")
    return found[0]


def _read_shards(index: Path) -> dict[str, torch.Tensor]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        beside = all(Path(name).name == name for name in names)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ValueError(f"{index} is not an index of shards: it has no weight_map") from None
    if not beside:
        raise ValueError(f"{index} names a shard outside its own folder")
    weights: dict[str, torch.Tensor] = {}
    for name in names:
        with opened(index.parent / name) as file:
            if repeated := sorted(weights.keys() & set(file.offset_keys())):
                raise ValueError(f"{repeated[0]} is in {name} and in another shard")
            weights |= {key: file.get_tensor(key) for key in file.offset_keys()}
    return weights
