"""Compute each sample's gradient in one pass, and clip them one by one as DP-SGD does."""

import torch
from torch import Tensor

import ranvier as rv
from ranvier import functional as F, layers as L

Params = dict[str, Tensor]


def per_sample_gradients(model: torch.nn.Module, images: Tensor, labels: Tensor) -> Params:
    """The gradient of each parameter, with the batch as an extra first axis."""
    params, apply = F.as_function(model)

    def loss(params: Params, image: Tensor, label: Tensor) -> Tensor:
        # vmap hands over one sample, and the model expects a batch.
        return torch.nn.functional.cross_entropy(apply(params, image[None]), label[None])

    gradients: Params = torch.vmap(F.grad(loss), in_dims=(None, 0, 0))(params, images, labels)
    return gradients


def norms(gradients: Params) -> Tensor:
    """The norm of each sample's whole gradient."""
    return torch.cat([gradient.flatten(1) for gradient in gradients.values()], 1).norm(dim=1)


def main(limit: float = 1.0) -> Params:
    torch.manual_seed(0)
    model = rv.Sequential(
        "batch 1 8 8", L.Conv(4, 3, activation="relu"), L.MaxPool(2), L.Flatten(), L.Dense(10)
    )
    gradients = per_sample_gradients(model, torch.randn(6, 1, 8, 8), torch.randint(10, (6,)))
    for name, gradient in gradients.items():
        print(f"{name}: {tuple(gradient.shape)}")

    scales = (limit / norms(gradients)).clamp(max=1)
    clipped: Params = F.deep_new(gradients, lambda each: torch.vmap(torch.mul)(each, scales))
    print(f"norms before clipping: {norms(gradients)}\nnorms after clipping:  {norms(clipped)}")
    return clipped


if __name__ == "__main__":
    main()
