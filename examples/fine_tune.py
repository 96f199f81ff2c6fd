"""Fine-tune the pretrained ResNet-50 on a slice of Fashion-MNIST, and ship it as ONNX.

Run `python -m examples.fine_tune FOLDER`. Kill it at any time: the same command resumes it.
It needs `huggingface_hub`, `onnxscript` and `onnxruntime`.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor

import ranvier as rv
from examples import fashion_mnist, resnet
from ranvier import layers as L, optimizers

IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


def compose(size: int) -> rv.Model:
    """Grey images, enlarged and normalized for a frozen body, and a new head."""
    body = rv.freeze(rv.cut(resnet.pretrained(), before="head"))
    image = rv.Input("batch 1 28 28", name="image")
    features = body((L.Resize((size, size), mode="linear")(image) - IMAGENET_MEAN) / IMAGENET_STD)
    return rv.Model(image, L.Dense(10, weight_init="zeros", name="head")(features))


def ship(model: rv.Model, images: Tensor, folder: Path) -> dict[str, Tensor]:
    """Save, load, optimize and export `model`, and return the logits of each form."""
    import onnxruntime

    rv.save(model, folder / "model.safetensors")
    loaded = rv.load(folder / "model.safetensors")
    optimized = rv.optimize(loaded)
    torch.onnx.export(
        optimized,
        (images[:2],),
        folder / "model.onnx",
        dynamic_shapes={"image": {0: "batch"}},
        verbose=False,
    )
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    forms = {"trained": model, "loaded": loaded, "optimized": optimized}
    logits = {name: rv.predict(form, images) for name, form in forms.items()}
    return logits | {"ONNX": torch.from_numpy(session.run(None, {"image": images.numpy()})[0])}


def train(options: argparse.Namespace, data: fashion_mnist.Split) -> rv.Model:
    model = compose(options.size)
    rv.fit(
        model,
        (data[0][: options.train], data[1][: options.train]),
        loss="cross_entropy",
        optimizer=optimizers.adamw(3e-3),
        epochs=options.epochs,
        callbacks=[rv.training.Checkpoint(options.folder / "checkpoints", every=options.every)],
        resume=True,
        seed=0,
    )
    return model


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the checkpoints and the models")
    parser.add_argument("--data", type=Path, default=fashion_mnist.DEBIAN_FOLDER, metavar="DIR")
    parser.add_argument("--train", type=int, default=2000, help="how many images to train on")
    parser.add_argument("--test", type=int, default=500, help="how many images to test on")
    parser.add_argument("--size", type=int, default=64, help="what the images are enlarged to")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--every", type=int, default=20, help="steps between checkpoints")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> dict[str, Tensor]:
    options = parse(argv)
    try:
        training, (images, labels) = fashion_mnist.load(options.data)
    except (OSError, ValueError) as error:
        raise SystemExit(error) from None
    logits = ship(train(options, training), images[: options.test], options.folder)
    for name, values in logits.items():
        accuracy = rv.functional.accuracy(values, labels[: options.test])
        difference = (values - logits["trained"]).abs().max()
        print(f"{name:<10} accuracy {accuracy:.1%}, logits within {difference:.0e}")
    return logits


if __name__ == "__main__":
    main()
