"""`rv.fit` against the loop that a user would write, and against Lightning.

All sides train the same torch.nn model with AdamW, and the peers use torch's default one. `fit` is
timed with Ranvier's, as it is normally called, and with torch's, so that only the loop differs.
"""

import copy
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as nnf
from torch.utils.data import DataLoader, TensorDataset

import ranvier as rv

from .harness import Comparison

SAMPLES, BATCH, FEATURES, CLASSES = 4096, 32, 64, 10

# Trains for an epoch, shuffled or not, and returns the mean loss.
Trainer = Callable[[nn.Module, Tensor, Tensor, bool], float]


def with_fit(model: nn.Module, x: Tensor, y: Tensor, shuffle: bool, *, own: bool) -> float:
    adamw = rv.optimizers.adamw(1e-3, weight_decay=0.01)
    history = rv.fit(
        model,
        (x, y),
        loss="cross_entropy",
        optimizer=adamw if own else torch.optim.AdamW(model.parameters()),
        batch_size=BATCH,
        shuffle=shuffle,
        progress=False,
    )
    return history["loss"][0]


def by_hand(model: nn.Module, x: Tensor, y: Tensor, shuffle: bool) -> float:
    device = next(model.parameters()).device
    optimizer = torch.optim.AdamW(model.parameters())
    total = 0.0
    for inputs, targets in DataLoader(TensorDataset(x, y), BATCH, shuffle):
        optimizer.zero_grad()
        loss = nnf.cross_entropy(model(inputs.to(device)), targets.to(device))
        loss.backward()
        optimizer.step()
        total += loss.item() * len(targets)
    return total / len(y)


def with_lightning(model: nn.Module, x: Tensor, y: Tensor, shuffle: bool) -> float:
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: list[Tensor], *_: Any) -> Tensor:
            loss = nnf.cross_entropy(self.model(batch[0]), batch[1])
            self.log("loss", loss, on_step=False, on_epoch=True, batch_size=len(batch[1]))
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters())

    device = next(model.parameters()).device
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        trainer = lightning.Trainer(
            accelerator=device.type,
            devices=1,
            max_epochs=1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(Task(), DataLoader(TensorDataset(x, y), BATCH, shuffle))
    model.to(device)  # Lightning leaves it on the CPU.
    return trainer.callback_metrics["loss"].item()


def compare(
    peer: str, theirs: Trainer, device: torch.device, *, own: bool, target: float | None = None
) -> Comparison:
    torch.manual_seed(0)
    x, y = torch.randn(SAMPLES, FEATURES), torch.randint(CLASSES, (SAMPLES,))
    hidden = [nn.Linear(FEATURES, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()]
    model = nn.Sequential(*hidden, nn.Linear(64, CLASSES)).to(device)
    twin = copy.deepcopy(model)

    losses = with_fit(model, x, y, False, own=own), theirs(twin, x, y, False)
    torch.testing.assert_close(*losses, rtol=1e-5, atol=0)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-3, atol=1e-4)
    return Comparison(
        f"`rv.fit` with {'Ranvier' if own else 'torch'}'s AdamW, an epoch of a small MLP",
        peer,
        lambda: with_fit(model, x, y, True, own=own),
        lambda: theirs(twin, x, y, True),
        target,
    )


def comparisons(device: torch.device) -> Iterator[Comparison]:
    yield compare("a hand-written DataLoader loop", by_hand, device, own=True, target=1.2)
    yield compare("a hand-written DataLoader loop", by_hand, device, own=False)
    yield compare("Lightning", with_lightning, device, own=True)
