"""A checkpoint's files: written atomically, and read without unpickling anything.

The format is described in docs/resuming.md. Every later release must read every earlier version.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .cluster import Cluster
from .encoding import decode, encode, sharded_names
from .placement import is_sharded

FORMAT = "ranvier.checkpoint"
VERSION = 1

_NAME = re.compile(r"step-(\d+)-epoch-(\d+)")
_UNFINISHED = ".partial"
_WHOLE = "shared/tensors.safetensors"


def finished(directory: Path) -> list[Path]:
    """The checkpoints in `directory`, oldest first."""
    matches = (
        (_NAME.fullmatch(name) for name in os.listdir(directory)) if directory.exists() else ()
    )
    found = sorted((int(match[1]), int(match[2]), match[0]) for match in matches if match)
    return [directory / name for *_, name in found]


def write(
    directory: Path, shared: dict[str, Any], own: dict[str, Any], cluster: Cluster, keep: int | None
) -> None:
    """Save the state that the processes share and each one's own, then drop old checkpoints.

    The folder gets its name only when all of it is on the disk, so a reader finds all or nothing.
    """
    final = directory / f"step-{shared['step']:08d}-epoch-{shared['epoch']:04d}"
    partial = final.with_suffix(_UNFINISHED)
    tensors: dict[str, Tensor] = {}
    state = encode(shared, tensors)
    if cluster.rank == 0:
        _remove_unfinished(directory)
        (partial / "shared").mkdir(parents=True)
    cluster.barrier()

    _write_shared(partial, tensors, cluster)
    tensors = {}
    text = json.dumps(encode(own, tensors))
    _write_tensors(partial / f"rank-{cluster.rank}.safetensors", tensors, {"state": text})
    cluster.barrier()

    if cluster.rank == 0:
        files = sorted(partial.rglob("*.safetensors"))
        sizes = {file.relative_to(partial).as_posix(): file.stat().st_size for file in files}
        index = {"format": FORMAT, "version": VERSION, "processes": cluster.size, "files": sizes}
        (partial / "run.json").write_text(json.dumps({**index, "state": state}), "utf-8")
        for path in (partial / "run.json", partial / "shared", partial):
            _flush(path)
        partial.rename(final)
        _flush(directory)
        for old in finished(directory)[:-keep] if keep else ():
            old.rename(old.with_suffix(_UNFINISHED))
        _remove_unfinished(directory)
    cluster.barrier()


class Saved:
    """A finished checkpoint. Making one reads and checks only its index.

    Attributes:
        seed: The seed of the run.
        processes: How many processes wrote it.
        sharded: The tensors that were spread over them.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with self.reading():
            index = json.loads((path / "run.json").read_text("utf-8"))
            if index["format"] != FORMAT:
                raise ValueError(f"its format is {index['format']!r}")
            version = index["version"]
            newer = version > VERSION
        if newer:
            raise ValueError(
                f"the checkpoint {path} has version {version}, and this release reads up to "
                f"{VERSION}\n  hint: upgrade Ranvier"
            )
        with self.reading():
            found = {f.relative_to(path).as_posix(): f for f in path.rglob("*.safetensors")}
            for name in sorted({*found, *index["files"]}):
                if name not in found or found[name].stat().st_size != index["files"].get(name):
                    raise ValueError(f"{name} is missing, or is not the file that was written")
            self._state = index["state"]
            self.seed, self.processes = int(self._state["seed"]), int(index["processes"])
            self.sharded = sharded_names(self._state)

    def shared(self, like: Any = None) -> dict[str, Any]:
        """The shared state. What was sharded is spread as the DTensor `like` is, or else whole."""
        with self.reading():
            whole = self.path / _WHOLE
            tensors = _read_tensors(whole)[0] if whole.exists() else self._read_shards(like)
            return dict(decode(self._state, tensors))

    def own(self, rank: int) -> dict[str, Any]:
        """The state of one process."""
        with self.reading():
            tensors, metadata = _read_tensors(self.path / f"rank-{rank}.safetensors")
            return dict(decode(json.loads(metadata["state"]), tensors))

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Report whatever a damaged file causes as one `ValueError`."""
        from safetensors import SafetensorError

        try:
            yield
        except (
            FileNotFoundError,
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            RecursionError,
            SafetensorError,
        ) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(
                f"{self.path} is damaged, or is not a Ranvier checkpoint: {cause}\n"
                "  hint: remove it to resume from the one before"
            ) from error

    def _read_shards(self, like: Any) -> dict[str, Tensor]:
        from torch.distributed import tensor as dtensor
        from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageReader
        from torch.distributed.checkpoint.state_dict_loader import load

        reader = HuggingFaceStorageReader(str(self.path / "shared"))
        entries: dict[str, Any] = reader.read_metadata().state_dict_metadata
        tensors: dict[str, Tensor] = {}
        for name, entry in entries.items():
            if sum(math.prod(chunk.sizes) for chunk in entry.chunks) != math.prod(entry.size):
                raise ValueError(f"the shards of {name} do not add up to it")
            dtype = entry.properties.dtype
            if like is not None and name in self.sharded:
                tensors[name] = dtensor.empty(
                    entry.size,
                    dtype=dtype,
                    device_mesh=like.device_mesh,
                    placements=like.placements,
                )
            else:
                tensors[name] = torch.empty(entry.size, dtype=dtype, device="cpu")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")
            load(tensors, storage_reader=reader, no_dist=like is None)
        return tensors


def _write_shared(folder: Path, tensors: dict[str, Tensor], cluster: Cluster) -> None:
    if cluster.size == 1 and not any(map(is_sharded, tensors.values())):
        _write_tensors(folder / _WHOLE, tensors, None)
        return
    from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageWriter
    from torch.distributed.checkpoint.state_dict_saver import save

    # Running statistics differ between the processes, and rank 0's are the ones that count.
    mine = {name: t for name, t in tensors.items() if cluster.rank == 0 or is_sharded(t)}
    # This writer stores safetensors. The default one would need pickle to be read.
    writer = HuggingFaceStorageWriter(str(folder / "shared"), save_distributed=True)
    save(_separate(mine), storage_writer=writer)


def _write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None) -> None:
    from safetensors.torch import save_file

    save_file(_separate(tensors), path, metadata)
    _flush(path)


def _read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    from safetensors import safe_open

    with safe_open(path, "pt") as file:
        # A copy does not hold the file open, which is removed once there are newer ones.
        names = file.keys()
        return {name: file.get_tensor(name).clone() for name in names}, file.metadata()


def _separate(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copy the tensors that safetensors would refuse: views, and second names of tied weights."""
    seen = set()
    separate = {}
    for name, tensor in tensors.items():
        local = tensor.to_local() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]
        address = local.untyped_storage().data_ptr()
        copy = address in seen or not local.is_contiguous()
        seen.add(address)
        separate[name] = tensor.clone(memory_format=torch.contiguous_format) if copy else tensor
    return separate


def _flush(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder.
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove_unfinished(directory: Path) -> None:
    for path in directory.glob(f"*{_UNFINISHED}"):
        if _NAME.fullmatch(path.stem):
            shutil.rmtree(path)
