"""Every recipe samples, evaluates and exports."""

import json
import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from lightning_diffusion import Sampler, load_model
from lightning_diffusion.diffusion.samplers import dpmpp_2m
from tests.conformance.recipes import ALL, each, each_and_its_variants, each_with
from tests.running import checkpoint, command, files_of, on_two_ranks, refusal, series


class OwnSampler(Sampler):
    def __call__(self, denoiser, x, levels):
        return dpmpp_2m(denoiser, x, levels)


def undecoded(user, out, *words):
    return {int(path.stem): np.load(path) for path in user.run("sample", out, "decode=false", *words).glob("*.npy")}


@each(ALL)
def test_a_seed_is_the_same_at_any_batch_size(user, tmp_path):
    together = undecoded(user, tmp_path / "together", "seeds=0-3", "batch_size=3")
    apart = undecoded(user, tmp_path / "apart", "seeds=3,1", "batch_size=1")
    assert (sorted(together), sorted(apart)) == ([0, 1, 2, 3], [1, 3])
    for seed, sample in apart.items():
        np.testing.assert_allclose(sample, together[seed], atol=1e-4, rtol=1e-4)
    assert not np.allclose(apart[1], apart[3], atol=0.1)


@pytest.mark.slow
@each(name for name, recipe in ALL.items() if recipe.guidable is not None)
def test_every_solver_and_a_guidance_interval(user, tmp_path):
    def sample(*words):
        return undecoded(user, tmp_path, "seeds=1", "steps=4", "guidance=9", *user.recipe.guidable.split(), *words)[1]

    fast, unguided = sample("solver=dpmpp_2m"), sample("solver=dpmpp_2m", "guidance=1")
    euler, partly = sample("solver=euler"), sample("solver=dpmpp_2m", "guidance_interval=[0,0.92]")
    assert len({found.tobytes() for found in (fast, unguided, euler, partly)}) == 4
    fine = [sample(f"solver={solver}", "steps=32", "guidance=1") for solver in ("dpmpp_2m", "euler")]
    assert np.abs(fine[0] - fine[1]).mean() < 0.15 * fine[0].std()  # They solve one equation.
    np.testing.assert_allclose(sample("solver=dpmpp_2m", "guidance_interval=[0,0.0001]"), unguided, atol=1e-5)
    own = sample(f"solver={{_target_:{__name__}.OwnSampler}}", f"trust=[{__name__}]")
    np.testing.assert_allclose(own, fast, atol=1e-5)
    assert "Did you mean dpmpp_2m?" in refusal(sample, "solver=dpmpp2m")
    assert "[low,high]" in refusal(sample, "guidance_interval=[0.8,0.2]")


@each(ALL)
def test_evaluate_writes_what_it_prints_and_repeats_itself(user, tmp_path, capsys):
    first = json.loads(user.run("evaluate", tmp_path / "score.json").read_text())
    assert json.loads(capsys.readouterr().out) == first
    assert math.isfinite(first[user.recipe.score]) and first["count"] > 1 and first["step"] == 4
    assert json.loads(user.run("evaluate", tmp_path / "score.json").read_text()) == first
    assert "Replacing the earlier result" in capsys.readouterr().err


@each(ALL)
def test_an_export_holds_the_average_and_gives_the_same_sample(user, tmp_path):
    export, saved = user.run("export", tmp_path / "model.safetensors", "format=safetensors"), checkpoint(user.finished)
    torch.testing.assert_close(load_file(export), {**saved["state_dict"], **saved["ema"]}, rtol=0, atol=0)
    theirs = undecoded(user, tmp_path / "theirs", "seeds=5", f"checkpoint={export}")
    np.testing.assert_array_equal(theirs[5], undecoded(user, tmp_path / "ours", "seeds=5")[5])


@each_and_its_variants("slow")
def test_every_format_is_written_and_never_written_over(user, tmp_path):
    """tests/recipes opens them with the other libraries."""
    for name in load_model(user.finished).exporters():
        out = tmp_path / name / {"diffusers": "out", "peft": "out", "original": "out.pt"}.get(name, "out.safetensors")
        written = files_of(user.run("export", out, f"format={name}").parent)
        assert written and all(written.values())
        assert "Choose another out=" in refusal(user.run, "export", out, f"format={name}")


@pytest.mark.slow
@each(ALL)
def test_two_processes_sample_and_score_as_one_does(user, tmp_path):
    two, sampling = ["trainer.devices=2", "trainer.accelerator=cpu"], ["seeds=0-4", "batch_size=2", "decode=false"]
    assert on_two_ranks(*user.words("sample", tmp_path / "two", *sampling, *two)).count("Wrote 5 samples") == 1
    for seed, sample in undecoded(user, tmp_path / "one", *sampling).items():
        np.testing.assert_allclose(np.load(tmp_path / "two" / f"{seed:06d}.npy"), sample, atol=1e-4, rtol=1e-4)
    on_two_ranks(*user.words("evaluate", tmp_path / "two.json", *two))
    scores = [
        json.loads(path.read_text()) for path in (tmp_path / "two.json", user.run("evaluate", tmp_path / "one.json"))
    ]
    for key in (user.recipe.score, "count"):
        assert scores[0][key] == pytest.approx(scores[1][key], rel=1e-3)


@pytest.mark.slow
@each(ALL)
def test_sample_replaces_its_own_files_and_no_others(user, tmp_path, capsys):
    words = ["seeds=0", "decode=false"]
    ours = files_of(user.run("sample", tmp_path, *words))
    assert "Replacing" not in capsys.readouterr().err
    assert files_of(user.run("sample", tmp_path, *words)) == ours
    assert "Replacing earlier samples: 000000.npy." in capsys.readouterr().err
    np.save(tmp_path / "000000.npy", np.load(tmp_path / "000000.npy", mmap_mode="r") + 1)
    theirs = files_of(tmp_path)
    assert "000000.npy exists and is not an earlier sample" in refusal(user.run, "sample", tmp_path, *words)
    assert files_of(tmp_path) == theirs


@each_with("prepare")
def test_preparing_twice_changes_nothing_and_the_result_trains(user, tmp_path):
    prepared = user.run("prepare", tmp_path / "prepared")
    before = files_of(prepared)
    assert files_of(user.run("prepare", prepared)) == before
    words = [word for word in user.words("train", tmp_path / "run") if not word.startswith("data.")]
    command(*words, f"data.root={prepared}", "data.batch_size=2", "trainer.max_steps=1")
    assert math.isfinite(series(tmp_path / "run")[1])
