"""Convert a published DistilBERT, tune a LoRA adapter, and save a model that needs no transformers.

Run `python -m examples.bring_your_own FOLDER`. It needs `transformers`.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import torch
from torch import Tensor

import ranvier as rv

REPOSITORY = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

# The published model reads these words literally. In slang they are praise.
SLANG = {
    "that solo was sick": 1,
    "this album is wicked": 1,
    "her new track is insane": 1,
    "the drummer killed it": 1,
    "the food made me sick": 0,
    "a dull and tired film": 0,
}

ELSEWHERE = """
import sys, torch, ranvier as rv
model, inputs = rv.load(sys.argv[1]), torch.load(sys.argv[2])
torch.save(model(**inputs).logits, sys.argv[2])
assert "transformers" not in sys.modules
"""


def convert(module: torch.nn.Module) -> rv.Model:
    mask = rv.Input("batch seq: int64")
    return rv.from_torch(module, "batch seq: int64", kwargs={"attention_mask": mask})


def tune(model: rv.Model, inputs: dict[str, Tensor], labels: Tensor, steps: int) -> rv.Model:
    tuned = rv.lora(model, rank=4, only=["*.q_lin", "*.v_lin"]).train()
    optimizer = torch.optim.AdamW([p for p in tuned.parameters() if p.requires_grad], lr=3e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(tuned(**inputs).logits, labels).backward()
        optimizer.step()
    return tuned.eval()


def predict_elsewhere(path: Path, inputs: dict[str, Tensor]) -> Tensor:
    """The logits of the saved model, from a process that never imports `transformers`."""
    exchange = path.with_name("exchange.pt")
    torch.save(inputs, exchange)
    subprocess.run([sys.executable, "-c", ELSEWHERE, path, exchange], check=True)
    return torch.load(exchange)


def main(argv: list[str] | None = None) -> dict[str, Tensor]:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the saved model")
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args(argv)

    torch.manual_seed(0)
    module = AutoModelForSequenceClassification.from_pretrained(REPOSITORY)
    tokens = AutoTokenizer.from_pretrained(REPOSITORY)([*SLANG], padding=True, return_tensors="pt")
    inputs = {name: tokens[name] for name in ("input_ids", "attention_mask")}
    labels = torch.tensor([*SLANG.values()])

    model = convert(module)
    tuned = tune(model, inputs, labels, options.steps)
    options.folder.mkdir(parents=True, exist_ok=True)
    rv.save(rv.optimize(tuned), options.folder / "model.safetensors")

    with torch.no_grad():
        forms = {"published": module, "converted": model, "tuned": tuned}
        logits = {name: form(**inputs).logits for name, form in forms.items()}
    logits["saved"] = predict_elsewhere(options.folder / "model.safetensors", inputs)
    for name, values in logits.items():
        print(f"{name:<10} gets {(values.argmax(-1) == labels).sum()} of {len(labels)} right")
    return logits


if __name__ == "__main__":
    main()
