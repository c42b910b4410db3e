"""Miniature Stable Diffusion pipelines of the real classes, for runs without a download.

Checkpoints refer to these weights without holding them, so they must never change. They come from our own generator
and from formulas, not from torch's initialisers.
"""

import math
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_diffusion.data.cache import cache_folder
from lightning_diffusion.data.digits import DIGIT_NAMES
from lightning_diffusion.diffusion.randomness import ExampleRandom, example_keys
from lightning_diffusion.files import shared_folder

# In a single file, diffusers tells SDXL's two text encoders apart by their widths.
_TOKENS, _WIDTH, _SECOND_WIDTH = 16, 32, 48


def miniature_folder(xl: bool) -> Path:
    folder = cache_folder() / "miniature-1" / ("sdxl" if xl else "sd")
    with torch.random.fork_rng(devices=[]):  # Making it must not change what a seeded run draws next.
        return shared_folder(folder, lambda partial: _pipeline(xl).save_pretrained(partial))


def _pipeline(xl: bool) -> Any:
    import diffusers
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection

    tokenizer = _tokenizer()

    def text(width: int) -> Any:
        return CLIPTextConfig(
            vocab_size=len(tokenizer),
            hidden_size=width,
            projection_dim=width,
            intermediate_size=2 * width,
            num_hidden_layers=2,
            num_attention_heads=2,
            max_position_embeddings=_TOKENS,
            bos_token_id=tokenizer.bos_token_id,
            eos_token_id=tokenizer.eos_token_id,
            pad_token_id=tokenizer.pad_token_id,
        )

    sizes = {"addition_embed_type": "text_time", "addition_time_embed_dim": 8}
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(32, 32),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        norm_num_groups=8,
        attention_head_dim=2,
        cross_attention_dim=_WIDTH + _SECOND_WIDTH * xl,
        use_linear_projection=xl,
        **({**sizes, "projection_class_embeddings_input_dim": _SECOND_WIDTH + 6 * 8} if xl else {}),
    )
    scheduler = diffusers.DDIMScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        prediction_type="epsilon" if xl else "v_prediction",
        clip_sample=False,
        timestep_spacing="trailing",
        steps_offset=1,
    )
    parts = {"vae": _autoencoder(), "unet": _filled(unet, "unet"), "scheduler": scheduler, "tokenizer": tokenizer}
    parts["text_encoder"] = _filled(CLIPTextModel(text(_WIDTH)), "text")
    if xl:
        second = _filled(CLIPTextModelWithProjection(text(_SECOND_WIDTH)), "text 2")
        return diffusers.StableDiffusionXLPipeline(**parts, text_encoder_2=second, tokenizer_2=tokenizer)
    return diffusers.StableDiffusionPipeline(
        **parts, safety_checker=None, feature_extractor=None, requires_safety_checker=False
    )


def _tokenizer() -> Any:
    """Every byte, and the words of the built-in captions."""
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import CLIPTokenizer

    merges = []
    for word in (*DIGIT_NAMES, "the", "digit", "handwritten"):
        pieces = [*word[:-1], f"{word[-1]}</w>"]
        # From the word's end, where the marker keeps one word's merges from applying inside another.
        merges += [(pieces[index - 1], "".join(pieces[index:])) for index in range(len(pieces) - 1, 0, -1)]
    merges = list(dict.fromkeys(merges))
    symbols = sorted(ByteLevel.alphabet())
    tokens = [*symbols, *(f"{s}</w>" for s in symbols), *map("".join, merges), "<|startoftext|>", "<|endoftext|>"]
    return CLIPTokenizer({token: index for index, token in enumerate(tokens)}, merges, model_max_length=_TOKENS)


@torch.no_grad()
def _filled(network: nn.Module, purpose: str) -> nn.Module:
    random = ExampleRandom(example_keys(0, purpose, torch.zeros(1, dtype=torch.int64)))
    for name, parameter in network.named_parameters():
        name = name.removeprefix("text_model.")  # transformers has moved CLIP's layers between versions.
        if parameter.ndim == 1:
            parameter.fill_(name.endswith("weight"))
        else:
            bound = 1 if "token_embedding" in name else 1 / math.sqrt(parameter[0].numel())
            parameter.copy_((2 * random.uniform(name, *parameter.shape)[0] - 1) * bound)
    return network


@torch.no_grad()
def _autoencoder() -> Any:
    """An AutoencoderKL set by hand to average 2×2 pixels into red, green, blue and grey, and to enlarge them again.

    Its eight channels hold ±RGB and ±K. The large constant K fixes the variance that each normalisation sees, which
    makes it linear, and SiLU(x) − SiLU(−x) = x undoes the activation. With zero weights, the other blocks pass through.
    """
    from diffusers import AutoencoderKL

    vae: Any = AutoencoderKL(
        block_out_channels=(8, 8),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=1,
        sample_size=16,
        scaling_factor=0.8,
    )
    for parameter in vae.parameters():
        parameter.zero_()
    k, rgb = 256.0, torch.eye(3)
    signed = torch.cat([rgb, -rgb])
    for half in (vae.encoder, vae.decoder):
        half.conv_in.weight[:6, :3, 1, 1] = signed
        half.conv_in.bias[6:] = torch.tensor([k, -k])
        half.conv_norm_out.weight[:6] = k / 2
        half.conv_out.weight[:3, :6, 1, 1] = signed.T
    vae.encoder.conv_out.weight[3, :6, 1, 1] = signed.mean(1)
    vae.encoder.conv_out.bias[4:] = -12  # the log-variance
    vae.encoder.down_blocks[0].downsamplers[0].conv.weight[:, :, :2, :2] = torch.eye(8)[..., None, None] / 4
    vae.decoder.up_blocks[0].upsamplers[0].conv.weight[:, :, 1, 1] = torch.eye(8)
    vae.quant_conv.weight[..., 0, 0] = torch.eye(8)
    vae.post_quant_conv.weight[..., 0, 0] = torch.eye(4)
    return vae
