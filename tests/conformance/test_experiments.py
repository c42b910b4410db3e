"""Every experiment composes and builds its full-size model, on the meta device and from configuration files alone."""

import pytest

from lightning_diffusion.commands.plan import Planner
from lightning_diffusion.config.compose import compose
from lightning_diffusion.config.search_path import choices
from lightning_diffusion.planning.weightless import without_weights
from lightning_diffusion.training.weights import trainable_parameters

# Millions of parameters, as published. The latent UNet's, Fashion-MNIST's and the decoder's are our own counts.
MILLIONS = {
    "anima_lora": 1960,
    "ddpm_cifar10_lora": 35.7,
    "dit_xl2": 675,
    "sit_xl2": 675,
    "flux2_klein_edit": 3880,
    "flux2_klein_lora": 3880,
    "krea2_lora": 12800,
    "krea2_turbo_lora": 12800,
    "latent_unet_original": 223,
    "maskdit_fashion": 2,
    "maskdit_fashion_dit": 2,
    "maskdit_fashion_fast": 0.24,
    "maskdit_fashion_few_step": 1.4,
    "maskdit_imagenet256_few_step": 675,
    "maskdit_fashion_flow": 0.26,
    "maskdit_imagenet256": 730,
    "maskdit_imagenet256_fast": 675,
    "maskdit_imagenet256_finetune": 730,
    "maskdit_imagenet512": 730,
    "maskdit_imagenet512_finetune": 730,
    "osufusion_dora": 1280,
    "osufusion_original": 1280,
    "qwen21_edit": 7120,
    "qwen21_lora": 7120,
    "sd15_lora": 860,
    "sd21_original": 866,
    "sdxl_lora": 2567,
    "ultratex_decoder": 259,
    "ultratex_flux2": 9000,
    "ultratex_krea2": 12900,
    "ultratex_qwen21": 7000,
    "zimage_lora": 6150,
    "zimage_turbo_lora": 6150,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", choices("experiment"))
def test_an_experiment_builds_at_full_size(name, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    config = compose("train", [f"experiment={name}"])
    assert config["run_dir"] == f"runs/{name}"
    with without_weights():
        module = Planner(config, "h100").module({})
    assert all(parameter.is_meta for parameter in module.parameters())
    base = sum(weight.numel() for key, weight in module.model.named_parameters() if "lora_" not in key)
    assert base / 1e6 == pytest.approx(MILLIONS[name], rel=0.1)
    assert {"lora_" in key for key in trainable_parameters(module)} == {
        config["model"].get("adapter", "none") != "none"
    }
