"""What Lightning and Hydra users type on the command line."""

import logging

import pytest
from lightning import Callback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_diffusion import load_model
from tests.conformance.recipes import ALL, each
from tests.running import assert_same_weights, command, files_of, refusal, series

CALLBACKS = "lightning.pytorch.callbacks"


class Logs(Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        module.log("mine/step", float(trainer.global_step))

    def on_validation_batch_end(self, trainer, module, outputs, batch, index):
        module.log("mine/mean", outputs.mean())


def without_run_dir(user, *words):
    return [word for word in user.words("train", "", *words) if word != "run_dir="]


@pytest.mark.slow
@each(ALL)
def test_logging_callbacks_the_profiler_and_the_best_checkpoint_across_a_resume(user, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lightning.pytorch.profilers"), "handlers", [caplog.handler])
    words = [
        f"+callbacks.mine={{_target_:{__name__}.Logs}}",
        f"+callbacks.rates={{_target_:{CALLBACKS}.LearningRateMonitor,logging_interval:step}}",
        f"+callbacks.top={{_target_:{CALLBACKS}.ModelCheckpoint,monitor:val/loss}}",
        *("trainer.profiler=simple", "eval_every=1", "callbacks.previews=null", "keep_best=true"),
    ]
    run = user.train(user.train(tmp_path, *words, "trainer.max_steps=2"), *words)
    assert_same_weights(run, user.finished)
    assert series(run, "mine/step") == {1: 1, 2: 2, 3: 3, 4: 4}
    assert series(run, "mine/mean") == pytest.approx(losses := series(run, "val/loss"))
    events = EventAccumulator(str(run / "tensorboard"), purge_orphaned_data=False).Reload()
    assert [event.step for event in events.Scalars("mine/step")] == [1, 2, 3, 4]
    assert [event.step for event in events.Scalars("lr-AdamW")] == [0, 1, 2, 3]
    (theirs,) = (run / "model_checkpoints").iterdir()
    assert load_model(theirs).progress.step == load_model(run / "best").progress.step == min(losses, key=losses.get)
    assert "Profiler Report" in caplog.text and "training_step" in caplog.text


@pytest.mark.slow
@each(ALL)
def test_fast_dev_run_goes_through_everything_and_touches_no_run(user, capsys):
    before = files_of(user.finished)
    user.train(
        user.finished, "trainer.fast_dev_run=2", "eval_every=100", "callbacks.previews.count=1", "monitor=val/loss"
    )
    assert "Finished at step 2." in capsys.readouterr().err and files_of(user.finished) == before


@pytest.mark.slow
@each(ALL)
def test_a_monitor_that_will_never_be_logged_is_refused_before_a_step(user, tmp_path):
    assert "Did you mean val/loss?" in refusal(user.train, tmp_path, "monitor=val/los", "eval_every=2")
    assert "eval_every above 0" in refusal(user.train, tmp_path, "monitor=val/loss")
    assert not series(tmp_path)


@pytest.mark.slow
@each(ALL)
def test_hydras_folder_stands_in_for_run_dir(user, tmp_path):
    command(*without_run_dir(user, f"hydra.run.dir={tmp_path}/${{recipe}}", "trainer.max_steps=1"))
    assert list(series(tmp_path / user.name)) == [1]


@pytest.mark.slow
@each(["maskdit"])
def test_hydras_folders_name_a_sweeps(user, tmp_path):
    command(*without_run_dir(user, "-m", f"hydra.sweep.dir={tmp_path}", "hydra.sweep.subdir=seed${seed}", "seed=7"))
    assert list(series(tmp_path / "seed7")) == [1, 2, 3, 4]
