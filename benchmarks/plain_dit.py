"""The baseline for masking: diffusers' DiT with MaskDiT's encoder, on all patches, in the plain loop."""

import json
import sys

import torch
from diffusers import DDPMScheduler, DiTTransformer2DModel
from torch import Tensor
from torch.nn import functional as F

from benchmarks.plain_maskdit import latent_batches, train_with_average
from benchmarks.turns import DEVICE, mixed_precision


def train(size: dict[str, int], batch: int, side: int, classes: int) -> None:
    network = DiTTransformer2DModel(
        num_attention_heads=size["heads"],
        attention_head_dim=size["width"] // size["heads"],
        num_layers=size["depth"],
        sample_size=side,
        num_embeds_ada_norm=classes,
    ).to(DEVICE)
    scheduler, batches = DDPMScheduler(), latent_batches(batch, side, classes)

    def loss() -> Tensor:
        clean, labels = next(batches)
        noise, times = torch.randn_like(clean), torch.randint(1000, (batch,), device=DEVICE)
        with mixed_precision():
            return F.mse_loss(network(scheduler.add_noise(clean, noise, times), times, labels).sample.float(), noise)

    train_with_average(network, loss)


if __name__ == "__main__":
    train(**json.loads(sys.argv[1]))
