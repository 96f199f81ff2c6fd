"""Every release must open the version 2 files in `fixtures/`. Never write them again."""

import json
import zlib
from pathlib import Path

import pytest
import torch

import ranvier as rv
from tests.models.common import assert_same

FILE = Path(__file__).parents[1] / "fixtures" / "version_2.safetensors"


class Rotate(rv.Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.tensor([1.0, 2.0]), persistent=False)

    def declare(self, x):
        self.phase = rv.Weight((2,), "ones", dtype=torch.complex128)

    def forward(self, x):
        return (x * self.scale * self.phase).imag


def test_it_has_its_weights_and_dtypes():
    model = rv.load(FILE, classes=[Rotate])
    assert model.rotate.scale.dtype == torch.float64
    assert_same(model.rotate.phase.data, torch.tensor([1 + 2j, 3 - 4j], dtype=torch.complex128))
    # The dense layer is [[1, 2], [3, 4]] with a bias of [5, 6].
    assert model(torch.tensor([[1.0, -1.0]]).double()).tolist() == [[4 * 1 * 2, 5 * 2 * -4]]


def test_its_checksums_are_as_the_manual_says():
    content = FILE.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    metadata = header.pop("__metadata__")
    checksums = json.loads(metadata.pop("ranvier.checksums"))
    assert checksums["metadata"] == {
        k: f"{zlib.crc32(v.encode()):08x}" for k, v in metadata.items()
    }
    for name, entry in header.items():
        data = content[start:][slice(*entry["data_offsets"])]
        expected = zlib.crc32(f"torch.float64{entry['shape']}".encode() + data)
        assert checksums["tensors"][name] == f"{expected:08x}"


def test_floats_of_sizes_and_sizes_that_depend_on_values_keep_their_meaning():
    """The file holds `y = x[x > 0]`, asserted to be of even length, and `y * len(y) ** -0.5`."""
    model = rv.load(FILE.with_name("version_2_sizes.safetensors"))
    assert model(torch.tensor([2.0, -1, 4, 6, 8])).tolist() == [1, 2, 3, 4]
    with pytest.raises(rv.ShapeError, match="needs n to be a multiple of 2"):
        model(torch.ones(3))
