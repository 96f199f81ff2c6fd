"""Two processes under FSDP2 or DDP agree with one, and resume from a distributed checkpoint."""

import importlib
from datetime import timedelta

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from ranvier import optimizers as O

pytestmark = pytest.mark.interop

TRANSFORMATIONS = [
    O.chain(O.clip_by_global_norm(0.1), O.adamw(O.linear_schedule(0.1, 0.0, 5))),
    O.sgd(O.linear_schedule(0.1, 0.0, 5)),
    O.chain(O.centralize(), O.sgd(0.1, 0.9)),
    O.apply_if_finite(O.chain(O.clip_by_global_norm(0.1), O.lamb(0.1)), 1),
    O.MultiSteps(O.noisy_sgd(0.1), 3),
    O.adafactor(0.1, 3),
    O.muon(0.1),
]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1)).double()


def take_steps(model, optimizer):
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.arange(24.0).double().cos().view(6, 4)).square().mean().backward()
        optimizer.step()


def work(rank, folder):
    import torch.distributed as dist
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import (
        get_optimizer_state_dict,
        set_optimizer_state_dict,
    )
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    store = dist.FileStore(f"{folder}/store", 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=2)
    )
    mesh = init_device_mesh("cpu", (2,))
    for index, tx in enumerate(TRANSFORMATIONS):
        alone, sharded = network(), fully_shard(network(), mesh=mesh)
        reference, first, second = (O.as_optimizer(tx, m) for m in (alone, sharded, sharded))
        get_optimizer_state_dict(sharded, first)  # This must not count as a step.
        take_steps(sharded, first)

        checkpoint.save(get_optimizer_state_dict(sharded, first), checkpoint_id=f"{folder}/{index}")
        state = get_optimizer_state_dict(sharded, second)
        checkpoint.load(state, checkpoint_id=f"{folder}/{index}")
        set_optimizer_state_dict(sharded, second, state)
        take_steps(sharded, second)

        take_steps(alone, reference)
        take_steps(alone, reference)
        gathered = {name: param.full_tensor() for name, param in sharded.named_parameters()}
        assert_close(gathered, dict(alone.named_parameters()), msg=lambda m, tx=tx: f"{tx}: {m}")

    for tx in (O.sgd(1e-3), O.adamax(1e-3), O.chain(O.clip_by_global_norm(1e30), O.sgd(1e-33))):
        alone, sharded = network().bfloat16(), fully_shard(network().bfloat16(), mesh=mesh)
        for model in (alone, sharded):
            optimizer = O.as_optimizer(tx, model)
            for param in model.parameters():
                param.grad = torch.full_like(param, 1e31 if "clip" in repr(tx) else 1)
            for _ in range(20):
                optimizer.step()
                optimizer.load_state_dict(optimizer.state_dict())
        gathered = {name: param.full_tensor() for name, param in sharded.named_parameters()}
        assert_close(gathered, dict(alone.named_parameters()), rtol=0, atol=0)

    alone, replica = network(), nn.parallel.DistributedDataParallel(network())
    reference, optimizer = (O.as_optimizer(O.adamw(0.1), model) for model in (alone, replica))
    take_steps(alone, reference)
    take_steps(replica, optimizer)
    assert_close(replica.module.state_dict(), alone.state_dict())
    reference.load_state_dict(optimizer.state_dict())  # The names have no prefix.
    dist.destroy_process_group()


def launch(_, folder):
    """Importing takes longer than the work, so a fresh process does it once and then forks."""
    for name in ("_dynamo", "distributed.fsdp", "distributed.checkpoint.state_dict"):
        importlib.import_module(f"torch.{name}")
    torch.multiprocessing.start_processes(work, (folder,), nprocs=2, start_method="fork")


def test_sharded_training_matches_one_process(tmp_path):
    torch.multiprocessing.spawn(launch, (str(tmp_path),))
