"""`format=diffusers`: Stable Diffusion's pipeline where it fits, else one that brings its own code."""

from pathlib import Path
from typing import Any

from lightning_diffusion.export.pipeline_folder import (
    pipeline_folder,
    pipeline_usage,
    write_custom_pipeline,
    write_model_card,
)
from lightning_diffusion.models.families.ddpm_schedule import ddim_scheduler
from lightning_diffusion.training.exporting import refuse_subclass

_PARTS_USAGE = (
    "from diffusers import DDIMScheduler, UNet2DConditionModel",
    "",
    'unet = UNet2DConditionModel.from_pretrained(".", subfolder="unet")',
    'scheduler = DDIMScheduler.from_pretrained(".", subfolder="scheduler")',
)


def write_unet_folder(module: Any, out: Path) -> None:
    refuse_subclass(module, "diffusers")
    settings, sampling = module.hparams, module.sampling()
    parts = {"unet": module.model, "scheduler": ddim_scheduler(settings.scheduler)}
    summary = "This latent diffusion model (Rombach et al., 2022) generates images from text."
    facts = {
        "Resolution": f"{settings['resolution']} px",
        "Prediction": settings.prediction_type,
        "UNet parameters": module.model.num_parameters(),
        "Training steps": module.progress.step,
    }
    with pipeline_folder(out) as folder:
        if module.text and module.codec.autoencoder:
            prompt = sampling.prompt_for(0) if module.run.export.captions else "your prompt"
            arguments = f"{prompt!r}, num_inference_steps={sampling.steps}"
            arguments += f", guidance_scale={sampling.guidance}, guidance_rescale={sampling.guidance_rescale}"
            usage = pipeline_usage(arguments, custom=_write_pipeline(module, parts, folder))
        else:
            for name, part in parts.items():
                part.save_pretrained(folder / name)
            summary += " It needs the text encoder and the autoencoder that made its training data."
            usage = list(_PARTS_USAGE)
        write_model_card(folder, "text-to-image", summary, usage, facts)


def _write_pipeline(module: Any, parts: dict[str, Any], folder: Path) -> bool:
    """Writes the pipeline, and returns whether loading it needs the custom code in its `pipeline.py`."""
    from diffusers import AutoencoderKL, StableDiffusionPipeline

    text, vae = module.text, module.codec.autoencoder.network
    scale, shift, tokenizer = (
        module.hparams.latent_scale,
        module.hparams.latent_shift,
        text.tokenize.tokenizers[0],
    )
    parts = {**parts, "vae": vae, "text_encoder": text.network[0], "tokenizer": tokenizer}
    if text.is_clip and isinstance(vae, AutoencoderKL) and scale == [vae.config.scaling_factor] and not any(shift):
        tokenizer.model_max_length = text.tokenize.length
        parts["scheduler"].register_to_config(steps_offset=1)  # The pipeline insists; trailing ignores it.
        unused = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
        StableDiffusionPipeline(**parts, **unused).save_pretrained(folder)
        return False
    settings = {"max_tokens": text.tokenize.length, "mask_padding": not text.is_clip, "factor": module.factor}
    settings |= {"latent_scale": scale, "latent_shift": shift}
    write_custom_pipeline(folder, f"{__package__}.diffusers_pipeline", "LatentUNetPipeline", parts, settings)
    return True
