"""Ranvier without compiling, against what an expert would run. Compiling takes minutes."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

import ranvier as rv

from .harness import Comparison, Work
from .workloads import agreeing, deep_cnn, resnet18, resnet50, small_cnn, wide_cnn, workloads


def comparisons(device: torch.device) -> Iterator[Comparison]:
    for load in workloads(device, small_cnn, wide_cnn, deep_cnn, resnet18):
        steps = load.step(load.ours), load.step(load.default, fused=True, compiled=True)
        peer = "torch.compile with fused AdamW"
        yield Comparison(f"{load.name}, training step", peer, *agreeing(*steps), 1.0)

    with torch.no_grad():
        for load in workloads(device, small_cnn, wide_cnn, deep_cnn, resnet50):
            for model in (load.ours, load.default):
                model(load.x[:2])  # in train mode, so that there are statistics to fold
            ours, twin = partial(rv.optimize(load.ours), load.x), load.default.eval()
            frozen = torch.compile(twin, dynamic=False, options={"freezing": True})
            peers = [("torch.compile with freezing", partial(frozen, load.x), 0.95)]
            peers += [("ONNX Runtime", _session(twin, load.x), None)] * (device.type == "cpu")
            for name, theirs, target in peers:
                expected = torch.as_tensor(theirs())
                assert (ours() - expected).norm() <= 1e-3 * expected.norm()
                yield Comparison(f"{load.name}, optimized", name, ours, theirs, target)


def _session(module: nn.Module, x: Tensor) -> Work:
    import onnxruntime

    program = torch.onnx.export(module, (x,), input_names=["x"], verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its idle threads would spin on, and take the cores from the side that is being timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    feed = {"x": x.numpy()}
    return lambda: session.run(None, feed)[0]
