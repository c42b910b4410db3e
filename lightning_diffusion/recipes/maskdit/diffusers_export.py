"""`format=diffusers`: a pipeline that brings its own code, since diffusers has no MaskDiT."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from lightning_diffusion.config.build import settings_of
from lightning_diffusion.errors import UserError
from lightning_diffusion.export.pipeline_folder import (
    pipeline_folder,
    pipeline_usage,
    write_custom_pipeline,
    write_model_card,
)
from lightning_diffusion.training.exporting import refuse_subclass


def write_pipeline(module: Any, out: Path) -> None:
    from diffusers import EDMDPMSolverMultistepScheduler, FlowMatchEulerDiscreteScheduler

    from lightning_diffusion.recipes.maskdit.diffusers_model import MaskDiTModel

    refuse_subclass(module, "diffusers")
    if module.codec.autoencoder and module.codec.autoencoder.is_rae:
        raise UserError(
            "The pipeline of format=diffusers cannot decode with an AutoencoderRAE. Use format=safetensors."
        )
    settings, shape, sampling, side = module.hparams, module.shape, module.sampling(), module.picture_side()
    flow = settings.objective == "flow"
    architecture, network = asdict(shape), settings.network
    if network:
        architecture = {key: settings[key] for key in ("channels", "resolution", "classes")}
        architecture |= {"early": bool(settings.internal_weight), **settings_of(network, "model.network")}
    with torch.device("meta"):
        transformer = MaskDiTModel(architecture, convolutional=bool(network))
    transformer.model = module.model
    scheduler = (
        FlowMatchEulerDiscreteScheduler(shift=math.exp(sampling.mu)) if flow else EDMDPMSolverMultistepScheduler()
    )
    parts = {
        "transformer": transformer,
        "scheduler": scheduler,
        "vae": module.codec.autoencoder and module.codec.autoencoder.network,
    }
    stored = {key: settings[key] for key in ("objective", "prediction", "latent_scale", "latent_shift")}
    stored.update(class_names=settings.class_names or [], few_steps=settings.few_steps or 0)

    passes = 2 * sampling.steps - 1 if sampling.solver in ("heun", "midpoint") else sampling.steps
    arguments = f"[{0 if shape.classes else -1}], num_inference_steps={passes}, guidance_scale={sampling.guidance}"
    if settings.internal_weight:
        arguments += f", internal_guidance={sampling.internal_guidance}"
    summary = (
        f"This diffusion model generates {side}×{side} images. "
        "The pipeline makes one image for each class label, which is a number, or -1 for no class."
    )
    if stored["class_names"]:
        summary += " A label may also be one of `pipeline.config.class_names`."
    facts = {
        "Objective": "Flow matching" if flow else "EDM",
        "Classes": shape.classes,
        "Parameters": transformer.num_parameters(),
        "Network": "A convolutional U-Net" if network else "A transformer after MaskDiT (Zheng et al., 2024)",
        "Training steps": module.progress.step,
    }
    with pipeline_folder(out) as folder:
        write_custom_pipeline(folder, f"{__package__}.diffusers_pipeline", "MaskDiTPipeline", parts, stored)
        write_model_card(folder, "unconditional-image-generation", summary, pipeline_usage(arguments), facts)
