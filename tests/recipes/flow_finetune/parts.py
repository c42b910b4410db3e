"""Each family's stock pipeline, called as its documentation does."""

import torch
from diffusers import AnimaModularPipeline, DiffusionPipeline

from lightning_diffusion.models.families.registry import FAMILIES, open_family
from tests.running import train_text

NAMES = list(FAMILIES)
WIDTH, HEIGHT = 96, 64


def folder_of(family):
    return open_family("miniature", family).source


def stock(family, folder=None):
    if family == "anima":
        pipeline = AnimaModularPipeline.from_pretrained(str(folder or folder_of(family)))
        pipeline.load_components()
    else:
        pipeline = DiffusionPipeline.from_pretrained(folder or folder_of(family))
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def draw(pipeline, family, prompt="the digit seven , red", steps=4, guidance=3.0, seed=9):
    """Values from 0 to 1, (height, width, 3). `guidance` is on our scale."""
    options = {
        "flux2": {"guidance_scale": guidance, "max_sequence_length": 16},
        "zimage": {"guidance_scale": guidance - 1, "max_sequence_length": 16},
        "krea2": {"guidance_scale": guidance - 1, "max_sequence_length": 16},
        "qwen21": {"true_cfg_scale": guidance, "negative_prompt": ""},
        "anima": {"max_sequence_length": 16},
    }[family]
    if family == "anima":
        pipeline.update_components(guider=pipeline.guider.new(guidance_scale=guidance))
    sizes = {"width": WIDTH, "height": HEIGHT, "num_inference_steps": steps, "output_type": "pt"}
    images = pipeline(prompt=prompt, generator=torch.Generator().manual_seed(seed), **sizes, **options).images
    return images[0, :3].permute(1, 2, 0)


def ours(module, prompt="the digit seven , red", steps=4, guidance=3.0, seed=9):
    sampling = module.sampling(prompt=prompt, steps=steps, guidance=guidance, width=WIDTH, height=HEIGHT)
    return module.pictures([seed], sampling)[0].permute(1, 2, 0) / 255


def assert_same_picture(found, wanted):
    assert ((wanted > 0.02) & (wanted < 0.98)).float().mean() > 0.2  # Clipped pixels would agree with anything.
    torch.testing.assert_close(found, wanted, atol=0.6 / 255, rtol=0)


def train_flow(folder, data, family, *words):
    small = ["data.resolution=32", "callbacks.ema=null", "schedule.shape=constant"]
    if "model.adapter=none" not in words:
        small.append("model.rank=4")
    return train_text("flow_finetune", folder, data, f"model.family={family}", *small, *words)
