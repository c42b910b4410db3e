import csv
import json

import numpy as np
import pytest
import yaml
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_diffusion import MaskDiTData
from tests.running import command, finish, metrics, series, train, training


def test_the_run_folder(trained):
    line = metrics(trained)[-1]
    assert {"train/lr", "train/grad_norm", "perf/peak_memory_mb", "perf/examples_per_second", "val/loss"} <= line.keys()
    assert (line["step"], line["train/examples"]) == (12, 96)
    model = yaml.safe_load((trained / "config.yaml").read_text())["model"]
    assert (model["channels"], model["resolution"], model["classes"], model["patch"]) == (1, 8, 10, 2)

    events = EventAccumulator(str(trained / "tensorboard")).Reload()
    assert {event.step: event.value for event in events.Scalars("val/loss")} == pytest.approx(
        series(trained, "val/loss")
    )
    assert [event.step for event in events.Images("previews/samples")] == [6, 12]


def test_a_preview_is_what_sample_gives(trained, tmp_path):
    command("sample", f"checkpoint={trained}", f"out={tmp_path}", "seeds=0-15", "class_idx=all")
    preview = Image.open(trained / "previews" / "samples-00000012.png")
    np.testing.assert_allclose(np.asarray(preview, int), Image.open(tmp_path / "grid.png"), atol=1)


def test_validation_is_held_out_and_fixed(tmp_path):
    training, held_out = MaskDiTData().splits
    assert sorted([*training.indices, *held_out.indices]) == list(range(1797))
    still = series(train(tmp_path / "still", "optimizer.lr=0", "eval_every=2"), "val/loss")
    assert still[2] == still[4] == still[6]
    other_batch = train(tmp_path / "other", "optimizer.lr=0", "eval_every=6", "data.batch_size=7")
    assert series(other_batch, "val/loss")[6] == pytest.approx(still[6], rel=1e-6)
    assert not series(train(tmp_path / "off", "eval_every=6", "trainer.limit_val_batches=0"), "val/loss")


def test_the_callback_and_the_verb_give_one_score(tiny_dinov2, tmp_path):
    words = [*tiny_dinov2, "seeds=0-19"]
    run = train(tmp_path / "run", "callbacks.fid.every=6", *(f"callbacks.fid.{word}" for word in words))
    command("evaluate", f"checkpoint={run}", f"out={tmp_path / 'score.json'}", *words)
    score, line = json.loads((tmp_path / "score.json").read_text()), metrics(run)[-1]
    assert [line["val/fd_dinov2"], line["val/kd_dinov2"]] == pytest.approx([score["fd_dinov2"], score["kd_dinov2"]])
    assert not [key for key in [*score, *line] if "fid" in key]


def test_lightnings_callbacks_can_watch_our_metrics(tmp_path):
    stopper = "{_target_:lightning.pytorch.callbacks.EarlyStopping,monitor:val/loss,patience:2}"
    words = [f"+callbacks.stop={stopper}", "optimizer.lr=0", "eval_every=2"]
    run = train(train(tmp_path, *words, "trainer.max_steps=4"), *words, "trainer.max_steps=50")
    assert list(series(run, "val/loss")) == [2, 4, 6]


def test_other_loggers_are_a_switch(tmp_path):
    run = train(tmp_path / "csv", "logger=[tensorboard,csv]")
    rows = list(csv.DictReader((run / "csv" / "version_0" / "metrics.csv").read_text().splitlines()))
    assert {int(row["step"]): float(row["train/loss"]) for row in rows} == series(run)
    assert not (train(tmp_path / "none", "logger=none") / "tensorboard").exists()


@pytest.mark.slow
def test_wandb_continues_one_run_across_resumes(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for steps in (3, 6):
        words = ["logger=wandb", "logger.wandb.offline=true", "eval_every=3", f"trainer.max_steps={steps}"]
        with training(tmp_path, *words) as child:
            finish(child)
    records = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert [path.name for path in records] == [f"run-{(tmp_path / '.run-id').read_text()}.wandb"] * 2
    assert all(b"train/loss" in path.read_bytes() for path in records)
    assert len(list(tmp_path.glob("wandb/offline-run-*/files/media/images/**/*.png"))) == 2


@pytest.mark.slow
def test_start_up_is_quiet(tmp_path):
    with training(tmp_path, "eval_every=3") as child:
        first, *lines = finish(child).splitlines()
    assert first.endswith("is loading PyTorch.")
    assert "built-in digits" in lines[0]
    assert "data.root=" in lines[0]
    assert all(line.startswith(("Training", "Finished")) for line in lines[1:]), lines
    assert all(word in lines[-2] for word in ("loss", "examples/s", "left"))
