"""Two processes write and read shards. This file is also the script that each of them runs."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from ranvier import training
from tests.training.checkpoint.test_checkpoints import interrupt
from tests.training.common import Hook, classifier, points, train

pytestmark = pytest.mark.interop

ROUNDING = {"rtol": 1e-4, "atol": 1e-5}


def run(folder, *callbacks, dim=-1, mesh=(2,), data=None, sharded=True):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard

    model = classifier(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = model[2].weight
    dims = {model[1].weight: dim % 2, model[-1].weight: dim % 2}
    if sharded and dist.is_initialized():
        names = ("replicate", "shard")[-len(mesh) :]
        mesh = init_device_mesh("cpu", mesh, mesh_dim_names=names)
        fully_shard(model, mesh=mesh, shard_placement_fn=lambda p: Shard(dims.get(p, 0)))
    best = training.EarlyStopping("loss", mode="max", patience=9)
    history = train(
        model,
        data or points(24),
        optimizer=torch.optim.Adam(model.parameters(), 0.05),
        batch_size=6,
        epochs=3,
        callbacks=[training.Checkpoint(folder, every=1), best, *callbacks],
        resume=True,
    )
    weights = {k: getattr(x, "full_tensor", x.clone)() for k, x in model.state_dict().items()}
    return weights, dict(history)


def cut(folder, **options):
    with pytest.raises(KeyboardInterrupt):
        run(folder, interrupt(7), **options)
    return folder


def in_each_process(root):
    whole = run(root / "whole")
    torch.testing.assert_close(run(cut(root / "same")), whole, rtol=0, atol=0)
    torch.testing.assert_close(run(cut(root / "other axis"), dim=0), whole)
    torch.testing.assert_close(run(cut(root / "replicated", mesh=(2, 1))), whole)
    cut(root / "for one process")
    torch.testing.assert_close(run(root / "from one process", sharded=False), whole, **ROUNDING)

    folder = cut(root / "refused")
    x, y = points(24)
    with pytest.raises(ValueError, match="other values"):
        run(folder, data=(-x, y))
    if dist.get_rank() == 0:
        shard = max(folder.glob("*/shared/shard-1.safetensors"))
        shard.write_bytes(shard.read_bytes()[:-4] + bytes(4))
    dist.barrier()
    with pytest.raises(ValueError, match="shard-1.safetensors is damaged"):
        run(folder)

    def start_another(_):
        with pytest.raises(FileExistsError, match="another run"):
            run(root / "locked")

    run(root / "locked", Hook(on_fit_start=start_another))


def test_shards_resume_under_any_placement_and_a_failure_reaches_every_process(tmp_path):
    cut(tmp_path / "from one process")
    command = [sys.executable, "-m", __name__, tmp_path]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    root = Path(__file__).parents[3]
    processes = [subprocess.Popen([*command, rank], cwd=root, env=env) for rank in "01"]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    resumed, alone = run(tmp_path / "for one process"), run(tmp_path / "alone")
    torch.testing.assert_close(resumed, alone, **ROUNDING)


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    dist.init_process_group("gloo", (folder / "store").as_uri(), timedelta(seconds=60), 2, rank)
    in_each_process(folder)
    dist.destroy_process_group()
