"""What the obvious command does with a real base, a real size or little data."""

import json
import math
import shutil

import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file, save_file

from lightning_diffusion import FlowFinetuneModule, SDFinetuneModule, load_model
from lightning_diffusion.config.compose import flatten
from lightning_diffusion.models.adapters.lora import adapted_layers
from lightning_diffusion.training.exporting import write_export
from lightning_diffusion.training.weights import stored_state, trainable_parameters
from tests.awkward import picture
from tests.running import TINY, checkpoint, command, refusal, train_text


@pytest.fixture
def shown(capsys):
    def shown(*words):
        capsys.readouterr()
        command("train", *words, "--cfg")
        return flatten(yaml.safe_load(capsys.readouterr().out))

    return shown


@pytest.mark.parametrize(
    ("recipe", "base", "experiment"),
    [
        ("flow_finetune", "flux2", "flux2_klein_lora"),
        ("flow_finetune", "zimage", "zimage_lora"),
        ("flow_finetune", "krea2", "krea2_lora"),
        ("flow_finetune", "qwen21", "qwen21_lora"),
        ("sd_finetune", "sd", "sd15_lora"),
        ("sd_finetune", "sdxl", "sdxl_lora"),
    ],
)
def test_a_real_base_gets_the_settings_of_its_familys_experiment(recipe, base, experiment, bases, shown):
    ours, theirs = shown(f"recipe={recipe}", f"model.pretrained={bases(base)}"), shown(f"experiment={experiment}")
    differing = {
        key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key) and "derived." not in key
    }
    if base == "qwen21":  # Only the experiment downloads another project's adapter.
        differing.remove("model.training_adapter")
    assert differing == {"experiment", "run_dir", "logger.tensorboard.save_dir", "required", "model.pretrained"}
    assert (ours["optimizer.lr"], ours["model.adapter"], ours["data.buckets"]) == (1e-4, "lora", True)


def test_what_the_user_types_or_writes_stays(bases, shown, tmp_path):
    (tmp_path / "experiment").mkdir()
    mine = f"defaults: [override /recipe: flow_finetune]\nmodel: {{pretrained: {bases('flux2')}, rank: 32}}"
    (tmp_path / "experiment" / "mine.yaml").write_text(f"# @package _global_\n{mine}")
    words = ["optimizer.lr=0.01", "condition_dropout=0.3", "callbacks.ema.decay=0.9"]
    config = shown("--config-dir", tmp_path, "experiment=mine", *words)
    keys = ("optimizer.lr", "data.caption_dropout", "callbacks.ema.decay", "model.rank", "data.batch_size")
    assert [config[key] for key in keys] == [0.01, 0.3, 0.9, 32, 1]


@pytest.mark.parametrize(
    ("words", "wanted"),
    [
        ("recipe=ultratex model.pretrained=a/b", {"optimizer.lr": 1e-4, "data.batch_size": 1, "model.adapter": "lora"}),
        ("recipe=ultratex stage=decoder model.pretrained=a/b", {"optimizer.lr": 1e-5, "data.resolution": 512}),
        ("experiment=sdxl_lora model.adapter=none", {"optimizer.lr": 1e-5, "keep_checkpoints": 3}),
        ("experiment=zimage_lora model.adapter=none", {"optimizer.lr": 1e-5}),
        ("recipe=maskdit model.preset=DiT-S/2", {"optimizer.lr": 1e-4, "callbacks.ema.decay": 0.9999}),
        ("recipe=maskdit model.width=64", {"optimizer.lr": 2e-3}),
        ("recipe=latent_unet model.widths=[192,384]", {"optimizer.lr": 1e-4, "model.autoencoder": None}),
        ("recipe=latent_unet data.root=own", {"model.text_encoder": "google/flan-t5-base"}),
        ("experiment=latent_unet_original data.root=own", {"model.autoencoder": "stabilityai/sd-vae-ft-mse"}),
        ("recipe=osufusion model.width=256", {"optimizer.lr": 1e-5, "data.frames": 4096}),
        ("recipe=sd_finetune model.rank=32", {"model.adapter": "lora"}),
        ("recipe=ultratex model.rank=8", {"model.adapter": "lora"}),
    ],
)
def test_defaults_follow_the_model(words, wanted, shown):
    config = shown(*words.split())
    assert {key: config[key] for key in wanted} == wanted


def test_a_rank_means_a_lora_and_is_refused_without_one(captioned, tmp_path):
    assert all("lora" in name for name in trainable_parameters(SDFinetuneModule(rank=32)))
    words = ["model.rank=32", "model.adapter=none"]
    assert "model.rank would have no effect" in refusal(train_text, "sd_finetune", tmp_path, captioned, *words)


def test_a_new_lora_starts_as_in_kohyas_scripts():
    """There A is Kaiming-uniform with a = √5, which is uniform within ±1/√fan_in."""
    for layer in adapted_layers(FlowFinetuneModule(rank=16).model).values():
        scaled = layer.lora_A["default"].weight * math.sqrt(layer.in_features)
        assert scaled.abs().max() <= 1 and scaled.std().item() == pytest.approx(1 / math.sqrt(3), rel=0.15)
        assert not layer.lora_B["default"].weight.any()


def test_a_toy_says_that_it_is_one_and_its_default_batch_fits_the_data(pictures, tmp_path, capsys):
    words = [word for word in TINY if not word.startswith("data.batch_size")]
    command("train", *words, f"data.root={pictures}", f"run_dir={tmp_path / 'run'}", "trainer.max_steps=1")
    said = capsys.readouterr().err
    assert "toy-sized model" in said and "model.preset=DiT-B/2" in said and "warning" not in said
    assert checkpoint(tmp_path / "run")["config"]["data"]["batch_size"] == 11


def test_every_preview_prompt_is_drawn(captioned, tmp_path):
    (tmp_path / "prompts.txt").write_text("one\ntwo\nthree\nfour\nfive\n")
    words = ["experiment=sd15_lora", "model.pretrained=miniature", f"data.root={captioned}", "data.num_workers=0"]
    words += [f"sample.prompts={tmp_path / 'prompts.txt'}", "sample.steps=1", "trainer.max_steps=1"]
    command("train", *words, f"run_dir={tmp_path / 'run'}")
    assert Image.open(tmp_path / "run" / "previews" / "samples-00000001.png").size == (3 * 54 + 6, 2 * 54 + 6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "name", "words", "wanted"),
    [
        ("zimage", "z_image_de_turbo_v1_bf16", [], (50, 6)),
        ("zimage", "z_image_turbo_bf16", [], (8, 1)),
        ("zimage", "mine", ["model.distilled=true"], (8, 1)),
        ("flux2", "flux-2-klein-4b", [], (4, 1)),
        ("flux2", "flux-2-klein-base-4b", [], (50, 4)),
    ],
)
def test_distillation_is_not_read_from_a_part_of_a_name_and_a_sample_records_its_settings(
    family, name, words, wanted, bases, tmp_path, capsys
):
    module, file = FlowFinetuneModule(family=family, rank=1, resolution=32), tmp_path / f"{name}.safetensors"
    write_export(module, tmp_path / "lora.safetensors", stored_state(module))
    shutil.copy(bases(family) / "transformer" / "diffusion_pytorch_model.safetensors", file)
    words = [f"model.pretrained={file}", f"model.base_pipeline={bases(family)}", *words, "prompt=red", "seeds=0"]
    command("sample", f"checkpoint={tmp_path / 'lora.safetensors'}", f"out={tmp_path}", *words)
    settings, said = json.loads(Image.open(tmp_path / "000000.png").info["settings"]), capsys.readouterr().err
    assert (settings["steps"], settings["guidance"], settings["width"]) == (*wanted, 32)
    assert f"steps={wanted[0]} " in said and f"guidance={wanted[1]:.1f}" in said and "The base is taken as" in said


def test_folders_that_are_named_by_dates_are_plain_folders(tmp_path):
    for number, folder in enumerate(("2023_holiday", "202406_party", "garden")):
        picture(tmp_path / "data" / folder / "a.png", number, "a")
    run = train_text("latent_unet", tmp_path / "run", tmp_path / "data", "trainer.max_steps=1")
    assert len(load_model(run).run.reopen_data(object).splits[0].indices) == 3


def test_a_dora_on_a_row_of_zeros_names_the_layer(bases, captioned, tmp_path):
    file = shutil.copytree(bases("flux2"), tmp_path / "base") / "transformer" / "diffusion_pytorch_model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    weights["transformer_blocks.0.attn.to_v.weight"][0] = torch.tensor(0.0)
    save_file(weights, file, {"format": "pt"})
    words = [f"model.pretrained={tmp_path / 'base'}", "model.adapter=dora", "data.resolution=64"]
    assert "transformer_blocks.0.attn.to_v" in refusal(train_text, "flow_finetune", tmp_path / "run", captioned, *words)


@pytest.mark.slow
def test_the_readmes_commands_on_twenty_photos_warn_of_nothing(shared, bases, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for path in sorted(shared.glob("data/photos/*/*.jpg"))[:20]:
        (folder := tmp_path / "photos" / path.parent.name).mkdir(parents=True, exist_ok=True)
        for file in (path, path.with_suffix(".txt")):
            shutil.copyfile(file, folder / file.name)
    lora = ["recipe=flow_finetune", f"model.pretrained={bases('qwen21')}", "data.resolution=64", "sample.steps=2"]
    for name, words in {"maskdit": ["recipe=maskdit", "callbacks.previews.count=2"], "lora": lora}.items():
        for steps in (1, 2):
            command("train", *words, "data.root=photos", f"run_dir=runs/{name}", f"trainer.max_steps={steps}")
        command("sample", f"checkpoint=runs/{name}", f"out=samples/{name}", "seeds=0")
        command("export", f"checkpoint=runs/{name}", f"out={name}.safetensors")
        assert len((tmp_path / "runs" / name / "held_out.txt").read_text().splitlines()) == 1
    assert "warning" not in capsys.readouterr().err
