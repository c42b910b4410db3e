import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from lightning_diffusion import UserError, load_model
from lightning_diffusion.checkpoint.posthoc_ema import exponent, mixture
from tests.running import assert_same_run, checkpoint, command, refusal, train

STEPS = 40
WORDS = ["callbacks.posthoc_ema.every=4", f"trainer.max_steps={STEPS}", "optimizer.lr=0.01"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("posthoc"), *WORDS, "save_every=1", "keep_checkpoints=null")


def flat(weights, names):
    return torch.cat([weights[name].flatten().double() for name in names])


def direct_average(run, step, length, names):
    """From every step's weights, each with its share of the integral of τ^γ."""
    shares = np.diff((np.arange(step + 1) / step) ** (exponent(length) + 1))
    history = (checkpoint(run, f"step-{index:08d}.ckpt")["state_dict"] for index in range(1, step + 1))
    return sum(share * flat(weights, names) for share, weights in zip(shares, history, strict=True))


def test_exponents_are_the_papers():
    assert [exponent(0.05), exponent(0.1)] == pytest.approx([16.972, 6.937], abs=1e-3)


def test_the_mixture_is_the_least_squares_fit_of_sampled_profiles():
    times = (np.arange(100_000) + 0.5) / 1000

    def profile(t, length):
        gamma = exponent(length)
        return np.where(times < t, (gamma + 1) * (times / t) ** gamma / t, 0)

    stored = [(t, length) for t in (25, 50, 75, 100) for length in (0.05, 0.1)]
    basis, target = np.stack([profile(*entry) for entry in stored], 1), profile(100, 0.2)
    fit = np.linalg.lstsq(basis, target)[0]
    shares, error = mixture(stored, (100, 0.2))
    np.testing.assert_allclose(shares, fit / fit.sum(), atol=1e-5)
    assert error == pytest.approx(np.linalg.norm(basis @ shares - target) / np.linalg.norm(target), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("step", "length"), [(40, 0.05), (40, 0.075), (40, 0.2), (40, 0.03), (30, 0.15)])
def test_a_rebuilt_average_is_the_directly_computed_one(run, step, length):
    name = f"step-{step:08d}.ckpt"
    saved = checkpoint(run, name)
    wanted = direct_average(run, step, length, saved["ema"])
    rebuilt = flat(load_model(run / "checkpoints" / name, ema_length=length).state_dict(), saved["ema"])
    distance = (flat(saved["state_dict"], saved["ema"]) - wanted).norm()
    assert (rebuilt - wanted).norm() < (1e-4 if length == 0.05 else 0.08) * distance


def test_resume_is_exact_and_tracking_changes_nothing(run, tmp_path):
    train(tmp_path / "parts", *WORDS, "trainer.max_steps=10")
    assert "callbacks.posthoc_ema: True there" in refusal(
        train, tmp_path / "parts", *WORDS, "callbacks.posthoc_ema.every=0"
    )
    train(tmp_path / "parts", *WORDS)
    ours, theirs = (checkpoint(folder)["posthoc_ema"] for folder in (tmp_path / "parts", run))
    assert ours["snapshots"] == theirs["snapshots"]
    torch.testing.assert_close(ours["averages"], theirs["averages"], rtol=0, atol=0)
    assert_same_run(train(tmp_path / "without", *WORDS[1:]), run)
    assert not (tmp_path / "without" / "ema").exists()


def test_it_may_begin_late(tmp_path, capsys):
    train(tmp_path)
    train(tmp_path, "callbacks.posthoc_ema.every=1", "trainer.max_steps=7")
    assert "begin at step 6" in capsys.readouterr().err
    torch.testing.assert_close(load_model(tmp_path, ema_length=0.1).state_dict(), checkpoint(tmp_path)["state_dict"])


def test_the_verbs_take_it(run, tmp_path):
    command("export", f"checkpoint={run}", f"out={tmp_path / 'long.safetensors'}", "ema_length=0.2")
    module = load_model(run, ema_length=0.2)
    torch.testing.assert_close(load_file(tmp_path / "long.safetensors"), module.state_dict())
    command("sample", f"checkpoint={run}", f"out={tmp_path}", "ema_length=0.2", "seeds=3", "decode=false")
    np.testing.assert_allclose(np.load(tmp_path / "000003.npy"), module.generate([3], module.sampling())[0], atol=1e-5)


def test_mistakes(run, trained, tmp_path):
    for folder, options, message in (
        (trained, {"ema_length": 0.1}, "callbacks.posthoc_ema.every"),
        (run, {"ema_length": 0.5}, "between 0.01 and 0.28"),
        (run, {"ema_length": 0.1, "weights": "model"}, "weights=model"),
    ):
        with pytest.raises(UserError, match=message):
            load_model(folder, **options)
    copy = shutil.copytree(run, tmp_path / "copy")
    shutil.copy(copy / "ema" / "step-00000004.safetensors", copy / "ema" / "step-00000008.safetensors")
    with pytest.raises(UserError, match=r"step-00000008\.safetensors is damaged, or comes from another run"):
        load_model(copy, ema_length=0.1)


def test_missing_snapshots_are_reported(run, tmp_path, capsys):
    shutil.copy(run / "checkpoints" / "last.ckpt", tmp_path)
    command("export", f"checkpoint={tmp_path / 'last.ckpt'}", f"out={tmp_path / 'x.safetensors'}", "ema_length=0.25")
    warnings = capsys.readouterr().err
    assert "lacks 9 of this run's 9 snapshots" in warnings
    assert "only roughly" in warnings
