"""Names and shapes at the published sizes, on the meta device, against diffusers' own converters."""

from functools import partial

import pytest
import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from diffusers.loaders.lora_conversion_utils import (
    _convert_non_diffusers_lora_to_diffusers,
    _maybe_map_sgm_blocks_to_diffusers,
)
from diffusers.loaders.single_file_utils import convert_ldm_unet_checkpoint, convert_ldm_vae_checkpoint
from diffusers.utils import convert_state_dict_to_diffusers, convert_state_dict_to_peft, convert_unet_state_dict_to_peft
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection

from lightning_diffusion.models import ldm_names
from lightning_diffusion.models.adapters import writing as lora_files
from lightning_diffusion.models.adapters.lora import Adapter
from lightning_diffusion.models.families.stable_diffusion import StableDiffusion
from lightning_diffusion.models.ldm_names import ldm_state
from tests.running import configuration

UNETS = {
    "sd15": ({"cross_attention_dim": 768}, 859_520_964, 128),
    "sd21": (
        {"cross_attention_dim": 1024, "attention_head_dim": (5, 10, 20, 20), "use_linear_projection": True},
        865_910_724,
        128,
    ),
    "sdxl": (
        {
            "block_out_channels": (320, 640, 1280),
            "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
            "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
            "transformer_layers_per_block": (1, 2, 10),
            "attention_head_dim": (5, 10, 20),
            "cross_attention_dim": 2048,
            "use_linear_projection": True,
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": 256,
            "projection_class_embeddings_input_dim": 2816,
        },
        2_567_463_684,
        560,
    ),
}


def shapes(state):
    return {name: tuple(tensor.shape) for name, tensor in state.items()}


def unet_of(name):
    with torch.device("meta"):
        unet = UNet2DConditionModel(**UNETS[name][0])
    assert sum(parameter.numel() for parameter in unet.parameters()) == UNETS[name][1]
    return unet


@pytest.mark.parametrize("name", UNETS)
def test_single_file_unet_names(name):
    unet = unet_of(name)
    theirs = {f"model.diffusion_model.{key}": tensor for key, tensor in ldm_names.unet_state(unet).items()}
    assert shapes(convert_ldm_unet_checkpoint(theirs, dict(unet.config))) == shapes(unet.state_dict())


def test_single_file_autoencoder_names():
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    with torch.device("meta"):
        vae = AutoencoderKL(block_out_channels=(128, 256, 512, 512), layers_per_block=2, **blocks)
    theirs = {f"first_stage_model.{key}": tensor for key, tensor in ldm_state(vae.state_dict(), 4).items()}
    assert shapes(convert_ldm_vae_checkpoint(theirs, dict(vae.config))) == shapes(vae.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("name", UNETS)
def test_lora_targets_and_keys(name):
    settings, xl = configuration("recipe=sd_finetune")["model"], name == "sdxl"
    networks = {"unet": unet_of(name)}
    with torch.device("meta"):
        networks["text_encoder"] = CLIPTextModel(CLIPTextConfig(hidden_size=768, num_attention_heads=12))
        if xl:
            config = CLIPTextConfig(hidden_size=1280, num_attention_heads=20, num_hidden_layers=32)
            networks["text_encoder_2"] = CLIPTextModelWithProjection(config)
    for part, network in networks.items():
        Adapter(4, 8).add_to(network, settings["targets" if part == "unet" else "text_targets"])
    ours = lora_files.diffusers_lora(networks, StableDiffusion.diffusers_name)[0]
    kohya = lora_files.kohya_lora(networks, partial(StableDiffusion.kohya_name, xl_unet=xl and networks["unet"]))
    assert sum(key.startswith("unet.") for key in ours) == 2 * UNETS[name][2]
    block = "input_blocks_4_1" if xl else "down_blocks_1_attentions_0"
    assert f"lora_unet_{block}_transformer_blocks_0_attn2_to_out_0.lora_down.weight" in kohya
    assert f"lora_te{'1' if xl else ''}_text_model_encoder_layers_11_self_attn_q_proj.alpha" in kohya

    if xl:
        kohya = _maybe_map_sgm_blocks_to_diffusers(kohya, networks["unet"].config)
    converted, alphas = _convert_non_diffusers_lora_to_diffusers(kohya)
    unet = {key: tensor for key, tensor in converted.items() if key.startswith("unet.")}
    text = convert_state_dict_to_diffusers({key: tensor for key, tensor in converted.items() if key not in unet})
    assert shapes({**convert_unet_state_dict_to_peft(unet), **convert_state_dict_to_peft(text)}) == shapes(ours)
    assert set(alphas.values()) == {8}
