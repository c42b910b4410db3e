"""Every recipe learns, and gives one run however it is interrupted, divided or accelerated."""

import signal

import pytest
import torch

from lightning_diffusion.training.acceleration import compile_blocks
from tests.conformance.recipes import ALL, FURTHER, RICHEST, VARIANTS, each, each_and_its_variants
from tests.forks import forked
from tests.running import (
    assert_same_run,
    assert_same_weights,
    checkpoint,
    command,
    metrics,
    on_two_ranks,
    series,
    wait_until,
)


def assert_close_runs(run, wanted):
    for key in metrics(wanted)[-1]:
        if key.startswith(("train/", "val/loss", "val/psnr")):
            assert series(run, key) == pytest.approx(series(wanted, key), rel=1e-4, abs=1e-7), key
    assert_same_weights(run, wanted, 1e-4)


@pytest.mark.slow
@each(ALL)
def test_the_held_out_loss_falls(user, tmp_path):
    words = ["eval_every=60", "callbacks.previews=null", "callbacks.ema=null", "optimizer.eps=1e-8"]
    words += ["optimizer.lr=3e-3", *user.recipe.learnable.split()]
    user.train(tmp_path, *words, "trainer.max_steps=1")
    before = series(tmp_path, "val/loss")[1]
    assert series(user.train(tmp_path, *words, "trainer.max_steps=60"), "val/loss")[60] < 0.9 * before


@each_and_its_variants("slow")
def test_a_run_in_two_parts_is_the_same_bit_for_bit(user, tmp_path):
    user.train(tmp_path, "trainer.max_steps=2")
    assert_same_run(user.train(tmp_path), user.finished)


@pytest.mark.slow
@each(VARIANTS)
def test_accumulation_checkpointing_and_evaluation_change_nothing(user, tmp_path):
    words = ["data.batch_size=2", "trainer.accumulate_grad_batches=2", "activation_checkpointing=true", "eval_every=3"]
    assert_close_runs(user.train(tmp_path, *words), user.finished)
    assert list(tmp_path.glob("previews/*-00000003.png"))


@pytest.mark.slow
@each(RICHEST)
def test_a_killed_run_resumes_bit_for_bit(user, tmp_path):
    words = ["data.num_workers=2", "data.batch_size=2", "trainer.accumulate_grad_batches=2", "save_every=3"]
    killed = tmp_path / "killed"
    with forked(command, *user.words("train", killed, *words, "trainer.max_steps=9999")) as child:
        wait_until(lambda: 5 in series(killed), child)
        child.kill()
        assert child.wait() == -signal.SIGKILL
    words.append(f"trainer.max_steps={max(series(killed)) + 4}")
    assert_same_run(user.train(killed, *words), user.train(tmp_path / "whole", *words, "data.num_workers=0"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("user", "strategy"),
    [
        *((name, "ddp") for name in RICHEST),
        *((name, "fsdp") for name in VARIANTS),
        *(pytest.param(name, "ddp", marks=pytest.mark.thorough) for name in VARIANTS if name not in RICHEST),
    ],
    indirect=["user"],
)
def test_two_processes_match_one(user, strategy, tmp_path):
    words = ["eval_every=4", "activation_checkpointing=true"]
    two = [
        "trainer.devices=2",
        f"trainer.strategy={strategy}",
        "data.batch_size=1",
        "trainer.accumulate_grad_batches=2",
    ]
    on_two_ranks(*user.words("train", tmp_path / "two", *words, *two))
    assert_close_runs(tmp_path / "two", user.finished_with(*words))


@pytest.mark.slow
@each_and_its_variants("thorough")
def test_mixed_precision_tracks_fp32(user, tmp_path):
    assert_tracks_fp32(user, "bf16-mixed", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16-true", "16-mixed", "fp8"])
@each(ALL)
def test_each_other_precision_tracks_fp32(user, precision, tmp_path):
    assert_tracks_fp32(user, precision, tmp_path)


def assert_tracks_fp32(user, precision, tmp_path):
    words = ["trainer.max_steps=3", "callbacks.previews.count=1", *user.recipe.fp8.split() * (precision == "fp8")]
    full = series(user.finished_with(*words))
    low = user.train(tmp_path / "low", *words, f"trainer.precision={precision}", "fp16_loss_scale=64", "eval_every=3")
    assert series(low) != full
    assert series(low) == pytest.approx(full, rel=0.03)
    assert list(low.glob("previews/*.png"))


@pytest.mark.parametrize(
    ("user", "share"),
    [
        *(pytest.param(name, "some", marks=pytest.mark.slow) for name in RICHEST),
        *(pytest.param(name, "all", marks=pytest.mark.thorough) for name in [*ALL, *FURTHER]),
    ],
    indirect=["user"],
)
def test_compilation_changes_neither_losses_nor_names(user, share, tmp_path, monkeypatch):
    """Compiling every block of every variant takes minutes, so CI compiles the second and the last."""
    from torch._dynamo.utils import counters

    def compile_some(blocks, *options):
        blocks = list(blocks)
        compile_blocks(dict.fromkeys([*blocks[1:2], blocks[-1]]), *options)

    if share == "some":
        monkeypatch.setattr("lightning_diffusion.training.acceleration.compile_blocks", compile_some)
    torch.compiler.reset()
    counters.clear()
    user.train(tmp_path, "compile=aot_eager", *["activation_checkpointing=true"] * bool(user.variant))
    assert counters["stats"]["unique_graphs"] and not counters["graph_break"]
    assert series(tmp_path) == pytest.approx(series(user.finished), rel=1e-4)
    assert checkpoint(tmp_path)["state_dict"].keys() == checkpoint(user.finished)["state_dict"].keys()
