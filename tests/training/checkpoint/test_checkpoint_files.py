"""A checkpoint's folder belongs to one run, and its files are the ones that were written."""

import errno
import json
import os
import shutil
import stat

import filelock
import pytest
from torch import nn

from ranvier import training
from ranvier.training.checkpoint import storage
from ranvier.training.distributed.cluster import Cluster
from tests.training.checkpoint.test_checkpoints import attempt, interrupt
from tests.training.common import Hook, assert_same_weights, classifier, train

posix = pytest.mark.skipif(os.name != "posix", reason="needs modes and limits")


def test_a_second_run_is_refused_while_the_first_trains(tmp_path):
    other = classifier()

    def start_another(run):
        callbacks = [Hook(on_fit_start=pytest.fail), training.Checkpoint(tmp_path / "shared")]
        with pytest.raises(FileExistsError, match="another run is using .* holds the lock"):
            train(other, callbacks=callbacks, resume=True)

    hook = Hook(on_fit_start=start_another, on_epoch_end=start_another)
    model, _ = attempt(tmp_path / "shared", hook)
    assert_same_weights(model, attempt(tmp_path / "alone")[0], exactly=True)


def test_without_locks_a_run_stops_before_it_removes_anothers_checkpoints(tmp_path, monkeypatch):
    def no_locks(lock):
        raise OSError(errno.ENOLCK, "no locks")

    monkeypatch.setattr(filelock.FileLock, "acquire", no_locks)
    with pytest.raises(FileExistsError, match="has written step-00000004-epoch-0001"):
        attempt(tmp_path, Hook(on_fit_start=lambda run: attempt(tmp_path, epochs=1)))
    assert sorted(os.listdir(tmp_path)) == ["step-00000004-epoch-0000", "step-00000004-epoch-0001"]


def test_every_way_of_ending_frees_the_folder(tmp_path):
    with pytest.raises(KeyboardInterrupt) as interrupted:
        attempt(tmp_path, interrupt(3))
    with pytest.raises(ValueError, match="another run:") as refused:
        attempt(tmp_path, batch_size=2)
    attempt(tmp_path)
    assert interrupted.traceback and refused.traceback  # a notebook keeps these alive too
    assert ".lock" not in os.listdir(tmp_path)


def check(checkpoint):
    storage.Saved(checkpoint).verify(Cluster("cpu"))


def test_a_flipped_bit_in_any_file_is_refused(tmp_path):
    train(nn.Linear(4, 3), callbacks=[training.Checkpoint(tmp_path)])
    (checkpoint,) = tmp_path.iterdir()
    check(checkpoint)
    files = [path for path in checkpoint.rglob("*") if path.is_file()]
    assert len(files) == 3
    for file in files:
        whole = file.read_bytes()
        for position in range(0, len(whole), 1 + len(whole) // 150):
            damaged = bytearray(whole)
            damaged[position] ^= 1 << position % 8
            file.write_bytes(damaged)
            with pytest.raises(ValueError, match="is damaged|has version"):
                check(checkpoint)
        file.write_bytes(whole)


def test_a_file_from_another_checkpoint_is_refused_and_the_one_before_resumes(tmp_path):
    expected, _ = attempt(tmp_path, every=None)
    old, new = storage.finished(tmp_path)
    shutil.copy(old / "shared/tensors.safetensors", new / "shared")
    with pytest.raises(ValueError, match="tensors.safetensors is not the file that was written"):
        attempt(tmp_path)
    shutil.rmtree(new)
    assert_same_weights(attempt(tmp_path)[0], expected, exactly=True)


def test_an_editor_and_macos_do_a_checkpoint_no_harm(tmp_path):
    attempt(tmp_path / "cut", epochs=1)
    for path in list((tmp_path / "cut").rglob("*")):
        path.with_name(f"._{path.name}").write_bytes(b"attributes")
        if path.name == "run.json":
            text = json.dumps(json.loads(path.read_text()), indent=2)
            path.write_text(text, "utf-8-sig", newline="\r\n")
    assert_same_weights(attempt(tmp_path / "cut")[0], attempt(tmp_path / "whole")[0], exactly=True)


@posix
def test_the_files_follow_the_umask(tmp_path):
    before = os.umask(0o007)
    try:
        attempt(tmp_path, epochs=1)
    finally:
        os.umask(before)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o770), (False, 0o660)}


@posix
def test_a_full_disk_is_an_os_error_and_leaves_no_part_behind(tmp_path):
    import resource

    train(classifier(), callbacks=[training.Checkpoint(tmp_path)])
    before, limits = os.listdir(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="cannot write"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
        try:
            train(classifier(), callbacks=[training.Checkpoint(tmp_path)], epochs=2, resume=True)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path) == before


@pytest.mark.interop
@pytest.mark.parametrize("killed_at", [2, 5, 8])
@pytest.mark.parametrize("every", [None, 3, 4])
def test_tensorboard_shows_each_point_once_after_resuming(every, killed_at, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def points(name, *callbacks):
        board = tmp_path / name / "board"
        for path in board.glob("*"):  # files are read in the order of their names
            path.rename(board / "events.out.tfevents.0")
        attempt(
            tmp_path / name, training.TensorBoardLogger(board, every=1), *callbacks, every=every
        )
        events = EventAccumulator(str(board)).Reload()
        return [[(p.step, p.value) for p in events.Scalars(tag)] for tag in ("step/loss", "loss")]

    with pytest.raises(KeyboardInterrupt):
        points("cut", interrupt(killed_at))
    assert points("cut") == points("whole")
