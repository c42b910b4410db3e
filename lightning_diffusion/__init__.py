"""Train, evaluate, sample and export diffusion models."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Imported on first use, so that `--help` does not wait for torch.
_HOMES = {
    "Batch": "data.stream",
    "Conditioning": "recipes.maskdit.conditioning",
    "DDPMFinetuneData": "recipes.ddpm_finetune",
    "DDPMFinetuneModule": "recipes.ddpm_finetune",
    "Denoised": "diffusion.samplers",
    "DiffusionData": "training.datamodule",
    "DiffusionModule": "training.module",
    "EMA": "callbacks.ema",
    "ExampleRandom": "diffusion.randomness",
    "Examples": "data.stream",
    "FlowFinetuneData": "recipes.text_to_image.flow_finetune",
    "FlowFinetuneModule": "recipes.text_to_image.flow_finetune",
    "Frozen": "models.frozen",
    "ImageModule": "training.image_module",
    "LatentUNetData": "recipes.text_to_image.latent_unet",
    "LatentUNetModule": "recipes.text_to_image.latent_unet",
    "MaskDiTData": "recipes.maskdit",
    "MaskDiTModule": "recipes.maskdit",
    "MaskDiTSampling": "recipes.maskdit",
    "NoiseLevel": "diffusion.samplers",
    "Noised": "diffusion.objective",
    "Objective": "diffusion.objective",
    "OsuFusionData": "recipes.osufusion",
    "OsuFusionModule": "recipes.osufusion",
    "SDFinetuneData": "recipes.text_to_image.sd_finetune",
    "SDFinetuneModule": "recipes.text_to_image.sd_finetune",
    "SampleRequest": "sampling.files",
    "Sampler": "diffusion.samplers",
    "UltraTexData": "recipes.ultratex",
    "UltraTexDecoderModule": "recipes.ultratex",
    "UltraTexModule": "recipes.ultratex",
    "UserError": "errors",
    "load_model": "training.stored_models",
}
__all__ = [
    "EMA",
    "Batch",
    "Conditioning",
    "DDPMFinetuneData",
    "DDPMFinetuneModule",
    "Denoised",
    "DiffusionData",
    "DiffusionModule",
    "ExampleRandom",
    "Examples",
    "FlowFinetuneData",
    "FlowFinetuneModule",
    "Frozen",
    "ImageModule",
    "LatentUNetData",
    "LatentUNetModule",
    "MaskDiTData",
    "MaskDiTModule",
    "MaskDiTSampling",
    "NoiseLevel",
    "Noised",
    "Objective",
    "OsuFusionData",
    "OsuFusionModule",
    "SDFinetuneData",
    "SDFinetuneModule",
    "SampleRequest",
    "Sampler",
    "UltraTexData",
    "UltraTexDecoderModule",
    "UltraTexModule",
    "UserError",
    "load_model",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
