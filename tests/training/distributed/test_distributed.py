"""Two gloo processes on this machine give what one process gives."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.training.distributed_script import RESUMED, SCENARIOS

pytestmark = pytest.mark.interop


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = subprocess.run(
        [*launcher, *address, "-m", "tests.training.distributed_script", folder],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert result.returncode == 0, result.stderr
    ranks = [torch.load(folder / f"results-{rank}.pt", weights_only=True) for rank in (0, 1)]
    return SimpleNamespace(folder=folder, ranks=ranks, output=result.stdout)


@pytest.mark.parametrize("name", SCENARIOS)
def test_weights_and_metrics_match_one_process(cluster, tmp_path, name):
    alone = SCENARIOS[name](tmp_path)
    for results in cluster.ranks:
        for part in ("weights", "history"):
            torch.testing.assert_close(results[name][part], alone[part], rtol=1e-4, atol=1e-6)


def test_each_sample_is_counted_once(cluster):
    history = cluster.ranks[1]["plain ddp"]["history"]
    assert (history["seen"], history["val_seen"]) == ([25, 25], [7, 7])


def test_no_process_holds_a_sharded_model_whole(cluster):
    for results in cluster.ranks:
        assert results["meta fsdp"]["share"] < 0.75
        assert results["meta ddp"]["share"] == 1


def test_one_process_logs(cluster):
    assert os.listdir(cluster.folder / "stopped_by_one") == ["rank-0.csv"]
    assert cluster.output.count("epoch 1/3") == cluster.output.count("stopped after step 5") == 1


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_non_finite_loss_stops_every_process(cluster, strategy):
    for results in cluster.ranks:
        assert "nan at step 2" in results[f"non_finite {strategy}"]["error"]


def test_only_the_layer_whose_weight_is_borrowed_is_left_to_the_root(cluster):
    assert cluster.ranks[0]["borrowing fsdp"]["units"] == ["", "stack.0"]


def test_every_process_skips_the_steps_that_overflow(cluster):
    first, second = (results["overflowing"] for results in cluster.ranks)
    assert first["skipped"] == second["skipped"] and set(first["skipped"]) == {True, False}
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)


@pytest.mark.parametrize("name", RESUMED)
def test_resuming_gives_identical_weights(cluster, name):
    for results in cluster.ranks:
        whole, cut, steps = results[name]
        assert steps[0] == 7
        torch.testing.assert_close(cut, whole, rtol=0, atol=0)
        torch.testing.assert_close(cut, cluster.ranks[0][name][0], rtol=0, atol=0)
    shards = {path.suffix for path in (cluster.folder / name / "cut").glob("*/shared/*")}
    assert shards == {".safetensors"}


def test_on_an_accelerator_a_step_reads_nothing(cluster):
    for results in cluster.ranks:
        after_two_steps, after_four = results["counted_reads"]
        assert after_two_steps == after_four > 0
