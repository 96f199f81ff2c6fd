"""Peak memory of each workload against its torch.nn twin, in training and in inference."""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor, nn

import ranvier as rv
from examples import resnet

from . import twins
from .harness import Cost, Work
from .workloads import agreeing, workloads


def peak(work: Work, device: torch.device) -> float:
    """The most megabytes of tensors held at once by `work`, beyond what was held before."""
    work()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return (torch.cuda.max_memory_allocated(device) - before) / 1e6
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns()))) / 1e6


def peaks(ours: Work, theirs: Work, device: torch.device) -> tuple[float, float]:
    return peak(ours, device), peak(theirs, device)


@torch.no_grad()
def infer(model: nn.Module, x: Tensor) -> Tensor:
    return model.eval()(x)


def comparisons(device: torch.device) -> Iterator[Cost]:
    for load in workloads(device):
        pairs = {
            "training": agreeing(load.step(load.ours), load.step(load.default)),
            "inference": [partial(infer, model, load.x) for model in (load.ours, load.default)],
        }
        for kind, pair in pairs.items():
            take = partial(peaks, *pair, device)
            yield Cost(f"{load.name}, peak memory in {kind}", "torch.nn", take, "MB", 1.05)

    x = torch.randn(8, 3, 224, 224, device=device)
    models = rv.optimize(resnet.resnet(device=device)), twins.resnet().to(device)
    take = partial(peaks, *(partial(infer, model, x) for model in models), device)
    yield Cost("ResNet-50, optimized, peak memory in inference", "torch.nn", take, "MB", 1.05)
