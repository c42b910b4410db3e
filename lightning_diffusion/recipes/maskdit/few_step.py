"""Post-training a flow model to sample in a few steps, by matching its samples to real images in frozen features.

The loss follows Priming (arXiv 2610.20331). Here its gradient passes through the ordinary Euler sampler, so the result
is still a flow model, which is right only at that number of steps.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_diffusion.config.arguments import as_argument
from lightning_diffusion.diffusion.flow import Flow
from lightning_diffusion.diffusion.transport import transport_divergence
from lightning_diffusion.errors import UserError
from lightning_diffusion.models.encoders.dinov2 import imagenet_normalized
from lightning_diffusion.models.encoders.latent_codec import LatentCodec
from lightning_diffusion.models.frozen import Frozen, without_autocast
from lightning_diffusion.models.pretrained import load_pretrained
from lightning_diffusion.recipes.maskdit.sampling import MaskDiTSampling

FEATURES_KEY = "model.few_step_features"
# The techniques of denoising training, which this stage does not do.
DENOISING_KEYS = ("mask_ratio", "mask_ratio_min", "route_ratio", "repa_weight", "internal_weight")

_SMALLEST_MAP = 7  # The side of a ResNet's last map at the size that it was trained on.


class ResNetFeatures(Frozen):
    """A frozen ResNet, through which gradients reach the images."""

    def __init__(self, name: str) -> None:
        self.name = name

    def load(self) -> Any:
        from transformers import AutoModel

        network = load_pretrained(AutoModel, self.name, FEATURES_KEY)
        if network.config.model_type != "resnet":
            raise UserError(f"{FEATURES_KEY}={self.name} is a {network.config.model_type} model, not a ResNet.")
        return network.float().to(memory_format=torch.channels_last)

    def __call__(self, images: Tensor) -> Iterator[Tensor]:
        """Yields each stage's map, and its channels' means and deviations, for images on a scale of −1 to 1."""
        network, side = self.on(images.device), min(max(2 * images.shape[-1], 56), 224)
        # Not `antialias`, whose gradient is not deterministic on CUDA.
        resized = F.interpolate(F.avg_pool2d(images, max(1, images.shape[-1] // side)), side, mode="bilinear")
        x = imagenet_normalized(resized / 2 + 0.5).to(self.dtype, memory_format=torch.channels_last)
        x = network.embedder(x)
        for stage in network.encoder.stages:
            x = stage(x)
            positions = x.permute(0, 2, 3, 1).flatten(1, 2).float()
            mean = positions.mean(1)
            yield from (positions, mean, ((positions - mean[:, None]).square().mean(1) + 1e-6).sqrt())
            if x.shape[-1] < 2 * _SMALLEST_MAP - 1:
                return


def few_step_options(steps: int) -> dict[str, Any]:
    """Returns the only sampling options at which a model that was trained for `steps` is right."""
    return {"steps": steps, "solver": "euler", "mu": 0.0, "guidance": 1.0, "autoguidance": None}


def refuse_denoising_settings(settings: Mapping[str, Any]) -> None:
    if settings["objective"] != "flow":
        raise UserError("model.few_steps needs a flow-matching model, and this one has model.objective=edm.")
    for key in DENOISING_KEYS:
        if settings[key]:
            raise UserError(f"model.{key} does not apply with model.few_steps. Set it to 0.")


def refuse_other_sampling(sampling: MaskDiTSampling, steps: int) -> None:
    for key, value in few_step_options(steps).items():
        if getattr(sampling, key) != value:
            word = as_argument(key, value)
            raise UserError(
                f"This model samples in {steps} unguided Euler steps. Give {word}, or sample.{word} to train."
            )


def few_step_loss(
    network: nn.Module,
    flow: Flow,
    steps: int,
    features: ResNetFeatures,
    codec: LatentCodec,
    real: Tensor,
    labels: Tensor,
    noise: Tensor,
) -> Tensor:
    """Returns each group's mean transport divergence over all features.

    `real` and `noise` have the shape (groups, group size, channels, height, width), and a group has one label.
    """
    groups, size = real.shape[:2]
    each_label = labels[:, None].expand(groups, size).flatten()
    sampling = MaskDiTSampling(**few_step_options(steps))
    generated = flow.sample(lambda x, time, _: network(x, time, each_label).float(), noise.flatten(0, 1), sampling)

    def described(samples: Tensor) -> list[Tensor]:
        pyramid = [samples, *(F.avg_pool2d(samples, factor, ceil_mode=True) for factor in (2, 4))]
        images = codec.decode_with_gradients(samples) if codec.autoencoder else samples
        return [feature.reshape(groups, size, -1) for feature in (*pyramid, *features(images))]

    pairs = zip(described(generated), described(real.flatten(0, 1)), strict=True)
    with without_autocast(real.device):
        return torch.stack([transport_divergence(ours, theirs) for ours, theirs in pairs]).mean(0)
