"""OsuFusion's settings of the shared objectives. For both, the network's time runs from 0 to 1,000."""

import math

import torch
from torch import Tensor

from lightning_diffusion.diffusion.ddpm import DDPM
from lightning_diffusion.diffusion.flow import Flow
from lightning_diffusion.diffusion.randomness import ExampleRandom

TIMESTEPS = 1000


def objective_named(name: str) -> DDPM | Flow:
    if name == "flow":
        return Flow(draw_time=_cosmap, time_scale=TIMESTEPS, data_at_one=True)
    betas = torch.linspace(1e-4, 0.02, TIMESTEPS, dtype=torch.float64, device="cpu")
    return DDPM((1 - betas).cumprod(0).float(), clip=True, draw="time")


def _cosmap(random: ExampleRandom) -> Tensor:
    return 1 / ((math.pi / 2 * random.uniform("time")).tan().abs() + 1)
