"""A run survives being killed, stopped, extended and starved of disk."""

import os
import shutil
import signal
import time

import psutil
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.running import (
    assert_same_run,
    assert_same_weights,
    checkpoint,
    finish,
    forked_training,
    metrics,
    refusal,
    series,
    train,
    wait_until,
)

ENDLESS = "trainer.max_steps=100000"


def names(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


@pytest.mark.slow
def test_sigkill_with_workers_and_accumulation(pictures, tmp_path, capsys):
    words = [f"data.root={pictures}", "data.flip=true", "data.num_workers=2", "trainer.accumulate_grad_batches=3"]
    words += ["save_every=7", "log_every=3", "eval_every=5"]
    killed = tmp_path / "killed"
    with forked_training(killed, *words, ENDLESS) as child:
        wait_until(lambda: 18 in series(killed), child)
        assert "in use by another process" in refusal(train, killed, *words)
        child.kill()  # The workers live on for a while, and must not keep the folder locked.
        child.wait()
        time.sleep(1)  # TensorBoard orders its files by the second of their making, and no real launch is this quick.
        end = f"trainer.max_steps={max(series(killed)) + 20}"
        train(killed, *words, end)
    assert "Resuming from" in capsys.readouterr().err
    assert_same_run(killed, train(tmp_path / "whole", *words, end, "data.num_workers=0"))
    events = EventAccumulator(str(killed / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.step for event in events] == list(series(killed))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_the_whole_group_saves_at_a_step_boundary(tmp_path, number):
    words = ["data.num_workers=2", "trainer.accumulate_grad_batches=3", "save_every=0", "log_every=4"]
    stopped = tmp_path / "stopped"
    with forked_training(stopped, *words, ENDLESS) as child:
        wait_until(lambda: metrics(stopped), child)
        os.killpg(child.pid, number)
        output = finish(child, 128 + number)
    assert "Run the same command to continue" in output
    assert "Traceback" not in output
    progress = checkpoint(stopped)["progress"]
    assert progress["position"] == progress["step"] * 24
    end = f"trainer.max_steps={progress['step'] + 9}"
    assert_same_run(train(stopped, *words, end), train(tmp_path / "whole", *words, end))


@pytest.mark.slow
def test_a_signal_during_a_long_evaluation_saves_without_finishing_it(tiny_dinov2, tmp_path):
    words = ["callbacks.fid.every=3", *(f"callbacks.fid.{word}" for word in tiny_dinov2), "save_every=0"]
    stopped = tmp_path / "stopped"
    with forked_training(stopped, *words, "callbacks.fid.seeds=0-999999", "callbacks.fid.batch_size=1") as child:
        wait_until(lambda: 2 in series(stopped), child)
        child.terminate()
        finish(child, 143)
    words.append("callbacks.fid.seeds=0-9")
    assert_same_run(train(stopped, *words), train(tmp_path / "whole", *words))
    assert list(series(stopped, "val/fd_dinov2")) == [3, 6]


@pytest.mark.slow
def test_a_kill_during_a_save_leaves_the_previous_checkpoint(tmp_path):
    words = ["model.width=256", "model.depth=4", "save_every=1"]
    run = train(tmp_path, *words, "trainer.max_steps=1")

    def caught_writing():
        if not list((run / "checkpoints").glob(".*.partial")):
            return False
        child.send_signal(signal.SIGSTOP)
        wait_until(lambda: psutil.Process(child.pid).status() == psutil.STATUS_STOPPED, child, 0.001)
        size = (run / "checkpoints" / "last.ckpt").stat().st_size
        if any(0 < path.stat().st_size < size / 2 for path in (run / "checkpoints").glob(".*.partial")):
            return True
        child.send_signal(signal.SIGCONT)
        return False

    with forked_training(run, *words, ENDLESS) as child:
        wait_until(caught_writing, child, 0.001)
    step = checkpoint(run)["global_step"]
    train(run, *words, f"trainer.max_steps={step + 1}", "keep_checkpoints=1")
    assert names(run) == ["last.ckpt", f"step-{step + 1:08d}.ckpt"]


def test_a_kill_between_a_save_and_its_log_line(tmp_path):
    words = ["log_every=2", "eval_every=3"]
    whole = train(tmp_path / "whole", *words)
    cut = shutil.copytree(whole, tmp_path / "cut")
    (cut / "metrics.jsonl").write_text((whole / "metrics.jsonl").read_text()[:-30])
    (cut / "checkpoints" / "last.ckpt").unlink()
    assert_same_run(train(cut, *words), whole)


def test_extending_keeps_the_newest_and_always_saves_the_end(tmp_path, capsys):
    words = ["save_every=2", "keep_checkpoints=2"]
    run = train(tmp_path / "run", *words, "trainer.max_steps=5")
    shutil.copy(run / "checkpoints" / "last.ckpt", run / "checkpoints" / "step-best.ckpt")
    train(run, *words, "trainer.max_steps=9")
    assert names(run) == ["last.ckpt", "step-00000008.ckpt", "step-00000009.ckpt", "step-best.ckpt"]
    train(run, *words, "trainer.max_steps=9")
    assert "raise it to train on" in capsys.readouterr().err
    assert_same_run(run, train(tmp_path / "whole", "trainer.max_steps=9"))


def test_accumulation_gives_the_same_run_and_may_change_on_resume(tmp_path):
    whole = train(tmp_path / "whole", "data.batch_size=12")
    train(tmp_path / "mixed", "data.batch_size=4", "trainer.accumulate_grad_batches=3", "trainer.max_steps=3")
    mixed = train(tmp_path / "mixed", "data.batch_size=6", "trainer.accumulate_grad_batches=2")
    assert series(mixed) == pytest.approx(series(whole), rel=1e-5)
    assert_same_weights(mixed, whole, 1e-4)


def test_evaluation_disturbs_nothing(tiny_dinov2, tmp_path):
    scoring = [f"callbacks.fid.{word}" for word in [*tiny_dinov2, "every=2", "seeds=0-3"]]
    watched = train(tmp_path / "watched", "log_every=3", "eval_every=1", *scoring)
    alone = train(tmp_path / "alone", "log_every=3")
    assert_same_weights(watched, alone)
    assert series(watched) == series(alone)


def test_a_different_configuration_is_named_and_changes_nothing(pictures, tmp_path):
    run = train(tmp_path / "run", f"data.root={pictures}")
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    (pictures / "ant" / "0.png").unlink()
    changes = ["seed=1", "model.heads=4", "optimizer.lr=0.5", "data.batch_size=4", "callbacks.ema=null"]
    message = refusal(train, run, f"data.root={pictures}", "log_every=2", *changes)
    assert "model.heads: 2 there, 4 now" in message
    assert all(f"\n  {word.partition('=')[0]}: " in message for word in [*changes, "data.root"])
    assert "log_every" not in message
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def test_moved_data_resumes_and_allowed_changes_take_effect(pictures, tmp_path):
    run = train(tmp_path / "run", f"data.root={pictures}", "trainer.max_steps=3")
    moved = pictures.rename(tmp_path / "moved")
    train(run, f"data.root={moved}", "optimizer.lr=0", "allow_changes=[optimizer.lr]")
    assert checkpoint(run)["global_step"] == 6
    before = checkpoint(run, "step-00000003.ckpt")
    torch.testing.assert_close(checkpoint(run)["state_dict"], before["state_dict"], rtol=0, atol=0)


@pytest.mark.parametrize("damage", ["cut", "flipped"])
def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_resumed(tmp_path, damage, capsys):
    whole = train(tmp_path / "whole", "save_every=3")
    run = train(tmp_path / "run", "save_every=3")
    path = run / "checkpoints" / "last.ckpt"
    data, weight = path.read_bytes(), checkpoint(run)["ema"]["model.mask_token"].numpy().tobytes()
    path.chmod(0o644)
    path.write_bytes(data[:1000] if damage == "cut" else data.replace(weight, bytes(len(weight))))
    assert_same_run(train(run, "save_every=3"), whole)
    said = capsys.readouterr().err
    assert "is now step-00000006.ckpt.damaged" in said and "step-00000003.ckpt at step 3" in said


def test_a_run_without_an_intact_checkpoint_does_not_start_again_by_itself(tmp_path):
    path = train(tmp_path) / "checkpoints" / "last.ckpt"
    path.chmod(0o644)
    path.write_bytes(b"")
    assert "no intact checkpoint" in refusal(train, tmp_path)
    assert names(tmp_path) == ["last.ckpt", "step-00000006.ckpt"]


def test_resuming_asks_before_it_deletes_kept_checkpoints(tmp_path):
    run = train(tmp_path, "save_every=1", "keep_checkpoints=null")
    assert "has kept 6 checkpoints" in refusal(train, run, "trainer.max_steps=7", "keep_checkpoints=3")
    assert len(names(train(run, "trainer.max_steps=7"))) == 8
    assert len(names(train(run, "trainer.max_steps=8", "keep_checkpoints=3", "allow_changes=[keep_checkpoints]"))) == 4


@pytest.mark.slow
@pytest.mark.parametrize("word", ["+optimizer.amsgrad=true", "optimizer=sgd", "model.heads=4"])
def test_changes_that_the_saved_state_cannot_follow_are_never_allowed(tmp_path, word):
    allowed = "allow_changes=[optimizer.amsgrad,optimizer._target_,model.heads]"
    assert "To continue it, give" in refusal(train, train(tmp_path), word, allowed)


def test_a_fresh_start_keeps_earlier_logs_and_refuses_a_foreign_folder(tmp_path):
    run = train(tmp_path / "run")
    earlier = metrics(run)
    shutil.rmtree(run / "checkpoints")
    train(run, "seed=1")
    assert metrics(run / "attempt-1") == earlier != metrics(run)

    (tmp_path / "config.yaml").write_text("mine")
    assert "config.yaml is in the way" in refusal(train, tmp_path)
    assert (tmp_path / "config.yaml").read_text() == "mine"
