"""Signals, deaths and mistakes in a job of several processes."""

import os
import resource
import signal

import psutil
import pytest

from lightning_diffusion import UserError
from lightning_diffusion.distributed.placement import Placement
from tests.running import assert_same_weights, checkpoint, finish, series, train, training, wait_until

TWO = ["trainer.devices=2", "data.batch_size=2", "trainer.accumulate_grad_batches=2", "optimizer.eps=1e-5"]
ENDLESS = "trainer.max_steps=100000"
slow = pytest.mark.slow


def ranks_of(child):
    return sorted(psutil.Process(child.pid).children(), key=lambda rank: rank.environ()["RANK"])


def assert_resumes(folder, other):
    end = ["optimizer.eps=1e-5", f"trainer.max_steps={checkpoint(folder)['global_step'] + 3}"]
    assert series(train(folder, *end)) == pytest.approx(series(train(other, *end)), rel=1e-4)
    assert_same_weights(folder, other, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "target", "number"),
    [
        ("fsdp", 1, signal.SIGTERM),
        pytest.param("ddp", 1, signal.SIGTERM, marks=pytest.mark.thorough),
        ("ddp", 0, signal.SIGUSR1),
        pytest.param("ddp", "all", signal.SIGTERM, marks=pytest.mark.thorough),
        ("fsdp", "all", signal.SIGINT),
        ("ddp", "launcher", signal.SIGTERM),
    ],
)
def test_a_signal_anywhere_ends_in_a_checkpoint(tmp_path, strategy, target, number):
    run = tmp_path / "run"
    with training(run, *TWO, ENDLESS, f"trainer.strategy={strategy}", "save_every=0", "data.num_workers=1") as child:
        wait_until(lambda: 3 in series(run), child)
        if target == "all":
            os.killpg(child.pid, number)
        else:
            (child if target == "launcher" else ranks_of(child)[target]).send_signal(number)
        output = finish(child, 128 + number)
    assert output.count("Run the same command to continue") == 1
    assert "Traceback" not in output
    assert_resumes(run, tmp_path / "whole")


@pytest.mark.parametrize("target", [1, pytest.param(0, marks=pytest.mark.thorough), "launcher"])
@pytest.mark.slow
def test_a_killed_process_ends_the_whole_job(tmp_path, target):
    run = tmp_path / "run"
    with training(run, *TWO, ENDLESS, "save_every=2") as child:
        wait_until(lambda: 5 in series(run), child)
        (child if target == "launcher" else ranks_of(child)[target]).kill()
        # This returns only when every process that holds the output pipe has gone.
        output = finish(child, -signal.SIGKILL if target == "launcher" else 1)
    assert target == "launcher" or f"Process {target} of 2 was killed by SIGKILL" in output
    assert "Traceback" not in output
    assert_resumes(run, tmp_path / "whole")


@slow
def test_a_mistake_that_every_rank_makes_is_reported_once(tmp_path):
    with training(tmp_path, *TWO, "data.root=nowhere") as child:
        _, line = finish(child, 1).splitlines()
    assert line.endswith("nowhere does not exist.")


@slow
def test_a_failed_save_on_one_rank_leaves_no_other_waiting(tmp_path):
    with training(tmp_path, *TWO, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000,) * 2)) as child:
        output = finish(child, 1)
    assert output.count("error:") == output.count("error: Cannot write") == 1
    assert "Traceback" not in output


SLURM = {"SLURM_NTASKS": "8", "SLURM_NNODES": "2", "SLURM_STEP_ID": "0", "ENVIRONMENT": "BATCH"}
TORCHRUN = {"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"}


@pytest.mark.parametrize(
    ("environment", "trainer", "outcome"),
    [
        (SLURM, {"devices": 4}, Placement("slurm", 4, 2)),
        (SLURM, {"devices": "auto"}, Placement("slurm", 4, 2)),
        ({**SLURM, **TORCHRUN, "SLURM_NTASKS": "2"}, {"devices": 4}, Placement("torchrun", 4, 2)),
        ({"SLURM_NTASKS": "1"}, {"devices": [1, 3]}, Placement("local", 2, 1, (1, 3))),
        ({**SLURM, "SLURM_JOB_NAME": "bash"}, {"devices": 2}, Placement("local", 2, 1)),
        (SLURM, {"devices": 8}, "4 tasks per node, but trainer.devices=8.*--ntasks-per-node=8"),
        (SLURM, {"devices": 4, "num_nodes": 1}, "2 nodes, but trainer.num_nodes=1"),
        ({**SLURM, "SLURM_NTASKS": "7"}, {"devices": 4}, "unevenly"),
        ({"SLURM_NTASKS": "8", "ENVIRONMENT": "BATCH"}, {"devices": 8}, "Put srun before"),
        (TORCHRUN, {"devices": 1}, "--nproc-per-node=1"),
    ],
)
def test_tasks_and_devices_must_agree(monkeypatch, environment, trainer, outcome):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    if isinstance(outcome, Placement):
        assert Placement.of(trainer) == outcome
    else:
        with pytest.raises(UserError, match=outcome):
            Placement.of(trainer)
