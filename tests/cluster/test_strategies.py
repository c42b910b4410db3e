"""One global batch gives one run, however it is divided between real processes."""

import json
import os
import shutil
from itertools import permutations

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_diffusion import load_model
from tests.recipes.maskdit.parts import EVERYTHING
from tests.running import (
    QUICK,
    TINY,
    assert_same_run,
    assert_same_weights,
    checkpoint,
    command,
    finish,
    free_port,
    metrics,
    on_two_ranks,
    process,
    series,
    train,
    training,
)

pytestmark = pytest.mark.slow

LAYOUTS = {
    "single": ["data.batch_size=8"],
    "accumulation": ["data.batch_size=2", "trainer.accumulate_grad_batches=4"],
    "ddp": ["data.batch_size=2", "trainer.accumulate_grad_batches=2", "trainer.devices=2"],
    "fsdp": ["data.batch_size=2", "trainer.accumulate_grad_batches=2", "trainer.devices=2", "trainer.strategy=fsdp"],
}
# Adam's usual epsilon would blow rounding noise up into whole steps wherever a gradient is zero in theory.
COMMON = ["trainer.gradient_clip_val=0.5", "save_every=3", "eval_every=3", "optimizer.eps=1e-5", "optimizer.lr=0.01"]


def run(folder, *words):
    if "trainer.devices=2" not in words:
        return train(folder, *COMMON, *words)
    assert_quiet(on_two_ranks("train", *TINY, f"run_dir={folder}", *COMMON, *words))
    return folder


def assert_quiet(output):
    assert all(
        line.startswith(("Keeping", "Using", "Training", "Resuming", "Finished", "Scoring", "Reference"))
        or line.endswith("is loading PyTorch.")
        for line in output.splitlines()
    ), output


def assert_matches(folder, wanted, keys=("train/loss", "train/grad_norm", "val/loss", "val/loss_ema")):
    for key in keys:
        assert series(folder, key) == pytest.approx(series(wanted, key), rel=1e-4), key
    assert_same_weights(folder, wanted, 1e-4)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny_dinov2):
    # Counts that leave one rank short, or with nothing, in the last round.
    scoring = [
        f"callbacks.fid.{word}" for word in [*tiny_dinov2, "every=6", "seeds=0-8", "batch_size=2", "max_reference=21"]
    ]
    words = [*scoring, "callbacks.previews.count=5", "callbacks.previews.batch_size=2"]
    folders = {}
    for name, layout in LAYOUTS.items():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("LIGHTNING_DIFFUSION_CACHE", str(tmp_path_factory.mktemp("cache")))
            folders[name] = run(tmp_path_factory.mktemp(name), *layout, *words)
    return folders


@pytest.mark.parametrize("name", ["accumulation", "ddp", "fsdp"])
def test_losses_weights_previews_and_scores_match_one_process(runs, name):
    assert max(series(runs["single"], "train/grad_norm").values()) > 0.5  # so clipping acts
    assert_matches(runs[name], runs["single"])
    assert series(runs[name], "val/fd_dinov2") == pytest.approx(series(runs["single"], "val/fd_dinov2"), rel=1e-3)
    previews = [
        np.asarray(Image.open(runs[key] / "previews" / "samples-00000006.png"), int) for key in (name, "single")
    ]
    np.testing.assert_allclose(*previews, atol=1)


def test_fsdp_halves_what_each_rank_holds(runs):
    held = {name: metrics(folder)[-1]["perf/state_memory_mb"] for name, folder in runs.items()}
    weights = sum(tensor.nbytes for tensor in checkpoint(runs["single"])["ema"].values()) / 2**20
    assert held["ddp"] == held["single"] == pytest.approx(4 * weights, rel=0.01)
    assert held["fsdp"] == pytest.approx(2 * weights, rel=0.01)


@pytest.mark.parametrize(
    ("first", "second"),
    [*permutations(LAYOUTS, 2), ("fsdp", "fsdp"), ("ddp", "ddp")],
)
def test_any_checkpoint_resumes_under_any_layout(runs, tmp_path, first, second):
    (tmp_path / "checkpoints").mkdir()
    for name in (".run-id", "metrics.jsonl", "checkpoints/step-00000003.ckpt"):
        shutil.copy(runs[first] / name, tmp_path / name)
    run(tmp_path, *LAYOUTS[second])
    assert_matches(tmp_path, runs["single"])
    if first == second:
        assert_same_weights(tmp_path, runs[first])


@pytest.mark.parametrize("words", ["fsdp.cpu_offload=true", "compile=aot_eager activation_checkpointing=true"])
def test_fsdp_options_change_nothing(runs, tmp_path, words):
    assert_matches(run(tmp_path, *LAYOUTS["fsdp"], *words.split()), runs["single"])


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_the_unmasked_stage_starts_from_an_earlier_run(runs, tmp_path, strategy):
    words = ["model.mask_ratio=0", f"init_from={runs['single']}", "data.num_workers=1"]
    on_two_ranks("train", *TINY, f"run_dir={tmp_path / 'two'}", *COMMON, *LAYOUTS[strategy], *words)
    assert_matches(tmp_path / "two", run(tmp_path / "one", *words))


@pytest.mark.parametrize("layout", ["accumulation", "ddp", "fsdp"])
def test_the_fast_options_match_one_process_across_a_change_of_layout(tiny_repa, tmp_path, layout):
    words = [*EVERYTHING, *tiny_repa]
    run(tmp_path / "parts", *words, "trainer.max_steps=3")
    parts, one = run(tmp_path / "parts", *words, *LAYOUTS[layout]), run(tmp_path / "one", *words)
    assert_matches(parts, one, ("train/loss", "train/repa", "train/grad_norm", "val/loss_ema"))
    torch.testing.assert_close(*(load_model(r, ema_length=0.15).state_dict() for r in (parts, one)), atol=1e-3, rtol=0)


def test_ranks_agree_on_a_rate_that_follows_the_clock(tmp_path):
    words = ["schedule.shape=linear", "schedule.warmup_steps=0", "trainer.max_steps=-1", "trainer.max_time={seconds:3}"]
    words += ["eval_every=0", "+callbacks.same={_target_:tests.cluster.same.SameWeights}"]
    on_two_ranks("train", *TINY, f"run_dir={tmp_path}", *LAYOUTS["ddp"], *words)
    rates = list(series(tmp_path, "train/lr").values())
    assert rates == sorted(rates, reverse=True)


def test_muon_shards_kernels_and_matrices_whose_rows_do_not_divide(tmp_path):
    words = ["train", "recipe=osufusion", *QUICK, "optimizer=muon", "model.width=7", "optimizer.eps=1e-5"]
    sharded = ["trainer.devices=2", "trainer.strategy=fsdp", "data.batch_size=2"]
    on_two_ranks(*words, *sharded, f"run_dir={tmp_path / 'two'}")
    command(*words, f"run_dir={tmp_path / 'one'}")
    assert_matches(tmp_path / "two", tmp_path / "one", ("train/loss", "train/grad_norm"))


def test_a_frozen_backbone_is_sharded_and_never_gathered_for_a_save(tmp_path):
    frozen = "model._target_=tests.cluster.frozen.FrozenEncoder"
    run(tmp_path / "two", frozen, *LAYOUTS["fsdp"], "trainer.max_steps=3")
    assert_matches(run(tmp_path / "two", frozen, *LAYOUTS["fsdp"]), run(tmp_path / "one", frozen))


@pytest.mark.parametrize(
    ("words", "share"),
    [
        pytest.param("data.batch_size=4", 1, marks=pytest.mark.thorough),
        ("data.batch_size=2 trainer.devices=2 trainer.strategy=fsdp", 1 / 2),
        pytest.param("data.batch_size=4 trainer.strategy=fsdp fsdp.hybrid=false", 1 / 2, marks=pytest.mark.thorough),
    ],
)
def test_two_nodes_on_loopback(runs, tmp_path, words, share):
    meeting = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "OMP_NUM_THREADS": "1"}
    words = [*COMMON, "trainer.num_nodes=2", *words.split()]
    with (
        training(tmp_path, *words, env={**meeting, "NODE_RANK": "0"}) as first,
        training(tmp_path, *words, env={**meeting, "NODE_RANK": "1"}) as second,
    ):
        finish(first)
        assert not finish(second)
    assert_matches(tmp_path, runs["single"])
    held = [metrics(folder)[-1]["perf/state_memory_mb"] for folder in (tmp_path, runs["single"])]
    assert held[0] / held[1] == pytest.approx(share, rel=0.02)


def test_torchrun_gives_the_same_run_as_our_launcher(tmp_path):
    words = [*COMMON, *LAYOUTS["ddp"]]
    torchrun = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    ours = ["-m", "lightning_diffusion", "train", *TINY, f"run_dir={tmp_path / 'torchrun'}", *words]
    with process(*torchrun, *ours, module="torch.distributed.run") as child:
        finish(child)
    with training(tmp_path / "ours", *words) as child:
        assert_quiet(finish(child))
    assert_same_run(tmp_path / "torchrun", tmp_path / "ours")


def test_sample_shares_its_seeds_between_processes(trained, tmp_path):
    words = ["sample", f"checkpoint={trained}", "seeds=0-8", "batch_size=2", "trainer.accelerator=cpu"]
    command(*words, f"out={tmp_path / 'one'}")
    with process(*words, f"out={tmp_path / 'two'}", "trainer.devices=2") as child:
        assert finish(child).count("Wrote 9 samples") == 1
    names = sorted(path.name for path in (tmp_path / "one").iterdir())
    assert names == sorted(path.name for path in (tmp_path / "two").iterdir())
    for name in names:
        np.testing.assert_allclose(*(np.asarray(Image.open(tmp_path / n / name), int) for n in ("one", "two")), atol=1)


def test_evaluate_gives_one_score_on_any_device_count(trained, tiny_dinov2, tmp_path):
    words = ["evaluate", f"checkpoint={trained}", "seeds=0-8", "batch_size=2", "max_reference=33", *tiny_dinov2]
    output = on_two_ranks(*words, f"out={tmp_path / 'two.json'}", "trainer.devices=2", "trainer.accelerator=cpu")
    assert output.count('"fd_dinov2"') == 1
    command(*words, f"out={tmp_path / 'one.json'}")
    one, two = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("one", "two"))
    for key in ("fd_dinov2", "kd_dinov2", "count", "reference_count"):
        assert two[key] == pytest.approx(one[key], rel=1e-3)
