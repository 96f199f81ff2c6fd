import gzip
import struct

import pytest
import torch

from examples import fashion_mnist


def idx(array):
    return (
        struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape)
        + array.numpy().tobytes()
    )


@pytest.fixture
def folder(tmp_path):
    """Two classes, dark and bright. One split is gzipped and one is not."""
    labels = torch.arange(512, dtype=torch.uint8) % 2
    images = labels[:, None, None] * 100 + torch.randint(100, (512, 28, 28), dtype=torch.uint8)
    for name, array in {"images-idx3": images, "labels-idx1": labels}.items():
        (tmp_path / f"train-{name}-ubyte.gz").write_bytes(gzip.compress(idx(array)))
        (tmp_path / f"t10k-{name}-ubyte").write_bytes(idx(array[:64]))
    return tmp_path


def test_it_learns_from_any_folder_of_idx_files(folder):
    assert fashion_mnist.main(["--data", str(folder), "--epochs", "6"]) > 0.9


def test_missing_files_get_a_message_on_how_to_obtain_them(tmp_path, capsys):
    with pytest.raises(SystemExit):
        fashion_mnist.main(["--data", str(tmp_path)])
    assert "apt-get install dataset-fashion-mnist" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["train-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte"])
def test_a_truncated_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    with pytest.raises(ValueError, match=name):
        fashion_mnist.load(folder)
