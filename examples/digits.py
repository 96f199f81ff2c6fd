"""Compose a CNN, see a shape mistake caught, and train on scikit-learn's handwritten digits."""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import ranvier as rv
from ranvier import layers as L, optimizers

EPOCHS, BATCH_SIZE = 15, 32


def compose(residual_filters: int = 32) -> rv.Model:
    image = rv.Input("batch 1 8 8", name="image")
    x = L.Conv(32, 3, padding="same", activation="relu")(image)
    x = x + L.Conv(residual_filters, 3, padding="same", activation="relu")(x)
    x = L.MaxPool(2)(L.BatchNorm()(x))
    x = L.Conv(64, 3, padding="same", activation="relu")(x)
    x = L.Dropout(0.25)(L.Flatten()(L.BatchNorm()(x)))
    return rv.Model(image, L.Dense(10, name="head")(x), seed=0)


def main() -> float:
    print("A residual branch with 16 filters, where 32 are needed:\n")
    try:
        compose(residual_filters=16)
    except rv.ShapeError as error:
        print(f"ShapeError: {error}\n")

    model = compose()
    print(rv.summary(model))

    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    labels = torch.tensor(digits.target)
    x, x_test, y, y_test = train_test_split(images, labels, random_state=0, stratify=labels)

    schedule = optimizers.cosine_decay_schedule(2e-3, EPOCHS * len(x) // BATCH_SIZE)
    rv.fit(
        model,
        (x, y),
        loss="cross_entropy",
        optimizer=optimizers.adamw(schedule),
        epochs=EPOCHS,
        batch_size=BATCH_SIZE,
        seed=0,
    )
    accuracy = rv.evaluate(model, (x_test, y_test), metrics=["accuracy"])["accuracy"]
    print(f"Accuracy on {len(x_test)} held-out digits: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
