"""Writing a file loses nothing and leaves nothing behind, whatever the disk does."""

import errno
import os
import signal
import stat

import filelock
import pytest
import safetensors.torch
import torch

import ranvier as rv
from ranvier.models.io.filesystem import replacing
from ranvier.models.io.safetensors_files import TensorFile, write_tensors
from tests.models.common import assert_same, nested

posix = pytest.mark.skipif(os.name != "posix", reason="needs links, modes, limits and fork")


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_awkward_tensors_come_back_from_a_valid_file(tmp_path):
    z = torch.randn(2, 3, dtype=torch.complex128)
    tensors = {
        "complex": z,
        "conjugated": z.conj(),
        "negated": z[0, :1].conj().imag,
        "half": z.to(torch.complex32),
        "scalar": z[0, 0],
        "transposed": z.real.T,
        "expanded": torch.ones(1, dtype=torch.bfloat16).expand(2, 2),
        "empty": torch.ones(0, 3),
        "mask": z.real > 0,
    }
    with torch.device("meta"):
        write_tensors(tmp_path / "file", tensors, {})
        file = TensorFile(tmp_path / "file")
        file.verify()
    for name, tensor in tensors.items():
        assert (file.tensors[name].dtype, file.tensors[name].shape) == (tensor.dtype, tensor.shape)
        assert file.tensors[name].tolist() == tensor.tolist()
    assert_same(safetensors.torch.load_file(tmp_path / "file")["complex"], torch.view_as_real(z))


@posix
def test_a_full_disk_leaves_the_old_file_whole(tmp_path):
    import resource

    (tmp_path / "file").write_bytes(b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="cannot write"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            rv.save(nested(), tmp_path / "file")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@posix
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_save_removes_what_a_killed_one_left_and_not_what_a_live_one_writes(tmp_path):
    path = tmp_path / "model[1].safetensors"
    with replacing(path) as live:
        live.write_text("live")
        if (child := os.fork()) == 0:
            try:
                with replacing(path):
                    os.kill(os.getpid(), signal.SIGKILL)
            finally:
                os._exit(1)
        os.waitpid(child, 0)
        assert len(os.listdir(tmp_path)) == 2
        rv.save(nested(), path)
        assert set(tmp_path.iterdir()) == {path, live.parent}
    assert [file.read_text() for file in tmp_path.iterdir()] == ["live"]


def failing(code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return fail


def test_a_disk_without_syncing_modes_or_locks_is_written_to(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.EINVAL))
    monkeypatch.setattr(type(tmp_path), "chmod", failing(errno.EPERM))
    monkeypatch.setattr(filelock.FileLock, "acquire", failing(errno.ENOLCK))
    model = nested()
    rv.save(model, tmp_path / ("x" * 250))
    (path,) = tmp_path.iterdir()
    assert_same(rv.load(path).state_dict(), model.state_dict())


def test_a_failure_to_sync_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.EIO))
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        rv.save(nested(), tmp_path / "file")
    assert not os.listdir(tmp_path)


@posix
def test_saving_keeps_a_files_mode_and_links_and_replaces_no_pipe(tmp_path):
    (tmp_path / "file").touch(0o640)
    (tmp_path / "link").symlink_to("file")
    rv.save(nested(), tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert stat.S_IMODE((tmp_path / "file").stat().st_mode) == 0o640
    rv.load(tmp_path / "file")

    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="not a regular file"):
        rv.save(nested(), tmp_path / "pipe")


@pytest.mark.parametrize(
    "use",
    [
        lambda url: rv.save(nested(), url),
        lambda url: rv.load_weights(nested(), url),
        rv.load,
        rv.training.Checkpoint,
        rv.training.CSVLogger,
        rv.training.TensorBoardLogger,
    ],
)
def test_a_url_is_refused(use, tmp_path):
    url = (tmp_path / "run").as_uri()
    for path in (url, type(tmp_path)(url)):
        with pytest.raises(ValueError, match="takes a local path, not the URL"):
            use(path)
