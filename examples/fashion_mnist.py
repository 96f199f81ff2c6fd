"""Train a small CNN on Fashion-MNIST, by Han Xiao, Kashif Rasul and Roland Vollgraf."""

import argparse
import gzip
import math
import struct
import zlib
from pathlib import Path

import torch
from torch import Tensor

import ranvier as rv
from ranvier import layers as L, optimizers

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
HOW_TO_OBTAIN = """\
On Debian or Ubuntu: apt-get install dataset-fashion-mnist
Elsewhere, download the four *-ubyte.gz files from https://github.com/zalandoresearch/fashion-mnist
and pass their folder with --data."""

Split = tuple[Tensor, Tensor]


def compose(seed: int = 0) -> rv.Model:
    def block(filters: int) -> list[rv.Layer]:
        convolution = L.Conv(filters, 3, padding="same")
        return [convolution, L.BatchNorm(), L.Activation("relu"), L.MaxPool(2)]

    return rv.Sequential(
        rv.Input("batch 1 28 28", name="image"),
        *block(32),
        *block(64),
        L.Flatten(),
        L.Dense(128, activation="relu"),
        L.Dense(10, name="head"),
        seed=seed,
    )


def load(folder: Path = DEBIAN_FOLDER) -> tuple[Split, Split]:
    """The training and test splits: images `(n, 1, 28, 28)` from 0 to 1, and labels `(n,)`."""

    def split(prefix: str) -> Split:
        images = read_idx(folder / f"{prefix}-images-idx3-ubyte")
        labels = read_idx(folder / f"{prefix}-labels-idx1-ubyte")
        rv.assert_shapes(caller=prefix, images=(images, "n 28 28"), labels=(labels, "n"))
        return images[:, None] / 255, labels.long()

    return split("train"), split("t10k")


def read_idx(path: Path) -> Tensor:
    """Read an IDX file of bytes, or its gzipped form."""
    path = path if path.is_file() else path.with_name(f"{path.name}.gz")
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing.\n{HOW_TO_OBTAIN}")
    data = path.read_bytes()
    try:
        data = gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data
        kind, rank = struct.unpack_from(">3sB", data)
        shape = struct.unpack_from(f">{rank}I", data, 4)
    except (EOFError, gzip.BadGzipFile, zlib.error, struct.error) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    values = data[4 + 4 * rank :]
    if kind != b"\0\0\x08" or len(values) != math.prod(shape):
        raise ValueError(f"{path} is not a whole IDX file of bytes")
    return torch.frombuffer(bytearray(values), dtype=torch.uint8).view(shape)


def main(argv: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DEBIAN_FOLDER, metavar="DIR")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    try:
        train, test = load(options.data)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")

    model = compose(options.seed)
    steps = options.epochs * math.ceil(len(train[0]) / 128)
    rv.fit(
        model,
        train,
        loss="cross_entropy",
        optimizer=optimizers.adamw(optimizers.cosine_onecycle_schedule(steps, 3e-3)),
        epochs=options.epochs,
        batch_size=128,
        seed=options.seed,
    )
    accuracy = rv.evaluate(model, test, metrics=["accuracy"], batch_size=128)["accuracy"]
    print(f"Test accuracy: {accuracy:.2%}")
    return accuracy


if __name__ == "__main__":
    main()
