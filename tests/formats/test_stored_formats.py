"""Files written by each released version. They are never regenerated: a new version adds files beside them."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_diffusion import LatentUNetData, OsuFusionData, UltraTexData, UserError, load_model
from lightning_diffusion.checkpoint.migrate import upgrade_config
from lightning_diffusion.config.build import find_class
from lightning_diffusion.data.labelled.layouts import open_dataset
from lightning_diffusion.metrics.statistics import Statistics
from tests.formats.probes import drawn, mapped, painted
from tests.running import checkpoint, command, refusal, series, train, train_text

V1 = Path(__file__).parent / "v1"
RECORDED = json.loads((V1 / "recorded.json").read_text())


@pytest.mark.parametrize("name", ["maskdit.ckpt", "maskdit.safetensors"])
def test_weights_give_the_sample_they_gave(name):
    module = load_model(V1 / name)
    np.testing.assert_allclose(module.generate([5], module.sampling()).flatten(), RECORDED["sample"], atol=1e-4)


def test_a_checkpoint_resumes_into_the_run_it_began(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    shutil.copy(V1 / "maskdit.ckpt", tmp_path / "checkpoints" / "last.ckpt")
    train(tmp_path, *RECORDED["overrides"], "trainer.max_steps=8")
    assert [series(tmp_path)[step] for step in (7, 8)] == pytest.approx(RECORDED["next_losses"], rel=1e-4)
    assert checkpoint(tmp_path)["optimizer_states"][0]["state"][0]["step"] == 8


@pytest.mark.parametrize(("word", "before"), [("model.objective=flow", "edm"), ("model.noise_mean=0.5", "None")])
def test_settings_newer_than_a_checkpoint_cannot_change_its_run_unnoticed(tmp_path, word, before):
    (tmp_path / "checkpoints").mkdir()
    shutil.copy(V1 / "maskdit.ckpt", tmp_path / "checkpoints" / "last.ckpt")
    assert f"{word.partition('=')[0]}: {before} there" in refusal(train, tmp_path, *RECORDED["overrides"], word)


def test_a_posthoc_average_with_the_fast_options_gives_the_sample_it_gave(tmp_path):
    module = load_model(V1 / "posthoc", ema_length=0.2)
    wanted = json.loads((V1 / "posthoc" / "recorded.json").read_text())
    np.testing.assert_allclose(module.generate([5], module.sampling()).flatten(), wanted, atol=1e-4)
    (snapshot,) = shutil.copytree(V1 / "posthoc", tmp_path / "newer").glob("ema/*")
    snapshot.write_bytes(snapshot.read_bytes().replace(b'format_version\\": 1', b'format_version\\": 7'))
    with pytest.raises(UserError, match="format version 7"):
        load_model(tmp_path / "newer", ema_length=0.2)


def test_prepared_latents():
    dataset = open_dataset(V1 / "latents")
    assert (dataset.class_names, dataset.train.labels.tolist()) == (["dark", "light"], [0, 1, 0, 1])
    assert (dataset.train.mirrored, list(dataset.latent_space.scale)) == (True, [0.18215])
    np.testing.assert_array_equal(dataset.train.read(1).ravel(), RECORDED["latent"])


def test_statistics():
    statistics = Statistics.load(V1 / "statistics.npz")
    assert (statistics.count, statistics.extractor) == (3, "example")
    assert statistics.features.tolist() == [[0, 1], [2, 3], [4, 8]]
    torch.testing.assert_close(statistics.sigma, statistics.features.double().T.cov())


def test_newer_versions_are_refused_by_name(tmp_path):
    manifest = shutil.copytree(V1 / "latents", tmp_path / "latents") / "dataset.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format_version": 7}))
    np.savez(tmp_path / "statistics.npz", **{**np.load(V1 / "statistics.npz"), "format_version": 7})
    export = (V1 / "maskdit.safetensors").read_bytes().replace(b'format_version\\": 1', b'format_version\\": 7')
    (tmp_path / "export").write_bytes(export)
    for read, name in ((open_dataset, "latents"), (Statistics.load, "statistics.npz"), (load_model, "export")):
        with pytest.raises(UserError, match="format version 7"):
            read(tmp_path / name)


TEXT = json.loads((V1 / "recorded_text.json").read_text())


@pytest.mark.parametrize("name", TEXT["samples"])
def test_text_to_image_weights_and_the_miniatures_give_the_picture_they_gave(name):
    module = load_model(V1 / name)
    sample = module.generate([5], module.sampling(prompt="the digit seven"))
    np.testing.assert_allclose(sample[0, :, 0].flatten(), TEXT["samples"][name], rtol=1e-3, atol=1e-3)


def test_a_prepared_captioned_set_gives_the_run_it_gave(tmp_path):
    run = train_text(
        "latent_unet", tmp_path, V1 / "captioned", *TEXT["overrides"], f"init_from={V1 / 'latent_unet.safetensors'}"
    )
    assert list(series(run).values()) == pytest.approx(TEXT["losses"], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "values"), json.loads((V1 / "recorded_probes.json").read_text()).items())
def test_ultratex_and_osufusion_give_what_they_gave(name, values):
    np.testing.assert_allclose(painted(V1, name) if "ultratex" in name else mapped(V1), values, atol=2e-3)


@pytest.mark.parametrize(
    ("data", "notes"),
    [
        (UltraTexData, "assets/ultratex.json"),
        (OsuFusionData, "maps/osufusion.json"),
        (LatentUNetData, "captioned/encoded.json"),
    ],
)
def test_newer_prepared_sets_are_refused(tmp_path, data, notes):
    (tmp_path / Path(notes).name).write_text(json.dumps({**json.loads((V1 / notes).read_text()), "format_version": 7}))
    with pytest.raises(UserError, match="format version 7"):
        data(tmp_path).summary()


@pytest.mark.parametrize(("recipe", "recorded"), json.loads((V1 / "runs" / "recorded.json").read_text()).items())
def test_the_other_recipes_checkpoints_resume_into_the_runs_they_began(recipe, recorded, tmp_path, monkeypatch):
    monkeypatch.chdir(V1)
    (tmp_path / "checkpoints").mkdir()
    shutil.copy(V1 / "runs" / f"{recipe}.ckpt", tmp_path / "checkpoints" / "last.ckpt")
    command("train", *recorded["overrides"], f"run_dir={tmp_path}", "trainer.max_steps=4")
    assert [series(tmp_path)[step] for step in (3, 4)] == pytest.approx(recorded["next_losses"], rel=1e-3)


FLOW = V1.with_name("v1_flow")
FLOW_RECORDED = json.loads((FLOW / "recorded.json").read_text())


@pytest.mark.parametrize(("name", "values"), FLOW_RECORDED["samples"].items())
def test_flow_adapters_and_their_miniatures_give_the_picture_they_gave(name, values):
    np.testing.assert_allclose(drawn(FLOW / name), values, rtol=1e-3, atol=2e-3)


@pytest.mark.slow
def test_a_flow_run_on_a_quantised_base_resumes(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    shutil.copy(FLOW / "int8.ckpt", tmp_path / "checkpoints" / "last.ckpt")
    command("train", *FLOW_RECORDED["overrides"], f"run_dir={tmp_path}", "trainer.max_steps=4")
    assert [series(tmp_path)[step] for step in (3, 4)] == pytest.approx(FLOW_RECORDED["next_losses"], rel=1e-3)


RUNS = V1.with_name("v1_runs")


@pytest.mark.parametrize(("name", "recorded"), json.loads((RUNS / "recorded.json").read_text()).items())
def test_muons_run_and_that_of_the_manuals_first_outside_recipe_resume(name, recorded, tmp_path, monkeypatch):
    monkeypatch.chdir(RUNS)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    monkeypatch.syspath_prepend(RUNS)
    monkeypatch.delitem(sys.modules, "flatflow", raising=False)
    (tmp_path / "checkpoints").mkdir()
    shutil.copy(f"{name}.ckpt", tmp_path / "checkpoints" / "last.ckpt")
    command("train", *recorded["overrides"], f"run_dir={tmp_path}", "trainer.max_steps=8", "eval_every=8")
    assert list(series(tmp_path).values())[-4:] == pytest.approx(recorded["next_losses"], rel=1e-4)
    command("sample", f"checkpoint={name}.ckpt", f"out={tmp_path}", "seeds=0", "steps=2")
    assert (tmp_path / "000000.png").exists()
    sys.modules.pop("flatflow", None)


@pytest.mark.parametrize(
    "target",
    [
        *(
            f"recipes.{recipe}.{place}{name}{kind}"
            for recipe, name in (
                *(("maskdit", "MaskDiT"), ("latent_unet", "LatentUNet"), ("sd_finetune", "SDFinetune")),
                *(("ultratex", "UltraTex"), ("osufusion", "OsuFusion"), ("flow_finetune", "FlowFinetune")),
            )
            for place, kind in (("", "Module"), ("module.", "Module"), ("", "Data"))
        ),
        *("recipes.ultratex.UltraTexDecoderModule", "recipes.ultratex.decoder.module.UltraTexDecoderModule"),
        *("callbacks.ema.EMA", "callbacks.posthoc_ema.PostHocEMA", "callbacks.validation.Validation"),
        *("callbacks.previews.Previews", "callbacks.fid.FID", "training.muon.Muon", "EMA"),
    ],
)
def test_every_class_that_a_stored_configuration_can_name_is_still_there(target):
    config = {"model": {"_target_": f"lightning_diffusion.{target}"}}
    upgrade_config(config, 1, "a checkpoint")
    assert find_class(config["model"]["_target_"], object, "model").__name__ == target.rpartition(".")[2]


SCHEMA_2 = V1.with_name("schema2")


@pytest.mark.parametrize(("name", "recorded"), json.loads((SCHEMA_2 / "recorded.json").read_text()).items())
def test_schema_2_samples_and_resumes_by_its_folder_alone(name, recorded, tmp_path):
    module = load_model(SCHEMA_2 / name / "export.safetensors")
    sampling = module.sampling(prompt="a photo") if name == "flow" else module.sampling()
    np.testing.assert_allclose(module.generate([5], sampling).flatten()[:16], recorded["sample"], atol=2e-3)
    run = shutil.copytree(SCHEMA_2 / name, tmp_path / "run")
    (run / ".run-id").write_text("0")
    command("train", f"run_dir={run}", f"data.root={RUNS / 'photos'}", "trainer.max_steps=4")
    assert list(series(run).values())[-2:] == pytest.approx(recorded["next_losses"], rel=1e-3)
    assert [Path(line).name for line in (run / "held_out.txt").read_text().splitlines()] == recorded["held_out"]


ADAPTERS = V1.with_name("v1_adapter")


@pytest.mark.parametrize(("name", "values"), json.loads((ADAPTERS / "recorded.json").read_text()).items())
def test_adapters_under_comfyuis_names_give_the_picture_they_gave(name, values):
    np.testing.assert_allclose(drawn(ADAPTERS / name), values, rtol=1e-3, atol=2e-3)
