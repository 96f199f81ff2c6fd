"""Writes safetensors files atomically and with checksums, and reads them back."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from .filesystem import replacing

_CHECKSUMS = "ranvier.checksums"
# Safetensors lacks these dtypes. The metadata lists the tensors stored by `torch.view_as_real`.
_AS_REAL = "ranvier.complex"
_AS_REAL_DTYPES = (torch.complex32, torch.complex128)


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    """Write a safetensors file. If that fails, a file already at `path` is left whole."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    stored, metadata = _storable(tensors), dict(metadata)
    if names := [name for name, tensor in tensors.items() if tensor.dtype in _AS_REAL_DTYPES]:
        metadata[_AS_REAL] = json.dumps(names)
        stored |= {name: torch.view_as_real(stored[name]) for name in names}
    metadata[_CHECKSUMS] = json.dumps(
        {
            "metadata": {key: text_checksum(text) for key, text in metadata.items()},
            "tensors": {name: _tensor_checksum(tensor) for name, tensor in stored.items()},
        }
    )
    with replacing(path) as new:
        try:
            save_file(stored, new, metadata)
        except KeyError as error:
            raise ValueError(f"cannot write {path}: this safetensors has no {error}") from None
        except SafetensorError as error:
            message = f"cannot write {path}: {error}"
            code = re.search(r"os error (\d+)", str(error))
            raise (OSError(int(code[1]), message) if code else OSError(message)) from None


class TensorFile:
    """A safetensors file whose header agrees with its length, and with its checksums if it has any.

    Attributes:
        tensors: Mapped from the file, so not read until they are used. Call `verify` before that.
        checksum: Stands for all the file's checksums. `None` if it has none.
    """

    def __init__(self, path: Path) -> None:
        from safetensors import SafetensorError, safe_open

        self.path = path
        try:
            with safe_open(path, framework="pt") as file, torch.device("cpu"):
                self.metadata: dict[str, str] = dict(file.metadata() or {})
                names = file.keys()
                self._stored: dict[str, Tensor] = {name: file.get_tensor(name) for name in names}
        except SafetensorError as error:
            raise ValueError(
                f"{path} is truncated, or is not a safetensors file ({error})"
            ) from None

        self.tensors = dict(self._stored)
        self.checksum: str | None = None
        self._expected: dict[str, str] = {}
        if (text := self.metadata.pop(_CHECKSUMS, None)) is not None:
            self.checksum = text_checksum(text)
            self._check_header(text)
        try:
            for name in json.loads(self.metadata.get(_AS_REAL, "[]")):
                self.tensors[name] = torch.view_as_complex(self._stored[name])
        except (ValueError, LookupError, TypeError, RuntimeError):
            raise self._damaged("its complex tensors cannot be read") from None

    def verify(self, names: Iterable[str] | None = None) -> None:
        """Read these tensors, by default all, and compare each with its checksum."""
        for name in sorted(self._expected.keys() & (self._stored if names is None else names)):
            if _tensor_checksum(self._stored[name]) != self._expected[name]:
                raise self._damaged(f"{name} does not match its checksum")

    def _check_header(self, text: str) -> None:
        try:
            checksums = json.loads(text)
            metadata, self._expected = dict(checksums["metadata"]), dict(checksums["tensors"])
        except (ValueError, LookupError, TypeError, RecursionError):
            raise self._damaged("its checksums cannot be read") from None
        for key, expected in metadata.items():
            if key not in self.metadata or text_checksum(self.metadata[key]) != expected:
                raise self._damaged(f"the metadata {key!r} does not match its checksum")
        if changed := self._expected.keys() ^ self._stored.keys():
            raise self._damaged(f"{min(changed)} was added or removed")

    def _damaged(self, how: str) -> ValueError:
        return ValueError(f"{self.path} is damaged, or was changed after it was saved: {how}")


def text_checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"


def _tensor_checksum(tensor: Tensor) -> str:
    """The CRC-32 of a contiguous CPU tensor's dtype, shape and bytes."""
    start = zlib.crc32(f"{tensor.dtype}{list(tensor.shape)}".encode())
    flat = tensor.as_strided([tensor.numel()], [1])
    return f"{zlib.crc32(flat.view(torch.uint8).numpy().data, start):08x}"


def _storable(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Safetensors writes raw memory, which must be contiguous, unshared and not lazily negated."""
    result, seen = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        memory = tensor.untyped_storage().data_ptr()
        result[name] = tensor.clone() if memory in seen else tensor
        seen.add(memory)
    return result
