"""Weights for the miniature models.

Checkpoints refer to these without holding them, so they must never change. They come from our own generator and from
formulas, not from torch's initialisers.
"""

import math
from typing import Any

import torch
from torch import nn

from lightning_diffusion.diffusion.randomness import ExampleRandom, example_keys


@torch.no_grad()
def filled(network: nn.Module, purpose: str) -> nn.Module:
    """Fills `network` with fixed random matrices and zero biases. Normalisation layers keep their neutral gain."""
    random = ExampleRandom(example_keys(0, purpose, torch.zeros(1, dtype=torch.int64)))
    for name, parameter in network.named_parameters():
        name = name.removeprefix("text_model.")  # transformers has moved CLIP's layers between versions.
        if parameter.ndim > 1:
            bound = 1 if "token_embedding" in name else 1 / math.sqrt(parameter[0].numel())
            parameter.copy_((2 * random.uniform(name, *parameter.shape)[0] - 1) * bound)
        elif not name.endswith("weight"):
            parameter.zero_()
    return network


@torch.no_grad()
def averaging_autoencoder(
    channels: int = 3, halvings: int = 1, smooth: bool = False, cls: Any = None, **config: Any
) -> Any:
    """Returns an AutoencoderKL that average-pools pixels to red, green, blue and grey (or alpha), and upsamples them.

    Its features hold ±colour and ±K. The large constant K fixes the variance that each normalisation sees, which makes
    it linear, and SiLU(x) − SiLU(−x) = x undoes the activation. With zero weights, the other blocks pass through.
    """
    from diffusers import AutoencoderKL

    colours, width, levels = 2 * channels, 2 * channels + 2, halvings + 1
    vae: Any = (cls or AutoencoderKL)(
        in_channels=channels,
        out_channels=channels,
        block_out_channels=(width,) * levels,
        down_block_types=("DownEncoderBlock2D",) * levels,
        up_block_types=("UpDecoderBlock2D",) * levels,
        norm_num_groups=1,
        **config,
    )
    for parameter in vae.parameters():
        parameter.zero_()
    k, same = 256.0, torch.eye(width)
    signed = torch.cat([torch.eye(channels), -torch.eye(channels)])
    for half in (vae.encoder, vae.decoder):
        half.conv_in.weight[:colours, :channels, 1, 1] = signed
        half.conv_in.bias[colours:] = torch.tensor([k, -k])
        half.conv_norm_out.weight[:colours] = k * math.sqrt(2 / width)
        half.conv_out.weight[:channels, :colours, 1, 1] = signed.T
    if channels == 3:
        vae.encoder.conv_out.weight[3, :colours, 1, 1] = signed.mean(1)
    vae.encoder.conv_out.bias[4:] = -12  # the log-variance
    taps = torch.tensor([0.25, 0.5, 0.25])
    for level in range(halvings):
        vae.encoder.down_blocks[level].downsamplers[0].conv.weight[:, :, :2, :2] = same[..., None, None] / 4
        enlarge = vae.decoder.up_blocks[level].upsamplers[0].conv.weight
        enlarge[:, :, 1, 1] = same
        if smooth:
            enlarge[range(colours), range(colours)] = taps.outer(taps)
    vae.quant_conv.weight[..., 0, 0] = torch.eye(8)
    vae.post_quant_conv.weight[..., 0, 0] = torch.eye(4)
    return vae


@torch.no_grad()
def averaging_video_autoencoder(cls: Any, channels: int, halvings: int, **config: Any) -> Any:
    """Returns an averaging VAE of a class derived from Wan's video VAE, whose upsampling halves the features."""
    colours, width = 2 * channels, 4 * channels + 4
    shape = {"dim_mult": [1] * (halvings + 1), "temperal_downsample": [False] * halvings}
    vae = cls(base_dim=width, z_dim=4, num_res_blocks=1, **shape, **config)
    for parameter in vae.parameters():
        parameter.zero_()

    def centre(layer: Any) -> torch.Tensor:
        """Returns the matrix that a convolution applies to the centre pixel of the latest frame."""
        kernel = layer.weight[:, :, -1] if layer.weight.ndim == 5 else layer.weight
        return kernel[..., kernel.shape[-2] // 2, kernel.shape[-1] // 2]

    k, signed = 256.0, torch.cat([torch.eye(channels), -torch.eye(channels)])
    for half in (vae.encoder, vae.decoder):
        centre(half.conv_in)[:colours, :channels] = signed
        half.conv_in.bias[colours] = k
        half.norm_out.gamma[:colours] = k / math.sqrt(width)
        centre(half.conv_out)[:channels, :colours] = signed.T
    if channels == 3:
        centre(vae.encoder.conv_out)[3, :colours] = signed.mean(1)
    vae.encoder.conv_out.bias[4:] = -12  # the log-variance
    for name, layer in vae.named_modules():
        if name.startswith("encoder") and name.endswith("resample.1"):
            layer.weight[:, :, :2, :2] = torch.eye(width)[..., None, None] / 4
        elif name.endswith(("resample.1", "conv_shortcut", "quant_conv")) and hasattr(layer, "weight"):
            centre(layer).copy_(torch.eye(*layer.weight.shape[:2]))
    return vae
