"""A checkpoint's files: written atomically, and read without unpickling anything.

The format is described in docs/resuming.md. Every later release must read every earlier version.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...models.io.filesystem import flush, locked
from ...models.io.safetensors_files import TensorFile, text_checksum, write_tensors
from ...shapes.eager import is_sharded
from ..distributed.cluster import Cluster
from . import shards
from .state_json import decode, encode, sharded_names

FORMAT = "ranvier.checkpoint"
VERSION = 2

_NAME = re.compile(r"step-(\d+)-epoch-(\d+)")
_FILE = re.compile(r"(shared/)?\w[\w-]*\.safetensors")  # and so not macOS's `._` files
_UNFINISHED = ".partial"


def finished(directory: Path) -> list[Path]:
    """The checkpoints in `directory`, oldest first."""
    names = os.listdir(directory) if directory.exists() else ()
    return sorted((directory / name for name in names if _NAME.fullmatch(name)), key=_position)


@contextlib.contextmanager
def on_all_ranks(cluster: Cluster) -> Iterator[None]:
    """End the block with a barrier. If it raises in one process, it raises in all."""
    try:
        yield
    except Exception as error:
        _first_failure(cluster, error)
        raise
    if failure := _first_failure(cluster, None):
        raise failure


def _first_failure(cluster: Cluster, error: Exception | None) -> Exception | None:
    if not cluster.any(error is not None) or cluster.size == 1:
        return error
    if error is not None:
        kinds = (kind for kind in (FileExistsError, OSError, ValueError) if isinstance(error, kind))
        error = next(kinds, RuntimeError)(f"in process {cluster.rank}: {error}")
    return next(filter(None, cluster.gather(error)), None)


class Writer:
    """Writes one run's checkpoints, and keeps other runs out of their folder until `close`.

    Args:
        newest: The checkpoint that the run starts from.
    """

    def __init__(
        self, directory: Path, cluster: Cluster, keep: int | None, newest: Path | None
    ) -> None:
        self._directory, self._cluster, self._keep, self._newest = directory, cluster, keep, newest
        with contextlib.ExitStack() as stack:
            with on_all_ranks(cluster):
                if cluster.rank == 0:
                    directory.mkdir(parents=True, exist_ok=True)
                    try:
                        stack.enter_context(locked(directory / ".lock"))
                    except TimeoutError:
                        raise self._in_use(f"holds the lock {directory / '.lock'}") from None
                    self._require_no_newer()
            self.close = stack.pop_all().close

    def write(self, shared: dict[str, Any], own: dict[str, Any]) -> None:
        """Save the state that the processes share and each one's own, then drop old checkpoints.

        The folder is renamed into place once it is on the disk, so readers never see part of one.
        """
        cluster = self._cluster
        final = self._directory / f"step-{shared['step']:08d}-epoch-{shared['epoch']:04d}"
        partial = final.with_suffix(_UNFINISHED)
        tensors: dict[str, Tensor] = {}
        state = encode(shared, tensors)
        with on_all_ranks(cluster):
            if cluster.rank == 0:
                self._require_no_newer()
                self._remove_unfinished()
                (partial / "shared").mkdir(parents=True)
        try:
            with on_all_ranks(cluster):
                _write_files(partial, tensors, own, cluster)
            with on_all_ranks(cluster):
                if cluster.rank == 0:
                    _write_index(partial, cluster.size, shards.sharded_alike(tensors), state)
                    partial.rename(final)
                    flush(self._directory)
                    self._newest = final
                    for old in finished(self._directory)[: -self._keep] if self._keep else ():
                        old.rename(old.with_suffix(_UNFINISHED))
        finally:
            if cluster.rank == 0:
                self._remove_unfinished()

    def _require_no_newer(self) -> None:
        """Detect another run that the lock missed: it ended earlier, or the disk has no locks."""
        for path in finished(self._directory)[-1:]:
            if self._newest is None or _position(path) > _position(self._newest):
                raise self._in_use(f"has written {path.name}")

    def _in_use(self, sign: str) -> FileExistsError:
        return FileExistsError(
            f"another run is using {self._directory}: it {sign}\n"
            "  hint: give each run a folder of its own"
        )

    def _remove_unfinished(self) -> None:
        for path in self._directory.glob(f"*{_UNFINISHED}"):
            if _NAME.fullmatch(path.stem):
                shutil.rmtree(path, ignore_errors=True)  # a network share may hold on to a file


class Saved:
    """A finished checkpoint. The constructor reads and checks only `run.json`.

    Attributes:
        seed: The seed of the run.
        processes: How many processes wrote it.
        sharded: The names of the tensors that were DTensors.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with self.reading():
            index = json.loads((path / "run.json").read_bytes())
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
            is_checked = version != 1 or "checksum" in index
            if is_checked and index.pop("checksum") != text_checksum(json.dumps(index)):
                raise ValueError("run.json does not match its checksum")
            for name, size in index["files"].items():
                file = path / name
                if not (_FILE.fullmatch(name) and file.is_file() and file.stat().st_size == size):
                    raise ValueError(f"{name} is missing, or is not the file that was written")
            self._checksums = index["checksums"] if is_checked else dict.fromkeys(index["files"])
            self._alike = index["sharded_like"] if is_checked else {}
            self._state = index["state"]
            self.seed, self.processes = int(self._state["seed"]), int(index["processes"])
            self.sharded = sharded_names(self._state)

    def verify(self, cluster: Cluster) -> None:
        """Compare this process's share of the files with their checksums."""
        with self.reading():
            for name in sorted(self._checksums)[cluster.rank :: cluster.size]:
                self._open(name).verify()

    def shared(self, model: Mapping[str, Any]) -> dict[str, Any]:
        """The shared state. DTensors get the placements they now have in `model`, a state dict."""
        spread = {f"model/{name}": x for name, x in model.items() if is_sharded(x)}
        tensors = {}
        with self.reading():
            files = [self._open(name) for name in self._checksums if name.startswith("shared/")]
            for name, parts in shards.shards_in(files).items():
                shape, dtype = shards.whole_shape(name, parts), parts[0].values.dtype
                if spread and name in self.sharded:
                    best = [spread[key] for key in (name, self._alike.get(name)) if key in spread]
                    empty = shards.empty_sharded(shape, dtype, [*best, *spread.values()])
                else:
                    empty = torch.empty(shape, dtype=dtype, device="cpu")
                tensors[name] = shards.fill(empty, parts)
            return dict(decode(self._state, tensors))

    def own(self, rank: int) -> dict[str, Any]:
        """The state of one process."""
        with self.reading():
            file = self._open(f"rank-{rank}.safetensors")
            # Clone them, since mapped tensors keep open a file that is removed later.
            tensors = {name: tensor.clone() for name, tensor in file.tensors.items()}
            return dict(decode(json.loads(file.metadata["state"]), tensors))

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Report whatever a damaged file causes as one `ValueError`."""
        try:
            yield
        except (
            FileNotFoundError,
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            RecursionError,
        ) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(
                f"{self.path} is damaged, or is not a Ranvier checkpoint: {cause}\n"
                "  hint: remove it to resume from the one before"
            ) from error

    def _open(self, name: str) -> TensorFile:
        file = TensorFile(self.path / name)
        if file.checksum != self._checksums[name]:
            raise ValueError(f"{name} is not the file that was written")
        return file


def _position(checkpoint: Path) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", checkpoint.name)]


def _write_files(
    folder: Path, shared: dict[str, Tensor], own: dict[str, Any], cluster: Cluster
) -> None:
    if cluster.size == 1 and not any(map(is_sharded, shared.values())):
        write_tensors(folder / "shared/tensors.safetensors", shared, {})
    else:
        shards.write_shards(
            folder / f"shared/shard-{cluster.rank}.safetensors", shared, cluster.rank
        )
    tensors: dict[str, Tensor] = {}
    text = json.dumps(encode(own, tensors))
    write_tensors(folder / f"rank-{cluster.rank}.safetensors", tensors, {"state": text})


def _write_index(folder: Path, processes: int, alike: dict[str, str], state: Any) -> None:
    names = [file.relative_to(folder).as_posix() for file in sorted(folder.rglob("*"))]
    files = {name: folder / name for name in names if _FILE.fullmatch(name)}
    index = {
        "format": FORMAT,
        "version": VERSION,
        "processes": processes,
        "files": {name: file.stat().st_size for name, file in files.items()},
        "checksums": {name: TensorFile(file).checksum for name, file in files.items()},
        "sharded_like": alike,
        "state": state,
    }
    index["checksum"] = text_checksum(json.dumps(index))
    (folder / "run.json").write_text(json.dumps(index), "utf-8")
    flush(folder / "run.json")
    flush(folder)
