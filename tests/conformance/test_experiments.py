"""Every experiment composes and builds its full-size model, on the meta device and from configuration files alone."""

import json

import diffusers
import pytest
import torch

from lightning_diffusion import DiffusionModule, OsuFusionModule
from lightning_diffusion.config.build import build, checked
from lightning_diffusion.config.compose import compose
from lightning_diffusion.config.search_path import choices
from lightning_diffusion.recipes.ultratex.backbones import BACKBONES
from lightning_diffusion.training.optimization import Schedule, optimizer_factory
from lightning_diffusion.training.trainer import TrainerSettings
from tests.recipes.sd_finetune.test_full_size import UNETS
from tests.recipes.ultratex.test_files import KLEIN_9B

# Millions of parameters, as published. The latent UNet's, Fashion-MNIST's and the decoder's are our own counts.
MILLIONS = {
    "latent_unet_original": 223,
    "maskdit_fashion": 2,
    "maskdit_fashion_fast": 2,
    "maskdit_imagenet256": 730,
    "maskdit_imagenet256_fast": 675,
    "maskdit_imagenet256_finetune": 730,
    "maskdit_imagenet512": 730,
    "maskdit_imagenet512_finetune": 730,
    "osufusion_dora": 1280,
    "osufusion_original": 1280,
    "sd15_lora": 860,
    "sd21_original": 866,
    "sdxl_lora": 2567,
    "ultratex_decoder": 259,
    "ultratex_flux2": 9000,
    "ultratex_krea2": 12900,
    "ultratex_qwen21": 7000,
}


def stable_diffusion(name, model, folder):
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    diffusers.AutoencoderKL(block_out_channels=(128, 256, 512, 512), **blocks).save_config(folder / "vae")
    diffusers.UNet2DConditionModel(sample_size=64, **UNETS[name[:4]][0]).save_config(folder / "unet")
    (folder / "scheduler").mkdir()
    (folder / "scheduler" / "scheduler_config.json").write_text('{"beta_schedule": "scaled_linear"}')
    parts = ["unet", "vae", "text_encoder", *["text_encoder_2"] * name.startswith("sdxl")]
    (folder / "model_index.json").write_text(json.dumps({part: ["library", "Class"] for part in parts}))
    return {"pretrained": str(folder)}


def ultratex(name, model, folder):
    settings = {**KLEIN_9B, "guidance_embeds": False} if model["backbone"] == "flux2" else {}
    getattr(diffusers, BACKBONES[model["backbone"]].transformer_class)(**settings).save_config(folder / "transformer")
    if name == "ultratex_decoder":
        diffusers.AutoencoderKLQwenImage21().save_config(folder / "vae")
    return {"pretrained": str(folder), "resolution": 2048}


def osufusion(name, model, folder):
    if model["adapter"] == "none":
        return {}
    config = compose("train", ["experiment=osufusion_original"])
    weights = build(config["model"], OsuFusionModule, "model").stored_state()
    zero = torch.zeros((), device="cpu")  # Expanded, it stands for a tensor of any size.
    saved = {"format_version": 1, "config": config, "global_step": 0, "identity": {}, "optimizer_states": []}
    torch.save({**saved, "state_dict": {key: zero.expand(t.shape) for key, t in weights.items()}}, folder / "base.ckpt")
    return {"pretrained": str(folder / "base.ckpt")}


def maskdit(name, model, folder):
    return {"channels": 1, "resolution": 28, "classes": 10} if "fashion" in name else {}


def latent_unet(name, model, folder):
    return {"channels": 4, "text_width": 768, "resolution": 256, "factor": 8}


# What a run would take from its data, and stand-ins for what it would download.
COMPLETIONS = {"sd_finetune": stable_diffusion, **{f.__name__: f for f in (ultratex, osufusion, maskdit, latent_unet)}}


@pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
@pytest.mark.parametrize("name", choices("experiment"))
def test_an_experiment_builds_at_full_size(name, tmp_path):
    config = compose("train", [f"experiment={name}"])
    TrainerSettings.parse(config["trainer"])
    checked(Schedule, config["schedule"])
    with torch.device("meta"):
        settings = COMPLETIONS[config["recipe"]](name, config["model"], tmp_path)
        module = build({**config["model"], **settings}, DiffusionModule, "model")
    checked(module.sampling_type, config["sample"])
    optimizer_factory(config["optimizer"])
    assert all(parameter.is_meta for parameter in module.parameters())
    base = sum(weight.numel() for key, weight in module.model.named_parameters() if "lora_" not in key)
    assert base / 1e6 == pytest.approx(MILLIONS[name], rel=0.1)
    assert {"lora_" in key for key in module.trainable()} == {config["model"].get("adapter", "none") != "none"}
    assert config["run_dir"] == f"runs/{name}"
