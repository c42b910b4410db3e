import argparse
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from sklearn.svm import SVC

from tests.running import TINY, checkpoint, command, finish, process, refusal, series, train

ROOT = Path(__file__).resolve().parents[2]


def sample(source, out, *words):
    command("sample", f"checkpoint={source}", f"out={out}", "seeds=0-6", *words)
    return {path.name: path for path in sorted(out.rglob("*.*"))}


def test_a_seed_gives_one_sample_in_any_company(trained, tmp_path):
    words = ["decode=false", "churn=5", "guidance=2", "steps=4"]
    together = sample(trained, tmp_path / "together", *words)
    apart = sample(trained, tmp_path / "apart", *words, "batch_size=2", "seeds=5,0,3")
    assert list(apart) == ["000000.npy", "000003.npy", "000005.npy"]
    for name, path in apart.items():
        np.testing.assert_allclose(np.load(path), np.load(together[name]), atol=1e-4)
    assert np.abs(np.load(together["000000.npy"]) - np.load(together["000001.npy"])).max() > 0.1


def test_pictures_are_the_truncated_samples_and_can_go_in_subfolders(trained, tmp_path):
    files = sample(trained, tmp_path, "seeds=7,123456", "subdirs=true")
    assert [str(p.relative_to(tmp_path)) for p in files.values()] == [
        "000000/000007.png",
        "123000/123456.png",
        "grid.png",
    ]
    values = np.load(sample(trained, tmp_path, "seeds=7,123456", "decode=false")["000007.npy"])[0]
    np.testing.assert_array_equal(Image.open(files["000007.png"]), ((values + 1) * 127.5).clip(0, 255).astype(np.uint8))


def test_an_unconditional_model(pictures, tmp_path):
    run = train(tmp_path / "run", f"data.root={pictures / 'ant'}", "eval_every=6")
    assert Image.open(sample(run, tmp_path / "out")["000000.png"]).size == (16, 16)
    assert "unconditional" in refusal(sample, run, tmp_path / "out", "class_idx=0")


def test_awkward_relative_paths_arrive_as_typed(pictures, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "a, b=[c] é 'd' \"e\" ${f} \\${g} %s *"
    pictures.rename(f"data {name}")
    train(f"run {name}", f"data.root=data {name}")
    config = yaml.safe_load((tmp_path / f"run {name}" / "config.yaml").read_text())
    assert config["data"]["root"] == str(tmp_path / f"data {name}")
    assert len(sample(f"run {name}", Path(f"out {name}"))) == 8
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"{kind} {name}" for kind in ("data", "out", "run")]


@pytest.mark.parametrize(("weights", "part"), [("ema", "ema"), ("model", "state_dict")])
def test_export_opens_in_safetensors_and_samples_the_same(trained, tmp_path, weights, part):
    out = tmp_path / "model.safetensors"
    words = ["export", f"checkpoint={trained}", "format=safetensors", f"out={out}", f"weights={weights}"]
    command(*words)
    saved = checkpoint(trained)
    torch.testing.assert_close(load_file(out), {**saved["state_dict"], **saved[part]}, rtol=0, atol=0)
    with safe_open(out, "pt") as file:
        assert str(trained) not in str(file.metadata())
    grids = [sample(source, tmp_path / source.stem, f"weights={weights}")["grid.png"] for source in (trained, out)]
    assert grids[0].read_bytes() == grids[1].read_bytes()
    assert "overwrite=true" in refusal(command, *words)


def test_the_originals_checkpoint_continues_training_and_exports_back(shared, tmp_path):
    folder, run = shared / "reference" / "maskdit", tmp_path / "run"
    words = ["import", "recipe=maskdit", f"source={folder / '0000003.pt'}", f"out={run}"]
    assert "model.heads=... model.decoder_heads=..." in refusal(command, *words)
    command(*words, "model.heads=2", "model.decoder_heads=3")
    assert "already holds a run" in refusal(command, *words)

    command("export", f"checkpoint={run}", "format=original", f"out={tmp_path / 'back.pt'}")
    with torch.serialization.safe_globals([argparse.Namespace]):
        theirs = torch.load(folder / "0000003.pt")
    torch.testing.assert_close(torch.load(tmp_path / "back.pt")["ema"], theirs["ema"], rtol=0, atol=0)

    size = ["width=32", "depth=2", "decoder_width=24", "decoder_depth=2", "decoder_heads=3", "classes=10"]
    train(run, f"data.root={folder / 'lmdb'}", *(f"model.{word}" for word in size))
    assert list(series(run)) == [4, 5, 6]
    assert checkpoint(run)["optimizer_states"][0]["state"][0]["step"] == 6


@pytest.mark.quality
def test_the_demo_draws_the_digits_it_is_asked_for(tmp_path):
    shutil.copy(ROOT / "Makefile", tmp_path)
    for name in ("train.py", "sample.py"):
        shutil.copy(ROOT / name, tmp_path)
    subprocess.run(
        ["make", "-o", ".venv/installed-core", "demo", f"BIN={Path(sys.executable).parent}"], cwd=tmp_path, check=True
    )
    drawn = np.stack([np.ravel(Image.open(tmp_path / f"samples/demo/{seed:06d}.png")) for seed in range(100)])
    digits = load_digits()
    classifier = SVC(gamma=0.001).fit(digits.data, digits.target)
    assert classifier.score(drawn * (16 / 255), np.arange(100) % 10) >= 0.8


@pytest.mark.slow
def test_a_wheel_trains_outside_the_checkout(tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "-t", site, wheel], check=True)
    monkeypatch.setenv("PYTHONPATH", str(site))
    where = [sys.executable, "-c", "from lightning_diffusion.config.search_path import CONF; print(CONF)"]
    assert subprocess.check_output(where, cwd=tmp_path, text=True).startswith(str(site))
    subprocess.run([site / "bin" / "lightning-diffusion", "train", *TINY], cwd=tmp_path, check=True)
    with process("sample", "checkpoint=runs/maskdit", "seeds=3", cwd=tmp_path) as child:
        finish(child)
    assert (tmp_path / "samples" / "000003.png").is_file()


def test_results_never_replace_the_users_files(trained, pictures, tiny_dinov2, tmp_path):
    theirs = shutil.copy(pictures / "ant" / "0.png", tmp_path / "000001.png")
    assert "not an earlier sample" in refusal(sample, trained, tmp_path)
    assert theirs.read_bytes() == (pictures / "ant" / "0.png").read_bytes()
    assert sample(trained, tmp_path / "twice") == sample(trained, tmp_path / "twice")
    assert "lies inside" in refusal(sample, train(tmp_path / "run", f"data.root={pictures}"), pictures / "new")

    (tmp_path / "dataset.json").write_text("{}")
    np.savez(tmp_path / "adm.npz", mu=np.zeros(8), sigma=np.eye(8))
    for word in (f"out={tmp_path / 'dataset.json'}", f"save_statistics={tmp_path / 'adm.npz'}"):
        assert "not an earlier result" in refusal(command, "evaluate", f"checkpoint={trained}", *tiny_dinov2, word)
    for name in ("model.pt", "step-00000009.ckpt"):
        assert "ending" in refusal(command, "export", f"checkpoint={trained}", f"out={tmp_path / name}")


def test_a_class_folders_number_is_its_name(pictures, tmp_path):
    for number, name in enumerate(("ant", "bee", "cow"), 1):
        (pictures / name).rename(pictures / str(number))
    run = train(tmp_path / "run", f"data.root={pictures}")
    drawn = [Image.open(sample(run, tmp_path / name, f"class_idx={name}")["000000.png"]) for name in "123"]
    assert [picture.info["class_idx"] for picture in drawn] == ["0", "1", "2"]


def test_evaluate_notices_changed_training_data(pictures, tiny_dinov2, tmp_path, capsys):
    words = ["evaluate", f"checkpoint={train(tmp_path / 'run', f'data.root={pictures}')}", "seeds=0-3", *tiny_dinov2]
    command(*words)
    assert "has changed" not in capsys.readouterr().err
    Image.new("RGB", (50, 40)).save(pictures / "ant" / "new.png")
    assert "has changed since training" in refusal(command, *words)
    (pictures / "ant" / "bad.png").write_text("")
    command(*words, f"reference={pictures}", "data.skip_unreadable=true")
    output = capsys.readouterr()
    assert '"reference_count": 13' in output.out


@pytest.mark.slow
def test_a_command_spares_the_libraries_from_garbage_collection_and_turns_it_on_again(trained, tmp_path):
    code = "import gc, lightning_diffusion.commands.cli as c; c.main(); print(gc.isenabled(), gc.get_freeze_count())"
    words = ["export", f"checkpoint={trained}", f"out={tmp_path / 'model.safetensors'}"]
    enabled, frozen = subprocess.check_output([sys.executable, "-c", code, *words], text=True).split()
    assert enabled == "True" and int(frozen) > 100_000
