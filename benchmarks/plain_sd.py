"""The baseline for Stable Diffusion: the original's loop, which runs both encoders at every step.

It draws pictures and tokens from memory, so it pays for no decoding, resizing or tokenizing.
"""

import json
import sys
from pathlib import Path

import diffusers
import torch
from peft import LoraConfig
from torch import Tensor
from torch.nn import functional as F
from transformers import CLIPTextConfig, CLIPTextModel

from benchmarks.turns import DEVICE, Clock, mixed_precision
from lightning_diffusion.models.tiny.stable_diffusion import miniature_folder


def save_random_sd15(folder: Path) -> Path:
    """Stable Diffusion 1.5's three networks at their real sizes. A step's time does not depend on the weights."""
    parts = diffusers.StableDiffusionPipeline.from_pretrained(miniature_folder(xl=False)).components
    parts["tokenizer"].model_max_length = 77
    text = CLIPTextConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12)
    levels = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    parts["text_encoder"] = CLIPTextModel(text)
    parts["vae"] = diffusers.AutoencoderKL(block_out_channels=(128, 256, 512, 512), layers_per_block=2, **levels)
    parts["unet"] = diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
    diffusers.StableDiffusionPipeline(**parts, requires_safety_checker=False).save_pretrained(folder)
    return folder


def train(pipeline: str, side: int, batch: int, lora: bool) -> None:
    # The original holds its encoders in half precision.
    frozen = torch.float16 if DEVICE.type == "cuda" else torch.float32
    vae = diffusers.AutoencoderKL.from_pretrained(pipeline, subfolder="vae").to(DEVICE, frozen)
    text = CLIPTextModel.from_pretrained(pipeline, subfolder="text_encoder").to(DEVICE, frozen)
    unet = diffusers.UNet2DConditionModel.from_pretrained(pipeline, subfolder="unet").train()
    scheduler = diffusers.DDPMScheduler.from_pretrained(pipeline, subfolder="scheduler")
    del vae.decoder
    if lora:
        unet.add_adapter(LoraConfig(r=16, lora_alpha=16, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    weights = [parameter for parameter in unet.to(DEVICE).parameters() if parameter.requires_grad]
    optimizer, clock = torch.optim.AdamW(weights, lr=1e-4, weight_decay=0, fused=True), Clock()
    pixels, tokens = torch.rand(batch, 3, side, side) * 2 - 1, torch.randint(500, (batch, 77))

    def loss() -> Tensor:
        with torch.no_grad():
            clean = vae.encode(pixels.to(DEVICE, frozen)).latent_dist.sample().float() * vae.config.scaling_factor
            hidden = text(tokens.to(DEVICE))[0].float()
        noise, times = torch.randn_like(clean), torch.randint(1000, (batch,), device=DEVICE)
        with mixed_precision():
            return F.mse_loss(unet(scheduler.add_noise(clean, noise, times), times, hidden).sample.float(), noise)

    while True:
        optimizer.zero_grad()
        value = loss()
        value.backward()
        optimizer.step()
        value.item()
        clock.tick(loss)


if __name__ == "__main__":
    train(**json.loads(sys.argv[1]))
