"""Every recipe samples, evaluates and exports."""

import json
import math

import numpy as np
import torch
from safetensors.torch import load_file

from tests.conformance.recipes import ALL, each, each_with
from tests.running import checkpoint, command, files_of, series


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


@each(ALL)
def test_evaluate_writes_what_it_prints_and_repeats_itself(user, tmp_path, capsys):
    first = json.loads(user.run("evaluate", tmp_path / "score.json").read_text())
    assert json.loads(capsys.readouterr().out) == first
    assert math.isfinite(first[user.recipe.score]) and first["count"] > 1 and first["step"] == 4
    assert json.loads(user.run("evaluate", tmp_path / "score.json").read_text()) == first


@each(ALL)
def test_an_export_holds_the_average_and_gives_the_same_sample(user, tmp_path):
    export, saved = user.run("export", tmp_path / "model.safetensors"), checkpoint(user.finished)
    torch.testing.assert_close(load_file(export), {**saved["state_dict"], **saved["ema"]}, rtol=0, atol=0)
    theirs = undecoded(user, tmp_path / "theirs", "seeds=5", f"checkpoint={export}")
    np.testing.assert_array_equal(theirs[5], undecoded(user, tmp_path / "ours", "seeds=5")[5])
    for name in user.recipe.formats:  # tests/recipes opens these with the other library.
        assert user.run("export", tmp_path / name, f"format={name}").exists()


@each_with("prepare")
def test_preparing_twice_changes_nothing_and_the_result_trains(user, tmp_path):
    prepared = user.run("prepare", tmp_path / "prepared")
    before = files_of(prepared)
    assert files_of(user.run("prepare", prepared)) == before
    words = [word for word in user.words("train", tmp_path / "run") if not word.startswith("data.")]
    command(*words, f"data.root={prepared}", "data.batch_size=2", "trainer.max_steps=1")
    assert math.isfinite(series(tmp_path / "run")[1])
