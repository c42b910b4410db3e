"""The baseline for an SDXL LoRA, as diffusers' example trains one: live encoders, a bf16 UNet, and checkpointing.

Its weights are random, and it draws pictures and tokens from memory.
"""

from typing import Any

import diffusers
import torch
from peft import LoraConfig
from torch import Tensor
from torch.nn import functional as F
from transformers import CLIPTextModel, CLIPTextModelWithProjection

from benchmarks.full_size import with_random_weights
from benchmarks.turns import DEVICE, Clock, mixed_precision
from lightning_diffusion.models.pretrained import load_pretrained
from lightning_diffusion.planning.weightless import without_weights

SIDE = 1024


def _frozen(cls: Any, subfolder: str, dtype: torch.dtype) -> Any:
    with without_weights(with_random_weights):
        network = load_pretrained(cls, "stabilityai/stable-diffusion-xl-base-1.0", "", subfolder, dtype=dtype)
    return network.requires_grad_(False).to(DEVICE)


def train() -> None:
    vae = _frozen(diffusers.AutoencoderKL, "vae", torch.float32)
    first = _frozen(CLIPTextModel, "text_encoder", torch.bfloat16)
    second = _frozen(CLIPTextModelWithProjection, "text_encoder_2", torch.bfloat16)
    unet = _frozen(diffusers.UNet2DConditionModel, "unet", torch.bfloat16).train()
    unet.add_adapter(LoraConfig(r=16, lora_alpha=16, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    unet.enable_gradient_checkpointing()
    weights = [parameter for parameter in unet.parameters() if parameter.requires_grad]
    for weight in weights:
        weight.data = weight.data.float()
    scheduler = diffusers.DDPMScheduler(beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear")
    optimizer, clock = torch.optim.AdamW(weights, lr=1e-4, weight_decay=0, fused=True), Clock()
    pixels, tokens = torch.rand(1, 3, SIDE, SIDE) * 2 - 1, torch.randint(500, (1, 77))

    def loss() -> Tensor:
        with torch.no_grad():
            clean = vae.encode(pixels.to(DEVICE)).latent_dist.sample() * vae.config.scaling_factor
            outputs = [encoder(tokens.to(DEVICE), output_hidden_states=True) for encoder in (first, second)]
        hidden = torch.cat([output.hidden_states[-2] for output in outputs], -1)
        sizes = torch.tensor([[SIDE, SIDE, 0, 0, SIDE, SIDE]]).to(DEVICE)
        noise, times = torch.randn_like(clean), torch.randint(1000, (1,), device=DEVICE)
        with mixed_precision():
            added = {"text_embeds": outputs[1].text_embeds, "time_ids": sizes}
            output = unet(scheduler.add_noise(clean, noise, times), times, hidden, added_cond_kwargs=added).sample
            return F.mse_loss(output.float(), noise)

    while True:
        optimizer.zero_grad()
        value = loss()
        value.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        value.item()
        clock.tick(loss)


if __name__ == "__main__":
    train()
