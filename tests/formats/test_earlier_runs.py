"""Runs that earlier releases began go on by the same command, and the formats of version 2."""

import json
import re
import shutil
from pathlib import Path

import pytest

from lightning_diffusion import OsuFusionModule, load_model
from tests import awkward
from tests.recipes.flow_finetune.parts import folder_of
from tests.running import checkpoint, command, refusal, series

FORMATS = Path(__file__).parent
NOTICE = "An earlier release began this run"


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    awkward.mixed(tmp_path / "mixed")
    awkward.chunks(tmp_path / "chunks")
    awkward.small_sets(tmp_path)


def recorded(version, name):
    return json.loads((FORMATS / version / "recorded.json").read_text())[name]


def resumed(version, name, capsys, *further):
    """The losses of steps 3 and 4, and the count of notices. Step 4 resumes from a checkpoint of today's."""
    Path("run/checkpoints").mkdir(parents=True)
    shutil.copy(FORMATS / version / f"{name}.ckpt", "run/checkpoints/last.ckpt")
    for steps in (3, 4):
        command("train", *recorded(version, name)["overrides"], *further, "run_dir=run", f"trainer.max_steps={steps}")
    return list(series(Path("run")).values())[-2:], capsys.readouterr().err.count(NOTICE)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["transformer", "faulty_split", "toml", "miniature_encoders", "folder_base", "diffusion"]
)
def test_a_run_keeps_its_split_and_its_former_defaults_and_gives_the_same_losses(name, capsys):
    wanted, moved = recorded("v2_runs", name), {}
    shutil.copytree(FORMATS / "v1" / "maps", "maps")
    if name == "folder_base":
        moved = {"pretrained": str(shutil.copytree(folder_of("krea2"), "base-turbo"))}
    losses, notices = resumed("v2_runs", name, capsys, *(f"allow_changes=[model.{key}]" for key in moved))
    assert (losses, notices) == (pytest.approx(wanted["next_losses"], rel=1e-4), 0)
    module = load_model(FORMATS / "v2_runs" / f"{name}.ckpt", **moved)
    if "sample" in wanted:
        sample = module.generate([5], module.sampling()).flatten()[::7][:16]
        assert sample.tolist() == pytest.approx(wanted["sample"], abs=1e-3)
    else:
        assert (module.sampling().solver, module.sampling().mu) == ("euler", 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "name", "examples"),
    [
        ("v1_data", "pictures", 9),
        ("v1_data", "chunks", 10),
        ("v1_data", "captioned", 9),
        ("v2_runs", "alpha_mask", 3),
        ("v2_runs", "dated", 4),
    ],
)
def test_a_run_whose_files_were_misread_goes_on_with_them_read_rightly_and_says_so_once(
    version, name, examples, capsys
):
    losses, notices = resumed(version, name, capsys)
    assert len(losses) == 2 and notices == 1
    assert checkpoint(Path("run"))["identity"]["data.root"].startswith(f"{examples} examples")


def test_other_data_is_still_refused(capsys):
    assert "data.root" in refusal(resumed, "v1_data", "pictures", capsys, "data.root=twenty")


def test_only_the_migration_knows_of_an_earlier_release():
    sources = (FORMATS.parents[1] / "lightning_diffusion").rglob("*.py")
    pattern = re.compile(r"(?i)\bformer(ly|_\w+)?\b|data_rules|earlier release|version 1 of|defaults_beyond")
    assert [path.name for path in sources if pattern.search(path.read_text())] == ["migrate.py"]


def test_a_sharded_run_resumes_and_its_list_of_examples_bridges_a_lost_one(tmp_path):
    wanted, run = recorded("v2", "sharded"), shutil.copytree(FORMATS / "v2" / "sharded", tmp_path / "run")
    words = ["train", *wanted["overrides"], "trainer.max_steps=8"]
    command(*words, f"run_dir={shutil.copytree(run, tmp_path / 'whole')}")
    assert list(series(tmp_path / "whole").values())[-6:] == pytest.approx(wanted["next_losses"], rel=1e-4)
    (tmp_path / "chunks" / "00001" / "img00000005.png").unlink()
    assert "data.root" in refusal(command, *words, "run_dir=run")
    command(*words, "run_dir=run", "data.skip_unreadable=true")
    assert "img00000005.png" in (run / "substitutions.jsonl").read_text()


def test_a_packed_prepared_set_gives_the_run_it_gave(tmp_path):
    wanted = recorded("v2", "captioned")
    command("train", *wanted["overrides"], f"data.root={FORMATS / 'v2' / 'captioned'}", "run_dir=run")
    assert list(series(tmp_path / "run").values()) == pytest.approx(wanted["losses"], rel=1e-3)


def test_an_earlier_osufusion_model_keeps_its_network_and_guidance():
    path, base = FORMATS / "v1" / "runs" / "osufusion.ckpt", str(FORMATS / "v1" / "osufusion.safetensors")
    for load in (load_model, OsuFusionModule.load_from_checkpoint):
        module = load(path, pretrained=base)
        assert (module.hparams.pulses, module.hparams.audio_skips) == (False, False)
    assert load_model(path, pretrained=base).run.config.sample["guidance"] == 2
