"""Paths, locks, and replacing a file so that a crash leaves either the old one or the new one."""

from __future__ import annotations

import errno
import glob
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

PathLike: TypeAlias = "str | os.PathLike[str]"

# `Path` turns "s3://" into "s3:/". A single letter is a Windows drive.
_URL = re.compile(r"[a-z][a-z0-9+.-]+:(:|[/\\])", re.IGNORECASE)
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES)


def local_path(path: PathLike, who: str) -> Path:
    """Refuse a URL, which `Path` would take for a folder named `s3:`."""
    if _URL.match(text := os.fspath(path)):
        raise ValueError(
            f"{who} takes a local path, not the URL {text!r}\n"
            "  hint: mount that storage, or use a local copy"
        )
    return Path(path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a temporary path to write, and move that file to `path` once it is whole on the disk."""
    path = path.resolve()  # so that a link stays a link
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: its folder does not exist")
    if path.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder")
    if path.exists() and not path.is_file():
        raise OSError(f"cannot write {path}: it is not a regular file")
    with _scratch_folder(path) as folder:
        new = folder / "new"
        new.touch()
        mode = (path if path.exists() else new).stat().st_mode
        yield new
        flush(new)
        with suppress(OSError):  # FAT and some network shares have no modes
            new.chmod(mode)  # safetensors makes its files private, whatever the umask
        new.replace(path)
    flush(path.parent)


def flush(path: Path) -> None:
    """Call `fsync` on a file or a folder, if the file system supports it."""
    try:
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise


@contextmanager
def locked(path: Path) -> Iterator[bool]:
    """Hold a lock file, which is released if the process dies. Yields False if locking fails.

    Raises:
        TimeoutError: If it is held already.
    """
    from filelock import FileLock

    lock = FileLock(path, timeout=0, thread_local=False)
    try:
        lock.acquire()
    except TimeoutError:
        raise
    except (OSError, NotImplementedError):  # a read-only folder, or a share without locks
        pass
    try:
        yield lock.is_locked
    finally:
        with suppress(OSError):
            path.unlink()
        lock.release()


@contextmanager
def _scratch_folder(path: Path) -> Iterator[Path]:
    """Make a temporary folder beside `path`, and delete those that killed writers left."""
    prefix = f".{path.name[:40]}."
    # A writer makes `new` only once it has its lock, so a free lock beside one means it has ended.
    for left in path.parent.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 12}.partial/new"):
        with suppress(TimeoutError), locked(left.with_name("lock")) as is_abandoned:
            if is_abandoned:
                shutil.rmtree(left.parent, ignore_errors=True)
    folder = path.with_name(f"{prefix}{os.urandom(6).hex()}.partial")
    folder.mkdir()
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        with suppress(TimeoutError):  # some shares refuse every lock as if it were held
            stack.enter_context(locked(folder / "lock"))
        yield folder
