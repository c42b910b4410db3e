"""Both stages, through the commands."""

import json
import shutil

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image
from safetensors.torch import load_file, save_file

from lightning_diffusion import load_model
from lightning_diffusion.data.stream import BatchPlan
from lightning_diffusion.diffusion.flow import shifted
from lightning_diffusion.recipes.ultratex import UltraTexData, UltraTexModule
from lightning_diffusion.recipes.ultratex.data.examples import tokens_in
from tests.recipes.ultratex.parts import BACKBONES, module_of, real_autoencoder, train
from tests.running import (
    checkpoint,
    command,
    refusal,
    series,
)

LORA = ["model.adapter=lora", "model.rank=4"]


def sample(run, out, meshes, assets, *words):
    picture = next(assets.glob("box*/render_ref_0/001.webp"))
    command(
        "sample", f"checkpoint={run}", f"out={out}", f"mesh={meshes / 'ring004.glb'}", f"reference={picture}", *words
    )
    return out


def evaluate(run, tmp_path, *words):
    command("evaluate", f"checkpoint={run}", f"out={tmp_path / 'score.json'}", *words)
    return json.loads((tmp_path / "score.json").read_text())


def test_an_oracle_has_no_loss_and_times_come_from_the_shifted_grid(assets, monkeypatch):
    module, data = module_of("qwen21", mu=1.15), UltraTexData(assets)
    data.encode_with(module.codec, module.prompts, torch.device("cpu"))
    batch, times = data.splits[0].batch(BatchPlan(list(range(16)), list(range(16)))), []

    def oracle(target, time, given):
        times.append(time)
        return (target.values - tokens_in(batch, len(times) - 1, "target", module.codec).values) / time

    monkeypatch.setattr(module, "velocity", oracle)
    assert module.loss(batch)["loss"].max() < 1e-9
    assert len({len(batch[f"{place}/target/cells"]) for place in range(16)}) > 1
    assert torch.isin(torch.cat(times), shifted(torch.arange(1000) / 999, 1.15)).all() and torch.cat(times).std() > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("backbone", BACKBONES)
def test_a_lora_run_trains_and_stores_only_its_adapters(assets, tmp_path, backbone):
    weights = checkpoint(train(tmp_path, assets, *LORA, f"model.backbone={backbone}", "trainer.max_steps=2"))[
        "state_dict"
    ]
    assert all("lora_" in name for name in weights)
    assert all(tensor.any() for name, tensor in weights.items() if "to_q" in name)


def test_validation_leaves_a_half_precision_base_as_it_was(assets, tmp_path, monkeypatch):
    bases = []
    for hook in ("on_train_start", "on_train_end"):
        monkeypatch.setattr(
            UltraTexModule,
            hook,
            lambda self: bases.append([p.clone() for p in self.parameters() if not p.requires_grad]),
        )
    words = ["model.half_precision_base=true", "trainer.max_steps=1", "eval_every=1", "data.resolution=32"]
    run = train(tmp_path, assets, *LORA, *words)
    assert {tensor.dtype for tensor in bases[0]} == {torch.bfloat16} and series(run, "val/psnr")
    assert {tensor.dtype for tensor in checkpoint(run)["state_dict"].values()} == {torch.float32}
    torch.testing.assert_close(*bases, atol=0, rtol=0)


def test_validation_logs_psnr_and_sheets(painter, assets, tmp_path):
    assert list(series(painter, "val/psnr")) == [2, 4]
    assert Image.open(painter / "previews" / "sheets-00000004.png").size == (7 * 64, 4 * 64)
    score = evaluate(painter, tmp_path)
    assert score["psnr"] == pytest.approx(series(painter, "val/psnr")[4]) and score["count"] == 1
    assert list(
        series(train(tmp_path / "run", assets, "eval_every=9", "callbacks.previews.also_at=1"), "val/psnr")
    ) == [1, 4]


def test_sample_writes_views_a_sheet_and_a_glb(painter, meshes, assets, tmp_path):
    out = sample(painter, tmp_path / "a", meshes, assets, "seeds=3,5")
    endings = [
        ".glb",
        *(f"_{name}.png" for name in ("front", "left", "back", "right", "top", "bottom", "sheet", "texture")),
    ]
    assert {path.name for path in out.iterdir()} == {f"00000{seed}{ending}" for seed in (3, 5) for ending in endings}
    (textured,) = trimesh.load_scene(out / "000003.glb").geometry.values()
    assert textured.visual.material.baseColorTexture.size == (64, 64)
    np.testing.assert_allclose(textured.bounds, trimesh.load_scene(meshes / "ring004.glb").bounds, atol=1e-6)
    front, sheet = (Image.open(out / f"000003_{name}.png").convert("RGB") for name in ("front", "sheet"))
    assert front.tobytes() == sheet.crop((256, 128, 320, 192)).tobytes()

    alone = sample(painter, tmp_path / "b", meshes, assets, "seeds=5")
    assert (alone / "000005.glb").read_bytes() == (out / "000005.glb").read_bytes() != (out / "000003.glb").read_bytes()
    assert "is an input" in refusal(sample, painter, out, meshes, assets, "seeds=3", f"mesh={out / '000003.glb'}")
    (out / "000003_sheet.png").unlink()
    assert "not an earlier sample" in refusal(sample, painter, out, meshes, assets, "seeds=3")
    assert "Give mesh=" in refusal(command, "sample", f"checkpoint={painter}", f"out={out}")


@pytest.mark.slow
def test_sampling_options(painter, meshes, assets, tmp_path, monkeypatch):
    passes, velocity = [], UltraTexModule.velocity
    monkeypatch.setattr(UltraTexModule, "velocity", lambda *args: passes.append(len(args[1].cells)) or velocity(*args))

    def latents(*words):
        passes.clear()
        return np.load(sample(painter, tmp_path, meshes, assets, "decode=false", "steps=3", *words) / "000000.npy")

    usual = latents()
    assert usual.shape == (64, 8, 12) and len(passes) == 3 and passes[0] < 96
    np.testing.assert_allclose(latents("cache_prefix=false"), usual, atol=1e-5)
    assert np.array_equal(latents("guidance=4"), usual) and len(passes) == 3
    assert not np.allclose(latents("guidance=4", "prompt=red"), latents("prompt=red"), atol=1e-4)
    assert not np.allclose(latents("solver=midpoint"), usual, atol=1e-4) and len(passes) == 6
    assert np.array_equal(latents("mu=2"), usual) and not np.allclose(latents("mu=0"), usual, atol=1e-4)
    assert not np.allclose(latents("cached_attention=dense"), usual, atol=1e-4)
    assert not np.allclose(latents("drop_background=false"), usual) and passes[0] == 96


@pytest.mark.slow
def test_an_export_remembers_its_target_and_that_references_were_degraded(assets, tmp_path):
    words = ["data.degrade=true", "data.target=roughness_metallic", "trainer.max_steps=1"]
    run, export = train(tmp_path / "run", assets, *words), tmp_path / "model.safetensors"
    command("export", f"checkpoint={run}", f"out={export}")
    assert load_model(export).run.config.data == {"target": "roughness_metallic", "degrade": True}
    scores = [model.measure(assets, model.sampling(), [0]) for model in map(load_model, (run, export))]
    assert scores[0] == scores[1]
    assert "Give reference=" in refusal(command, "evaluate", f"checkpoint={export}")


def test_painting_assets_leaves_another_tool_s_results_alone(painter, assets, tmp_path):
    words = ["sample", f"checkpoint={painter}", f"assets={assets}", f"out={tmp_path}"]
    command(*words)
    command(*words)
    Image.new("RGB", (8, 8)).save(theirs := next(tmp_path.glob("result_*.webp")))
    assert f"{theirs} exists and is not an earlier sample" in refusal(command, *words)
    assert Image.open(theirs).size == (8, 8)


def test_val_max_caps_a_fraction_but_not_a_count(assets):
    sizes = [len(UltraTexData(assets, val_size=size, val_max=1).assets[1]) for size in (0.6, 3)]
    assert sizes == [1, 3]


def test_assets_need_only_normals_and_a_reference(painter, assets, tmp_path):
    source, own = next(assets.glob("cone*")), tmp_path / "mine" / "cone"
    shutil.copytree(source / "bump_normal_world", own / "bump_normal_world")
    shutil.copy(source / "render_ref_0" / "000.webp", own / "cone_resize.webp")
    for folder in (source, own.parent):
        command("sample", f"checkpoint={painter}", f"assets={folder}", f"out={tmp_path / 'out'}")
    results = [Image.open(tmp_path / "out" / f"result_{name}_0.webp") for name in (source.name, "cone")]
    assert results[0].size == (192, 128) and results[0].tobytes() == results[1].tobytes()
    assert Image.open(tmp_path / "out" / "eval_cone_0.webp").size == (448, 256)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("model.backbone=krea2 model.attention=block_causal", "needs model.backbone=qwen21"),
        ("model.adapter=lora model.block_indices=[3]", "0 to 2"),
        ("model.keep_ratio=0", "model.keep_ratio"),
        ("data.resolution=40", "multiple of 16"),
        ("model.text_cache=gone.safetensors", "gone.safetensors"),
        ("data.val_size=5", "leaves none"),
    ],
)
def test_mistakes(assets, tmp_path, words, cause):
    assert cause in refusal(train, tmp_path, assets, *words.split())


@pytest.mark.slow
@pytest.mark.parametrize("backbone", BACKBONES)
def test_the_decoder_stage_learns_and_its_files_go_both_ways(assets, meshes, tmp_path, backbone):
    real_autoencoder(backbone).save_pretrained(tmp_path / "vae")
    model = [f"model.backbone={backbone}", f"model.autoencoder={tmp_path / 'vae'}"]
    words = ["stage=decoder", *model, "optimizer.lr=3e-3", "data.resolution=16", "data.batch_size=1"]
    run = train(tmp_path / "run", assets, *words, "activation_checkpointing=true")
    score = evaluate(run, tmp_path, f"reference={assets / 'train.json'}")
    assert score["psnr"] > score["psnr_untuned"]
    assert all(entry["exp_avg"].any() for entry in checkpoint(run)["optimizer_states"][0]["state"].values())

    theirs = tmp_path / ("decoder.pt" if backbone == "flux2" else "decoder_step4.safetensors")
    command("export", f"checkpoint={run}", "format=original", f"out={theirs}")
    importing = ["import", "recipe=ultratex", f"source={theirs}", *model, "model.pretrained=miniature"]
    command(*importing, f"out={tmp_path / 'a.ckpt'}")
    torch.testing.assert_close(
        load_model(tmp_path / "a.ckpt").state_dict(), load_model(run).state_dict(), atol=0, rtol=0
    )
    if backbone != "flux2":
        save_file({k: t for k, t in load_file(theirs).items() if k != "conv2.bias"}, theirs)
        assert "conv2.bias is missing" in refusal(command, *importing, f"out={tmp_path / 'b.ckpt'}")
    assert "model.decoder=" in refusal(command, "sample", f"checkpoint={run}", f"out={tmp_path / 'out'}")


@pytest.mark.slow
def test_sampling_takes_a_tuned_decoder_of_its_own_autoencoder(painter, assets, meshes, tmp_path):
    own = train(tmp_path / "own", assets, "stage=decoder", "trainer.max_steps=1", "optimizer.lr=1e-4")
    plain = sample(painter, tmp_path / "plain", meshes, assets)
    tuned = sample(painter, tmp_path / "tuned", meshes, assets, f"model.decoder={own}")
    assert (plain / "000000_top.png").read_bytes() != (tuned / "000000_top.png").read_bytes()
    other = train(tmp_path / "other", assets, "stage=decoder", "trainer.max_steps=1", "model.backbone=krea2")
    for wrong, cause in ((other, "another autoencoder"), (painter, "not from the decoder stage")):
        assert cause in refusal(sample, painter, tmp_path / "out", meshes, assets, f"model.decoder={wrong}")


@pytest.mark.quality
def test_the_miniature_learns_to_use_the_reference_on_real_meshes(shared, tmp_path):
    source, assets = shared / "data" / "meshes" / "restaurant", tmp_path / "assets"
    command("prepare", "recipe=ultratex", f"source={source}", f"out={assets}", "data.resolution=64")
    command("train", "recipe=ultratex", f"data.root={assets}", f"run_dir={tmp_path / 'run'}", "eval_every=0")
    score = evaluate(tmp_path / "run", tmp_path)
    assert score["count"] == 27 and score["psnr"] > max(score["psnr_mean_colour"], score["psnr_other_reference"]) + 0.5


@pytest.mark.quality
def test_tuning_improves_a_pretrained_decoder(sd_autoencoder, assets, tmp_path):
    words = ["stage=decoder", f"model.autoencoder={sd_autoencoder}", "data.resolution=32", "data.batch_size=1"]
    score = evaluate(
        train(tmp_path / "run", assets, *words, "trainer.max_steps=12"), tmp_path, f"reference={assets / 'train.json'}"
    )
    assert score["psnr"] > score["psnr_untuned"]
