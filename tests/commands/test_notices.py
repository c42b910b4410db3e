"""Files and settings that could be misread in silence."""

import re
from pathlib import Path

import pytest

from lightning_diffusion import LatentUNetData, MaskDiTData
from tests.awkward import picture
from tests.running import QUICK, checkpoint, command, refusal, series, train_text


def test_captions_whose_names_differ_only_in_case(tmp_path):
    for seed, name in enumerate(("Dog", "dog", "Cat")):
        picture(tmp_path / f"{name}.png", seed, f"of {name}")
    if len(list(tmp_path.iterdir())) < 6:
        pytest.skip("this file system ignores case")
    (tmp_path / "Cat.txt").rename(tmp_path / "CAT.TXT")
    found = {Path(item.name).stem: item.captions for item in LatentUNetData(tmp_path).training_items}
    assert found == {name: (f"of {name}",) for name in ("Dog", "dog", "Cat")}


@pytest.mark.parametrize(("name", "examples"), [("5_sks cat", 15), ("2024_holiday", 3)])
def test_a_kohya_folder_given_directly_keeps_its_repeats_and_a_year_is_none(tmp_path, name, examples):
    for seed in range(3):
        picture(tmp_path / name / f"{seed}.png", seed, "a cat")
    assert len(LatentUNetData(tmp_path / name).splits[0].indices) == examples


def test_masks_are_not_examples_of_a_class(pictures, caplog):
    picture(pictures / "ant" / "0-MaskLabel.png", 0)
    assert len(MaskDiTData(pictures, val_size=0).splits[0].indices) == 12
    assert "0-MaskLabel.png" in caplog.text


def experiment(folder, text):
    (folder / "experiment").mkdir()
    (folder / "experiment" / "mine.yaml").write_text(f"# @package _global_\n{text}")
    return ["train", "--config-dir", folder, "experiment=mine", "eval_every=0", "log_every=1"]


def test_a_tilde_in_yaml_is_the_home_folder(captioned, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pics").symlink_to(captioned)
    text = (
        "defaults:\n  - override /recipe: sd_finetune\nrun_dir: ~/runs/x\ndata: {root: ~/pics}\nsample: {prompt: ~me}"
    )
    command(*experiment(tmp_path, text), *QUICK, "trainer.max_steps=1")
    assert checkpoint(tmp_path / "runs" / "x")["config"]["sample"]["prompt"] == "~me"
    assert not (tmp_path / "~").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("typed", "steps"), [([], 38), (["trainer.max_steps=6"], 6)])
def test_typed_epochs_outrank_an_experiments_steps(tmp_path, typed, steps, capsys):
    for seed in range(3):
        picture(tmp_path / "kohya" / "5_sks cat" / f"{seed}.png", seed)
    words = experiment(tmp_path, "defaults: [sd15_lora, _self_]\ntrainer: {max_steps: 5, accelerator: cpu}")
    words += ["model.pretrained=miniature", f"data.root={tmp_path / 'kohya'}", "data.num_workers=0"]
    command(*words, "callbacks.previews=null", f"run_dir={tmp_path / 'run'}", "trainer.max_epochs=10", *typed)
    assert max(series(tmp_path / "run")) == steps
    assert ("max_epochs=10" in capsys.readouterr().err) == bool(typed)


def test_another_prediction_type_and_a_long_prompt_are_warned_of(captioned, tmp_path, capsys):
    run = train_text(
        "sd_finetune",
        tmp_path / "run",
        captioned,
        "model.pretrained=miniature-xl",
        "model.prediction_type=v_prediction",
    )
    assert "predicts epsilon. With model.prediction_type" in capsys.readouterr().err
    for count in (2, 20):
        command("sample", f"checkpoint={run}", f"out={tmp_path / 'out'}", "seeds=0-1", f"prompt={'one ' * count}")
        assert capsys.readouterr().err.count("This prompt is cut at") == (count == 20)


def test_missing_captions_say_what_was_sought_and_what_was_not_read(tmp_path):
    picture(tmp_path / "data" / "a.png", 0)
    (tmp_path / "data" / "metadata.json1").write_text('{"file_name": "a.png", "text": "a cat"}\n')
    message = refusal(train_text, "sd_finetune", tmp_path / "run", tmp_path / "data")
    assert "a.txt or a.caption" in message and re.search(r"not read: \S+metadata\.json1", message)


def test_an_unknown_key_lists_those_of_its_section(captioned, tmp_path):
    message = refusal(train_text, "sd_finetune", tmp_path, captioned, "model.zzz=2")
    listed = message.partition("Choose from: ")[2].split(", ")
    assert "model.clip_skip" in listed and all(key.startswith("model.") for key in listed)


@pytest.mark.parametrize("recipe", ["maskdit", "latent_unet"])
def test_a_list_that_is_cut_short_names_a_file_with_all_of_it(recipe, tmp_path):
    picture(tmp_path / "data" / "good.png", 0, "a")
    for number in range(70):
        picture(tmp_path / "data" / f"bad{number}.png", number, "a").write_bytes(b"junk")
    message = refusal(train_text, recipe, tmp_path / "run", tmp_path / "data")
    whole = Path(re.search(r"all are in (\S+)\)", message)[1]).read_text()
    assert message.count("bad") < 70 and sorted(map(int, re.findall(r"bad(\d+)\.png", whole))) == list(range(70))
