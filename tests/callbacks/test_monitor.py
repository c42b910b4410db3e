import pytest

from lightning_diffusion import load_model
from tests.running import assert_same_run, checkpoint, files_of, refusal, series, train


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["min", "max"])
def test_the_best_are_kept_across_a_resume_and_a_kill(tmp_path, mode):
    words = ["keep_best=2", "monitor=train/loss", f"monitor_mode={mode}", "keep_checkpoints=1", "trainer.max_steps=12"]
    losses = series(whole := train(tmp_path / "whole", *words))
    order = sorted(losses, key=losses.get, reverse=mode == "max")
    assert sorted(files_of(whole / "best")) == ["best.ckpt", *sorted(f"step-{step:08d}.ckpt" for step in order[:2])]
    parts = train(tmp_path / "parts", *words, f"trainer.max_steps={order[0]}")
    for name in ("best.ckpt", f"step-{order[0]:08d}.ckpt"):  # As if killed between the save and the links.
        (parts / "best" / name).unlink()
    assert_same_run(train(parts, *words), whole)
    assert files_of(parts / "best").keys() == files_of(whole / "best").keys()
    assert load_model(parts / "best").progress.step == order[0]


def test_mistakes(trained, tmp_path, capsys):
    assert "needs trainer.enable_checkpointing" in refusal(
        train, tmp_path, "keep_best=1", "trainer.enable_checkpointing=false"
    )
    with pytest.raises(Exception, match="only with keep_best"):
        load_model(trained / "best")
    stopper = "+callbacks.stop={_target_:lightning.pytorch.callbacks.EarlyStopping,monitor:val/loss}"
    assert checkpoint(train(tmp_path, stopper))["global_step"] == 6
    assert "EarlyStopping's monitor=val/loss is never logged" in capsys.readouterr().err
