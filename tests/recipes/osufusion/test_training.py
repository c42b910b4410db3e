"""From a dataset to a playable set, through the commands."""

import json
import shutil
import zipfile

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

from lightning_diffusion import OsuFusionData, OsuFusionModule, load_model
from lightning_diffusion.data.stream import Stream
from lightning_diffusion.recipes.osufusion.beatmaps.reading import read_beatmap
from tests.recipes.osufusion.parts import assert_opens_elsewhere, train
from tests.running import (
    checkpoint,
    command,
    refusal,
    series,
)


def sample(run, out, songs, *words):
    command("sample", f"checkpoint={run}", f"out={out}", f"audio={songs / 'set 3' / 'song.wav'}", *words)
    return out


def difficulties(out):
    (path,) = out.glob("*.osz")
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name).decode() for name in archive.namelist() if name.endswith(".osu")}


def evaluate(run, tmp_path, *words):
    command("evaluate", f"checkpoint={run}", f"out={tmp_path / 'score.json'}", *words)
    return json.loads((tmp_path / "score.json").read_text())


def test_the_loss_is_a_mean_over_all_frames_of_the_step(maps, tmp_path):
    run = train(tmp_path, maps, "data.mode=random_length", "trainer.max_steps=1")
    data = OsuFusionData(maps, mode="random_length", frames=256, augment=True)
    batch = data.splits[0].batch(next(iter(Stream(data.order(4, 0), 0, 4))))
    losses = OsuFusionModule(8).loss(batch)["loss"]  # A new network predicts zeros, whatever its weights.
    lengths = torch.tensor([batch[f"{place}/signal"].shape[2] for place in range(4)])
    assert series(run)[1] == pytest.approx((losses @ lengths.float() / lengths.sum()).item(), rel=1e-6)
    assert series(run)[1] != pytest.approx(losses.mean().item(), rel=1e-4)


@pytest.mark.slow
def test_validation_and_evaluation(mapper, maps, songs, tmp_path):
    assert list(series(mapper, "val/onset_f1")) == [2, 4]
    assert Image.open(mapper / "previews" / "channels-00000004.png").width == 1256
    assert evaluate(mapper, tmp_path)["count"] == len(OsuFusionData(maps, frames=64).splits[1].indices) < 8
    score = evaluate(mapper, tmp_path, f"reference={maps}")
    assert (score["count"], score["parsed"]) == (8, 1) and 0 <= score["onset_f1_25ms_wrong_audio"] < 0.6
    run = train(tmp_path / "run", maps, "eval_every=4", f"sample.audio={songs / 'set 0' / 'song.wav'}")
    assert (run / "previews" / "song-00000004.png").is_file()


@pytest.mark.slow
def test_evaluate_refuses_a_split_that_has_changed(maps, tmp_path):
    run = train(tmp_path / "run", copy := shutil.copytree(maps, tmp_path / "maps"), "trainer.max_steps=1")
    shutil.copy(copy / "set 0" / "map.map.npz", copy / "set 0" / "more.map.npz")
    shutil.rmtree(copy / "set 1")
    assert "has changed since training" in refusal(evaluate, run, tmp_path)


@pytest.mark.slow
def test_sample_writes_one_set_with_a_difficulty_for_each_seed(mapper, songs, tmp_path):
    title = 'a/../b: "${c}", é=[d]\n'
    words = ["cs=3.5", "ar=9", "od=8", "hp=6", "stars=4", "bpm=150", "artist=null", f"title={title}"]
    out = sample(mapper, tmp_path / "out", songs, "seeds=4,7", *words)
    stem = "null - a_.._b_ _${c}_, é=[d]"
    assert {path.name for path in out.iterdir()} == {f"{stem}.osz", f"{stem}.png"}
    with zipfile.ZipFile(out / f"{stem}.osz") as archive:
        assert archive.namelist() == ["song.wav", *(f"{stem} (OsuFusion) [Seed {seed}].osu" for seed in (4, 7))]
        assert archive.read("song.wav") == (songs / "set 3" / "song.wav").read_bytes()
    texts = difficulties(out)
    for text, seed in zip(texts.values(), (4, 7), strict=True):
        assert_opens_elsewhere(text)
        beatmap = read_beatmap(text)
        assert (beatmap.settings, beatmap.song.title_unicode, beatmap.version) == (
            (3.5, 9, 8, 6),
            title.strip(),
            f"Seed {seed}",
        )
        assert [tempo.beat_length for tempo in beatmap.tempos] == [400] and len(beatmap.objects) > 5
        ticks = np.array([item.start - beatmap.tempos[0].time for item in beatmap.objects if item.start]) * 48 / 400
        assert np.abs(ticks - ticks.round()).max() < 0.07 and all(n % 3 == 0 or n % 4 == 0 for n in ticks.round())
    assert len(difficulties(sample(mapper, out, songs, "seeds=4-5", *words))) == 3
    assert "of this song" in refusal(sample, mapper, out, songs, *words, f"audio={songs / 'set 0' / 'song.wav'}")


@pytest.mark.slow
def test_timing_comes_from_a_map_or_is_estimated(mapper, songs, tmp_path):
    truth = read_beatmap((songs / "set 3" / "map.osu").read_text()).tempos[0]
    for words in ([f"timing={songs / 'set 3' / 'map.osu'}"], [], ["snap=false"]):
        (text,) = difficulties(sample(mapper, tmp_path, songs, *words)).values()
        assert read_beatmap(text).tempos[0].beat_length == pytest.approx(truth.beat_length, rel=0.01)


@pytest.mark.slow
def test_sampling_mistakes(mapper, songs, tmp_path):
    soundfile.write(tmp_path / "hush.wav", np.zeros(30_000), 22_050)
    (tmp_path / "Unknown artist - mine.osz").write_text("a user's own set")
    for word, cause in {
        "stars=[2,21]": "stars",
        f"audio={tmp_path / 'hush.wav'}": "silent",
        f"audio={mapper / 'config.yaml'}": "cannot be decoded",
        "audio=null": "audio is required",
        "ar=11": "ar=11",
        "seeds=0-999": "up to 128",
        "title=mine": "not an earlier sample",
        f"timing={tmp_path}": "no map with a timing point",
    }.items():
        assert cause in refusal(sample, mapper, tmp_path, songs, word)


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ["lora", "dora"])
def test_adapters_train_merge_and_open_in_peft(mapper, maps, tmp_path, adapter):
    from peft import PeftModel

    command("export", f"checkpoint={mapper}", f"out={(base := tmp_path / 'base.safetensors')}")
    words = [f"model.pretrained={base}", f"model.adapter={adapter}", "model.rank=2", "model.alpha=4"]
    words += ["model.width=null", "activation_checkpointing=true"]
    run = train(tmp_path / "run", maps, *words)
    weights = checkpoint(run)["state_dict"]
    assert all("lora_" in name and tensor.any() for name, tensor in weights.items())
    assert {name.split(".lora_")[0].rpartition(".")[2] for name in weights if ".audio." in name} == {
        "conv1",
        "conv2",
        "to_q",
        "to_kv",
    }

    for format, name in (("merged", "merged.safetensors"), ("peft", "adapter")):
        command("export", f"checkpoint={run}", f"format={format}", f"out={tmp_path / name}")
    inputs = torch.randn(1, 6, 64), torch.randn(1, 96, 64), torch.ones(1), torch.ones(1, 5), torch.zeros(1) > 0
    wanted, untuned = load_model(run).model(*inputs), load_model(base).model
    assert not torch.allclose(untuned(*inputs), wanted, atol=1e-5)
    torch.testing.assert_close(PeftModel.from_pretrained(untuned, tmp_path / "adapter")(*inputs), wanted)

    moved = shutil.move(base, tmp_path / "moved.safetensors")
    torch.testing.assert_close(load_model(tmp_path / "merged.safetensors").model(*inputs), wanted)
    torch.testing.assert_close(load_model(run, pretrained=str(moved)).model(*inputs), wanted)
    exporting = ["export", f"checkpoint={run}", f"out={tmp_path / 'x'}"]
    assert "does not exist" in refusal(command, *exporting)
    assert "other weights" in refusal(command, *exporting, f"model.pretrained={tmp_path / 'merged.safetensors'}")
    assert "go together" in refusal(train, tmp_path / "new", maps, f"model.adapter={adapter}")


@pytest.mark.slow
def test_the_schedule_restarts_with_the_optimizer_s_state(mapper, maps, tmp_path):
    words = [f"init_from={mapper}", "schedule.warmup_steps=10", "trainer.max_steps=1"]
    kept, fresh = (train(tmp_path / flag, maps, *words, f"init_optimizer={flag}") for flag in ("true", "false"))
    assert [checkpoint(run)["optimizer_states"][0]["state"][0]["step"] for run in (kept, fresh)] == [5, 1]
    assert series(kept, "train/lr") == series(fresh, "train/lr") == {1: pytest.approx(3e-4)}
    assert "needs init_from" in refusal(train, tmp_path / "other", maps, "init_optimizer=true")


@pytest.mark.quality
def test_the_recipe_alone_learns_to_follow_the_audio(tmp_path):
    command("train", "recipe=osufusion", f"run_dir={tmp_path / 'run'}", "eval_every=0")
    score = evaluate(tmp_path / "run", tmp_path)
    assert score["onset_f1_25ms"] > 0.7 and score["onset_f1_25ms_wrong_audio"] < 0.4


def test_evaluate_can_go_on_without_a_faulty_map(mapper, maps, tmp_path):
    reference = shutil.copytree(maps / "set 0", tmp_path / "maps")
    (reference / "easy.map.npz").write_bytes(b"PK")
    words = ["evaluate", f"checkpoint={mapper}", f"reference={reference}", f"out={tmp_path / 'score.json'}"]
    assert "data.skip_unreadable=true" in refusal(command, *words)
    command(*words, "data.skip_unreadable=true")
    assert json.loads((tmp_path / "score.json").read_text())["count"] == 1


def test_the_preview_song_is_found_from_another_folder(songs, maps, tmp_path, monkeypatch):
    monkeypatch.chdir(songs)
    run = train(tmp_path / "run", maps, "sample.audio=set 0/song.wav", "trainer.max_steps=1")
    monkeypatch.chdir(tmp_path)
    command("sample", f"checkpoint={run}", "decode=false")
    assert (tmp_path / "samples" / "000000.npy").exists()
