import json

import pytest
import yaml

from tests.running import checkpoint, finish, refusal, series, train, training, wait_until


@pytest.mark.slow
def test_each_job_has_its_folder_and_processes_and_a_failure_spares_the_rest(tmp_path):
    folder = tmp_path / "my ${sweep}"
    with training(folder, "-m", "trainer.devices=0,2,1") as child:
        output = finish(child, 1)
    jobs = json.loads((folder / "sweep.json").read_text())
    assert [job["status"] for job in jobs] == ["failed", "done", "done"]
    two, one = folder / "trainer.devices=2", folder / "trainer.devices=1"
    assert [checkpoint(run)["progress"]["position"] for run in (two, one)] == [96, 48]
    assert series(one) == pytest.approx(series(train(tmp_path / "alone")), rel=1e-5)
    assert (one / "tensorboard").is_dir()
    *_, header, failed, _, last, error = output.splitlines()
    assert header.split() == ["job", "settings", "train/loss", "step", "status"]
    assert "failed: trainer.devices=0" in failed
    assert last.split() == ["2", "trainer.devices=1", f"{series(one)[6]:.5g}", "6", "done"]
    assert "1 of 3 jobs" in error


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("optimizer.rl=1,2", "Did you mean optimizer.lr?"),
        ("run_dir=a,b", "cannot be swept"),
        ("seed=1,(", "Cannot read"),
    ],
)
def test_mistakes_show_before_any_job(tmp_path, monkeypatch, word, message):
    monkeypatch.chdir(tmp_path)
    assert message in refusal(train, tmp_path / "sweep", "-m", word)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_signal_saves_the_running_job_and_ends_the_sweep(tmp_path):
    first = tmp_path / "seed=1"
    with training(tmp_path, "-m", "seed=1,2", "trainer.max_steps=100000") as child:
        wait_until(lambda: series(first), child)
        child.terminate()
        assert "stopped" in finish(child, 143)
    assert checkpoint(first)["global_step"] == max(series(first))
    assert not (tmp_path / "seed=2").exists()


@pytest.mark.slow
def test_optuna_minimises_the_monitored_metric_past_a_failed_trial(tmp_path):
    optuna = ["hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "hydra.sweeper.n_jobs=1"]
    with training(tmp_path, "-m", *optuna, "optimizer.lr=choice(0.0,0.01,-1.0)", "eval_every=6") as child:
        assert "1 of 3 jobs" in finish(child, 1)
    best = yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())
    assert best["best_params"] == {"optimizer.lr": 0.01}
    assert best["best_value"] == series(tmp_path / "optimizer.lr=0.01", "val/loss")[6]
